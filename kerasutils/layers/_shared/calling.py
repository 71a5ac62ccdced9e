"""Calling a wrapped layer."""

from typing import Any

import keras

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils.backends import backend


def call_in_phase(layer: keras.Layer, inputs: Any, training: bool | None) -> Any:
    # An explicit `training=None` would override a layer's own default, such as `RandomFlip`'s True.
    return layer(inputs) if training is None else layer(inputs, training=training)


def on_default_device(structure: Any) -> Any:
    """Move tensors, with their masks, to where Keras's ops would. Python's operators do not."""

    def move(x: Any) -> Any:
        moved = backend.runtime.to_default_device(x)
        if moved is not x:
            set_mask(moved, on_default_device(get_mask(x)))
        return moved

    return keras.tree.map_structure(move, structure)
