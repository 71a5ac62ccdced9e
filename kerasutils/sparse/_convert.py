"""To and from dense arrays, SciPy and the frameworks' own sparse types."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._core.extras import require
from kerasutils._core.sizes import product
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor
from kerasutils.sparse._order import canonical
from kerasutils.sparse._tensor import INT32_MAX, SparseTensor, pattern_of
from kerasutils.sparse.entries import host_entries, is_sparse
from kerasutils.sparse.portable import Sparse
from kerasutils.sparse.segments import segment_sum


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
    if owner_of(x) is backend.values and backend.values.is_tensor(x):  # Gradients must reach it.
        if is_sparse(x):
            return canonical(SparseTensor(*backend.part(Sparse).from_native(x)))
        indices, _, shape = host_entries(x)
        flat = ops.convert_to_tensor(np.ravel_multi_index(tuple(indices.T), shape))
        return SparseTensor(indices, backend.part(Sparse).take(ops.reshape(x, (-1,)), flat), shape)
    return SparseTensor(*host_entries(x))


def to_dense(a: SparseTensor) -> Tensor:
    """Return `a` as a dense backend tensor, of at most 2^31 - 1 elements.

    >>> ku.constant_value(sparse.to_dense(sparse.SparseTensor([[2]], [1.5], (3,)))).tolist()
    [0.0, 0.0, 1.5]
    """
    pattern = pattern_of(a)
    if math.prod(filter(backend.ops.is_fixed, a.shape)) > INT32_MAX:
        raise ValueError(
            f"A dense tensor of shape {a.shape} would have more than {INT32_MAX:,} elements. Keep "
            "it sparse, or use `to_scipy` and slice that."
        )
    flat = ops.cast(pattern.coordinates(0), "int32")
    for axis, size in list(enumerate(a.shape))[1:]:
        flat = flat * size + ops.cast(pattern.coordinates(axis), "int32")
    return backend.ops.reshape(segment_sum(a.values, flat, product(list(a.shape))), list(a.shape))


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
    return backend.part(Sparse).to_native(pattern, a.values, is_canonical=pattern.is_known)
