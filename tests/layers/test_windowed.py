import keras
import numpy as np
import pytest
from keras.layers import GRU, Bidirectional, Dense

from kerasutils import layers
from tests.helpers import Fn, SelfAttention, assert_close, randn, to_numpy

INNER = {
    "attention": SelfAttention,
    "model": lambda: keras.Sequential([Dense(4), Bidirectional(GRU(2, return_sequences=True))]),
}


def window_by_window(layer, x):
    pieces = np.split(x, range(4, x.shape[1], 4), axis=1)
    return np.concatenate([to_numpy(layer(piece)) for piece in pieces], axis=1)


def test_padding_changes_no_real_position(mode):
    inner, x = SelfAttention(), randn(2, 6, 3)
    assert_close(mode(layers.Windowed(inner, 4))(x), window_by_window(inner, x))


# Keras warns so of every masked recurrent layer, though they use the mask.
@pytest.mark.filterwarnings("ignore:Layer .* .of type (GRU|Bidirectional). was passed an input")
@pytest.mark.parametrize("inner", INNER)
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
