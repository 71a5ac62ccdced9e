"""The private names under which Keras notes a tensor's history and its mask."""

import keras
import pytest
from keras import ops

from kerasutils._compat.keras_internals import has_own_mask, step_of


def test_a_step_gives_its_kind_and_its_arguments():
    x = keras.Input((), dtype="int32")
    _, kind, (left, right) = step_of(x // 3)
    assert (kind, left is x, right) == ("FloorDivide", True, 3)
    assert [step_of(y).kind for y in (ops.cast(x, "int64"), ops.abs(x), ops.sign(x))] == [
        "Cast",
        "Absolute",
        None,
    ]
    assert step_of(keras.KerasTensor(())) is None


def test_a_name_that_has_moved_gives_an_import_error():
    y = keras.Input(()) + 1
    del y._keras_history.operation._inbound_nodes
    with pytest.raises(ImportError, match="needs a private name"):
        step_of(y)


def test_a_mask_is_an_attribute_of_a_tensor_that_takes_one():
    x = keras.Input((2, 1))
    assert [has_own_mask(y) for y in (x, keras.layers.Masking()(x))] == [False, True]
