"""What only `kerasutils.torchlike` needs from a framework."""

import keras
from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.types import Size, Tensor


class Torchlike:
    def locate_extreme(
        self, x: Tensor, axis: int, keepdims: bool, largest: bool
    ) -> tuple[Tensor, Tensor]:
        """Give the largest or smallest elements along `axis`, and their positions.

        The first of equals wins, or the first NaN, and only it gets a gradient.
        """
        # The backends' `argmax` of floats disagree on NaN, so rank the elements as integers.
        extreme = (ops.max if largest else ops.min)(ops.stop_gradient(x), axis, True)
        rank = ops.cast(ops.equal(x, extreme), "int32")
        if keras.backend.is_float_dtype(x.dtype):  # Not every `max` passes a NaN on.
            rank = rank + 2 * ops.cast(ops.isnan(x), "int32")
        positions = ops.expand_dims(ops.argmax(rank, axis), axis)
        found = ops.take_along_axis(x, positions, axis), positions
        return found if keepdims else (ops.squeeze(found[0], axis), ops.squeeze(found[1], axis))

    def broadcast(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return ops.broadcast_to(x, sizes)

    def take_along(self, x: Tensor, positions: Tensor, axis: int) -> Tensor:
        """Pick along `axis`. On every other axis, the two tensors have the same sizes."""
        return ops.take_along_axis(x, positions, axis)

    def running_sum(self, x: Tensor, axis: int) -> Tensor:
        """Sum along `axis` in the dtype of `x`."""
        return ops.cumsum(x, axis, x.dtype)

    def sum_integers(self, x: Tensor, axis: int | tuple[int, ...] | None, keepdims: bool) -> Tensor:
        """Sum integers in at least their own width."""
        return ops.sum(x, axis, keepdims)

    def multiply_integer_matrices(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def gpu_name(self, kind: str, index: int | None) -> str | None:
        """Turn "gpu", "cuda", "mps" or "xpu" into a name for `keras.device`, or None if absent."""
        return f"gpu:{index or 0}" if backend.runtime.is_gpu_available() else None

    def freezes_state(self) -> bool:
        """Whether the code running now is being traced, and cannot update a global variable."""
        return False
