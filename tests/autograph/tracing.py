"""The cheapest way to have a backend trace a function, with no layer around it."""

import itertools
import linecache

import keras
import numpy as np
from keras import ops

from tests.helpers import BACKEND, to_numpy, to_tensors

_PROGRAMS = itertools.count()


def function_from(source, names=()):
    """Give the function `program` of some source, which can be read back as a file's can."""
    file = f"<program {next(_PROGRAMS)}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), names := {**dict(names), "__name__": "programs"})
    return names["program"]


def traced(function):
    """torch traces nothing in training, so there it is mapped over a batch of one."""
    if BACKEND == "jax":
        import jax

        run = jax.jit(function)
    elif BACKEND == "tensorflow":
        import tensorflow as tf

        run = tf.function(function, autograph=False)
    else:
        import torch

        def run(*xs):
            rows = torch.vmap(lambda *xs: to_tensors(function(*xs)))(*(x[None] for x in xs))
            return keras.tree.map_structure(lambda x: x[0], rows)

    return lambda *xs: to_numpy(run(*map(ops.convert_to_tensor, xs)))


def eager(function):
    return lambda *xs: to_numpy(function(*map(ops.convert_to_tensor, xs)))


def assert_same_numbers(actual, expected):
    """Compare with what NumPy gives, whose dtypes are wider."""
    actual, expected = keras.tree.flatten(actual), keras.tree.flatten(expected)
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(np.float64(a), np.float64(b), 1e-4, 1e-4, equal_nan=False)


def assert_fails(run, message):
    """It raises `message`, or gives only NaN where the runtime cannot raise."""
    try:
        result = run()
    except Exception as error:
        text = str(error)
    else:
        text = message if np.isnan(result).all() else f"It gave {result}."
    assert message in text
