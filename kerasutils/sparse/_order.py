"""The canonical form: entries sorted by position, and duplicates summed."""

import numpy as np
from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.pattern import Pattern
from kerasutils.backends.types import Tensor
from kerasutils.sparse._tensor import SparseTensor, dtype_of, from_pattern, kernels, pattern_of


def merge_positions(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Give the distinct positions in order, and each entry's place there (None if unchanged)."""
    steps = np.sign(np.diff(indices.astype("int64"), axis=0))
    first_change = np.take_along_axis(steps, np.abs(steps).argmax(1)[:, None], 1)
    if (first_change > 0).all():
        return indices, None
    order = np.lexsort(indices.T[::-1])
    ordered = indices[order]
    is_new = np.concatenate([[True], (ordered[1:] != ordered[:-1]).any(1)])
    places = np.empty(len(order), "int32")
    places[order] = np.cumsum(is_new) - 1
    return ordered[is_new], places


def canonical(a: SparseTensor) -> SparseTensor:
    """Sort the entries. Merging duplicates changes a size, so it needs known indices."""
    pattern = pattern_of(a)
    if backend.is_symbolic(a.indices):
        order = ops.argsort(a.indices[:, -1])
        for axis in reversed(range(len(a.shape) - 1)):  # Each sort is stable.
            order = kernels().take(order, ops.argsort(kernels().take(a.indices[:, axis], order)))
        indices, values = (kernels().take(x, order) for x in (a.indices, a.values))
        return from_pattern(Pattern(indices, pattern.shape), values)
    positions, places = merge_positions(backend.to_numpy(a.indices))
    if places is None:
        return a
    return SparseTensor(
        positions, sum_into(a.values, ops.convert_to_tensor(places), len(positions)), a.shape
    )


def sum_into(values: Tensor, places: Tensor, count: int) -> Tensor:
    dtype = dtype_of(values)
    return narrowed(kernels().segment_sum(widened(values), places, count), dtype)


def widened(x: Tensor) -> Tensor:
    """Cast to a dtype that can be summed in: a bfloat16 sum stops growing at 256."""
    wider = {"bfloat16": "float32", "float16": "float32", "bool": "int32"}.get(dtype_of(x))
    return ops.cast(x, wider) if wider else x


def narrowed(x: Tensor, dtype: str) -> Tensor:
    return x if dtype_of(x) == dtype else ops.cast(x, dtype)
