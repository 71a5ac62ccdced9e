"""The sparse kernels, in the form that every compiler and exporter takes."""

from typing import Any

from keras import ops

from kerasutils.backends.types import Size, Tensor
from kerasutils.sparse._pattern import Pattern


class Sparse:
    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        """Pick along axis 0."""
        return ops.take(x, positions, axis=0)

    def segment_sum(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        return ops.segment_sum(x, segments, count)

    def segment_max(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        """What an empty segment gets is not defined."""
        return ops.segment_max(x, segments, count)

    def spmm(self, pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
        """Multiply a sparse matrix by a dense one of the same dtype."""
        terms = self.take(x, pattern.coordinates(1)) * values[:, None]
        return self.segment_sum(terms, pattern.coordinates(0), pattern.shape[0])

    def sampled(self, pattern: Pattern, x: Tensor, y: Tensor) -> Tensor:
        """Give `x @ y.T` at each entry."""
        return ops.sum(
            self.take(x, pattern.coordinates(0)) * self.take(y, pattern.coordinates(1)), 1
        )

    def to_native(self, pattern: Pattern, values: Tensor, is_canonical: bool) -> Any:
        raise NotImplementedError("This backend has no sparse type of its own.")

    def from_native(self, x: Any) -> tuple[Tensor, Tensor, tuple[Size, ...]]:
        """Give the indices, values and shape of one of this framework's sparse tensors."""
        raise TypeError("A `KerasTensor` has no entries. Convert it inside a layer's `call`.")
