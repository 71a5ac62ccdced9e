"""Reducing, repeating and joining along axes.

Each framework has its own form, since Keras's ops narrow 64-bit types and cannot run in `tf.data`
on another backend.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.types import Size, Tensor


class Axes:
    takes_traced_sizes = True  # Whether a new axis may have a traced tensor as its size.

    def plain_shape(self, x: Any) -> tuple[int, ...] | None:
        """Give the shape of a dense backend tensor with fixed sizes and no mask, or else None.

        This is the quick test that lets an eager call reuse a plan.
        """
        return None

    def constant(self, array: np.ndarray) -> Tensor:
        return backend.runtime.to_tensor(array)

    def alias(self, x: Tensor) -> Tensor:
        """Give the same values as another object, which can have a Keras mask of its own."""
        return ops.copy(x)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return ops.cast(x, dtype)

    def where(self, keep: Tensor, x: Tensor, filler: Any) -> Tensor:
        """Give `x`, with the number `filler` wherever `keep`, which broadcasts, is false."""
        return ops.where(keep, x, ops.full((), filler, x.dtype))

    def reduce(self, x: Tensor, axes: tuple[int, ...], reduction: str) -> Tensor:
        """Take the "sum", "mean", "prod", "max" or "min" of numbers, and keep their dtype."""
        return ops.cast(getattr(ops, reduction)(x, axes), x.dtype)

    def repeat(self, x: Tensor, new: dict[int, Size]) -> Tensor:
        """Add axes of these sizes, at these rising positions of the result."""
        for axis in new:
            x = ops.expand_dims(x, axis)
        return ops.broadcast_to(x, [new.get(i, n) for i, n in enumerate(backend.sizes.of(x))])

    def concatenate(self, tensors: list[Tensor], axis: int) -> Tensor:
        return ops.concatenate(tensors, axis)

    def cut(self, x: Tensor, lengths: list[int], axis: int) -> Sequence[Tensor]:
        """Cut `axis` into pieces of these lengths, which fill it."""
        starts = itertools.accumulate(lengths, initial=0)
        pairs = zip(lengths, starts, strict=False)
        return [backend.sizes.crop_axis(x, axis, length, start) for length, start in pairs]

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        """Give `x[positions]`, for positions that are in range and have at least one axis."""
        return ops.take(x, positions, axis=0)
