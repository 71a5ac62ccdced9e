"""Patterns, windows on images and sizes read with `dim_size` stay dynamic in every export."""

import keras
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.export.runtimes import every_format
from tests.helpers import Fn, assert_close, randn
from tests.layers.test_windowed import WindowMean
from tests.utils.test_masked_shapes import with_dim_size


def images(*layers):
    return keras.Sequential([keras.Input((None, None, 3)), *layers])


@every_format
def test_shifted_windows_and_a_pattern_on_images(export):
    def patches(x):
        return ku.rearrange(
            ku.pad_to_multiple(x, (1, 2), 2), "b (h p) (w q) c -> b (h w) (p q c)", p=2, q=2
        )

    model = images(ku.layers.Windowed(WindowMean(), (3, 4), shift=1), Fn(patches))
    assert_close(export(model, randn(2, 5, 6, 3))(randn(1, 31, 2, 3)), model(randn(1, 31, 2, 3)))


def test_axes_merge_after_pooling(export):
    model = images(L.MaxPooling2D(2), Fn(lambda x: ku.merge_dims(x, 1, 2)), L.Dense(2))
    options = {"dynamic_axes": {1: "h", 2: "w"}, "sizes": dict.fromkeys("hw", range(4, 99))}
    serve = export(model, randn(2, 8, 6, 3), **options)
    assert_close(serve(randn(1, 13, 9, 3)), model(randn(1, 13, 9, 3)))


def test_dim_size_as_a_size(export):
    model = Fn(lambda x: with_dim_size(x)[0] + keras.ops.sum(with_dim_size(x)[1]))
    assert_close(
        export(model, randn(2, 6, 4), dynamic_axes=[1])(randn(3, 5, 4)), model(randn(3, 5, 4)), 1e-4
    )


def test_a_mask_is_padded_and_split(export):
    def windows(x):
        return ku.merge_dims(ku.split_dim(ku.pad_to_multiple(x, 1, 4), 1, (-1, 4)), 1, 2)

    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, L.GlobalAveragePooling1D()(windows(L.Masking()(inputs))))
    assert_close(export(model, randn(2, 6, 3))(randn(1, 9, 3)), randn(1, 9, 3).mean(1))


def test_a_division_of_sizes_rounds_down(export):
    def first_half(x):
        return ops.take(x, ops.arange(-(-ku.shape_list(x)[0] // 2)), axis=0)

    serve = export(Fn(first_half), randn(6, 2))
    for rows, kept in ((1, 1), (4, 2), (7, 4)):
        x = randn(rows, 2)
        assert_close(serve(x), x[:kept])


def test_slices_of_a_dynamic_axis_keep_what_numpy_keeps(export, format):
    def slices(x):
        return [x[:, 2:], x[:, -3:], x[:, :-2], x[:, 2:, 0], x[1:, 2:5], x[:, None, 2:, 1:]]

    serve = export(Fn(slices), randn(2, 6, 3), dynamic_axes={0: "rows", 1: "length"})
    for x in (randn(3, length, 3) for length in (1, 2, 3, 4, 9)):
        served = serve(x, outputs=slice(None)) if format == "onnx" else serve(x)
        assert_close(keras.tree.flatten(served), slices(x))
