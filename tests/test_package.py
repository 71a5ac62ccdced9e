"""The public surface, and what importing and installing the package do."""

import importlib
import inspect
import json
import re
import subprocess
import sys

import pytest

from tests.helpers import BACKEND, ROOT, run_python

MODULES = [
    "",
    ".export",
    ".layers",
    ".sparse",
    ".testing",
    ".torchlike",
    ".torchlike.nn.functional",
    ".utils",
]


def public_objects():
    for suffix in MODULES:
        module = importlib.import_module(f"kerasutils{suffix}")
        for name in sorted(module.__all__):
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"kerasutils{suffix}.{name}", value


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def public_api():
    for name, value in public_objects():
        yield name + signature(value.__init__ if inspect.isclass(value) else value)
        if ".layers." in name:
            yield f"{name}.call{signature(value.call)}"


PINNED = (ROOT / "tests" / "public_api.txt").read_text().splitlines()


def test_public_names_and_signatures_are_pinned():
    assert [line for line in public_api() if line not in PINNED] == []


def test_every_pinned_signature_still_holds():
    """The list only grows. A signature may since have gained options at its end."""
    current = {line.partition("(")[0]: line for line in public_api()}
    for line in PINNED:
        now = current[line.partition("(")[0]]
        start, rest, _ = line[:-1].partition(", **kwargs")
        options = r"(, \*|, \w+=[^,]+)*"
        assert re.fullmatch(re.escape(start) + options + re.escape(f"{rest})"), now), line


def test_every_public_name_has_an_example():
    assert [name for name, value in public_objects() if ">>>" not in (value.__doc__ or "")] == []


def test_importing_loads_nothing_optional_and_registers_everything():
    code = f"""
import importlib, json, sys, keras
before = set(sys.modules)
import kerasutils
registered = set(keras.saving.get_custom_objects())
for suffix in {MODULES}:
    importlib.import_module("kerasutils" + suffix)
assert set(keras.saving.get_custom_objects()) == registered
def packages(names):
    return {{name.partition(".")[0] for name in names}}
print(json.dumps(sorted(packages(sys.modules) - packages(before) - sys.stdlib_module_names)))
keras.saving.load_model(sys.argv[1])  # Last, since Keras imports TensorFlow for it.
"""
    run = run_python("-c", code, ROOT / "tests" / "fixtures" / "operations.keras")
    assert run.returncode == 0, run.stderr
    optional = {"tensorflow", "jax", "torch", "onnx", "onnxruntime", "scipy", "sklearn", "pytest"}
    assert optional.isdisjoint(json.loads(run.stdout))


@pytest.mark.backends("jax", "torch")
def test_the_package_runs_without_tensorflow():
    code = """
import sys
sys.modules["tensorflow"] = None
import keras, numpy as np, kerasutils as ku
from kerasutils.testing import check_layer
make = lambda: ku.layers.WarmupGate(keras.layers.Dense(2), 0)
check_layer(make, np.ones((2, 2)), checks=["saving"])
"""
    run = run_python("-c", code)
    assert run.returncode == 0, run.stderr


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, ROOT]
    subprocess.run(install, check=True, capture_output=True)
    assert (tmp_path / "kerasutils" / "py.typed").exists()
    run = run_python("-m", "kerasutils", "demo", "--epochs", "1", cwd=tmp_path, PYTHONPATH="")
    assert (run.returncode, f"Backend: {BACKEND}" in run.stdout) == (0, True)


@pytest.mark.backends("jax", reason="the same on every backend")
def test_a_name_that_keras_has_moved_gives_the_versions_that_work():
    code = "from keras.src.backend.common import masking; del masking.set_keras_mask; "
    run = run_python("-c", code + "import kerasutils")
    assert re.search(r"ImportError: .*set_keras_mask.*works with Keras 3.12 to", run.stderr)
