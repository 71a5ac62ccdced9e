import pytest

from kerasutils.testing import parametrize_with_checks
from tests.helpers import BACKEND
from tests.layers.cases import CASES

ALSO = ["tensor_training", "export", "gpu"]
EVERY_CHECK = parametrize_with_checks(
    [(make, x, {**options, "also": ALSO}) for make, x, options in CASES]
).args[1]


def is_quick(name):
    """Each layer has its own tests, so the quick run checks them all only where that is cheap."""
    layer, check = name.split("-")
    if check == "export":
        return (BACKEND, layer) == ("torch", "Cond")
    return BACKEND == "torch" or (layer == "Repeat" and check in ("outputs", "compiled"))


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(*each.values, id=each.id, marks=[] if is_quick(each.id) else pytest.mark.slow)
        for each in EVERY_CHECK
    ],
)
def test_our_layers(check):
    check()
