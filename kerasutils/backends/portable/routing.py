"""Moving the rows of a tensor to the branches that they chose, and back."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from kerasutils.backends.types import Tensor


class Routing:
    def has_run_time_sizes(self) -> bool:
        """Whether the code being traced may hold a size that depends on data."""
        return False

    def sorting(self, index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
        """Give the order that sorts int32 numbers from 0 to `bound`, and the one that undoes it."""
        order = ops.argsort(index)
        return order, ops.argsort(order)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        """Pick rows, at a vector of positions that are in range."""
        return ops.take(x, positions, axis=0)

    def split(self, x: Tensor, counts: Any) -> Sequence[Tensor]:
        """Cut axis 0 into pieces. `counts` is a list of ints, or a tensor if sizes can be."""
        return [x[sum(counts[:i]) : sum(counts[: i + 1])] for i, _ in enumerate(counts)]
