"""Functions of the stored entries alone. The pattern is kept, and what is missing stays zero."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from kerasutils._core.arguments import as_float, summarize
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.sparse._tensor import (
    SparseTensor,
    differ,
    from_pattern,
    operand,
    pattern_of,
    with_rows,
)


def map_values(fn: Callable[[Tensor], Tensor], a: SparseTensor) -> SparseTensor:
    """Return `a` with `fn(a.values)` as its values.

    >>> a = sparse.convert_to_sparse([[0.0, 3.0]])
    >>> sparse.to_scipy(sparse.map_values(lambda v: v + 1, a)).toarray().tolist()
    [[0.0, 4.0]]
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function. Received: {summarize(fn)}.")
    return from_pattern(pattern_of(a), fn(a.values))


def structured_exp(a: SparseTensor) -> SparseTensor:
    """Return the exponential of each stored entry.

    >>> a = sparse.SparseTensor([[0, 1]], [0.0], (1, 2))
    >>> sparse.to_scipy(sparse.structured_exp(a)).toarray().tolist()
    [[0.0, 1.0]]
    """
    return map_values(ops.exp, a)


def structured_log(a: SparseTensor) -> SparseTensor:
    """Return the natural logarithm of each stored entry.

    >>> a = sparse.convert_to_sparse([[0.0, 1.0]])
    >>> sparse.to_scipy(sparse.structured_log(a)).toarray().tolist()
    [[0.0, 0.0]]
    """
    return map_values(ops.log, a)


def structured_sigmoid(a: SparseTensor) -> SparseTensor:
    """Return the sigmoid of each stored entry.

    >>> a = sparse.SparseTensor([[0, 1]], [0.0], (1, 2))
    >>> sparse.to_scipy(sparse.structured_sigmoid(a)).toarray().tolist()
    [[0.0, 0.5]]
    """
    return map_values(lambda values: ops.sigmoid(as_float(values)), a)


def structured_add(a: SparseTensor, b: Any) -> SparseTensor:
    """Add `b`, a scalar or one value for each column, to each stored entry.

    >>> a = sparse.convert_to_sparse([[0.0, 3.0]])
    >>> sparse.to_scipy(sparse.structured_add(a, [10.0, 20.0])).toarray().tolist()
    [[0.0, 23.0]]
    """
    return _combine(ops.add, a, b)


def structured_multiply(a: SparseTensor, b: Any) -> SparseTensor:
    """Multiply each stored entry by `b`, a scalar or one value for each column.

    >>> a = sparse.convert_to_sparse([[0.0, 3.0]])
    >>> sparse.to_scipy(sparse.structured_multiply(a, 2)).toarray().tolist()
    [[0.0, 6.0]]
    """
    return _combine(ops.multiply, a, b)


def structured_pow(a: SparseTensor, b: Any) -> SparseTensor:
    """Raise each stored entry to the power `b`, a scalar or one value for each column.

    >>> a = sparse.convert_to_sparse([[0.0, 3.0]])
    >>> sparse.to_scipy(sparse.structured_pow(a, 0)).toarray().tolist()
    [[0.0, 1.0]]
    """
    pattern_of(a)
    if isinstance(b, int | np.integer) and b < 0 and "int" in a.dtype:
        raise ValueError(f"Integer entries cannot be raised to {b}. Cast them to floats first.")
    return _combine(ops.power, a, b)


def structured_minimum(a: SparseTensor, b: Any) -> SparseTensor:
    """Lower each stored entry to at most `b`, a scalar or one value for each column.

    >>> a = sparse.convert_to_sparse([[0.0, 3.0]])
    >>> sparse.to_scipy(sparse.structured_minimum(a, -1)).toarray().tolist()
    [[0.0, -1.0]]
    """
    return _combine(ops.minimum, a, b)


def structured_maximum(a: SparseTensor, b: Any) -> SparseTensor:
    """Raise each stored entry to at least `b`, a scalar or one value for each column.

    >>> a = sparse.convert_to_sparse([[0.0, 3.0]])
    >>> sparse.to_scipy(sparse.structured_maximum(a, 5)).toarray().tolist()
    [[0.0, 5.0]]
    """
    return _combine(ops.maximum, a, b)


def _combine(op: Callable[[Tensor, Any], Tensor], a: SparseTensor, b: Any) -> SparseTensor:
    pattern = pattern_of(a)
    if isinstance(b, np.generic):
        b = b.item()
    if not isinstance(b, bool | int | float):
        b = operand(b, "b", like=a)
        if len(b.shape) == 1 and not differ(b.shape[0], a.shape[-1]):
            b = backend.ops.take(with_rows(b, a.shape[-1]), pattern.coordinates(-1))
        elif len(b.shape):
            raise ValueError(
                f"`b` must be a scalar, or hold one value for each of the {a.shape[-1]} columns. "
                f"Received: {summarize(b)}."
            )
    return from_pattern(pattern, op(a.values, b))
