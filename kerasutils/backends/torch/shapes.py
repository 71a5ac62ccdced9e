"""Reshaping and cropping that also hold for the placeholder sizes of Keras's shape inference."""

from typing import Any

import torch

from kerasutils.backends.keras_internals import placeholder_size
from kerasutils.backends.types import Size, Tensor


def is_placeholder(size: Size) -> bool:
    """Whether `size` may be the number that stands for None, or a product with it."""
    placeholder = placeholder_size()
    return placeholder is not None and size > 0 and size % placeholder == 0


def divide(size: Size, divisor: Size) -> Size:
    quotient = size // divisor
    if is_placeholder(size) and not is_placeholder(divisor) and not is_placeholder(quotient):
        return size  # Rounded down, both placeholders could come to one number, and look fixed.
    return quotient


def _resized(x: Tensor, axis: int, sizes: list[Size]) -> tuple:
    return (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def split_axis(x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
    if any(map(is_placeholder, (x.shape[axis], *sizes))):  # The real sizes may well fit.
        return x.new_ones(_resized(x, axis, sizes))
    return x.reshape(_resized(x, axis, sizes))


def pad_axis(x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
    widths = [0, 0] * (x.ndim - axis - 1) + [0, size - x.shape[axis]]
    if isinstance(value, torch.Tensor) or (value and not x.is_floating_point()):
        # `pad` takes its value as a float, which cannot hold every integer.
        filler = torch.as_tensor(value, device=x.device).to(x.dtype)
        return torch.cat([x, filler.expand(_resized(x, axis, widths[-1:]))], axis)
    return torch.nn.functional.pad(x, widths, value=value)


def crop_axis(x: Tensor, axis: int, size: Size) -> Tensor:
    if is_placeholder(size) or is_placeholder(x.shape[axis]):
        return x.new_ones(_resized(x, axis, [size]))
    if type(size) is int and type(x.shape[axis]) is int:
        return x.narrow(axis, 0, size)
    # An exported slice would quietly stop at the end of the axis, where an index fails.
    return x.index_select(axis, torch.arange(size, device=x.device))
