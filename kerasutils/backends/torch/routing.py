"""Moving rows on torch."""

from collections.abc import Sequence
from typing import Any

import torch

from kerasutils.backends.portable import routing
from kerasutils.backends.torch.values import is_recording
from kerasutils.backends.types import Tensor

_FEWEST_FOR_KEYS = 2048  # Fewer scores are sorted sooner than their keys are made.


class Routing(routing.Routing):
    def top_k(self, scores: Tensor, k: int) -> Tensor:
        scores = scores.detach()
        if is_recording() or scores.numel() < _FEWEST_FOR_KEYS:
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
        order = index.argsort(stable=True).int()
        return order, order.argsort(stable=True).int()

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        if positions.ndim == 1:
            return x.index_select(0, positions)
        return x.index_select(0, positions.flatten()).reshape(*positions.shape, *x.shape[1:])

    def split(self, x: Tensor, counts: Any) -> Sequence[Tensor]:
        # Copied, since autograd lets no branch change such a piece in place.
        return [piece.clone() for piece in x.split(counts)]
