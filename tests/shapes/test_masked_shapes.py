"""The shape helpers with masks, several axes and awkward sizes."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._compat.keras_internals import get_mask
from tests.helpers import Fn, assert_close, randn, to_numpy

X = randn(2, 6, 4) * np.float32([[1, 1, 1, 0, 1, 0], [1, 0, 1, 1, 1, 1]])[..., None]
HELPERS = {
    "pad": lambda x: ku.pad_to_multiple(x, (1, -1), (4, 3)),
    "crop": lambda x: ku.crop_like(x, (-2, 2), x[:, :5, :3]),
    "split": lambda x: ku.split_dim(x, 1, (-1, 2)),
    "merge": lambda x: ku.merge_dims(x, 0, 1),
    "heads": lambda x: ku.merge_dims(ku.split_dim(x, 2, (2, 2)), 2, 3),
    "rearrange": lambda x: ku.rearrange(x, "b (n w) c -> (n b) w c", w=3),
}


@pytest.mark.parametrize("name", HELPERS)
@pytest.mark.slow_on("jax")
def test_a_mask_goes_with_its_axes_and_hides_the_padding(mode, name):
    masking = L.Masking()

    def call(x):
        y = HELPERS[name](masking(x))
        return [y, get_mask(y)]

    y, mask = mode(Fn(call))(X)
    np.testing.assert_array_equal(mask, (y != 0).any(-1))
    assert get_mask(HELPERS[name](ops.convert_to_tensor(X))) is None


@pytest.mark.parametrize("ids", [[4, 4, 0, 0], [4, 4, 0], [4, 4, 4, 4, 4]])
def test_a_masked_mean_is_the_same_at_every_length_after_a_reload(ids, tmp_path):
    table = keras.initializers.Constant(np.arange(1.0, 6)[:, None])
    inputs = keras.Input((None,), dtype="int32")
    tokens = L.Embedding(5, 1, mask_zero=True, embeddings_initializer=table)(inputs)
    outputs = L.GlobalAveragePooling1D()(ku.pad_to_multiple(tokens, 1, 4))
    keras.Model(inputs, outputs).save(tmp_path / "m.keras")
    assert keras.saving.load_model(tmp_path / "m.keras").predict_on_batch(np.int32([ids])) == 5


@pytest.mark.parametrize(
    "change", [lambda x: ku.merge_dims(x, 1, 2), lambda x: ku.rearrange(x, "b t c -> b c t")]
)
@pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
def test_a_mask_that_cannot_be_carried_is_refused_unless_the_model_was_saved_so(change):
    inputs, masked = keras.Input(X.shape[1:]), L.Masking()(X)
    model, expected = keras.Model(inputs, change(inputs)), change(ku.with_mask(masked, None))
    for run in (change, model, lambda _: change(L.Masking()(inputs))):
        with pytest.raises(ValueError, match=r"would be lost.*with_mask\(x, None\)"):
            run(masked)
    config = model.get_config()
    del config["layers"][-1]["config"]["keeps_mask"]
    assert_close(keras.Model.from_config(config)(masked), expected)


# Keras warns so of every masked recurrent layer, though they use the mask.
@pytest.mark.filterwarnings("ignore:Layer .* .of type SimpleRNN. was passed an input")
def test_a_sequence_layer_still_runs_after_the_masked_axes_are_merged():
    inputs = keras.Input((6, 4))
    rows = ku.merge_dims(ku.split_dim(L.Masking()(inputs), 2, (2, 2)), 0, 1)
    y = keras.Model(inputs, L.SimpleRNN(3)(rows)).predict_on_batch(X)
    np.testing.assert_array_equal((y != 0).any(-1), (X != 0).any(-1).ravel())


def test_several_axes_are_padded_and_cropped(mode):
    def call(x):
        padded = ku.pad_to_multiple(x, [1, -1], np.array([4, 3]), 7)
        return [padded, ku.crop_like(padded, (1, 2), x)]

    expected = np.pad(X, [(0, 0), (0, 2), (0, 2)], constant_values=7)
    assert_close(mode(Fn(call))(X), [expected, X])


@pytest.mark.parametrize(
    ("axis", "multiple", "message"), [((1, -2), 2, "twice"), ((1, 2), (2,), "one for each")]
)
def test_axes_that_do_not_fit_are_refused(axis, multiple, message):
    with pytest.raises(ValueError, match=message):
        ku.pad_to_multiple(X, axis, multiple)


@pytest.mark.parametrize(("width", "padded"), [(83, 88), (89, 96), (120, 120), (166, 168)])
def test_a_static_size_stays_static_whatever_its_value(width, padded):
    def call(x):
        assert ku.dim_size(x, -1) == width
        return ku.pad_to_multiple(x, (1, 2), 8)

    assert Fn(call)(keras.Input((None, width))).shape == (None, None, padded)


def test_a_size_derived_from_an_unknown_one_stays_unknown():
    pool = L.MaxPooling1D(2)
    layer = Fn(lambda x: ku.split_dim(ku.pad_to_multiple(pool(x), 1, 16), 1, (-1, 16)))
    assert layer(keras.Input((None, 3))).shape == (None, None, 16, 3)


def with_dim_size(x):
    length = ku.dim_size(x, 1)
    rows = ops.reshape(x, (ku.dim_size(x, 0) * length, 4))
    ramp = ops.cast(ops.arange(0, length), "float32") + ops.tile(x[0, 0, :1], (length,))
    scale = ops.where(ops.logical_and(length % 2 == 0, length > 2), 2.0, 3.0)
    return [rows * scale / ops.cast(length, "float32"), ramp]


def test_dim_size_is_a_size_too(mode):
    assert Fn(with_dim_size)(keras.Input((None, 4)))[0].shape == (None, 4)
    expected = [X.reshape(12, 4) / 3, np.arange(6) + X[0, 0, 0]]
    assert_close(mode(Fn(with_dim_size))(X), expected, dtype="float32")


@pytest.mark.backends("tensorflow")
def test_float64_padding_is_not_rounded():
    assert to_numpy(ku.pad_to_multiple(ops.zeros(1, "float64"), 0, 2, 0.1))[1] == 0.1
