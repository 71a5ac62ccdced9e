"""Code that others wrote, read from where it is installed, does the same once it is converted."""

import importlib
import inspect
import io
import unittest

import keras
import numpy as np
import pytest
from keras import layers as L

import kerasutils as ku
from kerasutils._autograph.runtime.context import Call
from tests.autograph.tracing import eager, traced
from tests.helpers import BACKEND, assert_close
from tests.routing.test_stock_layers import CASES, IMAGE, VECTOR, inferring, training

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SAME_NAME = """
    base64 calendar cmd colorsys configparser copy csv dataclasses difflib enum filecmp fnmatch
    fractions functools getopt graphlib heapq html ipaddress linecache mimetypes netrc optparse
    plistlib pprint quopri reprlib sched shlex string textwrap uuid wave
"""
MODULES = {name: name for name in SAME_NAME.split()}
MODULES |= {"urllib.parse": "urlparse", "html.parser": "htmlparser", "http.cookies": "http_cookies"}
IN_PIECES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def convert_everything(owner, module, monkeypatch, done):
    """Convert the functions that are written in a module or in its classes, and count them.

    `done` holds each one's converted form, so that two names for a function stay that.
    """
    count = 0

    def converted(f):
        nonlocal count
        is_own = inspect.isfunction(f) and f.__code__.co_filename == module.__file__
        if not is_own or hasattr(f, "__wrapped__") or f.__code__.co_flags & IN_PIECES:
            return f
        count += f not in done
        return done.get(f) or done.setdefault(f, ku.autograph(f))

    for name, x in list(vars(owner).items()):
        if (
            isinstance(x, type)
            and x.__module__ == module.__name__
            and x.__qualname__.endswith(name)
        ):
            count += convert_everything(x, module, monkeypatch, done)
        elif isinstance(x, staticmethod | classmethod) and inspect.isfunction(x.__func__):
            monkeypatch.setattr(owner, name, type(x)(converted(x.__func__)))
        elif type(x) is property:
            monkeypatch.setattr(owner, name, property(*map(converted, (x.fget, x.fset, x.fdel))))
        elif (new := converted(x)) is not x:
            monkeypatch.setattr(owner, name, new)
    return count


@pytest.mark.backends("torch", reason="no tensor takes part, and its process has the least to do")
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_python_s_own_tests_pass(name, is_traced, monkeypatch, tmp_path):
    """With `is_traced`, each operator takes the path that it takes while a model is compiled."""
    if is_traced and name == "dataclasses":
        pytest.skip("those paths use this module themselves")
    monkeypatch.chdir(tmp_path)
    module, tests = importlib.import_module(name), pytest.importorskip(f"test.test_{MODULES[name]}")

    def failures():
        suite = unittest.defaultTestLoader.loadTestsFromModule(tests)
        result = unittest.TextTestRunner(io.StringIO()).run(suite)
        assert result.testsRun
        return {case.id(): text for case, text in result.errors + result.failures}

    before, done = failures(), {}
    with monkeypatch.context() as patches:
        patches.setattr(Call, "is_traced", is_traced)
        assert convert_everything(module, module, patches, done)
        if name == "functools":  # Its tests pickle the functions of this table, by their names.
            table = module._convert.items()
            new = {k: [(op, done[f]) for op, f in pairs] for k, pairs in table}
            patches.setattr(module, "_convert", new)
            importlib.reload(tests)
        after = failures()
    assert not (broken := after.keys() - before.keys()), after[min(broken)]


def stock_calls():
    kinds = {base for x in vars(L).values() if isinstance(x, type) for base in x.__mro__}
    return [kind for kind in kinds if issubclass(kind, L.Layer) and "call" in vars(kind)]


def on_integers(layer, x):
    return layer(keras.ops.cast(x * 5, "int32"))


def with_a_state(layer, x):
    return layer(x, [x] * (1 + isinstance(layer, L.LSTMCell)))


LAYERS = CASES | {
    **{
        name: (getattr(L, name), IMAGE, training)
        for name in ("MixUp", "CutMix", "AugMix", "RandAugment")
    },
    **{
        name: (lambda name=name: getattr(L, name)(6), VECTOR, with_a_state)
        for name in ("SimpleRNNCell", "GRUCell", "LSTMCell")
    },
    "Equalization": (lambda: L.Equalization(bins=2), IMAGE, training),
    "BatchNormalization in training": (L.BatchNormalization, IMAGE, training),
    "ActivityRegularization": (lambda: L.ActivityRegularization(0.1), VECTOR, training),
    "Lambda": (lambda: L.Lambda(keras.ops.square), VECTOR, inferring),
}
if BACKEND == "tensorflow":  # These run on its ops alone.
    LAYERS["Hashing"] = lambda: L.Hashing(3), VECTOR, on_integers
    LAYERS["IntegerLookup"] = lambda: L.IntegerLookup(vocabulary=[1, 2]), VECTOR, on_integers
    LAYERS["HashedCrossing"] = (
        lambda: L.HashedCrossing(5),
        (),
        lambda f, x: f((keras.ops.cast(x * 5, "int32"),) * 2),
    )
    LAYERS["StringLookup"] = (
        lambda: L.StringLookup(vocabulary=["a"]),
        (),
        lambda f, _: f(["a", "b"]),
    )
    LAYERS["TextVectorization"] = (
        lambda: L.TextVectorization(vocabulary=["a"]),
        (),
        lambda f, _: f(["a b"]),
    )


@pytest.mark.parametrize("name", LAYERS)
def test_a_stock_layer_gives_the_same(name, monkeypatch):
    make, shape, call = LAYERS[name]
    x = np.random.default_rng(0).random((3, *shape), "float32")

    def results():
        keras.utils.set_random_seed(0)
        layer = make()

        def stateless(x):
            with keras.StatelessScope():
                return call(layer, x)

        found = [eager(lambda x: call(layer, x))(x)]
        if (BACKEND, name) == ("jax", "RandomElasticTransform"):
            return found  # Keras's own layer cannot be compiled there.
        if BACKEND != "torch":
            found.append(traced(stateless)(x))
        else:  # It compiles nothing, but converted code takes the same paths to infer shapes.
            symbolic = keras.tree.flatten(call(layer, keras.KerasTensor((None, *shape))))
            found.append([np.array([n or 0 for n in y.shape]) for y in symbolic])
        return found

    expected = results()
    for kind in stock_calls():
        monkeypatch.setattr(kind, "call", ku.autograph(vars(kind)["call"]))
    assert_close(results(), expected)
