"""Reshaping, padding and cropping where JAX cannot prove that symbolic sizes fit."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp

# The only check on symbolic sizes that waits for the real ones. It has no public name.
from jax._src.export.shape_poly import shape_assertion
from jax.errors import InconclusiveDimensionOperation

from kerasutils.backends.target import target
from kerasutils.backends.types import Size, Tensor


def reshape(x: Tensor, sizes: list[Size]) -> Tensor:
    x = x.reshape(sizes)  # jax2onnx cannot convert `jnp.reshape` to a derived size.
    if target.is_onnx and any(map(jax.export.is_symbolic_dim, sizes)):
        # It also fuses reshapes in a row, and then reads derived sizes off the wrong tensor.
        return jnp.take(x, jax.lax.iota("int32", x.shape[0]), axis=0)
    return x


def split_axis(x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
    old, new = x.shape[axis], math.prod(sizes)
    if old != new:  # For symbolic sizes, this means only that they are not provably equal.
        fits = jnp.asarray(old) == jnp.asarray(new)
        x = _first(x, axis, new, fits, "Cannot split an axis of size {0} into {1} elements.")
    return reshape(x, [*x.shape[:axis], *sizes, *x.shape[axis + 1 :]])


def pad_axis(x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
    old, value = x.shape[axis], jnp.asarray(value, dtype=x.dtype)
    if target.is_onnx:  # jax2onnx pads only by fixed widths.
        filler = jax.lax.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), value, x.dtype)
        positions = jax.lax.min(jax.lax.iota("int32", size), jnp.asarray(old, dtype="int32"))
        return jnp.take(jax.lax.concatenate([x, filler], axis), positions, axis=axis)
    widths = [(0, size - old if i == axis else 0, 0) for i in range(x.ndim)]
    return jax.lax.pad(x, value, widths)


def crop_axis(x: Tensor, axis: int, size: Size) -> Tensor:
    with contextlib.suppress(InconclusiveDimensionOperation):
        if size <= x.shape[axis]:
            return jax.lax.slice_in_dim(x, 0, size, axis=axis)
    fits = jnp.asarray(size) <= jnp.asarray(x.shape[axis])
    return _first(x, axis, size, fits, "Cannot crop an axis of size {0} to {1}.")


def _first(x: Tensor, axis: int, count: Size, fits: Tensor, message: str) -> Tensor:
    """Take the first `count` entries of `axis`, and fail at run time unless `fits`."""
    positions = jax.lax.iota("int32", count)
    if target.is_onnx:  # It has no shape assertion, but refuses an index out of range.
        beyond = (1 - fits.astype("int32")) * jnp.asarray(x.shape[axis], dtype="int32")
        return jnp.take(x, positions + beyond, axis=axis)
    shape_assertion(fits, jnp.asarray(x.shape[axis]), jnp.asarray(count), error_message=message)
    return jnp.take(x, positions, axis=axis, mode="clip")
