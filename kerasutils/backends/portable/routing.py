"""Choosing branches for the rows of a tensor, and moving the rows there and back."""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.types import Tensor


class Routing:
    def has_run_time_sizes(self) -> bool:
        """Whether the code being traced may hold a size that depends on data."""
        return False

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        """Give the int32 columns of each row's `k` best float32 scores. The first wins a tie."""
        scores = ops.stop_gradient(scores)
        # XLA puts -0.0 below 0.0.
        return ops.cast(ops.top_k(ops.where(ops.equal(scores, 0), 0.0, scores), k)[1], "int32")

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        """Give the entries of each row of float32 `x` that the same row of `columns` names."""
        # Every converter has these ops, at any number of rows.
        is_named = ops.equal(columns[:, :, None], backend.sizes.range(x.shape[1]))
        return ops.sum(ops.cast(is_named, "float32") * x[:, None, :], 2)

    def counts(self, index: Tensor, bound: int) -> Tensor:
        """Count how often each number below `bound` occurs among int32 ones from 0 to `bound`."""
        is_own = ops.equal(index[..., None], backend.sizes.range(bound))
        return ops.sum(ops.cast(is_own, "int32"), tuple(range(len(index.shape))))

    def sorting(self, index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
        """Give the order that sorts int32 numbers from 0 to `bound`, and the one that undoes it."""
        order = ops.argsort(index)
        return order, ops.argsort(order)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        """Give `x[positions]`, for positions that are in range and have at least one axis."""
        return ops.take(x, positions, axis=0)

    def split(self, x: Tensor, counts: Any) -> Sequence[Tensor]:
        """Cut axis 0 into pieces. `counts` is a list of ints, or a tensor if sizes can be."""
        return [x[sum(counts[:i]) : sum(counts[: i + 1])] for i, _ in enumerate(counts)]

    def devices_for(self, x: Tensor) -> int:
        """Count the devices that share the rows of `x`, where one tensor spans several."""
        return 1

    def on_devices(
        self,
        devices: int,
        function: Callable[..., list[Tensor]],
        own: list[Tensor],
        shared: list[Tensor],
    ) -> list[Tensor]:
        """Call `function(*own, *shared)` on each device, with its part of axis 0 of `own`.

        The outputs are joined along axis 0. `devices` comes from `devices_for`.
        """
        return function(*own, *shared)
