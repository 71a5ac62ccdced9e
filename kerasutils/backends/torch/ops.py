"""torch's ops, which also hold for the stand-in sizes of Keras's shape inference.

Keras runs a layer twice there, and reports a size that differs between the runs as None.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch

from kerasutils._compat.keras_internals import has_own_mask, in_shape_inference
from kerasutils.backends import backend
from kerasutils.backends.portable import ops
from kerasutils.backends.portable.ops import Block
from kerasutils.backends.torch import stand_ins
from kerasutils.backends.torch.internals import in_transform
from kerasutils.backends.torch.runtime import default_device, is_recording
from kerasutils.backends.types import Size, StandIn, Tensor


def _resized(x: Tensor, axis: int, sizes: list[Size]) -> tuple:
    return (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


class Ops(ops.Ops):
    def shape(self, x: Tensor) -> list[Size]:
        return stand_ins.mark_unknown(list(x.shape)) if in_shape_inference() else list(x.shape)

    def mark_unknown(self, numbers: list[int]) -> list[Size]:
        return stand_ins.mark_unknown(numbers) if in_shape_inference() else numbers

    def is_fixed(self, size: Size) -> bool:
        if not in_shape_inference():
            return type(size) is int
        return type(self.mark_unknown([size])[0]) is int and not stand_ins.in_trial()

    def _may_not_fit(self, sizes: list[Size]) -> bool:
        """Whether a stand-in is among `sizes`, which need not fit where the real size will."""
        return in_shape_inference() and (StandIn in map(type, sizes) or stand_ins.in_trial())

    def min_size(self, size: Size, other: Size) -> Size:
        if isinstance(size, torch.Tensor) or isinstance(other, torch.Tensor):
            return keras.ops.minimum(size, other)
        return torch.sym_min(size, other)

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        may_not_fit = in_shape_inference() and self._may_not_fit([*sizes, *self.shape(x)])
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
        if in_shape_inference() and self._may_not_fit([start, size, self.shape(x)[axis]]):
            return x.new_ones(_resized(x, axis, [size]))
        if type(start) is type(size) is type(x.shape[axis]) is int:
            return x.narrow(axis, start, size)
        # An exported slice would quietly stop at the end of the axis, where an index fails.
        return x.index_select(axis, torch.arange(size, device=x.device) + start)

    def range(self, size: Size) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=default_device())

    def zeros(self, sizes: list[Size], like: Tensor) -> Tensor:
        return like.new_zeros(sizes)

    def transpose(self, x: Tensor, order: list[int]) -> Tensor:
        return torch.permute(x, order)

    def flip(self, x: Tensor) -> Tensor:
        return x.flip(0)

    # Whole tensors and axes.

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

    def concatenate(self, tensors: list[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(tensors, axis)

    def split(self, x: Tensor, lengths: list[int], axis: int) -> Sequence[Tensor]:
        # Autograd would let nobody change a piece of `split` in place.
        pieces, start = [], 0
        for length in lengths:
            pieces.append(x.narrow(axis, start, length))
            start += length
        return pieces

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        if not positions.ndim:
            return self.pick(x, 0, positions)
        if positions.ndim == 1:
            return x.index_select(0, positions)
        return x.index_select(0, positions.flatten()).reshape(*positions.shape, *x.shape[1:])

    def to_scalar(self, x: Any) -> Tensor:
        if isinstance(x, torch.SymBool):
            x = torch.sym_ite(x, 1, 0)
        if isinstance(x, torch.SymInt | int):
            return torch.full((), x, dtype=torch.int32, device=default_device())
        return super().to_scalar(x)

    def select(self, pred: Tensor, a: Tensor, b: Tensor) -> Tensor:
        # `ops.where` would narrow 64-bit results.
        return super().select(pred, a, b) if a.dtype is torch.bool else torch.where(pred, a, b)

    unstack, stack = staticmethod(torch.unbind), staticmethod(torch.stack)

    def put(self, stack: Tensor, index: Tensor, value: Tensor) -> Tensor:
        return torch.index_put(stack, [index.reshape(1).long()], value[None])

    # Reading and writing elements.

    minimum, maximum = staticmethod(torch.minimum), staticmethod(torch.maximum)

    def broadcast(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return x.expand(sizes)

    def cumsum(self, x: Tensor) -> Tensor:
        return x.cumsum(x.ndim - 1, dtype=torch.int32)

    def pick(self, x: Tensor, axis: int, position: Tensor) -> Tensor:
        return x.index_select(axis, position.reshape(1)).squeeze(axis)

    def gather(self, x: Tensor, positions: list[Tensor]) -> Tensor:
        rows = _rows(x, positions)
        found = x.flatten(0, len(positions) - 1).index_select(0, rows.reshape(-1))
        return found.reshape((*rows.shape, *x.shape[len(positions) :]))

    def scatter(self, x: Tensor, positions: list[Tensor], values: Tensor, mode: str) -> Tensor:
        rows, flat = _rows(x, positions).reshape(-1), x.flatten(0, len(positions) - 1)
        values = values.reshape((rows.shape[0], *flat.shape[1:]))
        if mode in ("set", "clear"):
            return torch.index_put(flat, [rows], values).reshape(x.shape)
        rows = rows[(..., *[None] * (flat.ndim - 1))].expand_as(values)
        return flat.scatter_reduce(0, rows, values, _REDUCTIONS[mode]).reshape(x.shape)

    def repeat_eagerly(
        self, tensors: list[Tensor], counts: Tensor, size: Size, fills: list[Any]
    ) -> list[Tensor] | None:
        if (
            counts.ndim > 1
            or in_transform()
            or any(map(backend.values.is_symbolic, [counts, *tensors]))
        ):
            return None
        if counts.dtype is not torch.bool or not counts.is_cpu or not len(counts):
            return None
        if (count := int(counts.count_nonzero())) > size:
            return None
        sources = torch.nonzero_static(counts, size=size, fill_value=0)[:, 0]
        results = [x.index_select(0, sources.to(x.device)) for x in tensors]
        for x, fill in zip(results, fills, strict=True):
            x[count:] = fill
        valid = counts.new_zeros(size)
        valid[:count] = True
        return [*results, valid]

    def assign_eagerly(
        self, x: Tensor, block: Block, values: Tensor, combine: Any
    ) -> Tensor | None:
        if is_recording() or in_transform():
            return None
        index = tuple([slice(i.start, i.stop) if isinstance(i, range) else i for i in block])
        result, values = x.clone(), values.to(x.device)
        result[index] = combine(x[index], values) if combine else values
        return result

    def constant(self, array: np.ndarray, beside: Tensor) -> Tensor:
        if array.dtype.kind not in "fi" or is_recording():
            return super().constant(array, beside).to(beside.device)
        tensor = torch.from_numpy(array.copy())
        if array.ndim or beside.is_cpu:
            return tensor.to(beside.device)
        return beside.new_full((), array.item(), dtype=tensor.dtype)  # A copy would have to wait.


_REDUCTIONS = {"add": "sum", "multiply": "prod", "min": "amin", "max": "amax"}


def _rows(x: Tensor, positions: list[Tensor]) -> Tensor:
    """Number the positions as if the leading axes were one, which every exporter understands."""
    rows = positions[0].long()
    for size, position in zip(x.shape[1:], positions[1:], strict=False):
        rows = rows * size + position.long()
    return rows
