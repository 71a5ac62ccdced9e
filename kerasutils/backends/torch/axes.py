"""Reducing, repeating and joining on torch."""

from collections.abc import Sequence
from typing import Any

import torch

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._compat.tensor_internals import has_own_mask
from kerasutils.backends.portable import axes
from kerasutils.backends.types import Size, Tensor


class Axes(axes.Axes):
    def plain_shape(self, x: Any) -> tuple[int, ...] | None:
        if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or in_shape_inference():
            return None
        shape = x.shape
        for size in shape:
            if type(size) is not int:
                return None
        return None if has_own_mask(x) else shape

    def alias(self, x: Tensor) -> Tensor:
        return x[...]

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def where(self, keep: Tensor, x: Tensor, filler: Any) -> Tensor:
        return torch.where(keep.to(x.device), x, x.new_full((), filler))

    def reduce(self, x: Tensor, axes: tuple[int, ...], reduction: str) -> Tensor:
        if reduction == "mean":
            return x.mean(axes)
        if reduction == "max":
            return x.amax(axes)
        if reduction == "min":
            return x.amin(axes)
        if reduction == "sum":
            return x.sum(axes, dtype=x.dtype)
        for axis in reversed(axes):
            x = x.prod(axis, dtype=x.dtype)
        return x

    def repeat(self, x: Tensor, new: dict[int, Size]) -> Tensor:
        sizes = [-1] * (x.ndim + len(new))
        for axis, size in new.items():
            x, sizes[axis] = x.unsqueeze(axis), size
        return x.expand(*sizes)

    def concatenate(self, tensors: list[Tensor], axis: int) -> Tensor:
        return torch.cat(tensors, axis)

    def cut(self, x: Tensor, lengths: list[int], axis: int) -> Sequence[Tensor]:
        # Autograd would let nobody change a piece of `split` in place.
        pieces, start = [], 0
        for length in lengths:
            pieces.append(x.narrow(axis, start, length))
            start += length
        return pieces

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        if positions.ndim == 1:
            return x.index_select(0, positions)
        return x.index_select(0, positions.flatten()).reshape(*positions.shape, *x.shape[1:])
