"""The public surface, and what importing and installing the package do."""

import json
import subprocess
import sys

import pytest

from tests import public_api
from tests.helpers import BACKEND, ROOT, run_python
from tests.public_api import MODULES, public_objects


def test_public_names_and_signatures_are_pinned():
    """After a change that is meant, `python -m tests.public_api` rewrites the list."""
    assert public_api.lines() == public_api.PINNED.read_text().splitlines()


def test_every_public_name_has_an_example():
    assert [name for name, value in public_objects() if ">>>" not in (value.__doc__ or "")] == []


@pytest.mark.slow_on("jax", "torch")
def test_importing_loads_nothing_optional_and_registers_everything():
    code = f"""
import importlib, json, sys, keras
before = set(sys.modules)
import kerasutils
registered = set(keras.saving.get_custom_objects())
for module in {MODULES}:
    importlib.import_module(module)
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
@pytest.mark.slow_on("torch")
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


TYPED_PROGRAM = """
import kerasutils as ku

@ku.autograph
def bare(x: int) -> int: return x
@ku.autograph(max_steps=3)
def bounded(x: int) -> int: return x

ku.export_model(None, "model.onnx", bare(1) + bounded(1), format="onnx")
ku.callbacks.ExplainNaN, ku.inspect_run
bare("one")  # type: ignore[arg-type]
bounded("one")  # type: ignore[arg-type]
ku.export_model(None, "model.onnx", 1, format="oonx")  # type: ignore[arg-type]
ku.smart_cnod  # type: ignore[attr-defined]
"""


@pytest.mark.slow
@pytest.mark.backends("torch", reason="a type checker loads no backend")
def test_a_type_checker_sees_mistakes_in_a_users_program(tmp_path):
    """The project's settings make an `ignore` that is not needed an error."""
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(TYPED_PROGRAM)
    run = run_python("-m", "mypy", "--follow-imports=silent", tmp_path / "program.py", cwd=ROOT)
    assert run.returncode == 0, run.stdout
