"""Reducing, repeating and joining on TensorFlow."""

from typing import Any

import numpy as np
import tensorflow as tf

from kerasutils._compat.keras_internals import get_mask
from kerasutils.backends.portable import axes
from kerasutils.backends.types import Size, Tensor


class Axes(axes.Axes):
    def plain_shape(self, x: Any) -> tuple[int, ...] | None:
        is_fixed = isinstance(x, tf.Tensor) and x.shape.is_fully_defined()
        return tuple(x.shape) if is_fixed and get_mask(x) is None else None

    def constant(self, array: np.ndarray) -> Tensor:
        return tf.constant(array)

    def alias(self, x: Tensor) -> Tensor:
        return tf.identity(x)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return tf.cast(x, dtype)

    def where(self, keep: Tensor, x: Tensor, filler: Any) -> Tensor:
        return tf.where(keep, x, tf.constant(filler, x.dtype))

    def reduce(self, x: Tensor, axes: tuple[int, ...], reduction: str) -> Tensor:
        # A bfloat16 sum would stop growing at 256.
        wide = tf.cast(x, tf.float32) if x.dtype in (tf.bfloat16, tf.float16) else x
        return tf.cast(getattr(tf, f"reduce_{reduction}")(wide, axes), x.dtype)

    def repeat(self, x: Tensor, new: dict[int, Size]) -> Tensor:
        for axis in new:
            x = tf.expand_dims(x, axis)
        counts = [new.get(axis, 1) for axis in range(x.shape.rank)]
        # `tf.broadcast_to` has no kernel for as many axes as `tf.tile` has.
        return x if all(type(n) is int and n == 1 for n in counts) else tf.tile(x, counts)

    def concatenate(self, tensors: list[Tensor], axis: int) -> Tensor:
        return tf.concat(tensors, axis)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return tf.gather(x, positions)
