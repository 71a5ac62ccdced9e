"""The ops that features are written on, where `keras.ops` will not do.

Each framework has its own form, since Keras's ops narrow 64-bit types, refuse some symbolic sizes,
and cannot run in `tf.data` on another backend. A size that is not fixed is whatever the framework's
own ops take.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils.backends import owner_of
from kerasutils.backends.types import Size, Tensor

TOO_SHORT = "An axis is shorter than the size that it is cropped to."
DOES_NOT_SPLIT = "The size of an axis is not the product of the sizes that it is split into."

# For each axis, a position or a range of step 1. They are in range, and select something.
Block = Sequence[int | range]


def bounds_of(block: Block) -> tuple[list[int], list[int]]:
    """Give where `block` starts on each axis, and where it ends."""
    ranges = [x if isinstance(x, range) else range(x, x + 1) for x in block]
    return [x.start for x in ranges], [x.stop for x in ranges]


class Ops:
    promotes = True  # Whether an operator takes two dtypes. If not, an array takes the tensor's.

    def shape(self, x: Tensor) -> list[Size]:
        return list(ops.shape(x))

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        """Declare the rank of `x`, if that is unknown."""
        return x

    def is_fixed(self, size: Size) -> bool:
        """Whether `size` is an int that holds for every call of the code being traced."""
        return type(size) is int

    def mark_unknown(self, numbers: list[int]) -> list[Size]:
        """Mark those of some ints that only stand in for an unknown size."""
        return numbers

    def min_size(self, size: Size, other: Size) -> Size:
        """Give the smaller of two sizes, as one that stays open if either is."""
        are_ints = isinstance(size, int) and isinstance(other, int)
        return min(size, other) if are_ints else self.minimum(size, other)

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return ops.reshape(x, sizes)

    def split_axis(self, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
        """Reshape `axis` into `sizes`, and fail at run time if they do not fit."""
        old = self.shape(x)
        return self.reshape(x, [*old[:axis], *sizes, *old[axis + 1 :]])

    def divide(self, size: Size, divisor: Size) -> Size:
        return size // divisor

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        """Lengthen `axis` to `size`, with `value` at the end."""
        padding = self.shape(x)
        padding[axis] = size - padding[axis]
        return ops.concatenate([x, ops.full(padding, value, x.dtype)], axis)

    def crop_axis(self, x: Tensor, axis: int, size: Size, start: Size = 0) -> Tensor:
        """Keep `size` entries of `axis` from `start` on, and fail at run time if it has fewer."""
        return x[(slice(None),) * axis + (slice(start, start + size),)]

    def zeros(self, sizes: list[Size], like: Tensor) -> Tensor:
        return ops.zeros(sizes, like.dtype)

    def range(self, size: Size) -> Tensor:
        """Give the int32 numbers below `size`."""
        return ops.arange(size, dtype="int32")

    def transpose(self, x: Tensor, order: list[int]) -> Tensor:
        return ops.transpose(x, order)

    def flip(self, x: Tensor) -> Tensor:
        """Reverse axis 0."""
        return ops.flip(x, 0)

    def is_size(self, x: Any) -> bool:
        """Whether a scalar that is no int follows from sizes alone, and not from data."""
        return owner_of(x).is_symbolic_size(x)

    def as_data(self, x: Any) -> Any:
        """Give the result of an op in a form that `is_size` denies, as it does in an eager call."""
        return x

    # Whole tensors and axes.

    takes_traced_sizes = True  # Whether a new axis may have a traced tensor as its size.

    def plain_shape(self, x: Any) -> tuple[int, ...] | None:
        """Give the shape of a dense backend tensor with fixed sizes and no mask, or else None.

        This is the quick test that lets an eager call reuse a plan.
        """
        return None

    def constant(self, array: np.ndarray, beside: Tensor) -> Tensor:
        """Make a tensor of the same dtype, on the device of `beside`."""
        return ops.convert_to_tensor(array, array.dtype.name)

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
        return ops.broadcast_to(x, [new.get(i, n) for i, n in enumerate(self.shape(x))])

    def append_axes(self, x: Tensor, count: int) -> Tensor:
        return x[(..., *[None] * count)]

    def concatenate(self, tensors: list[Tensor], axis: int = 0) -> Tensor:
        return ops.concatenate(tensors, axis)

    def split(self, x: Tensor, lengths: list[int], axis: int) -> Sequence[Tensor]:
        """Cut `axis` into pieces of these lengths, which fill it."""
        starts = itertools.accumulate(lengths, initial=0)
        pairs = zip(lengths, starts, strict=False)
        return [self.crop_axis(x, axis, length, start) for length, start in pairs]

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        """Give `x[positions]`, for positions of any rank that are in range."""
        return ops.take(x, positions, axis=0)

    def to_scalar(self, x: Tensor) -> Tensor:
        """Turn a one-element tensor, a variable or a symbolic size into a rank-0 tensor."""
        x = ops.convert_to_tensor(x)
        return ops.reshape(x, ()) if len(x.shape) else x

    def select(self, pred: Tensor, a: Tensor, b: Tensor) -> Tensor:
        # onnxruntime has no `Where` between bools.
        if keras.backend.standardize_dtype(a.dtype) == "bool":
            return ops.logical_or(ops.logical_and(pred, a), ops.logical_and(~pred, b))
        return ops.where(pred, a, b)

    def unstack(self, x: Tensor) -> Sequence[Tensor]:
        return ops.unstack(x)

    def stack(self, tensors: list[Tensor]) -> Tensor:
        return ops.stack(tensors)

    def put(self, stack: Tensor, index: Tensor, value: Tensor) -> Tensor:
        """Give `stack` with `value` at `index`."""
        return ops.scatter_update(stack, ops.reshape(index, (1, 1)), value[None])

    # Reading and writing elements.
    # `positions` holds an int32 tensor for each of the leading axes. They have one shape, and are
    # in range. The values have that shape, followed by the sizes of the other axes.

    def broadcast(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return ops.broadcast_to(x, sizes)

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.minimum(a, b)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.maximum(a, b)

    def cumsum(self, x: Tensor) -> Tensor:
        """Give the cumulative sum of int32 numbers along the last axis."""
        return ops.cumsum(x, len(x.shape) - 1, "int32")

    def pick(self, x: Tensor, axis: int, position: Tensor) -> Tensor:
        """Index one axis by a scalar that is in range."""
        return x[(*[slice(None)] * axis, position)]

    def gather(self, x: Tensor, positions: list[Tensor]) -> Tensor:
        return x[tuple(positions)]

    def scatter(self, x: Tensor, positions: list[Tensor], values: Tensor, mode: str) -> Tensor:
        """Give `x`, updated. Positions may repeat, except where `mode` is "set".

        The other modes are "add", "multiply", "min", "max", and "clear", which sets to zeros.
        """
        reduction = {"set": None, "clear": None, "multiply": "mul"}.get(mode, mode)
        rows = ops.reshape(ops.stack(positions, -1), (-1, len(positions)))
        values = ops.reshape(values, (-1, *x.shape[len(positions) :]))
        return ops.scatter_update(x, rows, values, **{"reduction": reduction} if reduction else {})

    def write_block(self, x: Tensor, positions: list[Any], values: Tensor) -> Tensor | None:
        """Set a block, if there is a faster way than `scatter`.

        Each of `positions` is a scalar, or counts up by one. They are not broadcast.
        """
        return None

    # Faster ways for eager calls.

    def fused(self, function: Callable[..., Any], tensors: tuple, *options: Hashable) -> Any:
        """Call the pure `function(*tensors, *options)`, as one program if that is faster."""
        return function(*tensors, *options)

    def assign_eagerly(
        self, x: Tensor, block: Block, values: Tensor, combine: Any
    ) -> Tensor | None:
        """Give a copy of `x` with `values`, or `combine(old, values)`, in `block`."""
        return None

    def repeat_eagerly(
        self, tensors: list[Tensor], counts: Tensor, size: Size, fills: list[Any]
    ) -> list[Tensor] | None:
        """Give what `repeat_each` does, as one list, if it succeeds and there is a faster way."""
        return None
