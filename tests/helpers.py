"""Ways to run a layer, written on the frameworks themselves so that they check kerasutils."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops
from packaging.version import Version

BACKEND = keras.backend.backend()
KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
ROOT = Path(__file__).parent.parent

if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax
elif BACKEND == "torch":
    import torch


class Fn(keras.Layer):
    """A layer that calls `function(inputs)`, and owns `parts` so that their state is tracked."""

    def __init__(self, function, *parts, **kwargs):
        super().__init__(**kwargs)
        self.function = function
        self.parts = list(parts)

    def call(self, inputs):
        return self.function(inputs)


def to_numpy(structure):
    return keras.tree.map_structure(
        lambda x: None if x is None else ops.convert_to_numpy(x), structure
    )


def to_tensors(structure):
    return keras.tree.map_structure(ops.convert_to_tensor, structure)


def randn(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_close(actual, expected, tolerance=1e-5, *, dtype=None, equal_nan=False):
    """Assert the same nesting, shapes, dtypes and values. Integers and booleans must be equal.

    Args:
        expected: Arrays or tensors. A Python number, or a list of them in place of one array, has
            no width: a bool stands for bool, a float for any float, and an int for any number.
        dtype: What every array of `actual` must be, where `expected` is an oracle in another dtype.
        equal_nan: Whether a NaN matches a NaN.
    """
    if keras.tree.is_nested(actual):
        keras.tree.assert_same_structure(actual, expected)
        pairs = zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True)
    else:
        pairs = [(actual, expected)]
    for found, wanted in pairs:
        if found is None or wanted is None:
            assert found is wanted
            continue
        a, b = _array(found), _array(wanted)
        assert a.shape == b.shape, f"the shape is {a.shape}, not {b.shape}"
        if dtype is None and (_is_literal(found) or _is_literal(wanted)):
            literal, other = (b, a) if _is_literal(wanted) else (a, b)
            fits = _kind(other) in {"b": "b", "i": "if", "f": "f"}[_kind(literal)]
        else:
            fits = a.dtype.name == (dtype or b.dtype.name)
        assert fits, f"the dtype is {a.dtype}, not {dtype or b.dtype}"
        if "f" in (_kind(a), _kind(b)):
            a, b = (x.astype(complex if x.dtype.kind == "c" else float) for x in (a, b))
            np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=equal_nan)
        else:
            np.testing.assert_array_equal(a, b)


def _is_literal(x):
    return all(type(leaf) in (bool, int, float) for leaf in keras.tree.flatten(x))


def _array(x):
    if _is_literal(x) or isinstance(x, np.ndarray | np.generic):
        return np.asarray(x)
    assert not keras.tree.is_nested(x), "one array was found, and several were expected"
    return np.asarray(ops.convert_to_numpy(x))


def _kind(array):
    """Boolean, integer or float. NumPy gives bfloat16 no kind of its own."""
    return {"b": "b", "i": "i", "u": "i"}.get(array.dtype.kind, "f")


def counter():
    return keras.Variable(0, dtype="int32", trainable=False)


def never():
    raise AssertionError("the untaken branch ran")


def _open_inputs(example):
    """Inputs whose batch size is unknown."""
    return keras.tree.map_structure(
        lambda x: keras.Input(batch_shape=(None, *x.shape[1:])[: x.ndim], dtype=x.dtype.name),
        example,
    )


def _runner(wrap, functional=False):
    def make(layer, **kwargs):
        compiled = None

        def run(inputs):
            nonlocal compiled
            if compiled is None:
                symbolic = _open_inputs(inputs)
                if functional:
                    compiled = wrap(keras.Model(symbolic, layer(symbolic)), kwargs)
                else:
                    if not layer.built:
                        layer(
                            keras.tree.map_structure(
                                lambda x: keras.KerasTensor(x.shape, x.dtype.name), inputs
                            )
                        )
                    compiled = wrap(layer, kwargs)
            return to_numpy(compiled(to_tensors(inputs)))

        return run

    return make


def _eager(layer, kwargs):
    return lambda inputs: layer(inputs, **kwargs)


def _stateful(compile_function):
    return lambda layer, kwargs: compile_function(_eager(layer, kwargs))


def _stateless(compile_function):
    def wrap(layer, kwargs):
        step = compile_function(lambda *args: layer.stateless_call(*args, **kwargs))
        groups = (layer.trainable_variables, layer.non_trainable_variables)

        def run(inputs):
            outputs, updated = step(*([v.value for v in group] for group in groups), inputs)
            to_numpy(outputs)  # On a GPU, a failed step raises only once its result is read.
            for variable, value in zip(groups[1], updated, strict=True):
                variable.assign(value)
            return outputs

        return run

    return wrap


def _tf_function(jit_compile=False):
    return lambda f: tf.function(f, jit_compile=jit_compile, autograph=False)


def _xla_with_open_sizes(function):
    """As Keras traces a step once it has seen sizes change: all but the last are unknown."""
    compiled = _tf_function(jit_compile=True)(function)

    def open_spec(x):
        return tf.TensorSpec([None] * (x.ndim - 1) + list(x.shape[-1:]), x.dtype)

    return lambda x: compiled.get_concrete_function(keras.tree.map_structure(open_spec, x))(x)


_WRAPS = {"eager": _eager}
if BACKEND == "tensorflow":
    _WRAPS["graph"] = _best = _stateful(_tf_function())
    _WRAPS["xla"] = _stateful(_tf_function(jit_compile=True))
    _WRAPS["xla_open_sizes"] = _stateful(_xla_with_open_sizes)
    _WRAPS["stateless"] = _stateless(_tf_function())
elif BACKEND == "jax":
    _WRAPS["xla"] = _best = _stateless(jax.jit)
else:
    _WRAPS["stateless"] = _stateless(lambda f: f)
    _best = _eager

MODES = {name: _runner(wrap) for name, wrap in _WRAPS.items()}
MODES["functional"] = _runner(_best, functional=True)


def slow_modes(*names, fixture="mode"):
    """Mark a test as slow in the named modes, each written as "backend:mode"."""
    modes = [name for name in MODES if fixture == "mode" or name != "eager"]
    marks = {name: [pytest.mark.slow] * (f"{BACKEND}:{name}" in names) for name in modes}
    cases = [pytest.param(name, marks=marks[name]) for name in modes]
    return pytest.mark.parametrize(fixture, cases, indirect=True)


def staged(function):
    """Give a function of tensors as its backend compiles it with XLA. On torch it stays eager."""
    if BACKEND == "tensorflow":
        return _tf_function(jit_compile=True)(function)
    return jax.jit(function) if BACKEND == "jax" else function


def fails_loudly(run, message):
    """Whether `run` raises `message`, or gives only NaN, as a runtime that cannot raise does."""
    try:
        return bool(np.isnan(to_numpy(run())).all())
    except Exception as error:
        return message in str(error)


def gradients(function, *arrays, compiled=False):
    """The gradient of `sum(function(*arrays))` for each array, with zeros in place of None."""
    tensors = [x if ops.is_tensor(x) else ops.convert_to_tensor(x) for x in arrays]
    if BACKEND == "jax":
        grad = jax.grad(lambda xs: ops.sum(function(*xs)))
        grads = (jax.jit(grad) if compiled else grad)(tensors)
    elif BACKEND == "tensorflow":

        def grad(xs):
            with tf.GradientTape() as tape:
                tape.watch(xs)
                total = ops.sum(function(*xs))
            return [tf.convert_to_tensor(g) for g in tape.gradient(total, xs, None, "zero")]

        grads = (_tf_function(True)(grad) if compiled else grad)(tensors)
    else:
        tensors = [x.detach().clone().requires_grad_() for x in tensors]
        grads = torch.autograd.grad(function(*tensors).sum(), tensors, materialize_grads=True)
    return to_numpy(list(grads))


def assert_trains_as_eagerly(apply, sizes=((2, 5), (3, 6), (1, 9), (3, 6), (2, 5)), tolerance=2e-4):
    """Train `apply(x)` compiled and eagerly, on batches of these sizes and lengths, and compare."""

    def train(**options):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((None, 3))
        model = keras.Model(inputs, apply(keras.layers.Dense(3)(inputs)))
        model.compile(keras.optimizers.SGD(0.05), lambda _, y: ops.mean(ops.sin(y)), **options)
        batches = [randn(*size, 3, seed=seed) for seed, size in enumerate(sizes)]
        losses = [np.float32(model.train_on_batch(x, x)) for x in batches]
        return losses, model.get_weights(), [model.predict_on_batch(x) for x in batches[:3]]

    compiled = train(jit_compile=BACKEND != "torch")
    assert_close(compiled, train(jit_compile=False, run_eagerly=True), tolerance)


needs_computed_slices = pytest.mark.skipif(
    BACKEND == "torch" and KERAS < (3, 13), reason="its `slice` reads each position as an int"
)


# For a child process: this checkout, and wherever the caller's packages are.
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def is_older(package, release):
    return Version(importlib.metadata.version(package)) < Version(release)


def run_python(*arguments, backend=BACKEND, cwd=None, **variables):
    """Run a fresh interpreter that imports this checkout."""
    environment = {**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": PYTHONPATH, **variables}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


@keras.saving.register_keras_serializable(package="tests")
class SelfAttention(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = keras.layers.MultiHeadAttention(1, 4)
        self.supports_masking = True

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x)


class HideZeros(keras.Layer):
    """Returns its very input, so Keras puts the mask on the caller's tensor."""

    def call(self, x):
        return x

    def compute_mask(self, x, mask=None):
        return ops.any(x != 0, -1)
