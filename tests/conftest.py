import keras
import pytest

from tests.helpers import MODES


@pytest.fixture(params=MODES)
def mode(request):
    """Turns a layer into a function that calls it in one way, and leaves its state updated."""
    return MODES[request.param]


@pytest.fixture(params=[name for name in MODES if name != "eager"])
def compiled_mode(request):
    return MODES[request.param]


@pytest.fixture(
    params=[False] if keras.backend.backend() == "torch" else [False, True], ids="jit={}".format
)
def jit(request):
    return request.param


@pytest.fixture
def mixed_precision():
    keras.config.set_dtype_policy("mixed_bfloat16")
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")
