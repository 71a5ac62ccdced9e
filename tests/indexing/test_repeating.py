"""`compress` and `repeat_each`, against NumPy."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.helpers import (
    Fn,
    assert_close,
    assert_trains_as_eagerly,
    fails_loudly,
    gradients,
    randn,
    staged,
    to_numpy,
    to_tensors,
)

X = np.float32([[3, -1, 4, -1, 5], [-9, -2, 6, -5, -3]])


def oracle(x, counts, size, fill=0):
    rows = counts.shape[:-1]
    values = np.full((*rows, size, *x.shape[counts.ndim :]), fill, x.dtype)
    for row in np.ndindex(rows):
        own = np.repeat(x[row], counts[row].astype(int), 0)
        values[row][: len(own)] = own
    return values, np.arange(size) < counts.sum(-1)[..., None]


@settings(max_examples=12)
@given(
    leading=st.lists(st.integers(0, 4), min_size=1, max_size=3),
    trailing=st.lists(st.integers(0, 2), max_size=2),
    dtype=st.sampled_from(["float32", "int32", "bool", "float16", "uint8"]),
    kind=st.sampled_from(["bool", "int32", "uint8", "int64"]),
    spare=st.integers(0, 2),
    seed=st.integers(0, 99),
)
def test_any_shape_and_dtype(leading, trailing, dtype, kind, spare, seed):
    generator = np.random.default_rng(seed)
    x = generator.integers(0, 9, (*leading, *trailing)).astype(dtype)
    counts = generator.integers(0, 3, leading).astype(kind)
    size = int(counts.sum(-1).max(initial=0)) + spare
    function = ku.compress if kind == "bool" else ku.repeat_each
    found = staged(lambda x, counts: function(x, counts, size, fill_value=1))(
        *to_tensors([x, counts])
    )
    assert_close(tuple(found), oracle(x, counts, size, 1))


def stretch(x):
    counts = ops.cast(x[..., 0] > 0, "int32") + ops.cast(x[..., 1] > 0, "int32")
    return ku.repeat_each(x, counts, 2 * ku.dim_size(x, 1))


def stretched(x):
    return oracle(x, (x[..., :2] > 0).sum(-1), 2 * x.shape[1])


def test_in_every_mode(mode):
    run = mode(Fn(lambda x: [ku.compress(x, x[..., 0] > 0), stretch(x)]))
    for x in (randn(2, 5, 2), randn(3, 5, 2, seed=1)):
        assert_close(keras.tree.flatten(run(x)), [*oracle(x, x[..., 0] > 0, 5), *stretched(x)])


def test_training_with_sizes_that_vary():
    assert_trains_as_eagerly(
        lambda x: L.GlobalMaxPooling1D()(stretch(x)[0] + 0), [(2, 5), (3, 6), (1, 2)]
    )


@pytest.mark.parametrize("call", [lambda f: f, staged], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (X > 0, "more items"),
        (np.int32([[0, 0, -1, 0, 1]] * 2), "negative"),
        (np.int32([[2**31 - 1, 2**31 - 1, 2, 0, 0]] * 2), "more items"),
    ],
)
def test_nothing_is_dropped_in_silence(call, counts, message):
    run = call(lambda x, counts: ku.repeat_each(x, counts, 2)[0])
    assert fails_loudly(lambda: run(*to_tensors([X, counts])), message)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_nan_that_is_left_out_reaches_neither_result_nor_gradient(compiled):
    x = np.where(X > 0, X, np.nan).astype("float32")
    assert_close(ku.compress(x, X > 0)[0], oracle(X, X > 0, 5)[0])
    (found,) = gradients(lambda x: ku.repeat_each(x, 2 * (X > 0), 7)[0] ** 2, x, compiled=compiled)
    assert_close(found, 4 * X * (X > 0))


def test_a_zero_fill_value_keeps_its_sign():
    for fill in (0.0, -0.0, 0.0):
        values = to_numpy(ku.compress(X, X > 0, fill_value=fill)[0])
        assert np.signbit(values[0, -1]) == np.signbit(fill)


def test_a_fill_value_may_be_trained():
    assert_close(gradients(lambda v: ku.compress(X, X > 0, fill_value=v)[0], np.float32(1))[0], 6.0)


def test_any_nesting_with_a_fill_value_each():
    x = {"score": X, "more": (X.astype("int32"), None)}
    values, _ = ku.compress(x, X > 0, 4, fill_value={"score": -np.inf, "more": (-1, None)})
    expected = [oracle(X, X > 0, 4, -np.inf)[0], oracle(x["more"][0], X > 0, 4, -1)[0]]
    assert list(values) == list(x)
    assert_close([values["score"], values["more"][0]], expected)


def test_lists_stand_for_arrays():
    assert_close(ku.compress([1.0, 2.0, 3.0], (True, False, True), np.int64(2))[0], [1.0, 3.0])


def test_what_a_keras_mask_hides_is_left_out(mode):
    def keep(x):
        x = ku.with_mask(x, ops.not_equal(x[..., 0], 4))
        counts = ops.where(ops.equal(x[..., 0], 4), -1, ops.cast(x[..., 0] > 0, "int32"))
        return ku.repeat_each(x, counts, 3)[1]

    assert_close(mode(Fn(keep))(X[..., None]), oracle(X, (X > 0) & (X != 4), 3)[1])


def test_later_layers_honour_the_mask_after_saving(tmp_path):
    inputs = keras.Input((None, 1))
    values, valid = ku.compress(L.Masking(4.0)(inputs), inputs[..., 0] > 0)
    assert (values.shape, valid.shape, valid.dtype) == ((None, None, 1), (None, None), "bool")
    keras.Model(inputs, L.GlobalAveragePooling1D()(values)).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert_close(model.predict_on_batch(X[..., None]), [[4.0], [6.0]])


def test_whole_sequences_keep_their_own_masks():
    def pooled(x):
        kept, _ = ku.compress(L.Masking(-1.0)(x), x[:, 0, 0] > 0, 1)
        return L.GlobalAveragePooling1D()(kept)

    inputs, x = keras.Input((5, 1)), X[::-1, :, None].copy()
    assert_close([pooled(x), keras.Model(inputs, pooled(inputs))(x)], [np.float32([[4]])] * 2)


def test_sizes_that_differ_only_at_run_time_fail():
    x, mask = keras.Input((None,)), keras.Input((None,), dtype="bool")
    model = keras.Model([x, mask], ku.compress(x, mask)[0])
    with pytest.raises(ValueError, match="one entry for each item"):
        model([X, X[:, :4] > 0])


def test_in_tf_data(tf):
    data = tf.data.Dataset.from_tensor_slices(X).map(lambda x: ku.compress(x, x > 0, 3)[0])
    assert_close(np.stack(list(data.as_numpy_iterator())), oracle(X, X > 0, 3)[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ku.compress(X, X), TypeError, "must hold bools"),
        (lambda: ku.repeat_each(X, X, 9), TypeError, "must hold integers"),
        (lambda: ku.repeat_each(X, X > 0, None), TypeError, "`size` must be an int"),
        (lambda: ku.compress("x", X > 0), TypeError, "`x` must be a tensor"),
        (lambda: ku.compress(X, X[0] > 0), ValueError, "leading sizes"),
        (lambda: ku.repeat_each(X, 2, 9), ValueError, "one entry for each item"),
        (lambda: ku.compress(X, X > 0, -1), ValueError, "at least 0"),
        (lambda: ku.compress([X, X], X > 0, fill_value=[1]), ValueError, "nested like"),
        (lambda: ku.compress(X.astype("uint8"), X > 0, fill_value=-1), ValueError, "`fill_value`"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_million_items():
    x = randn(1_000_000)
    values, valid = to_numpy(staged(lambda x: ku.compress(x, x > 0))(ops.array(x)))
    assert_close(values[valid], x[x > 0])
