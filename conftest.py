"""Set-up shared by the tests and the doctests."""

import os

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import kerasutils as ku
from kerasutils import testing

# They hold no examples, and each imports a framework that may not be installed.
collect_ignore = ["kerasutils/backends"]

if keras.backend.backend() == "jax":
    # The tests compile thousands of tiny programs, and tuning their machine code doubles the time.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

# OpenVINO reports each import to its makers, except where this is set.
os.environ.setdefault("CI", "true")

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


_EXAMPLES_THAT_NEED = {"for_tf_data": "tensorflow", "autograph": "malt"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        for marker in item.iter_markers("slow_on"):
            is_meant = all(parameters.get(name) in only for name, only in marker.kwargs.items())
            if is_meant and keras.backend.backend() in marker.args:
                item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("backends"):
        if keras.backend.backend() not in marker.args:
            pytest.skip(marker.kwargs.get("reason", f"concerns only {' and '.join(marker.args)}"))
    if item.get_closest_marker("gpu") and not ku.is_gpu_available():
        pytest.skip("needs a GPU")
    for name, module in _EXAMPLES_THAT_NEED.items():
        if item.name.startswith("kerasutils") and item.name.endswith(name):
            pytest.importorskip(module)


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(
        keras=keras,
        np=np,
        ku=ku,
        layers=ku.layers,
        sparse=ku.sparse,
        testing=testing,
        torchlike=ku.torchlike,
    )
