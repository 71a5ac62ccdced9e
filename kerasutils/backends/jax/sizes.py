"""Reshaping, padding and cropping where JAX cannot prove that symbolic sizes fit."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import max_dim, min_dim
from jax.errors import InconclusiveDimensionOperation

from kerasutils.backends import backend
from kerasutils.backends.jax.internals import shape_assertion
from kerasutils.backends.portable import sizes
from kerasutils.backends.portable.sizes import DOES_NOT_SPLIT, TOO_SHORT
from kerasutils.backends.target import current_target
from kerasutils.backends.types import Size, Tensor


class Sizes(sizes.Sizes):
    def of(self, x: Tensor) -> list[Size]:
        return list(x.shape)

    def smaller(self, size: Size, other: Size) -> Size:
        return min_dim(size, other)

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        if (count := math.prod(sizes)) != x.size and jax.export.is_symbolic_dim(count - x.size):
            x = self.split_axis(_reshaped(x, [x.size]), 0, [count])
        return _reshaped(x, sizes)

    def split_axis(self, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
        old, new = x.shape[axis], not_negative(math.prod(sizes))
        if old != new:  # For symbolic sizes, this means only that they are not provably equal.
            x = _taken(x, axis, 0, new, jnp.asarray(old) == jnp.asarray(new), DOES_NOT_SPLIT)
        return (
            x if len(sizes) == 1 else _reshaped(x, [*x.shape[:axis], *sizes, *x.shape[axis + 1 :]])
        )

    def divide(self, size: Size, divisor: Size) -> Size:
        if (quotient := size // divisor) * divisor == size:
            return quotient
        return size // max_dim(divisor, 1)  # JAX refuses a divisor that may be 0.

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        old, value = x.shape[axis], backend.runtime.to_tensor(value, x.dtype.name)
        if current_target().is_onnx:  # jax2onnx pads only by fixed widths.
            filler = jax.lax.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), value, x.dtype)
            positions = jax.lax.min(jax.lax.iota("int32", size), jnp.asarray(old, dtype="int32"))
            return jnp.take(jax.lax.concatenate([x, filler], axis), positions, axis=axis)
        widths = [(0, size - old if i == axis else 0, 0) for i in range(x.ndim)]
        return jax.lax.pad(x, value, widths)

    def crop_axis(self, x: Tensor, axis: int, size: Size, start: Size = 0) -> Tensor:
        size = not_negative(size)
        with contextlib.suppress(InconclusiveDimensionOperation):
            if start + size <= x.shape[axis]:
                return jax.lax.slice_in_dim(x, start, start + size, axis=axis)
        fits = jnp.asarray(start + size) <= jnp.asarray(x.shape[axis])
        return _taken(x, axis, start, size, fits, TOO_SHORT)

    def range(self, size: Size) -> Tensor:
        return jax.lax.iota("int32", not_negative(size))

    def zeros(self, sizes: list[Size], like: Tensor) -> Tensor:
        return jax.lax.full(list(map(not_negative, sizes)), 0, like.dtype)


def not_negative(size: Size) -> Size:
    """Write a size so that JAX sees that it is one.

    It multiplies a product such as `(h // 2 - 1) * (w // 2 - 1)` out, and loses track of its sign.
    Our own exports tell it the sign instead, which keeps the product divisible.
    """
    is_unaided = jax.export.is_symbolic_dim(size) and not current_target().is_export
    return max_dim(size, 0) if is_unaided else size


def _reshaped(x: Tensor, sizes: list[Size]) -> Tensor:
    # jax2onnx cannot convert `jnp.reshape` to a derived size.
    x = x.reshape(list(map(not_negative, sizes)))
    if current_target().is_onnx and any(map(jax.export.is_symbolic_dim, sizes)):
        # jax2onnx fuses two reshapes in a row, and then reads derived sizes off the wrong tensor.
        # A gather that changes nothing keeps them apart.
        return jnp.take(x, jax.lax.iota("int32", x.shape[0]), axis=0)
    return x


def _taken(x: Tensor, axis: int, start: Size, count: Size, fits: Tensor, message: str) -> Tensor:
    """Take `count` entries of `axis` from `start` on, and fail at run time unless `fits`."""
    positions = jax.lax.iota("int32", count) + start
    if current_target().has_assertions:
        # A check on sizes alone can raise in a SavedModel, where `raise_if` could only spoil.
        shape_assertion(fits, error_message=message)
        if min_dim(x.shape[axis], 1) != 1:  # Newer JAX refuses an axis that may be empty.
            spare = [(0, int(i == axis), 0) for i in range(x.ndim)]
            x = jax.lax.pad(x, jnp.zeros((), x.dtype), spare)
        return jnp.take(x, positions, axis=axis, mode="clip")
    # The sum keeps the check in use.
    positions += jnp.asarray(backend.checks.raise_if(~fits, message), "int32")
    return jnp.take(x, positions, axis=axis)
