"""Each row of "What the converters cannot do" in docs/exporting.md. A pass means that it can go."""

import keras
import pytest
from keras import layers as L
from keras import ops

from tests.export.runtimes import NATIVE
from tests.helpers import BACKEND, Fn, assert_close, randn


def sequences(*layers, length=None):
    return keras.Sequential([keras.Input((length, 3)), *layers])


def called_twice():
    import tensorflow as tf

    flip = tf.function(lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x))
    return sequences(Fn(lambda x: flip(flip(x) - 1)))


LIMITS = {
    "masked RNN": (lambda: sequences(L.Masking(), L.GRU(2), length=4), {("torch", "torch")}),
    "RNN length": (lambda: sequences(L.GRU(2)), {("torch", "torch"), ("torch", "onnx")}),
    "MaxPooling1D": (lambda: sequences(L.MaxPooling1D()), {("torch", "torch")}),
    "log1p": (lambda: sequences(Fn(lambda x: ops.log1p(x * x))), {("tensorflow", "onnx")}),
    "called twice": (called_twice, {("tensorflow", "onnx")}),
    "remainder": (lambda: sequences(Fn(lambda x: ops.cast(x * 9, "int32") % 3)), {("jax", "onnx")}),
    "guarded maximum": (
        lambda: sequences(L.Conv1D(3, 3), L.GlobalMaxPooling1D()),
        {("jax", "tf_saved_model"), ("jax", "onnx")},
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
@pytest.mark.xfail(raises=ValueError, reason="listed in docs/exporting.md")
@pytest.mark.parametrize(
    ("name", "format"),
    [
        (name, format)
        for name, (_, pairs) in LIMITS.items()
        for format in (NATIVE, "onnx")
        if (BACKEND, format) in pairs
    ],
)
def test_a_converter_has_overcome_its_limit(export, name):
    model = LIMITS[name][0]()
    assert_close(export(model, randn(2, 4, 3))(randn(3, 4, 3)), model(randn(3, 4, 3)), 1e-4)
