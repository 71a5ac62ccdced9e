"""Reshaping, padding and cropping where JAX cannot prove that symbolic sizes fit."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.errors import InconclusiveDimensionOperation

from kerasutils.backends.jax.internals import shape_assertion
from kerasutils.backends.portable import sizes
from kerasutils.backends.target import current_target
from kerasutils.backends.types import Size, Tensor


class Sizes(sizes.Sizes):
    def of(self, x: Tensor) -> list[Size]:
        return list(x.shape)

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        if (count := math.prod(sizes)) != x.size and jax.export.is_symbolic_dim(count - x.size):
            x = self.split_axis(x.reshape(x.size), 0, [count])
        x = x.reshape(sizes)  # jax2onnx cannot convert `jnp.reshape` to a derived size.
        if current_target().is_onnx and any(map(jax.export.is_symbolic_dim, sizes)):
            # jax2onnx fuses two reshapes in a row, and then reads derived sizes off the wrong
            # tensor. A gather that changes nothing keeps them apart.
            return jnp.take(x, jax.lax.iota("int32", x.shape[0]), axis=0)
        return x

    def split_axis(self, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
        old, new = x.shape[axis], math.prod(sizes)
        if old != new:  # For symbolic sizes, this means only that they are not provably equal.
            fits = jnp.asarray(old) == jnp.asarray(new)
            x = _first(x, axis, new, fits, "Cannot split an axis of size {0} into {1} elements.")
        return super().split_axis(x, axis, sizes)

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        old, value = x.shape[axis], jnp.asarray(value, dtype=x.dtype)
        if current_target().is_onnx:  # jax2onnx pads only by fixed widths.
            filler = jax.lax.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), value, x.dtype)
            positions = jax.lax.min(jax.lax.iota("int32", size), jnp.asarray(old, dtype="int32"))
            return jnp.take(jax.lax.concatenate([x, filler], axis), positions, axis=axis)
        widths = [(0, size - old if i == axis else 0, 0) for i in range(x.ndim)]
        return jax.lax.pad(x, value, widths)

    def crop_axis(self, x: Tensor, axis: int, size: Size, start: int = 0) -> Tensor:
        with contextlib.suppress(InconclusiveDimensionOperation):
            if start + size <= x.shape[axis]:
                return jax.lax.slice_in_dim(x, start, start + size, axis=axis)
        fits = jnp.asarray(start + size) <= jnp.asarray(x.shape[axis])
        return _first(x, axis, size, fits, "Cannot crop an axis of size {0} to {1}.", start)

    def range(self, size: Size) -> Tensor:
        return jax.lax.iota("int32", size)

    def zeros(self, sizes: list[Size], like: Tensor) -> Tensor:
        return jax.lax.full(sizes, 0, like.dtype)


def _first(x: Tensor, axis: int, count: Size, fits: Tensor, message: str, start: int = 0) -> Tensor:
    """Take `count` entries of `axis` from `start` on, and fail at run time unless `fits`."""
    positions = jax.lax.iota("int32", count) + start
    if current_target().is_onnx:  # ONNX has no assertion, but refuses an index out of range.
        beyond = (1 - fits.astype("int32")) * jnp.asarray(x.shape[axis], dtype="int32")
        return jnp.take(x, positions + beyond, axis=axis)
    shape_assertion(fits, jnp.asarray(x.shape[axis]), jnp.asarray(count), error_message=message)
    return jnp.take(x, positions, axis=axis, mode="clip")
