"""Stock ops and layers that Keras or a converter cannot take at an unknown size."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._compat.keras_internals import backend_ops
from kerasutils._compat.patching import is_anything_patched
from kerasutils._probing.advice import cause_of
from tests.export.converting import convert, operators
from tests.export.runtimes import formats, only_onnx, quick_on
from tests.helpers import KERAS, Fn, assert_close, randn, to_numpy, to_tensors

has_adaptive_pooling = pytest.mark.skipif(KERAS < (3, 13), reason="Keras has it from 3.13 on")


def test_keras_reaches_its_backend_through_the_modules_that_we_patch(monkeypatch):
    monkeypatch.setattr(backend_ops("nn"), "softplus", lambda x: "patched")
    assert ops.softplus(to_tensors(randn(2))) == "patched"


def pooled(x, counts, axes, reduce):
    for axis, count in zip(axes, counts, strict=True):
        size = x.shape[axis]
        windows = (range(i * size // count, -(-(i + 1) * size // count)) for i in range(count))
        x = np.stack([reduce(x.take(window, axis), axis) for window in windows], axis)
    return x


@has_adaptive_pooling
@pytest.mark.parametrize(
    ("name", "reduce", "data_format", "axes"),
    [("average", np.mean, "channels_last", (1, 2)), ("max", np.max, "channels_first", (2, 3))],
)
def test_adaptive_pooling_serves_every_size(name, reduce, data_format, axes, tmp_path):
    pool = getattr(ops, f"adaptive_{name}_pool")
    model = Fn(lambda x: pool(x, (3, 2), data_format))
    serve = convert(model, randn(2, 7, 7, 5), tmp_path, axes=(0, *axes))
    for sizes in ((1, 1), (2, 9), (3, 2), (11, 4), (13, 7)):
        shape = np.array([3, 7, 7, 5])
        shape[list(axes)] = sizes
        assert_close(serve(x := randn(*shape)), pooled(x, (3, 2), axes, reduce), 1e-5)
    assert not is_anything_patched()


@has_adaptive_pooling
@quick_on("tensorflow")
@formats("onnx", "tf_saved_model", "torch", slow=["tf_saved_model", "torch"])
def test_an_adaptive_pooling_layer_is_approved(export):
    model = keras.Sequential([keras.Input((None, 2)), L.AdaptiveMaxPooling1D(3)])
    x = randn(1, 11, 2)
    assert_close(export(model, randn(2, 7, 2))(x), pooled(x, [3], [1], np.max))


@pytest.mark.parametrize(
    "options",
    [
        {"sequence_length": 8, "fft_length": 8},
        pytest.param(
            {"sequence_length": 5, "fft_length": 9, "window": "hamming"},
            marks=quick_on("tensorflow"),
        ),
        pytest.param(
            {"sequence_length": 6, "fft_length": 8, "window": None}, marks=quick_on("torch")
        ),
        pytest.param(
            {"sequence_length": 4, "fft_length": 600, "window": randn(4), "center": False},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["hann", "an odd window", "no window", "a long transform"],
)
def test_a_spectrogram_serves_every_length(options, tmp_path):
    model = Fn(lambda x: ops.stack(ops.stft(x, sequence_stride=3, **options), -1))
    serve = convert(model, randn(2, 2 * options["fft_length"]), tmp_path)
    for extra in (0, 1, 17):
        x = randn(3, options["fft_length"] + extra)
        assert_close(serve(x), to_numpy(model(x)), 1e-3)


@pytest.mark.parametrize("fft_length", [None, pytest.param(8, marks=pytest.mark.slow)])
def test_a_fourier_transform_serves_every_length(fft_length, tmp_path):
    serve = convert(Fn(lambda x: ops.stack(ops.rfft(x, fft_length), -1)), randn(2, 6), tmp_path)
    for length in (2, 7, 16):
        spectrum = np.fft.rfft(x := randn(3, length), fft_length)
        assert_close(serve(x), np.stack([spectrum.real, spectrum.imag], -1), 1e-4)


@only_onnx
@quick_on("tensorflow")
# Under four tokens there is nothing to attend to, and the file from torch raises.
@pytest.mark.filterwarnings("ignore:The exported model raises an error .* size 1:UserWarning")
def test_attention_over_the_top_quarter_of_the_tokens(export):
    def attend(x):
        best = ops.top_k(x[:, :, 0], ku.dim_size(x, 1) // 4)[1]
        return attention(x, ops.take_along_axis(x, best[:, :, None], 1))

    attention = L.MultiHeadAttention(2, 2)
    model = Fn(attend, attention)
    serve = export(model, randn(2, 9, 4), dynamic_axes=[1])
    for length in (4, 7, 33):
        assert_close(serve(x := randn(3, length, 4)), to_numpy(model(x)), 1e-4)


@quick_on("jax")
def test_only_a_gelu_inside_an_mlp_needs_no_accurate_tail(tmp_path):
    def gelu(x):
        return 0.5 * x * ops.erfc(-x * 0.5**0.5)

    def mlp(x):
        return ops.matmul(gelu(x), randn(3, 2))

    for function, has_erf in ((mlp, True), (gelu, False)):
        serve, x = convert(Fn(function), randn(2, 3), tmp_path, [0]), randn(9, 3) * 3
        assert ("Erf" in operators(serve.path)) == has_erf
        assert_close(serve(x), to_numpy(function(to_tensors(x))), 1e-5)


@pytest.mark.backends("tensorflow", "jax")
@pytest.mark.parametrize("format", ["litert"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.argmax(x, -1),
        pytest.param(lambda x: x[:, :, 0], marks=pytest.mark.slow),
        pytest.param(lambda x: ops.log_sigmoid(x * 200), marks=quick_on("tensorflow")),
    ],
    ids=["argmax", "a column", "log_sigmoid"],
)
def test_litert_takes_ordinary_models(export, function):
    serve, x = export(Fn(function), randn(2, 4, 3), dynamic_axes=[1]), randn(3, 5, 3).round()
    assert_close(serve(x), to_numpy(function(to_tensors(x))), 1e-4)


@has_adaptive_pooling
@pytest.mark.backends("tensorflow")
def test_adaptive_pooling_that_cannot_be_traced_gets_advice(tf):
    with pytest.raises(ValueError, match="statically known") as caught:
        tf.function(
            L.AdaptiveMaxPooling1D(2), [tf.TensorSpec([1, None, 1])]
        ).get_concrete_function()
    assert "dim_size" in cause_of(caught.value).fix
