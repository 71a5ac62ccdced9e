"""Reshaping and cropping that also hold for the stand-in sizes of Keras's shape inference.

Keras runs a layer twice, and reports a size that differs between the runs as None.
"""

import math
from typing import Any

import torch

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils.backends.portable import sizes
from kerasutils.backends.torch import stand_ins
from kerasutils.backends.torch.runtime import default_device
from kerasutils.backends.types import Size, StandIn, Tensor


def _resized(x: Tensor, axis: int, sizes: list[Size]) -> tuple:
    return (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


class Sizes(sizes.Sizes):
    def of(self, x: Tensor) -> list[Size]:
        return stand_ins.marked(list(x.shape)) if in_shape_inference() else list(x.shape)

    def marked(self, numbers: list[int]) -> list[Size]:
        return stand_ins.marked(numbers) if in_shape_inference() else numbers

    def is_fixed(self, size: Size) -> bool:
        if not in_shape_inference():
            return type(size) is int
        return type(self.marked([size])[0]) is int and not stand_ins.in_trial()

    def _may_not_fit(self, sizes: list[Size]) -> bool:
        """Whether a stand-in is among `sizes`, which need not fit where the real size will."""
        return in_shape_inference() and (StandIn in map(type, sizes) or stand_ins.in_trial())

    def smaller(self, size: Size, other: Size) -> Size:
        if isinstance(size, torch.Tensor) or isinstance(other, torch.Tensor):
            return super().smaller(size, other)
        return torch.sym_min(size, other)

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        may_not_fit = in_shape_inference() and self._may_not_fit([*sizes, *self.of(x)])
        if may_not_fit and math.prod(sizes) != x.numel():
            return x.new_ones(sizes)
        return torch.reshape(x, sizes)  # The method takes half as long again to read a list.

    def divide(self, size: Size, divisor: Size) -> Size:
        # Rounded, the sizes of Keras's two runs could come to one number, and look fixed.
        return size if type(size) is StandIn and size % divisor else size // divisor

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        widths = [0, 0] * (x.ndim - axis - 1) + [0, size - x.shape[axis]]
        if isinstance(value, torch.Tensor) or (value and not x.is_floating_point()):
            # `pad` takes its value as a float, which cannot hold every integer.
            filler = torch.as_tensor(value, device=x.device).to(x.dtype)
            return torch.cat([x, filler.expand(_resized(x, axis, widths[-1:]))], axis)
        return torch.nn.functional.pad(x, widths, value=value)

    def crop_axis(self, x: Tensor, axis: int, size: Size, start: Size = 0) -> Tensor:
        if in_shape_inference() and self._may_not_fit([start, size, self.of(x)[axis]]):
            return x.new_ones(_resized(x, axis, [size]))
        if type(start) is type(size) is type(x.shape[axis]) is int:
            return x.narrow(axis, start, size)
        # An exported slice would quietly stop at the end of the axis, where an index fails.
        return x.index_select(axis, torch.arange(size, device=x.device) + start)

    def range(self, size: Size) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=default_device())

    # Keras's forms of these would narrow 64-bit types.

    def zeros(self, sizes: list[Size], like: Tensor) -> Tensor:
        return like.new_zeros(sizes)

    def transpose(self, x: Tensor, order: list[int]) -> Tensor:
        return torch.permute(x, order)

    def flip(self, x: Tensor) -> Tensor:
        return x.flip(0)
