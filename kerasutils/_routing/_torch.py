"""Moving rows on torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kerasutils._routing import portable
from kerasutils.backends.torch.runtime import is_recording
from kerasutils.backends.types import Tensor

_FEWEST_FOR_KEYS = 2048  # Fewer scores are sorted sooner than their keys are made.


class Routing(portable.Routing):
    def top_k(self, scores: Tensor, k: int) -> Tensor:
        scores = scores.detach().float()
        if is_recording():
            return self._columns_of(scores.topk(k).values, scores)
        if scores.numel() < _FEWEST_FOR_KEYS:
            return scores.sort(descending=True, stable=True).indices[:, :k].int()
        # `topk` breaks ties as it likes, so it gets integers that are in order and never equal.
        bits = scores.view(torch.int32)
        ranks = (bits & 0x7FFFFFFF) * ((bits >> 31) | 1)
        keys = (ranks.long() << 32) - torch.arange(scores.shape[1], device=scores.device)
        return keys.topk(k).indices.int()

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.gather(1, columns.long())

    def counts(self, index: Tensor, bound: int) -> Tensor:
        if is_recording():
            return super().counts(index, bound)
        flat = index.flatten()  # `bincount` would wait for a GPU.
        return flat.new_zeros(bound + 1).index_add(0, flat, torch.ones_like(flat))[:bound]

    def sorting(self, index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
        # The older ONNX converter has no stable sort. Rows of one branch may come in any order.
        order = (index.sort() if is_recording() else index.sort(stable=True)).indices.int()
        return order, order.sort().indices.int()

    def partition(self, x: Tensor, order: Any, counts: Any) -> Sequence[Tensor]:
        order = _beside(x, order)
        if not (x.requires_grad and torch.is_grad_enabled()):  # Each would get a whole gradient.
            return [x.index_select(0, positions) for positions in order.split_with_sizes(counts)]
        # Copied, since autograd lets no branch change such a part in place.
        return [part.clone() for part in x.index_select(0, order).split_with_sizes(counts)]

    def stitch(self, parts: list[Tensor], positions: Any) -> Tensor:
        return (x := torch.cat(parts)).index_select(0, _beside(x, positions))

    def devices_for(self, x: Tensor) -> int:
        if not _is_spread(x):
            return 1
        sizes = zip(x.device_mesh.shape, x.placements, strict=True)
        devices = math.prod(size for size, placement in sizes if placement.is_shard(0))
        return devices if len(x) and len(x) % devices == 0 else 1

    def on_devices(
        self,
        devices: int,
        function: Callable[..., list[Tensor]],
        own: list[Tensor],
        shared: list[Tensor],
    ) -> list[Tensor]:
        if (first := next(filter(_is_spread, own + shared), None)) is None:
            return function(*own, *shared)
        from torch.distributed.tensor import DTensor, Partial, Replicate  # Slow to import.

        mesh, whole = first.device_mesh, [Replicate()] * first.device_mesh.ndim
        parted = [p if devices > 1 and p.is_shard(0) else Replicate() for p in first.placements]
        summed = [Partial() if p.is_shard() else p for p in parted]

        def local(x: Tensor, placements: list, of_gradient: list) -> Tensor:
            x = x if _is_spread(x) else DTensor.from_local(x, mesh, whole)
            return x.redistribute(mesh, placements).to_local(grad_placements=of_gradient)

        outputs = function(
            *(local(x, parted, parted) for x in own), *(local(x, whole, summed) for x in shared)
        )
        return [DTensor.from_local(y, mesh, parted) for y in outputs]


def _is_spread(x: Tensor) -> bool:
    """Whether `x` is a `DTensor`, as under Keras's `ModelParallel`."""
    return hasattr(x, "device_mesh")


def _beside(x: Tensor, positions: np.ndarray) -> Tensor:
    """Give positions as a tensor that can index `x`."""
    tensor = (
        torch.from_numpy(positions) if x.is_cpu else torch.as_tensor(positions, device=x.device)
    )
    if not _is_spread(x):
        return tensor
    from torch.distributed.tensor import DTensor  # Slow to import.

    return DTensor.from_local(tensor, x.device_mesh)
