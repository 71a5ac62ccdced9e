"""What routing needs from a framework: choosing branches for rows, and moving the rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor


class Routing:
    def needs_whole_batches(self) -> bool:
        """Whether what is being traced can have neither loops nor sizes that follow data."""
        return not backend.loops.has_loops()

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        """Give the int32 columns of each row's `k` best float32 scores. The first wins a tie."""
        scores = ops.stop_gradient(scores)
        if current_target().is_export:  # OpenVINO breaks ties as it likes, so take only values.
            return self._columns_of(ops.top_k(scores, k)[0], scores)
        scores = ops.where(ops.equal(scores, 0), 0.0, scores)  # XLA puts -0.0 below 0.0.
        return ops.cast(ops.top_k(scores, k)[1], "int32")

    def _columns_of(self, best: Tensor, scores: Tensor) -> Tensor:
        """Find each row's `best` in its `scores`. The nth of equal ones is the nth such column."""
        earlier = np.tri(int(best.shape[1]), dtype="int32")
        repeats = ops.cast(ops.equal(best[:, :, None], best[:, None, :]), "int32")
        nth = ops.sum(repeats * ops.convert_to_tensor(earlier), 2)
        seen = ops.cumsum(ops.cast(ops.equal(best[:, :, None], scores[:, None, :]), "int32"), 2)
        columns = ops.sum(ops.cast(seen < nth[:, :, None], "int32"), 2)
        return ops.minimum(columns, scores.shape[1] - 1)  # No column equals a NaN.

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        """Give the entries of each row of float32 `x` that the same row of `columns` names."""
        # Every converter has these ops, at any number of rows.
        is_named = ops.equal(columns[:, :, None], backend.ops.range(x.shape[1]))
        return ops.sum(ops.cast(is_named, "float32") * x[:, None, :], 2)

    def counts(self, index: Tensor, bound: int) -> Tensor:
        """Count how often each number below `bound` occurs among int32 ones from 0 to `bound`."""
        is_own = ops.equal(index[..., None], backend.ops.range(bound))
        return ops.sum(ops.cast(is_own, "int32"), tuple(range(len(index.shape))))

    def sorting(self, index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
        """Give the order that sorts int32 numbers from 0 to `bound`, and the one that undoes it."""
        order = ops.argsort(index)
        return order, ops.argsort(order)

    def partition(self, x: Tensor, order: Any, counts: Any) -> Sequence[Tensor]:
        """Cut `x[order]` into parts of `counts` rows.

        `order` is an array and `counts` a list, or both are tensors where sizes can follow data.
        """
        return [backend.ops.take(x, part) for part in np.split(order, np.cumsum(counts[:-1]))]

    def stitch(self, parts: list[Tensor], positions: Any) -> Tensor:
        """Undo `partition`: join `parts`, and take the rows at `positions`."""
        return backend.ops.take(backend.ops.concatenate(parts), positions)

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
