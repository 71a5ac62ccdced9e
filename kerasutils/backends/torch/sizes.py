"""Reshaping and cropping that also hold for the placeholder sizes of Keras's shape inference.

On torch, Keras infers shapes by running a layer twice, with 83 and then 89 in place of each None.
An output size that differs between the two runs is reported as None.
"""

from typing import Any

import torch

from kerasutils.backends.keras_internals import placeholder_size
from kerasutils.backends.portable import sizes
from kerasutils.backends.types import Size, Tensor


def _is_placeholder(size: Size) -> bool:
    """Whether `size` may be the number that stands for None, or a product with it."""
    placeholder = placeholder_size()
    return placeholder is not None and size > 0 and size % placeholder == 0


def _resized(x: Tensor, axis: int, sizes: list[Size]) -> tuple:
    return (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


class Sizes(sizes.Sizes):
    def of(self, x: Tensor) -> list[Size]:
        return list(x.shape)

    def is_fixed(self, size: Size) -> bool:
        return type(size) is int and not _is_placeholder(size)

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return x.reshape(sizes)

    def split_axis(self, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
        # A placeholder need not divide as the real size will, so only the shape is made.
        if any(map(_is_placeholder, (x.shape[axis], *sizes))):
            return x.new_ones(_resized(x, axis, sizes))
        return x.reshape(_resized(x, axis, sizes))

    def round_up(self, size: Size, multiple: int) -> Size:
        # Rounded up, both placeholders could come to the same number, and pass for a fixed size.
        return size * multiple if _is_placeholder(size) else super().round_up(size, multiple)

    def divide(self, size: Size, divisor: Size) -> Size:
        quotient = size // divisor
        if _is_placeholder(size) and not _is_placeholder(divisor) and not _is_placeholder(quotient):
            return size  # Rounded down, both placeholders could come to one number, and look fixed.
        return quotient

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        widths = [0, 0] * (x.ndim - axis - 1) + [0, size - x.shape[axis]]
        if isinstance(value, torch.Tensor) or (value and not x.is_floating_point()):
            # `pad` takes its value as a float, which cannot hold every integer.
            filler = torch.as_tensor(value, device=x.device).to(x.dtype)
            return torch.cat([x, filler.expand(_resized(x, axis, widths[-1:]))], axis)
        return torch.nn.functional.pad(x, widths, value=value)

    def crop_axis(self, x: Tensor, axis: int, size: Size) -> Tensor:
        if _is_placeholder(size) or _is_placeholder(x.shape[axis]):
            return x.new_ones(_resized(x, axis, [size]))
        if type(size) is int and type(x.shape[axis]) is int:
            return x.narrow(axis, 0, size)
        # An exported slice would quietly stop at the end of the axis, where an index fails.
        return x.index_select(axis, torch.arange(size, device=x.device))

    # Keras's forms of these would narrow 64-bit types.

    def zeros(self, sizes: list[Size], like: Tensor) -> Tensor:
        return like.new_zeros(sizes)

    def transpose(self, x: Tensor, order: list[int]) -> Tensor:
        return x.permute(order)

    def flip(self, x: Tensor) -> Tensor:
        return x.flip(0)
