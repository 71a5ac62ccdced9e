"""Products and other functions of whole sparse matrices. None builds the dense one."""

import contextlib
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._core.arguments import as_dtype, as_float, dtype_of, summarize, widened
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.sparse._tensor import (
    SparseTensor,
    canonical,
    differ,
    from_pattern,
    operand,
    pattern_of,
    with_rows,
)
from kerasutils.sparse.portable import Pattern, Sparse, segment_softmax, segment_sum


def spmm(a: SparseTensor, x: Any) -> Tensor:
    """Return the dense product `a @ x`.

    >>> a = sparse.convert_to_sparse([[0.0, 2.0], [0.0, 0.0]])
    >>> ku.constant_value(sparse.spmm(a, [[1.0], [10.0]])).tolist()
    [[20.0], [0.0]]

    Keep `a` between calls: it caches its row form, and shares it with every tensor made from it
    by `map_values` or a structured function.

    Args:
        a: A sparse matrix of shape `(m, n)`.
        x: A dense tensor of shape `(n, k)` or `(n,)`.
    """
    pattern, x = pattern_of(a, rank=2), operand(x, "x", like=a)
    if len(x.shape) not in (1, 2) or differ(x.shape[0], a.shape[1]):
        raise ValueError(
            f"`x` must have shape ({a.shape[1]}, k), to multiply a matrix of shape {a.shape}. "
            f"Received: {summarize(x)}."
        )
    if len(x.shape) == 1:
        return spmm(a, x[:, None])[:, 0]
    dtype, (values, x) = _promote(a.values, with_rows(x, a.shape[1]))
    return as_dtype(backend.part(Sparse).spmm(pattern, values, x), dtype)


def sampling_dot(x: Any, y: Any, pattern: SparseTensor) -> SparseTensor:
    """Return `pattern * (x @ y.T)`, computed at the stored entries only.

    >>> pattern = sparse.convert_to_sparse([[0.0, 2.0]])
    >>> product = sparse.sampling_dot([[3.0]], [[1.0], [10.0]], pattern)
    >>> sparse.to_scipy(product).toarray().tolist()
    [[0.0, 60.0]]

    Args:
        x: A dense tensor of shape `(m, k)`.
        y: A dense tensor of shape `(n, k)`.
        pattern: A sparse matrix of shape `(m, n)`.
    """
    entries = pattern_of(pattern, "pattern", rank=2)
    x, y = operand(x, "x", like=pattern), operand(y, "y", like=pattern)
    rows, columns = pattern.shape
    if not len(x.shape) == len(y.shape) == 2 or any(
        map(differ, (*x.shape, y.shape[0]), (rows, y.shape[1], columns))
    ):
        raise ValueError(
            f"`x` and `y` must have shapes ({rows}, k) and ({columns}, k), for a pattern of shape "
            f"{pattern.shape}. Received: {summarize(x)} and {summarize(y)}."
        )
    dtype, (values, x, y) = _promote(pattern.values, with_rows(x, rows), with_rows(y, columns))
    return from_pattern(
        entries, as_dtype(values * backend.part(Sparse).sampled(entries, x, y), dtype)
    )


def softmax(a: SparseTensor) -> SparseTensor:
    """Return the softmax of each row's stored entries. Missing ones count as minus infinity.

    >>> a = sparse.convert_to_sparse([[7.0, 0.0, 7.0], [0.0, 0.0, 0.0]])
    >>> sparse.to_scipy(sparse.softmax(a)).toarray().tolist()
    [[0.5, 0.0, 0.5], [0.0, 0.0, 0.0]]
    """
    pattern = pattern_of(a, rank=2)
    return from_pattern(
        pattern, segment_softmax(as_float(a.values), pattern.coordinates(0), a.shape[0])
    )


def transpose(a: SparseTensor) -> SparseTensor:
    """Return `a` with its axes reversed, and its entries sorted again.

    >>> sparse.transpose(sparse.random((2, 5), density=0.5)).shape
    (5, 2)
    """
    pattern = pattern_of(a)
    with backend.runtime.outside_trace() if pattern.is_known else contextlib.nullcontext():
        axes = reversed(range(len(a.shape)))
        indices = ops.stack([pattern.coordinates(axis) for axis in axes], 1)
    return canonical(from_pattern(Pattern(indices, a.shape[::-1]), a.values))


def normalize_adjacency(a: SparseTensor) -> SparseTensor:
    """Return `D^-1/2 (A + I) D^-1/2`, where `D` holds the row sums of `A + I`.

    >>> a = sparse.convert_to_sparse([[0.0, 3.0], [3.0, 0.0]])
    >>> sparse.to_scipy(sparse.normalize_adjacency(a)).toarray().round(2).tolist()
    [[0.25, 0.75], [0.75, 0.25]]

    This is the adjacency that `layers.GraphConv` expects. A row that sums to zero gives zeros.
    """
    pattern = pattern_of(a, rank=2)
    count = a.shape[0]
    if differ(*a.shape):
        raise ValueError(f"An adjacency matrix must be square. Received: shape {a.shape}.")
    if pattern.is_known:
        loops = np.repeat(np.arange(count)[:, None], 2, 1)
        indices = np.concatenate([backend.values.to_numpy(a.indices), loops])
    else:
        loops = ops.cumsum(ops.ones((count, 2), "int32"), axis=0) - 1
        indices = ops.concatenate([ops.cast(a.indices, "int32"), loops])
    values = as_float(a.values)
    dtype, values = dtype_of(values), widened(values)
    values = ops.concatenate([values, ops.ones((count,), dtype_of(values))])
    looped = canonical(SparseTensor(indices, values, a.shape))

    rows, columns = (looped._pattern.coordinates(axis) for axis in (0, 1))
    degrees = segment_sum(looped.values, rows, count)
    is_empty = ops.cast(ops.equal(degrees, 0), dtype_of(degrees))
    scales = ops.rsqrt(degrees + is_empty) * (1 - is_empty)
    scaled = backend.ops.take(scales, rows) * looped.values * backend.ops.take(scales, columns)
    return from_pattern(looped._pattern, as_dtype(scaled, dtype))


def _promote(*tensors: Tensor) -> tuple[str, list[Tensor]]:
    """Give the dtype of a product, and its operands in the dtype to compute it in."""
    dtypes = set(map(dtype_of, tensors))
    dtype = dtypes.pop() if len(dtypes) == 1 else keras.backend.result_type(*dtypes)
    return dtype, [widened(as_dtype(x, dtype)) for x in tensors]
