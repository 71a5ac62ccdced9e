"""The entries of any sparse or dense tensor, copied to the host."""

import sys
from typing import Any, NamedTuple

import numpy as np

from kerasutils._core.arguments import summarize, to_numpy
from kerasutils.backends import framework_of, owner_of
from kerasutils.backends.trace import Slot
from kerasutils.sparse.portable import Sparse

# While it holds a list, each new sparse tensor adds its shape and its number of entries.
sizes_seen = Slot[list[tuple] | None](None)


class CoordinateList:
    """The base of `SparseTensor`, by which code below `sparse/` recognises one."""

    __slots__ = ()
    indices: Any
    values: Any
    shape: Any


class Entries(NamedTuple):
    """A canonical sparse tensor on the host, in the dtype that it came in."""

    indices: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]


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


def _is_scipy(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def is_sparse(x: Any) -> bool:
    description = owner_of(x).describe(x)
    return description.sparse if description else isinstance(x, CoordinateList) or _is_scipy(x)


def host_entries(x: Any) -> Entries:
    """Copy the entries of anything that `convert_to_sparse` takes to the host."""
    if isinstance(x, CoordinateList):
        indices, values, shape = x.indices, x.values, x.shape
    elif _is_scipy(x):
        coo = x.tocoo()
        indices, values, shape = np.stack(coo.coords, 1), coo.data, coo.shape
    elif is_sparse(x):
        indices, values, shape = framework_of(x).part(Sparse).from_native(x)
    else:
        dense = _to_host(np.array(x) if isinstance(x, list | tuple) else x)
        if not dense.ndim:
            raise ValueError("`x` is a scalar, but a sparse tensor needs at least one axis.")
        return Entries(np.argwhere(dense), dense[np.nonzero(dense)], dense.shape)
    return Entries(*merged(_to_host(indices), _to_host(values)), tuple(shape))


def merged(indices: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort entries by position, and add up those that share one."""
    positions, places = merge_positions(indices)
    if places is None:
        return positions, values.copy()
    sums = np.zeros(len(positions), values.dtype)
    np.add.at(sums, places, values)
    return positions, sums


def _to_host(x: Any) -> np.ndarray:
    owner = owner_of(x)
    description = owner.describe(x) if owner.is_tensor(x) else None
    if description is None or description.dtype == "string" or description.ragged:
        raise TypeError(f"Expected a sparse or dense tensor of numbers. Received: {summarize(x)}.")
    if owner.is_symbolic(x):
        raise TypeError(
            f"This needs the values of {summarize(x)}, which is being traced. Convert outside the "
            "model, and give the layer indices and values."
        )
    return to_numpy(x)
