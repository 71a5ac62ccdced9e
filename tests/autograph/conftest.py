import pytest

from tests.helpers import BACKEND, MODES

# The way of running that finds the most on each backend. Tests of the other ways are slow.
_QUICK = {"tensorflow": "xla_open_sizes", "jax": "xla", "torch": "functional"}[BACKEND]
_PARAMS = [pytest.param(name, marks=[pytest.mark.slow] * (name != _QUICK)) for name in MODES]


@pytest.fixture(params=_PARAMS)
def mode(request):
    return MODES[request.param]


@pytest.fixture(params=[param for param in _PARAMS if param.values != ("eager",)])
def compiled_mode(request):
    return MODES[request.param]
