import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import kerasutils as ku
from tests.helpers import BACKEND, Fn, assert_close, gradients, randn, to_numpy


@st.composite
def array_and_axis(draw):
    shape = draw(st.lists(st.integers(0, 4), min_size=1, max_size=4))
    return randn(*shape), draw(st.integers(-len(shape), len(shape) - 1))


@given(array_and_axis(), st.integers(1, 5), st.sampled_from([0, -1.5, np.float32(2)]))
@pytest.mark.slow_on("jax")
def test_padding_and_cropping_match_numpy(case, multiple, value):
    x, axis = case
    widths = np.zeros((x.ndim, 2), int)
    widths[axis, 1] = -x.shape[axis] % multiple
    padded = ku.pad_to_multiple(x, axis, multiple, value)
    assert_close(padded, np.pad(x, widths, constant_values=value))
    assert_close(ku.crop_like(padded, axis, x), x)


@given(array_and_axis(), st.data())
@pytest.mark.slow_on("jax")
def test_merging_and_splitting_match_numpy(case, data):
    x, axis = case
    start = axis % x.ndim
    end = data.draw(st.integers(start, x.ndim - 1))
    sizes = list(x.shape[start : end + 1])
    merged = ku.merge_dims(x, axis, end - x.ndim)
    assert_close(merged, x.reshape(*x.shape[:start], np.prod(sizes), *x.shape[end + 1 :]))
    if 0 not in sizes[1:] and data.draw(st.booleans()):
        sizes[0] = -1
    assert_close(ku.split_dim(merged, start, sizes), x)
    assert ku.shape_list(x) == list(x.shape)
    assert ku.dim_size(x, axis) == x.shape[axis]


@pytest.mark.parametrize(
    ("dtype", "value"), [("bool", True), ("int32", 2**24 + 1), ("bfloat16", 2)]
)
def test_padding_keeps_dtype_and_value(dtype, value):
    padded = ku.pad_to_multiple(ops.zeros((1,), dtype), 0, 2, value)
    assert keras.backend.standardize_dtype(padded.dtype) == dtype
    assert to_numpy(padded).tolist() == [0, value]


def window_sums(x):
    """Add to each position the sum of its window of 4."""
    windows = ku.split_dim(ku.pad_to_multiple(x, 1, 4), 1, (-1, 4))
    return ku.crop_like(ku.merge_dims(windows + ops.sum(windows, 2, keepdims=True), 1, 2), 1, x)


def numpy_window_sums(x):
    pieces = np.split(x, range(4, x.shape[1], 4), axis=1)
    return np.concatenate([piece + piece.sum(1, keepdims=True) for piece in pieces], axis=1)


def test_the_helpers_in_a_layer(mode):
    assert_close(mode(Fn(window_sums))(randn(2, 6, 3)), numpy_window_sums(randn(2, 6, 3)))


@pytest.mark.parametrize("wrap", [lambda f: f, Fn], ids=["operations", "layer"])
def test_a_model_takes_any_length_and_an_empty_batch(wrap, jit):
    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, wrap(window_sums)(inputs))
    model.compile(jit_compile=jit)
    assert model.output.shape == (None, None, 3)
    for x in (randn(2, 1, 3), randn(1, 8, 3), randn(0, 5, 3)):
        assert_close(model.predict_on_batch(x), numpy_window_sums(x))


def test_the_operations_save_and_load(tmp_path):
    inputs = keras.Input((None, 3))
    outputs = [
        window_sums(inputs),
        ku.dim_size(inputs, 1),
        ku.pad_to_multiple(inputs, 1, 4, -np.inf),
    ]
    keras.Model(inputs, outputs).save(tmp_path / "m.keras")
    x = randn(2, 7, 3)
    sums, size, padded = keras.saving.load_model(tmp_path / "m.keras").predict_on_batch(x)
    assert_close(sums, numpy_window_sums(x))
    assert (size, padded[0, 7, 0]) == (7, -np.inf)


@pytest.mark.parametrize("wrap", [lambda f: f, Fn], ids=["operations", "layer"])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: ku.pad_to_multiple(x, 1, 128), (None, None, 6)),
        (lambda x: ku.pad_to_multiple(x, -1, 4), (None, None, 8)),
        (lambda x: ku.split_dim(x, 1, (-1, 2)), (None, None, 2, 6)),
        (lambda x: ku.split_dim(x, 1, (3, 2)), (None, 3, 2, 6)),
        (lambda x: ku.split_dim(x, -1, np.array([-1, 2])), (None, None, 3, 2)),
        (lambda x: ku.merge_dims(x, 1, 2), (None, None)),
        (lambda x: ku.crop_like(x, 1, np.zeros((1, 100))), (None, 100, 6)),
    ],
)
def test_static_sizes_stay_static_and_unknown_ones_none(wrap, function, shape):
    assert wrap(function)(keras.Input((None, 6))).shape == shape


@pytest.mark.filterwarnings("ignore:.build... was called on layer")  # Of the unbuilt branch.
def test_a_size_predicate_builds_both_branches_unless_the_size_is_fixed():
    def weights(length):
        a, b = keras.layers.Dense(2), keras.layers.Dense(2)
        layer = Fn(lambda x: ku.smart_cond(ku.dim_size(x, 1) > 4, lambda: a(x), lambda: b(x)), a, b)
        layer(keras.Input((length, 3)))
        return len(layer.weights)

    assert (weights(None), weights(128)) == (4, 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_flow(compiled):
    (got,) = gradients(window_sums, randn(1, 6, 1), compiled=compiled)
    assert got.ravel().tolist() == [5, 5, 5, 5, 3, 3]


@pytest.mark.parametrize("make", [np.ones, keras.KerasTensor], ids=["array", "symbolic"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ku.split_dim(x, 1, (4, -1)), ValueError, r"of size 6, into \(4, -1\)"),
        (lambda x: ku.split_dim(x, 1, (2, 2)), ValueError, r"of size 6, into \(2, 2\)"),
        (lambda x: ku.split_dim(x, 1, (-1, -1)), ValueError, "at most one -1"),
        (lambda x: ku.split_dim(x, 1, (-1, 0)), ValueError, "could be anything"),
        (lambda x: ku.split_dim(x, 1, (-2, -3)), ValueError, "at least -1"),
        (lambda x: ku.split_dim(x, 1, 2), TypeError, "list or tuple"),
        (lambda x: ku.split_dim(x, 1, (2.0, 3)), TypeError, "must be an int"),
        (lambda x: ku.merge_dims(x, -1, 0), ValueError, "must not come after"),
        (lambda x: ku.dim_size(x, 2), ValueError, "out of range for a tensor of rank 2"),
        (lambda x: ku.pad_to_multiple(x, 1, 0), ValueError, "at least 1"),
        (lambda x: ku.pad_to_multiple(x, 1, 4, "0"), TypeError, "must be a number"),
        (lambda x: ku.crop_like(x, 1, np.ones((1, 7))), ValueError, "from size 6 to .* size 7"),
        (lambda x: ku.crop_like(x, 1, "x"), TypeError, "`reference` must be a tensor"),
    ],
)
def test_what_cannot_fit_is_refused(make, call, error, message):
    with pytest.raises(error, match=message):
        call(make((2, 6)))


@pytest.mark.parametrize(
    "shape_of", [lambda x: x.shape, ku.shape_list, ops.shape, lambda x: (None, np.int64(4), 2)]
)
def test_a_shape_may_stand_for_the_reference(shape_of):
    x, shape = randn(2, 6, 3), shape_of(ops.ones((2, 4, 2)))
    assert_close(ku.crop_like(x, (1, -1), shape), x[:, :4, :2])
    assert ku.crop_like(keras.Input((None, 3)), (1, -1), shape).shape == (None, 4, 2)
    assert_close(ku.crop_like(x[0, :, 0], 0, (5,)), x[0, :5, 0])


def test_a_shape_that_does_not_know_the_size_is_refused():
    with pytest.raises(ValueError, match="does not say how long axis 1 is"):
        ku.crop_like(keras.Input((6,)), 1, keras.Input((None,)).shape)


def test_sizes_from_dim_size_split_and_crop_between_layers(tmp_path):
    inputs = keras.Input((None, None))
    rows = ku.split_dim(ku.merge_dims(inputs, 1, 2), 1, (ku.dim_size(inputs, 2), -1))
    outputs = ku.crop_like(rows, 1, (None, ku.dim_size(inputs, 2) - 1, None))
    keras.Model(inputs, outputs).save(tmp_path / "m.keras")
    x = randn(2, 3, 4)
    y = keras.saving.load_model(tmp_path / "m.keras").predict_on_batch(x)
    assert_close(y, x.reshape(2, 4, 3)[:, :3])


def test_a_sparse_input_is_refused_and_a_product_is_not():
    with pytest.raises(TypeError, match="take dense tensors"):
        ku.merge_dims(keras.KerasTensor((2, 3), sparse=True), 0, 1)
    assert ku.merge_dims(2 * keras.Input((2, 3)), 1, 2).shape == (None, 6)


def test_shape_list_checks_rank_and_refuses_a_keras_tensor():
    assert ku.shape_list(np.int64([2**40]), 1) == [ku.dim_size(np.int64([2**40]), 0)] == [1]
    assert ku.shape_list([[1, 2]], expected_rank=(2, 3)) == [1, 2]
    with pytest.raises(ValueError, match=r"must have rank 3. Received: float32\[2, 6\]"):
        ku.shape_list(randn(2, 6), 3)
    with pytest.raises(TypeError, match="dim_size"):
        ku.shape_list(keras.Input((2,)))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow traces at unknown sizes")
def test_unknown_sizes_in_a_graph(tf):
    @tf.function(input_signature=[tf.TensorSpec([None, 3]), tf.TensorSpec(None)])
    def crop(x, reference):
        batch, width = ku.shape_list(x)
        assert (tf.is_tensor(batch), width) == (True, 3)
        (length,) = ku.shape_list(reference, expected_rank=1)
        return ku.crop_like(x, 0, tf.zeros(length))

    assert crop(randn(4, 3), randn(2)).shape == (2, 3)
    with pytest.raises(tf.errors.InvalidArgumentError):
        crop(randn(4, 3), randn(5))


@pytest.mark.parametrize("size", [4, 16, 100])
def test_a_split_of_an_unknown_size_stays_unknown_inside_a_layer(size):
    layer = Fn(lambda x: ku.split_dim(x, 1, (-1, size)))
    assert layer(keras.Input((None, 2))).shape == (None, None, size, 2)


@pytest.mark.parametrize(
    ("dtype", "value"), [("int32", -np.inf), ("int32", np.nan), ("uint8", 300)]
)
def test_a_pad_value_that_an_integer_cannot_hold_is_refused(dtype, value):
    with pytest.raises(ValueError, match=f"{dtype} cannot hold"):
        ku.pad_to_multiple(np.ones(1, dtype), 0, 2, value)


def test_a_pad_value_beyond_a_floats_range_is_infinite():
    assert to_numpy(ku.pad_to_multiple(np.ones(1, "float16"), 0, 2, -1e9)).tolist() == [1, -np.inf]


def test_a_slice_of_a_tensors_shape_gives_the_sizes_of_a_split():
    sizes = ops.ones((1, 2, 3)).shape[1:]
    assert tuple(ku.split_dim(ops.ones((4, 6)), 1, sizes).shape) == (4, 2, 3)
    assert tuple(ku.torchlike.reshape(ops.ones(6), sizes).shape) == (2, 3)
