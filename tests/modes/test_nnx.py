"""Keras's NNX mode, in which layers and variables are Flax's. It is chosen at import."""

import pickle

import pytest

from tests.helpers import KERAS, assert_close, run_python
from tests.modes.models import X, counting_layer, on_one_device

pytestmark = pytest.mark.backends("jax")

CODE = """
import pickle, sys
import keras
from flax import nnx
from tests.modes.models import PARTS, X, counting_layer, trained

found, layer = trained(PARTS), counting_layer()
assert isinstance(layer, nnx.Module)
outputs = nnx.jit(lambda layer, x: layer(x))(layer, keras.ops.array(X))
with open(sys.argv[1], "wb") as file:
    pickle.dump((found, keras.ops.convert_to_numpy(outputs), layer.count.numpy()), file)
"""


@pytest.mark.skipif(KERAS < (3, 13), reason="it cannot train under the NNX of today's flax")
def test_every_part_trains_as_it_does_without_nnx_and_runs_under_its_jit(tmp_path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # It may lag behind the newest JAX.
    run = run_python("-c", CODE, tmp_path / "found", KERAS_NNX_ENABLED="true")
    assert run.returncode == 0, run.stderr[-3000:]
    found, outputs, count = pickle.loads((tmp_path / "found").read_bytes())
    assert_close(found, on_one_device(), 1e-4)
    layer = counting_layer()
    assert_close([outputs, count], [layer(X), layer.count.numpy()])
    assert count > 0
