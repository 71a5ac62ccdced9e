"""`sequence_mask` and `with_mask`."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._compat.keras_internals import get_mask
from tests.helpers import BACKEND, MODES, Fn, assert_close, randn

LENGTHS = np.int32([2, 0, 5])


@pytest.mark.slow_on("jax")
@given(
    arrays.arrays(
        "int32", arrays.array_shapes(min_dims=0, max_dims=2), elements=st.integers(-2, 6)
    ),
    st.none() | st.integers(0, 7),
    st.sampled_from(["bool", "int32", "float32"]),
)
def test_a_mask_is_what_tensorflow_gives(lengths, maxlen, dtype):
    expected = pytest.importorskip("tensorflow").sequence_mask(lengths, maxlen, dtype).numpy()
    for each in (lengths, lengths.tolist(), ops.convert_to_tensor(lengths)):
        assert_close(ku.sequence_mask(each, maxlen, dtype), expected)


@pytest.mark.parametrize(
    "lengths", [np.uint8([200, 1]), np.int64([2**40, 1]), np.float32([200.5, 1.9]), (300, 1)]
)
def test_lengths_of_any_dtype(lengths):
    expected = np.arange(300) < np.array(lengths).astype("int64")[:, None]
    assert_close(ku.sequence_mask(lengths, np.int64(300)), expected)
    if np.max(lengths) < 2**31:
        assert_close(ku.sequence_mask(ops.convert_to_tensor(lengths), ops.array(300)), expected)


def mean_by_lengths(inputs):
    x, lengths = inputs
    return L.GlobalAveragePooling1D()(ku.with_mask(x, ku.sequence_mask(lengths, ku.dim_size(x, 1))))


def test_a_stock_layer_honours_the_lengths_after_a_reload(jit, tmp_path):
    inputs = [keras.Input((None, 2)), keras.Input(())]
    keras.Model(inputs, mean_by_lengths(inputs)).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    model.compile(jit_compile=jit)
    for x in (randn(2, 3, 2), randn(2, 6, 2), randn(2, 4, 2)):
        expected = np.stack([x[0, :2].mean(0), x[1, :3].mean(0)])
        assert_close(model.predict_on_batch([x, np.float32([2, 3])]), expected)


def test_a_run_time_maxlen_in_a_layer(mode):
    layer = Fn(lambda inputs: ku.sequence_mask(inputs[1], ku.dim_size(inputs[0], 1) + 1))
    assert_close(mode(layer)([randn(3, 3, 2), LENGTHS]), np.arange(4) < LENGTHS[:, None])


def test_known_sizes_stay_known():
    lengths = keras.Input((3,), dtype="int32")
    assert ku.sequence_mask(lengths, 7, "float32").shape == (None, 3, 7)
    assert ku.sequence_mask(lengths).shape == (None, 3, None)
    assert ku.sequence_mask([1, 2], ku.dim_size(lengths, 0)).shape == (2, None)


def test_without_maxlen_only_static_shapes_are_refused(jit):
    lengths = keras.Input((), dtype="int32")
    model = keras.Model(lengths, ku.sequence_mask(lengths))
    model.compile(jit_compile=jit)
    if jit:
        with pytest.raises(ValueError, match=r"needs `maxlen`.*dim_size\(x, 1\)"):
            model.predict_on_batch(LENGTHS)
    else:
        assert_close(model.predict_on_batch(LENGTHS), np.arange(5) < LENGTHS[:, None])
        assert model.predict_on_batch(-LENGTHS - 1).shape == (3, 0)


@pytest.mark.backends("jax")
def test_a_maxlen_that_depends_on_data_is_refused_under_jit(jax):
    with pytest.raises(ValueError, match="`maxlen` depends on data"):
        jax.jit(lambda lengths: ku.sequence_mask(lengths, lengths.max()))(LENGTHS)


@pytest.mark.skipif(BACKEND == "torch", reason="torch is not compiled")
def test_lengths_that_are_known_need_no_maxlen_under_xla():
    assert_close(
        MODES["xla"](Fn(lambda x: x & ku.sequence_mask([1, 2])))(np.array([True, True])),
        [[True, False], [True, True]],
    )


def test_the_input_keeps_its_own_mask(mode):
    def call(x):
        masked = ku.with_mask(x, ops.cast(x[..., 0] > 0, "float32"))
        assert get_mask(x) is None
        assert get_mask(ku.with_mask(masked, None)) is None
        return [masked, get_mask(masked)]

    x = randn(2, 3, 1)
    assert_close(mode(Fn(call))(x), [x, x[..., 0] > 0])


@pytest.mark.parametrize("make", [ops.ones, keras.KerasTensor], ids=["tensor", "symbolic"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ku.sequence_mask(x, -1), ValueError, "`maxlen` must be at least 0"),
        (lambda x: ku.sequence_mask(x, 2.5), TypeError, "`maxlen` must be an int"),
        (lambda x: ku.sequence_mask(x, x), TypeError, "`maxlen` must be"),
        (lambda x: ku.sequence_mask(x > 0, 3), TypeError, "must hold integers"),
        (lambda x: ku.sequence_mask("12", 3), TypeError, "`lengths` must be a tensor"),
        (lambda x: ku.sequence_mask(x, 3, "text"), ValueError, "dtype"),
        (lambda x: ku.with_mask(x, np.ones((2, 5))), ValueError, r"\(2, 5\) for .* \(2, 6\)"),
        (lambda x: ku.with_mask(x, np.ones((2, 6, 1))), ValueError, "leading sizes"),
        (lambda x: ku.reduce(x, "a b -> a", "sum", mask=[1, 0, 1]), ValueError, "leading sizes"),
        (lambda x: ku.with_mask(x, "mask"), TypeError, "`mask` must be a tensor"),
    ],
)
def test_bad_arguments_are_refused(make, call, error, message):
    with pytest.raises(error, match=message):
        call(make((2, 6)))


@pytest.mark.backends("tensorflow")
def test_a_mask_of_another_unknown_length_fails_at_run_time(tf, jit):
    total = tf.function(
        lambda x, mask: ku.reduce(x, "b t -> b", "sum", mask=mask),
        [tf.TensorSpec([None, None])] * 2,
        jit_compile=jit,
    )
    with pytest.raises(tf.errors.InvalidArgumentError):
        total(randn(2, 3), randn(2, 4))


def test_all_of_it_works_in_tf_data_on_any_backend(tf):
    def prepare(x, lengths):
        batch, length = ku.dim_size(x, 0), ku.dim_size(x, 1)
        x = ku.with_mask(x, ku.sequence_mask(lengths))
        token = ku.repeat(np.float32([9, 9]), "d -> b d", b=batch)
        packed, shapes = ku.pack([token, x], "b * d")
        _, again = ku.unpack(packed, shapes, "b * d")
        means = [ku.reduce(y, "b t d -> b d", "mean") for y in (packed, again)]
        return *means, ku.apply_op(ops.tile, lengths, (length - 3,))

    x, specs = randn(3, 5, 2), (tf.TensorSpec([None, None, 2]), tf.TensorSpec([None], "int32"))
    batches = tf.data.Dataset.from_generator(lambda: [(x, LENGTHS)], output_signature=specs)
    (found,) = batches.map(prepare).as_numpy_iterator()
    sums, counts = np.stack([x[0, :2].sum(0), [0, 0], x[2].sum(0)]), LENGTHS[:, None]
    expected = ((sums + 9) / (counts + 1), sums / np.maximum(counts, 1))
    assert_close(found[:2], expected, dtype="float32")
    assert_close(found[2], np.tile(LENGTHS, 2))
