import keras
import numpy as np
import pytest
from keras.layers import GRU, Bidirectional, Dense

from kerasutils import layers
from tests.helpers import Fn, SelfAttention, assert_close, randn, slow_modes, to_numpy

INNER = {
    "attention": SelfAttention,
    "model": lambda: keras.Sequential([Dense(4), Bidirectional(GRU(2, return_sequences=True))]),
}


def window_by_window(layer, x):
    pieces = np.split(x, range(4, x.shape[1], 4), axis=1)
    return np.concatenate([to_numpy(layer(piece)) for piece in pieces], axis=1)


@slow_modes("jax:eager")
def test_padding_changes_no_real_position(mode):
    inner, x = SelfAttention(), randn(2, 6, 3)
    assert_close(mode(layers.Windowed(inner, 4))(x), window_by_window(inner, x))


# Keras warns so of every masked recurrent layer, though they use the mask.
@pytest.mark.filterwarnings("ignore:Layer .* .of type (GRU|Bidirectional). was passed an input")
@pytest.mark.parametrize("inner", INNER)
@pytest.mark.slow_on("jax")
def test_an_incoming_mask_is_respected_and_passed_on(inner):
    inputs = keras.Input((None, 3))
    windows = layers.Windowed(INNER[inner](), 4)(keras.layers.Masking(9.0)(inputs))
    model = keras.Model(inputs, [windows, keras.layers.GlobalAveragePooling1D()(windows)])
    x = randn(2, 6, 3)
    short, mean = model.predict_on_batch(x)
    for extra in (2, 7):
        padded = np.pad(x, [(0, 0), (0, extra), (0, 0)], constant_values=9)
        long, padded_mean = model.predict_on_batch(padded)
        assert_close([long[:, :6], padded_mean], [short, mean])


def test_a_length_that_fits_gets_no_padding_and_no_mask():
    conv, x = keras.layers.Conv1D(2, 3, padding="same"), randn(2, 8, 3)
    assert_close(layers.Windowed(conv, 4)(x), window_by_window(conv, x))


def test_a_layer_that_takes_no_mask_sees_zeros_and_is_warned_of():
    conv, x = keras.layers.Conv1D(2, 3, padding="same"), randn(1, 7, 3)
    with pytest.warns(UserWarning, match="does not support masking"):
        y = layers.Windowed(conv, 4)(x, mask=np.arange(7)[None] < 6)
    assert_close(y[:, :6], window_by_window(conv, x[:, :6]))


def test_it_works_inside_a_layer_with_unknown_sizes_and_on_an_empty_batch():
    windowed = layers.Windowed(Dense(2), 16)
    assert Fn(windowed, windowed)(keras.Input((None, 3))).shape == (None, None, 2)
    assert tuple(windowed(randn(0, 5, 3)).shape) == (0, 5, 2)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: layers.Windowed(Dense(2), 0), ValueError, "at least 1"),
        (lambda: layers.Windowed(GRU(2), 4)(randn(1, 8, 3)), ValueError, "return_sequences"),
        (lambda: layers.Windowed(Dense(2), 4)(randn(3)), ValueError, r"\(batch, length"),
        (lambda: layers.Windowed(Dense(2), 4)([randn(1, 4, 2)] * 2), TypeError, "one tensor"),
    ],
)
def test_bad_arguments_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
def test_a_model_whose_layers_take_no_mask_sees_zeros():
    layer = layers.Windowed(keras.Sequential([keras.layers.Conv1D(2, 3, padding="same")]), 4)
    x, mask = randn(2, 6, 3), np.arange(6) < np.array([[3], [5]])
    loud = np.where(mask[..., None], x, np.float32(100))
    assert_close(layer(loud, mask=mask), layer(x, mask=mask))


class WindowMean(keras.Layer):
    """Adds to each position the mean of the real positions of its window."""

    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x, mask=None):
        assert tuple(x.shape[1:3]) == (3, 4)
        weights = keras.ops.cast(mask, x.dtype)[..., None]
        total, count = (keras.ops.sum(y, (1, 2), keepdims=True) for y in (x * weights, weights))
        return x + total / keras.ops.maximum(count, 1)


@pytest.mark.parametrize("shift", [0, (1, 2)])
def test_images_are_cut_into_windows_that_never_join_opposite_edges(mode, shift):
    x, (top, left) = randn(2, 7, 9, 2), shift or (0, 0)
    expected = x.copy()
    for row in range(top - 3 if top else 0, 7, 3):
        for column in range(left - 4 if left else 0, 9, 4):
            window = np.s_[:, max(row, 0) : row + 3, max(column, 0) : column + 4]
            expected[window] += x[window].mean((1, 2), keepdims=True)
    assert_close(mode(layers.Windowed(WindowMean(), [3, 4], shift=shift))(x), expected)


@pytest.mark.slow_on("jax")
def test_a_shifted_sequence_starts_with_a_short_window():
    inner, x = SelfAttention(), randn(2, 8, 3)
    y = layers.Windowed(inner, 4, shift=1)(x)
    assert_close([y[:, :1], y[:, 1:]], [inner(x[:, :1]), window_by_window(inner, x[:, 1:])])


@pytest.mark.parametrize("shift", [4, (1, 1, 1)])
def test_a_shift_that_does_not_fit_is_refused(shift):
    with pytest.raises(ValueError, match="`shift` must be below"):
        layers.Windowed(Dense(1), (4, 4), shift=shift)


class Centred(keras.Layer):
    """Says that it supports masking, and then averages over the padding too."""

    def __init__(self):
        super().__init__(name="centred")
        self.supports_masking = True

    def build(self, shape):
        self.gain = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        return x - self.gain * keras.ops.mean(x, 1, keepdims=True)


def test_a_layer_that_ignores_its_mask_is_refused_where_there_is_padding(mode):
    layer, x = layers.Windowed(Centred(), 4), randn(2, 8, 3)
    assert_close(mode(layer)(x), x)
    with pytest.raises(Exception, match=r"(?i)padding.that.*changes.the.outputs.of..?centred"):
        to_numpy(mode(layer)(x[:, :6]))


def convolutions(*paddings):
    stack = [keras.layers.Conv1D(2, 3, padding=p, bias_initializer="ones") for p in paddings]
    return keras.Sequential([*stack, keras.layers.Dropout(0.5)])


@pytest.mark.slow_on("jax")
@pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
def test_zeros_are_accepted_only_where_they_give_what_a_short_window_would():
    x = randn(2, 6, 3)
    for inner in (convolutions("same"), convolutions("causal", "causal")):
        assert_close(layers.Windowed(inner, 4)(x), window_by_window(inner, x))
        layers.Windowed(inner, 4)(x, training=True)
    for inner, shift in [(convolutions("same", "same"), 0), (convolutions("causal", "causal"), 1)]:
        with pytest.raises(ValueError, match="check_padding=False"):
            layers.Windowed(inner, 4, shift=shift)(x)


def test_the_padding_may_count_on_request_and_in_a_model_that_was_saved_so():
    config, x = layers.Windowed(Dense(2), 4).get_config(), randn(2, 6, 3)
    assert config.pop("check_padding")
    assert not layers.Windowed.from_config(config).check_padding
    assert_close(layers.Windowed(Centred(), 4, check_padding=False)(x), x)


def test_the_trial_on_padding_loses_no_loss():
    dense, x = Dense(2, activity_regularizer="l2"), randn(1, 6, 3)
    layer = layers.Windowed(dense, 4)
    layer(x)
    (first,) = to_numpy(layer.losses)
    dense(np.pad(x, [(0, 0), (0, 2), (0, 0)]).reshape(2, 4, 3))
    assert_close(dense.losses, [first])


def test_without_padding_there_is_nothing_to_announce():
    x = randn(2, 8, 3)
    assert_close(layers.Windowed(Centred(), 4)(x), x)


class Diluted(keras.Layer):
    """Hides the padding, but still counts it."""

    def call(self, x, mask=None):
        real = x if mask is None else keras.ops.where(mask[..., None], x, 0.0)
        return x - keras.ops.mean(real, 1, keepdims=True)


def clipped_by_the_rest(x):
    return keras.ops.where(x > 20, keras.ops.min(x, 1, keepdims=True), x)


@pytest.mark.slow_on("jax")
@pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
@pytest.mark.parametrize(
    "make",
    [
        Diluted,
        lambda: keras.layers.Lambda(lambda x: x - keras.ops.max(x, 1, keepdims=True)),
        lambda: keras.layers.Lambda(lambda x: x - keras.ops.min(x, (1, 2), keepdims=True)),
        lambda: keras.layers.Lambda(clipped_by_the_rest),
        lambda: keras.layers.MaxPooling1D(3, 1, "same"),
    ],
)
def test_padding_that_shows_only_for_some_values_is_found(make):
    with pytest.raises(ValueError, match="check_padding=False"):
        layers.Windowed(make(), 4)(randn(2, 6, 8))


@pytest.mark.slow_on("jax")
@pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
def test_frozen_weights_hide_no_padding_and_a_fixed_table_is_used_as_it_is():
    frozen = keras.Sequential([convolutions("same", "same"), keras.layers.LayerNormalization()])
    frozen.build((None, None, 3))
    x = randn(2, 6, 3)
    frozen.trainable = False
    with pytest.raises(ValueError, match="check_padding=False"):
        layers.Windowed(frozen, 4)(x)
    table = keras.Variable(np.tril(np.ones((4, 4), "float32")), trainable=False)
    causal = Fn(lambda x: keras.ops.matmul(table[: x.shape[1], : x.shape[1]], x + 1), table)
    assert_close(layers.Windowed(causal, 4)(x), window_by_window(causal, x))
