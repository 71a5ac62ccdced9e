"""Each row of "What the converters cannot do" in docs/exporting.md. A pass means that it can go."""

import keras
import pytest
from keras import layers as L
from keras import ops

from tests.export.runtimes import NATIVE
from tests.helpers import BACKEND, Fn, assert_close, randn


def sequences(*layers, length=None):
    return keras.Sequential([keras.Input((length, 3)), *layers])


def loudest(x):
    return ops.argmax(x[0, :, 0])


LIMITS = {
    "slice": (
        lambda: sequences(Fn(lambda x: ops.slice(x, (0, loudest(x), 0), (ops.shape(x)[0], 1, 3)))),
        {("torch", "torch"), ("torch", "onnx")},
    ),
    "masked RNN": (lambda: sequences(L.Masking(), L.GRU(2), length=4), {("torch", "torch")}),
    "RNN length": (lambda: sequences(L.GRU(2)), {("torch", "torch"), ("torch", "onnx")}),
    "MaxPooling1D": (lambda: sequences(L.MaxPooling1D()), {("torch", "torch")}),
    "remainder": (lambda: sequences(Fn(lambda x: x % 3)), {("jax", "onnx")}),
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


REMEDIES = {
    ("torch", "onnx", "slice"): (lambda: sequences(Fn(lambda x: ops.take(x, loudest(x), 1))), {}),
    ("torch", "onnx", "masked RNN"): (LIMITS["masked RNN"][0], {}),
    ("torch", "onnx", "MaxPooling1D"): (LIMITS["MaxPooling1D"][0], {}),
    ("jax", "onnx", "RNN length"): (LIMITS["RNN length"][0], {}),
    ("tensorflow", "onnx", "RNN length"): (LIMITS["RNN length"][0], {}),
    ("jax", "onnx", "remainder"): (lambda: sequences(Fn(lambda x: x - ops.floor(x / 3) * 3)), {}),
    **{
        ("jax", format, "guarded maximum"): (
            LIMITS["guarded maximum"][0],
            {"dynamic_axes": {1: "length"}, "sizes": {"length": range(3, 99)}},
        )
        for format in ("tf_saved_model", "onnx")
    },
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
@pytest.mark.parametrize(("format", "name"), [key[1:] for key in REMEDIES if key[0] == BACKEND])
def test_the_way_around_a_limit_works(export, format, name):
    build, options = REMEDIES[BACKEND, format, name]
    model, x = build(), randn(3, 4, 3)
    assert_close(export(model, randn(2, 4, 3), **options)(x), model(x), 1e-4)
