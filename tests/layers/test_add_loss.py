import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._compat.keras_internals import get_mask
from tests.helpers import assert_close, randn


def test_the_loss_counts_and_trains_after_a_reload(jit, tmp_path):
    inputs = keras.Input((2,))
    penalised = L.Dense(1, use_bias=False, kernel_initializer="ones")(inputs)
    add_loss = ku.layers.AddLoss(0.5)
    outputs = add_loss(add_loss(inputs, ops.square(penalised)), loss=ops.sum(inputs))
    keras.Model(inputs, outputs).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit)
    x = np.float32([[1, 3], [1, 1]])
    assert_close(np.float32(model.train_on_batch(x, x)), 0.5 * (16 + 4) / 2 + 0.5 * 6)
    assert_close(model.get_weights()[0].ravel(), [1 - 0.1 * 3, 1 - 0.1 * 7])


def test_x_keeps_its_nesting_dtypes_and_masks_and_the_loss_is_not_rounded(mixed_precision):
    x = {"words": ku.with_mask(randn(1, 2, 1), [[1, 0]]), "ids": ops.array([7])}
    layer = ku.layers.AddLoss()
    y = layer(x, ops.array([1.001]))
    assert_close(y, x)
    assert_close(get_mask(y["words"]), [[True, False]])
    assert_close(layer.losses, [np.float32(1.001)])


@pytest.mark.parametrize(("loss", "mean"), [(np.int32([1, 2]), -1.5), (np.zeros((0, 2)), 0.0)])
def test_integers_and_an_empty_batch(loss, mean):
    layer = ku.layers.AddLoss(-1)
    layer(randn(2), loss)
    assert_close(layer.losses[0], mean)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ku.layers.AddLoss("1"), TypeError, "must be a float"),
        (lambda: ku.layers.AddLoss(np.nan), ValueError, "must be finite"),
        (lambda: ku.layers.AddLoss()(randn(2), [randn(2)] * 2), TypeError, "one tensor"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
