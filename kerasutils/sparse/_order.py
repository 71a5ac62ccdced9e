"""The canonical form: entries sorted by position, and duplicates summed."""

from keras import ops

from kerasutils.backends import backend
from kerasutils.sparse._pattern import Pattern
from kerasutils.sparse._tensor import SparseTensor, from_pattern, pattern_of
from kerasutils.sparse.entries import merge_positions
from kerasutils.sparse.portable import Sparse
from kerasutils.sparse.segments import segment_sum


def canonical(a: SparseTensor) -> SparseTensor:
    """Sort the entries. Merging duplicates changes a size, so it needs known indices."""
    pattern = pattern_of(a)
    if backend.values.is_symbolic(a.indices):
        order = ops.argsort(a.indices[:, -1])
        for axis in reversed(range(len(a.shape) - 1)):  # Each sort is stable.
            order = backend.part(Sparse).take(
                order, ops.argsort(backend.part(Sparse).take(a.indices[:, axis], order))
            )
        indices, values = (backend.part(Sparse).take(x, order) for x in (a.indices, a.values))
        return from_pattern(Pattern(indices, pattern.shape), values)
    positions, places = merge_positions(backend.values.to_numpy(a.indices))
    if places is None:
        return a
    return SparseTensor(
        positions, segment_sum(a.values, ops.convert_to_tensor(places), len(positions)), a.shape
    )
