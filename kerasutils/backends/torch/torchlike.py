"""What only `kerasutils.torchlike` needs from torch."""

import torch

from kerasutils.backends.portable import torchlike
from kerasutils.backends.types import Tensor


class Torchlike(torchlike.Torchlike):
    def locate_extreme(
        self, x: Tensor, axis: int, keepdims: bool, largest: bool
    ) -> tuple[Tensor, Tensor]:
        return (torch.max if largest else torch.min)(x, axis, keepdims)

    def sum_integers(self, x: Tensor, axis: int | tuple[int, ...] | None, keepdims: bool) -> Tensor:
        return torch.sum(x, axis, keepdims)  # `ops.sum` would narrow int64 first.
