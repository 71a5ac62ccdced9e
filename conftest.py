"""Set-up shared by the tests and the doctests."""

import gc
import os
import subprocess
import sys
from importlib.metadata import version
from unittest.mock import patch

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import kerasutils as ku
from kerasutils import testing

# They hold no examples, and each imports a package that may not be installed.
collect_ignore = [
    "kerasutils/backends",
    "tests/distributed/torch_ranks.py",
    "tests/import_contracts.py",
]
collect_ignore_glob = [f"kerasutils/*/_{name}*" for name in ("jax", "tensorflow", "torch", "onnx/")]

# onnxruntime and OpenVINO report their use to their makers unless these are set at import.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

# The frameworks keep millions of objects alive, and each full collection walks them all.
gc.set_threshold(100_000)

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


_EXAMPLES_THAT_NEED = {"for_tf_data": "tensorflow"}


def pytest_configure(config):
    flags = os.environ.get("XLA_FLAGS", "")
    if config.option.markexpr == "not slow" and not flags:
        # The quick set compiles thousands of tiny programs, and tuning them doubles its time.
        os.environ["XLA_FLAGS"] = flags = "--xla_backend_optimization_level=0"
        if keras.backend.backend() == "jax" and version("jaxlib").startswith("0.10."):
            # Its plainer code generator compiles a third faster. Later builds of XLA, TensorFlow's
            # among them, abort on this flag, so it is set only while JAX starts.
            flags += " --xla_cpu_use_fusion_emitters=false"
    with patch.dict(os.environ, XLA_FLAGS=flags):
        _start_with_four_cpu_devices()


def _start_with_four_cpu_devices():
    """Tests of several devices then need no process of their own. All others use the first."""
    if keras.backend.backend() == "jax":
        import jax

        jax.config.update("jax_num_cpu_devices", 4)
        jax.devices()
    elif keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 4
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(keras.backend.backend() in mark.args for mark in item.iter_markers("slow_on")):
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
    if item.name.startswith("kerasutils.export.") and keras.backend.backend() == "jax":
        pytest.importorskip("jax2onnx")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """On a GPU, give a process of its own to a test that may leave the CUDA context unusable."""
    is_alone = "KERASUTILS_OWN_PROCESS" in os.environ
    if is_alone or not pyfuncitem.get_closest_marker("own_process") or not ku.is_gpu_available():
        return None
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "-m",
            "",
            pyfuncitem.nodeid,
        ],
        env={**os.environ, "KERASUTILS_OWN_PROCESS": "1"},
        cwd=pyfuncitem.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout
    return True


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
