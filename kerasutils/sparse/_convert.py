"""To and from dense arrays, SciPy and the frameworks' own sparse types."""

import math
import sys
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils.backends import backend, owner_of, part
from kerasutils.backends.extras import require
from kerasutils.backends.types import Tensor
from kerasutils.sparse._order import canonical, merge_positions, sum_into
from kerasutils.sparse._tensor import INT32_MAX, SparseTensor, kernels, pattern_of
from kerasutils.utils._arguments import summarize, to_numpy
from kerasutils.utils._sizes import product


class Entries(NamedTuple):
    """A canonical sparse tensor on the host, in the dtype that it came in."""

    indices: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]


def convert_to_sparse(x: Any) -> SparseTensor:
    """Return `x` as a canonical `SparseTensor`: sorted, duplicates summed, stored zeros kept.

    >>> a = sparse.convert_to_sparse(np.array([[0, 5], [7, 0]], "float32"))
    >>> ku.constant_value(a.indices).tolist()
    [[0, 1], [1, 0]]

    In compiled code, where the indices are not known, duplicates are sorted but not merged.

    Args:
        x: A SciPy array or matrix in any format, a `tf.SparseTensor`, a JAX BCOO or BCSR, a sparse
            torch tensor, a `SparseTensor`, or a dense array or tensor.
    """
    if isinstance(x, SparseTensor):
        return canonical(x)
    if isinstance(x, keras.Variable):
        x = x.value
    if owner_of(x) is backend and backend.is_tensor(x):  # Gradients must reach it.
        if is_sparse(x):
            return canonical(SparseTensor(*kernels().from_native(x)))
        indices, _, shape = host_entries(x)
        flat = ops.convert_to_tensor(np.ravel_multi_index(tuple(indices.T), shape))
        return SparseTensor(indices, kernels().take(ops.reshape(x, (-1,)), flat), shape)
    return SparseTensor(*host_entries(x))


def to_dense(a: SparseTensor) -> Tensor:
    """Return `a` as a dense backend tensor, of at most 2^31 - 1 elements.

    >>> ku.constant_value(sparse.to_dense(sparse.SparseTensor([[2]], [1.5], (3,)))).tolist()
    [0.0, 0.0, 1.5]
    """
    pattern = pattern_of(a)
    if math.prod(filter(backend.is_fixed, a.shape)) > INT32_MAX:
        raise ValueError(
            f"A dense tensor of shape {a.shape} would have more than {INT32_MAX:,} elements. Keep "
            "it sparse, or use `to_scipy` and slice that."
        )
    flat = ops.cast(pattern.coordinates(0), "int32")
    for axis, size in list(enumerate(a.shape))[1:]:
        flat = flat * size + ops.cast(pattern.coordinates(axis), "int32")
    return backend.reshape(sum_into(a.values, flat, product(list(a.shape))), list(a.shape))


def to_scipy(a: SparseTensor) -> Any:
    """Return `a` as a canonical `scipy.sparse.coo_array`. Half precision becomes float32.

    >>> sparse.to_scipy(sparse.convert_to_sparse(np.eye(3))).nnz
    3
    """
    pattern_of(a)
    indices, values, shape = host_entries(a)
    if "float" in values.dtype.name and values.itemsize < 4:
        values = values.astype("float32")
    return require("scipy.sparse", "sparse").coo_array((values, tuple(indices.T)), shape, copy=True)


def to_native(a: SparseTensor) -> Any:
    """Return `a` as the backend's own type: `tf.SparseTensor`, JAX's BCOO, or torch's COO.

    >>> tuple(sparse.to_native(sparse.convert_to_sparse(np.eye(3))).shape)
    (3, 3)
    """
    pattern = pattern_of(a := canonical(a))
    return kernels().to_native(pattern, a.values, is_canonical=pattern.is_known)


def _is_scipy(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def is_sparse(x: Any) -> bool:
    description = owner_of(x).describe(x)
    return description.sparse if description else isinstance(x, SparseTensor) or _is_scipy(x)


def host_entries(x: Any) -> Entries:
    """Copy the entries of anything that `convert_to_sparse` takes to the host."""
    if isinstance(x, SparseTensor):
        indices, values, shape = x.indices, x.values, x.shape
    elif _is_scipy(x):
        coo = x.tocoo()
        indices, values, shape = np.stack(coo.coords, 1), coo.data, coo.shape
    elif is_sparse(x):
        indices, values, shape = part("sparse", owner_of(x)).from_native(x)
    else:
        dense = _to_host(np.array(x) if isinstance(x, list | tuple) else x)
        if not dense.ndim:
            raise ValueError("`x` is a scalar, but a sparse tensor needs at least one axis.")
        return Entries(np.argwhere(dense), dense[np.nonzero(dense)], dense.shape)
    positions, places = merge_positions(_to_host(indices))
    values = _to_host(values)
    if places is None:
        return Entries(positions, values.copy(), tuple(shape))
    sums = np.zeros(len(positions), values.dtype)
    np.add.at(sums, places, values)
    return Entries(positions, sums, tuple(shape))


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
