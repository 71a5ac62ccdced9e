"""Reducing, repeating and joining on JAX."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from kerasutils._compat.keras_internals import get_mask
from kerasutils.backends import backend
from kerasutils.backends.jax.sizes import not_negative
from kerasutils.backends.portable import axes
from kerasutils.backends.types import Size, Tensor


class Axes(axes.Axes):
    takes_traced_sizes = False

    def plain_shape(self, x: Any) -> tuple[int, ...] | None:
        is_fixed = isinstance(x, jax.Array) and all(type(size) is int for size in x.shape)
        return x.shape if is_fixed and get_mask(x) is None else None

    def alias(self, x: Tensor) -> Tensor:
        return jnp.copy(x)

    def where(self, keep: Tensor, x: Tensor, filler: Any) -> Tensor:
        return jnp.where(keep, x, backend.runtime.to_tensor(filler, x.dtype.name))

    def reduce(self, x: Tensor, axes: tuple[int, ...], reduction: str) -> Tensor:
        # Under Keras's "explicit_x64", `jnp` would start a 64-bit reduction from a 32-bit number.
        with jax.enable_x64() if x.dtype.itemsize == 8 else contextlib.nullcontext():
            return getattr(jnp, reduction)(x, axes).astype(x.dtype)

    def repeat(self, x: Tensor, new: dict[int, Size]) -> Tensor:
        sizes = list(x.shape)
        for axis, size in new.items():
            sizes.insert(axis, not_negative(size))
        return jax.lax.broadcast_in_dim(x, sizes, [i for i in range(len(sizes)) if i not in new])

    def concatenate(self, tensors: list[Tensor], axis: int) -> Tensor:
        # In an export, each input may have a symbol of its own for one size.
        for other, size in enumerate(tensors[0].shape):
            if other != axis:
                tensors = [backend.sizes.split_axis(x, other, [size]) for x in tensors]
        return jax.lax.concatenate(tensors, axis)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return jnp.take(x, positions, axis=0, mode="clip")  # The default checks every element.
