"""A private name that has moved breaks only the feature that needs it."""

import json
import types

import keras
import pytest

from kerasutils._compat import keras_internals
from kerasutils._compat.patching import swapped
from kerasutils._compat.upstream import private_name
from tests.helpers import ROOT, Fn, run_python

WITHOUT_PRIVATE_NAMES = """
import pkgutil, keras
def hidden(path):
    raise AttributeError(path)
pkgutil.resolve_name = hidden

import kerasutils as ku
from kerasutils import callbacks, export, inspection, testing
assert ku.smart_cond(True, lambda: 1, lambda: 2) == 1
assert ku.smart_switch(1, [lambda: 1, lambda: 2]) == 2
assert ku.in_train_phase(1, 2, training=False) == 2
try:
    ku.with_mask(keras.ops.ones((1, 2)), [[True, False]])
except ImportError as error:
    print(error)
"""


@pytest.mark.slow_on("tensorflow", "jax")
def test_importing_and_python_bools_need_no_private_name():
    run = run_python("-c", WITHOUT_PRIVATE_NAMES)
    assert run.returncode == 0, run.stderr
    assert "needs a private name" in run.stdout


@pytest.mark.slow
def test_each_hidden_name_breaks_only_what_needs_it():
    run = run_python("-m", "tests.compat.hiding", cwd=ROOT)
    assert run.returncode == 0, run.stderr
    by_name = json.loads(run.stdout)
    assert len(by_name) > 10
    assert {each["a Python bool"] for each in by_name.values()} == {"works"}
    assert {x for each in by_name.values() for x in each.values()} == {"works", "refuses"}


@pytest.mark.parametrize(
    "use",
    [lambda x: x(), lambda x: x.name, lambda x: isinstance(1, x), lambda x: 1 == x, bool],  # noqa: SIM300
)
@pytest.mark.parametrize("path", ["keras.src.nowhere:name", "keras:Layer._nothing"])
def test_each_use_of_a_moved_name_says_which_versions_work(path, use):
    moved = private_name(path, ">=3.12")
    with pytest.raises(ImportError, match=r'private name .*pip install "keras>=3.12"'):
        use(moved)


@pytest.mark.backends("torch")
def test_shape_inference_does_not_guess_once_keras_has_changed(monkeypatch):
    monkeypatch.setattr(keras_internals, "_compute_output_spec", lambda fn: fn)
    keras_internals._symbolic_call_code.cache_clear()
    with pytest.raises(Exception, match="needs a private name"):
        Fn(lambda x: keras_internals.inference_run() and x)(keras.Input((1,)))


def test_swaps_may_end_in_any_order():
    module = types.ModuleType("module")
    module.name = "original"
    first, second = swapped(module, "name", "a"), swapped(module, "name", "b")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert module.name == "b"
    second.__exit__(None, None, None)
    assert module.name == "original"


def test_a_swap_restores_a_property_and_an_inherited_method():
    layer = keras.layers.Dense(1)
    spec = layer.input_spec
    with swapped(layer, "input_spec", None), swapped(layer, "call", len):
        assert (layer.input_spec, layer.call) == (None, len)
    assert layer.input_spec is spec
    assert "call" not in vars(layer)
