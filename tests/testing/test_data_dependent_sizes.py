"""A size that depends on values is named with its line and its cure, wherever it cannot compile."""

import inspect

import keras
import pytest
from keras import ops

import kerasutils as ku
from kerasutils.testing import layer_report
from tests.helpers import BACKEND, randn

X = randn(4, 5, 3)


def by_mask(x, counts):
    return x + ops.sum(x[x > 0])


def by_slice(x, counts):
    return x + ops.sum(x[:, : counts[0]])


def by_nonzero(x, counts):
    return x + ops.cast(ops.sum(ops.nonzero(x > 0)[0]), x.dtype)


def by_repeat(x, counts):
    return x + ops.sum(ops.repeat(x, counts, axis=1))


def layer_of(function):
    class Sized(keras.Layer):
        def call(self, x):
            return function(x, ops.cast(x[0, :, 0] > 0, "int32") + 1)

        def compute_output_shape(self, shape):
            return shape

    return Sized


def assert_names_line_and_cure(message, function):
    line = inspect.getsource(function).splitlines()[1].strip()
    assert all(words in message for words in (line, "compress", "repeat_each")), message


@pytest.mark.backends("jax", "tensorflow")
@pytest.mark.parametrize("function", [by_mask, by_slice, by_nonzero, by_repeat])
def test_the_checker_names_the_line_and_the_cure(function):
    if BACKEND == "tensorflow" and function in (by_mask, by_nonzero):
        pytest.skip("XLA compiles it on TensorFlow")
    (failure,) = layer_report(layer_of(function), X, checks=["compiled", "training"]).failures
    assert_names_line_and_cure(failure.message, function)


@pytest.mark.backends("jax")
@pytest.mark.slow_on("jax")
@pytest.mark.parametrize("function", [by_mask, by_slice, by_nonzero, by_repeat])
def test_an_export_names_the_line_and_the_cure(function, tmp_path):
    with pytest.raises(ValueError, match="could not be converted") as caught:
        ku.export_model(layer_of(function)(), tmp_path / "model.onnx", X, format="onnx")
    assert_names_line_and_cure(str(caught.value), function)
