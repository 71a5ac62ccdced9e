"""A sparsity pattern, and the kernels on it in the form that every compiler and exporter takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._core.arguments import as_dtype, dtype_of, widened
from kerasutils.backends import backend
from kerasutils.backends.types import Size, Tensor


class RowForm(NamedTuple):
    """Compressed rows. `order` sorts the entries by row, and is None if they are sorted."""

    order: Tensor | None
    offsets: Tensor
    columns: Tensor


class Pattern:
    """Indices and a shape. Tensors that differ only in their values share one, and its cache."""

    def __init__(self, indices: Tensor, shape: tuple[Size, ...]) -> None:
        self.indices, self.shape = indices, shape
        self.is_known = not backend.values.is_symbolic(indices) and all(
            map(backend.ops.is_fixed, shape)
        )
        self._cache: dict[Any, Any] = {}

    def cached(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Give a form of the indices, computed only once if they are known."""
        # A traced value belongs to the trace, or the branch, that made it, so it is never kept.
        # Nor is one made in shape inference, which on torch has no data even for known indices.
        if not self.is_known or backend.values.is_symbolic(self.indices) or in_shape_inference():
            return self._cache[key] if key in self._cache else compute()
        if key not in self._cache:
            with backend.runtime.outside_trace():
                self._cache[key] = compute()
        return self._cache[key]

    def coordinates(self, axis: int) -> Tensor:
        """Give each entry's position along one axis."""
        return self.cached(axis % len(self.shape), lambda: ops.copy(self.indices[:, axis]))

    def transposed(self) -> "Pattern":
        """Swap a matrix's axes, and keep its entries in their order."""

        def swap() -> Pattern:
            return Pattern(
                ops.stack([self.coordinates(1), self.coordinates(0)], 1), self.shape[::-1]
            )

        return self.cached("transposed", swap)

    def has_duplicates(self) -> bool:
        """Whether two entries of a matrix, whose indices are known, share a position."""

        def check() -> bool:
            rows, columns = backend.values.to_numpy(self.indices).astype("int64").T
            positions = np.sort(rows * self.shape[1] + columns, kind="stable")
            return bool((positions[1:] == positions[:-1]).any())

        return self.cached("has_duplicates", check)

    def row_form(self) -> RowForm:
        """Compress the rows of a matrix whose indices are known."""
        return self.cached("rows", self._compress)

    def _compress(self) -> RowForm:
        rows, columns = self.coordinates(0), self.coordinates(1)
        host_rows, order = backend.values.to_numpy(rows), None
        if (host_rows[1:] < host_rows[:-1]).any():
            order = np.argsort(host_rows, kind="stable").astype(host_rows.dtype)
            host_rows, order = host_rows[order], ops.convert_to_tensor(order)
            columns = ops.take(columns, order, axis=0)
        offsets = np.searchsorted(host_rows, np.arange(self.shape[0] + 1, dtype=host_rows.dtype))
        return RowForm(order, ops.convert_to_tensor(offsets.astype(host_rows.dtype)), columns)


class Sparse:
    def segment_sum(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        return ops.segment_sum(x, segments, count)

    def segment_max(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        """What an empty segment gets is not defined."""
        return ops.segment_max(x, segments, count)

    def spmm(self, pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
        """Multiply a sparse matrix by a dense one of the same dtype."""
        terms = backend.ops.take(x, pattern.coordinates(1)) * values[:, None]
        return self.segment_sum(terms, pattern.coordinates(0), pattern.shape[0])

    def sampled(self, pattern: Pattern, x: Tensor, y: Tensor) -> Tensor:
        """Give `x @ y.T` at each entry."""
        return ops.sum(
            backend.ops.take(x, pattern.coordinates(0))
            * backend.ops.take(y, pattern.coordinates(1)),
            1,
        )

    def to_native(self, pattern: Pattern, values: Tensor, is_canonical: bool) -> Any:
        raise NotImplementedError("This backend has no sparse type of its own.")

    def from_native(self, x: Any) -> tuple[Tensor, Tensor, tuple[Size, ...]]:
        """Give the indices, values and shape of one of this framework's sparse tensors."""
        raise TypeError("A `KerasTensor` has no entries. Convert it inside a layer's `call`.")


def segment_sum(values: Tensor, segments: Tensor, count: Size) -> Tensor:
    return as_dtype(
        backend.part(Sparse).segment_sum(widened(values), segments, count), dtype_of(values)
    )


def segment_softmax(logits: Tensor, segments: Tensor, count: Size) -> Tensor:
    wide, kernels = widened(logits), backend.part(Sparse)
    largest = kernels.segment_max(ops.stop_gradient(wide), segments, count)
    weights = ops.exp(wide - backend.ops.take(largest, segments))
    totals = kernels.segment_sum(weights, segments, count)
    return as_dtype(weights / backend.ops.take(totals, segments), dtype_of(logits))
