"""Reading and changing sizes. One that is not fixed is whatever the framework's own ops take."""

from typing import Any

from keras import ops

from kerasutils.backends import owner_of
from kerasutils.backends.types import Size, Tensor

TOO_SHORT = "An axis is shorter than the size that it is cropped to."
DOES_NOT_SPLIT = "The size of an axis is not the product of the sizes that it is split into."


class Sizes:
    def of(self, x: Tensor) -> list[Size]:
        return list(ops.shape(x))

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        """Declare the rank of `x`, if that is unknown."""
        return x

    def is_fixed(self, size: Size) -> bool:
        """Whether `size` is an int that holds for every call of the code being traced."""
        return type(size) is int

    def marked(self, numbers: list[int]) -> list[Size]:
        """Mark those of some ints that only stand in for an unknown size."""
        return numbers

    def smaller(self, size: Size, other: Size) -> Size:
        return ops.minimum(size, other)

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return ops.reshape(x, sizes)

    def split_axis(self, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
        """Reshape `axis` into `sizes`, and fail at run time if they do not fit."""
        old = self.of(x)
        return self.reshape(x, [*old[:axis], *sizes, *old[axis + 1 :]])

    def divide(self, size: Size, divisor: Size) -> Size:
        return size // divisor

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        """Lengthen `axis` to `size`, with `value` at the end."""
        padding = self.of(x)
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
