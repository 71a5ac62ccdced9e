"""Indexed updates on JAX, in the forms of `lax` that jax2onnx can convert too."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from kerasutils.backends.jax import internals
from kerasutils.backends.portable import indexing
from kerasutils.backends.target import current_target
from kerasutils.backends.types import Size, Tensor

_IN_RANGE = lax.GatherScatterMode.PROMISE_IN_BOUNDS


class Indexing(indexing.Indexing):
    def broadcast(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return lax.broadcast_in_dim(x, sizes, range(len(sizes) - x.ndim, len(sizes)))

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return lax.min(a, b)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return lax.max(a, b)

    def concatenate(self, tensors: list[Tensor], axis: int) -> Tensor:
        return lax.concatenate(tensors, axis)

    def running_total(self, vector: Tensor) -> Tensor:
        return lax.cumsum(vector)

    def gather(self, x: Tensor, positions: list[Tensor]) -> Tensor:
        if current_target().is_onnx:  # jax2onnx gathers along one axis only.
            rows, count = positions[0], x.shape[0]
            for size, position in zip(x.shape[1:], positions[1:], strict=False):
                rows, count = rows * jnp.asarray(size, "int32") + position, count * size
            return jnp.take(x.reshape(count, *x.shape[len(positions) :]), rows, axis=0)
        return x.at[tuple(positions)].get(mode=_IN_RANGE)

    def scatter(self, x: Tensor, positions: list[Tensor], values: Tensor, mode: str) -> Tensor:
        if mode == "multiply" and jnp.issubdtype(x.dtype, jnp.inexact):
            return self._multiplied(x, positions, values)
        return _scatter(x, positions, values, mode)

    def _multiplied(self, x: Tensor, positions: list[Tensor], values: Tensor) -> Tensor:
        """JAX has no gradient for a product with repeats, so one is attached to its value."""
        if current_target().is_export:
            return _scatter(x, positions, values, "multiply")

        def totals(values: Tensor) -> Tensor:
            return _scatter(jnp.zeros_like(x), positions, values.astype(x.dtype), "add")

        fixed = lax.stop_gradient(values)
        is_zero, is_usual = fixed == 0, (fixed != 0) & jnp.isfinite(fixed)
        product = _scatter(jnp.ones_like(x), positions, jnp.where(is_zero, 1, fixed), "multiply")
        # Each of these is 1 in value, and the factor's relative change in its gradient.
        ratios = jnp.where(is_usual, values, 1) / jnp.where(is_usual, fixed, 1)
        zeros, lone_zero = totals(is_zero), totals(jnp.where(is_zero, values, 0))
        by_zeros = jnp.where(zeros == 0, 1, jnp.where(zeros == 1, lone_zero, 0))
        return x * product * jnp.exp(totals(jnp.log(ratios))) * by_zeros

    def write_block(self, x: Tensor, positions: list[Any], values: Tensor) -> Tensor | None:
        if current_target().is_export:
            return None
        starts = [p.ravel()[0] if p.ndim else p for p in positions]
        starts = [np.int32(p) if isinstance(p, np.ndarray | np.generic) else p for p in starts]
        block = values.reshape(*(p.size for p in positions), *x.shape[len(positions) :])
        starts += [np.int32(0)] * (x.ndim - len(starts))
        return lax.dynamic_update_slice(x, block, starts, allow_negative_indices=False)

    def can_raise(self) -> bool:
        return not (current_target().is_export or internals.is_being_exported())


def _scatter(x: Tensor, positions: list[Tensor], values: Tensor, mode: str) -> Tensor:
    leading, rank = tuple(range(len(positions))), positions[0].ndim
    axes = lax.ScatterDimensionNumbers(tuple(range(rank, values.ndim)), leading, leading)
    rows = lax.concatenate([lax.expand_dims(p, [rank]) for p in positions], rank)
    name = {"set": "scatter", "clear": "scatter", "multiply": "scatter_mul"}.get(mode)
    scatter = getattr(lax, name or f"scatter_{mode}")
    return scatter(x, rows, values, axes, unique_indices=mode == "set", mode=_IN_RANGE)
