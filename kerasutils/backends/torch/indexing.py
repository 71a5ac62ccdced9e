"""Indexed updates on torch. Keras's ops would narrow 64-bit types."""

import torch
from torch import Tensor

from kerasutils.backends.portable import indexing
from kerasutils.backends.types import Size

_REDUCTIONS = {"add": "sum", "multiply": "prod", "min": "amin", "max": "amax"}


class Indexing(indexing.Indexing):
    minimum, maximum = staticmethod(torch.minimum), staticmethod(torch.maximum)
    concatenate = staticmethod(torch.cat)

    def broadcast(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return x.expand(sizes)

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


def _rows(x: Tensor, positions: list[Tensor]) -> Tensor:
    """Number the positions as if the leading axes were one, which every exporter understands."""
    rows = positions[0].long()
    for size, position in zip(x.shape[1:], positions[1:], strict=False):
        rows = rows * size + position.long()
    return rows
