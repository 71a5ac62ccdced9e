"""Patterns, windows on images and sizes read with `dim_size` stay dynamic in every export."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.export.runtimes import ALL_FORMATS, NATIVE, every_format_onnx_first, onnx_first
from tests.helpers import Fn, assert_close, needs_computed_slices, randn
from tests.layers.test_windowed import WindowMean
from tests.shapes.test_apply_op import CALLS, model_of, plain_calls
from tests.shapes.test_masked_shapes import with_dim_size


def in_formats(names, slow):
    """ONNX is always quick: it starts from the same trace as the others, and is checked sooner."""
    formats = [name if name == "onnx" else pytest.param(name, marks=slow) for name in names]
    return pytest.mark.parametrize("format", formats)


every_format = in_formats(ALL_FORMATS, pytest.mark.slow_on("jax", "torch"))
both_formats = in_formats([NATIVE, "onnx"], pytest.mark.slow)


def images(*layers):
    return keras.Sequential([keras.Input((None, None, 3)), *layers])


@every_format_onnx_first
@pytest.mark.slow_on("jax", "torch")
def test_shifted_windows_and_a_pattern_on_images(export):
    def patches(x):
        return ku.rearrange(
            ku.pad_to_multiple(x, (1, 2), 2), "b (h p) (w q) c -> b (h w) (p q c)", p=2, q=2
        )

    model = images(ku.layers.Windowed(WindowMean(), (3, 4), shift=1), Fn(patches))
    assert_close(export(model, randn(2, 5, 6, 3))(randn(1, 31, 2, 3)), model(randn(1, 31, 2, 3)))


@both_formats
@pytest.mark.slow_on("torch")
def test_sizes_that_derive_from_pooled_ones_need_no_declaring(export):
    x = keras.Input((None, None, 3))
    pooled = L.MaxPooling2D(2)(x)
    batch, height, width = (ku.dim_size(pooled, axis) for axis in range(3))
    tokens = ku.merge_dims(pooled, 1, 2) + L.Reshape((-1, 3))(pooled)
    tokens += ku.apply_op(ops.reshape, pooled, (batch, height * width, 3))
    _, tokens = ku.unpack(*ku.pack([x, tokens], "b * c"), "b * c")
    model = keras.Model(x, pooled + ku.rearrange(tokens, "b (h w) c -> b h w c", h=height))
    serve = export(model, randn(2, 8, 6, 3))
    for image in (randn(1, 13, 9, 3), randn(3, 2, 3, 3)):
        assert_close(serve(image), 4 * L.MaxPooling2D(2)(image))


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["reshape", "tile", "arange", "slice"], id="some"),
        pytest.param(list(CALLS), id="all", marks=pytest.mark.slow),
    ],
)
@both_formats
@needs_computed_slices
def test_ops_with_run_time_sizes(export, format, names):
    calls = model_of(names)
    model = keras.Model(calls.input, [calls.output[name] for name in names])
    serve = export(model, randn(2, 5, 6))
    for x in (randn(3, 8, 6), randn(1, 3, 6)):
        served = serve(x, outputs=slice(None)) if format == "onnx" else serve(x)
        assert_close(list(served), list(plain_calls(x, names).values()))


def pooled_by_lengths(inputs):
    x, lengths = inputs
    x = ku.with_mask(x, ku.sequence_mask(lengths, ku.dim_size(x, 1)))
    x, _ = ku.pack([ku.repeat(x, "b t d -> b (t 2) d"), x], "b * d")
    return sum(ku.reduce(x, "b t d -> b d", reduction) for reduction in ("mean", "max", "min"))


@every_format_onnx_first
@pytest.mark.slow_on("torch")
@pytest.mark.parametrize(
    "wrap", [lambda f: f, pytest.param(Fn, marks=pytest.mark.slow)], ids=["operations", "layer"]
)
def test_masked_pooling_ignores_padding_that_is_not_finite(export, wrap):
    inputs = [keras.Input((None, 1)), keras.Input((), dtype="int32")]
    model = keras.Model(inputs, wrap(pooled_by_lengths)(inputs))
    serve = export(model, [randn(2, 4, 1), np.int32([3, 1])])
    x = np.float32([[1, 3, np.nan], [np.inf, 0, 0], [2, 2, 5]])[..., None]
    assert_close(serve([x, np.int32([2, 0, 3])]), [[6.0], [0.0], [10.0]])


@onnx_first
def test_a_size_that_does_not_fit_fails_when_served(export):
    inputs = [keras.Input((None,)), keras.Input((None,))]
    model = keras.Model(inputs, ku.crop_like(inputs[0], 1, inputs[1]))
    serve = export(model, [randn(2, 6), randn(2, 3)])
    assert_close(serve([randn(1, 4), randn(1, 2)]), randn(1, 4)[:, :2])
    with pytest.raises(
        Exception, match=r"(?i)shorter|out of (data )?bounds|out of range|Expected size|guard"
    ):
        serve([randn(1, 2), randn(1, 4)])


@both_formats
@pytest.mark.slow_on("jax")
def test_dim_size_as_a_size(export):
    model = Fn(lambda x: with_dim_size(x)[0] + keras.ops.sum(with_dim_size(x)[1]))
    assert_close(
        export(model, randn(2, 6, 4), dynamic_axes=[1])(randn(3, 5, 4)), model(randn(3, 5, 4)), 1e-4
    )


@both_formats
@pytest.mark.slow_on("jax", "torch")
def test_a_mask_is_padded_and_split(export):
    def windows(x):
        return ku.merge_dims(ku.split_dim(ku.pad_to_multiple(x, 1, 4), 1, (-1, 4)), 1, 2)

    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, L.GlobalAveragePooling1D()(windows(L.Masking()(inputs))))
    assert_close(export(model, randn(2, 6, 3))(randn(1, 9, 3)), randn(1, 9, 3).mean(1))


@both_formats
def test_a_division_of_sizes_rounds_down(export):
    def first_half(x):
        return ops.take(x, ops.arange(-(-ku.shape_list(x)[0] // 2)), axis=0)

    serve = export(Fn(first_half), randn(6, 2))
    for rows, kept in ((1, 1), (4, 2), (7, 4)):
        x = randn(rows, 2)
        assert_close(serve(x), x[:kept])


@both_formats
def test_slices_of_a_dynamic_axis_keep_what_numpy_keeps(export, format):
    def slices(x):
        return [x[:, 2:], x[:, -3:], x[:, :-2], x[:, 2:, 0], x[1:, 2:5], x[:, None, 2:, 1:]]

    serve = export(Fn(slices), randn(2, 6, 3), dynamic_axes={0: "rows", 1: "length"})
    for x in (randn(3, length, 3) for length in (1, 2, 3, 4, 9)):
        served = serve(x, outputs=slice(None)) if format == "onnx" else serve(x)
        assert_close(keras.tree.flatten(served), slices(x))
