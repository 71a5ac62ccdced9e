"""JAX's ops, in forms that jax2onnx converts and that take symbolic sizes."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim, min_dim
from jax.errors import InconclusiveDimensionOperation

from kerasutils._compat.keras_internals import get_mask
from kerasutils.backends import backend
from kerasutils.backends.jax.internals import shape_assertion
from kerasutils.backends.portable import ops
from kerasutils.backends.portable.ops import DOES_NOT_SPLIT, TOO_SHORT, Block, bounds_of
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Size, Tensor


class Ops(ops.Ops):
    def shape(self, x: Tensor) -> list[Size]:
        return list(x.shape)

    def min_size(self, size: Size, other: Size) -> Size:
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
        quotient = size // divisor
        if isinstance(rest := size - quotient * divisor, int) and not rest:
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

    # Whole tensors and axes.

    takes_traced_sizes = False

    def plain_shape(self, x: Any) -> tuple[int, ...] | None:
        is_fixed = isinstance(x, jax.Array) and all(type(size) is int for size in x.shape)
        return x.shape if is_fixed and get_mask(x) is None else None

    def constant(self, array: np.ndarray, beside: Tensor) -> Tensor:
        # JAX's ops take an array at less cost than converting it first, but would narrow 64 bits.
        is_taken = not array.ndim and array.itemsize < 8 and not isinstance(beside, jax.core.Tracer)
        return array if is_taken else super().constant(array, beside)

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

    def concatenate(self, tensors: list[Tensor], axis: int = 0) -> Tensor:
        # In an export, each input may have a symbol of its own for one size.
        for other, size in enumerate(tensors[0].shape):
            if other != axis:
                tensors = [self.split_axis(x, other, [size]) for x in tensors]
        return jax.lax.concatenate(tensors, axis)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        if not jnp.ndim(positions):
            return jax.lax.dynamic_index_in_dim(x, positions, keepdims=False)
        return jnp.take(x, positions, axis=0, mode="clip")  # The default checks every element.

    def to_scalar(self, x: Tensor) -> Tensor:
        return jax.numpy.asarray(x) if jax.export.is_symbolic_dim(x) else super().to_scalar(x)

    def put(self, stack: Tensor, index: Tensor, value: Tensor) -> Tensor:
        return jax.lax.dynamic_update_index_in_dim(stack, value, index, 0)

    # Reading and writing elements.

    def broadcast(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return lax.broadcast_in_dim(x, sizes, range(len(sizes) - x.ndim, len(sizes)))

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return lax.min(a, b)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return lax.max(a, b)

    def cumsum(self, x: Tensor) -> Tensor:
        return lax.cumsum(x, x.ndim - 1)

    def gather(self, x: Tensor, positions: list[Tensor]) -> Tensor:
        if current_target().is_onnx:  # jax2onnx gathers along one axis only.
            rows, count = positions[0], x.shape[0]
            for size, position in zip(x.shape[1:], positions[1:], strict=False):
                rows, count = rows * jnp.asarray(size, "int32") + position, count * size
            return jnp.take(x.reshape(count, *x.shape[len(positions) :]), rows, axis=0)
        return x.at[tuple(positions)].get(mode=_IN_RANGE)

    def scatter(self, x: Tensor, positions: list[Tensor], values: Tensor, mode: str) -> Tensor:
        return _scatter(x, positions, values, mode)

    def write_block(self, x: Tensor, positions: list[Any], values: Tensor) -> Tensor | None:
        if current_target().is_export:
            return None
        starts = [p.ravel()[0] if p.ndim else p for p in positions]
        starts = [np.int32(p) if isinstance(p, np.ndarray | np.generic) else p for p in starts]
        block = values.reshape(*(p.size for p in positions), *x.shape[len(positions) :])
        starts += [np.int32(0)] * (x.ndim - len(starts))
        return lax.dynamic_update_slice(x, block, starts, allow_negative_indices=False)

    def fused(self, function: Callable[..., Any], tensors: tuple, *options: Hashable) -> Any:
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tensors))
        if is_traced or backend.loops.is_tracing():
            return function(*tensors, *options)
        # Their text is part of the cache's key, since -0.0 equals 0.0.
        return _fused(function, tensors, options, repr(options))

    def assign_eagerly(
        self, x: Tensor, block: Block, values: Tensor, combine: Any
    ) -> Tensor | None:
        if backend.loops.is_tracing():
            return None
        # The starts are data, so that a loop over positions compiles once.
        starts, ends = bounds_of(block)
        lengths = tuple(map(operator.sub, ends, starts))
        shape = tuple(len(axis) for axis in block if isinstance(axis, range))
        tensors = x, np.array(starts, "int32"), values
        return self.fused(_with_block, tensors, lengths, shape, combine)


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


_IN_RANGE = lax.GatherScatterMode.PROMISE_IN_BOUNDS


def _scatter(x: Tensor, positions: list[Tensor], values: Tensor, mode: str) -> Tensor:
    leading, rank = tuple(range(len(positions))), positions[0].ndim
    axes = lax.ScatterDimensionNumbers(tuple(range(rank, values.ndim)), leading, leading)
    rows = lax.concatenate([lax.expand_dims(p, [rank]) for p in positions], rank)
    name = {"set": "scatter", "clear": "scatter", "multiply": "scatter_mul"}.get(mode)
    scatter = getattr(lax, name or f"scatter_{mode}")
    return scatter(x, rows, values, axes, unique_indices=mode == "set", mode=_IN_RANGE)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _fused(function: Callable[..., Any], tensors: tuple, options: tuple, text: str) -> Any:
    return function(*tensors, *options)


def _with_block(
    x: Tensor, starts: Any, values: Tensor, lengths: tuple, shape: tuple, combine: Any
) -> Tensor:
    if combine:
        values = combine(
            lax.dynamic_slice(x, list(starts), lengths).reshape(shape),
            jnp.broadcast_to(values, shape),
        )
    return lax.dynamic_update_slice(
        x, jnp.broadcast_to(values, shape).reshape(lengths), list(starts)
    )
