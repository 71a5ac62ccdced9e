"""Moving rows on torch."""

from collections.abc import Sequence
from typing import Any

from kerasutils.backends.portable import routing
from kerasutils.backends.types import Tensor


class Routing(routing.Routing):
    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return x.index_select(0, positions)

    def split(self, x: Tensor, counts: Any) -> Sequence[Tensor]:
        # Copied, since autograd lets no branch change such a piece in place.
        return [piece.clone() for piece in x.split(counts)]
