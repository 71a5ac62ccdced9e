"""Moving rows on torch."""

from collections.abc import Sequence
from typing import Any

import torch

from kerasutils.backends.portable import routing
from kerasutils.backends.torch.runtime import default_device
from kerasutils.backends.types import Size, Tensor


class Routing(routing.Routing):
    def range(self, size: Size) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=default_device())

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return x.index_select(0, positions)

    def split(self, x: Tensor, counts: Any) -> Sequence[Tensor]:
        # Copied, since autograd lets no branch change such a piece in place.
        return [piece.clone() for piece in x.split(counts)]
