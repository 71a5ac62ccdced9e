"""Reading and writing the elements that some positions name.

`positions` holds an int32 tensor for each of the leading axes. They have one shape, and are in
range. The values have that shape, followed by the sizes of the other axes.
"""

from typing import Any

from keras import ops

from kerasutils.backends.types import Size, Tensor


class Indexing:
    def broadcast(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return ops.broadcast_to(x, sizes)

    def minimum(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.minimum(a, b)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.maximum(a, b)

    def concatenate(self, tensors: list[Tensor], axis: int) -> Tensor:
        return ops.concatenate(tensors, axis)

    def running_total(self, vector: Tensor) -> Tensor:
        return ops.cumsum(vector, 0, "int32")

    def pick(self, x: Tensor, axis: int, position: Tensor) -> Tensor:
        """Index one axis by a scalar that is in range."""
        return x[(*[slice(None)] * axis, position)]

    def gather(self, x: Tensor, positions: list[Tensor]) -> Tensor:
        return x[tuple(positions)]

    def scatter(self, x: Tensor, positions: list[Tensor], values: Tensor, mode: str) -> Tensor:
        """Give `x`, updated. Positions may repeat, except where `mode` is "set".

        The other modes are "add", "multiply", "min", "max", and "clear", which sets to zeros.
        """
        reduction = {"set": None, "clear": None, "multiply": "mul"}.get(mode, mode)
        rows = ops.reshape(ops.stack(positions, -1), (-1, len(positions)))
        values = ops.reshape(values, (-1, *x.shape[len(positions) :]))
        return ops.scatter_update(x, rows, values, **{"reduction": reduction} if reduction else {})

    def write_block(self, x: Tensor, positions: list[Any], values: Tensor) -> Tensor | None:
        """Set a block, if there is a faster way than `scatter`.

        Each of `positions` is a scalar, or counts up by one. They are not broadcast.
        """
        return None

    def can_raise(self) -> bool:
        """Whether a failed check is sure to raise, if any output depends on it."""
        return False
