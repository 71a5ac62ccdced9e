from kerasutils.testing import parametrize_with_checks
from tests.layers.cases import CASES

ALSO = ["tensor_training", "export", "gpu"]


@parametrize_with_checks([(make, x, {**options, "also": ALSO}) for make, x, options in CASES])
def test_our_layers(check):
    check()
