"""Comparing tensors of any backend, device and layout."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kerasutils._core.arguments import summarize, to_numpy
from kerasutils.backends import owner_of
from kerasutils.sparse.entries import host_entries, is_sparse

Compare = Callable[[np.ndarray, np.ndarray], bool]


def allclose(
    a: Any, b: Any, rtol: float = 1e-4, atol: float = 1e-4, *, equal_nan: bool = False
) -> bool:
    """Return whether `a` and `b` have the same structure and shapes, and close values.

    >>> testing.allclose({"y": keras.ops.ones((2,))}, {"y": np.array([1.0, 1.00001])})
    True
    >>> testing.allclose(np.ones((2, 1)), np.ones((2, 2)))
    False

    Args:
        a: A number, or an array, tensor or variable of any framework, dense or sparse, or a nested
            structure of them.
        b: The same. The tolerance is relative to it.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        equal_nan: Whether NaN equals NaN.
    """

    def compare(x: np.ndarray, y: np.ndarray) -> bool:
        if {x.dtype.kind, y.dtype.kind} & set("OSU"):
            return np.array_equal(x, y)
        return np.allclose(x, y, rtol, atol, equal_nan)

    return _match(a, b, compare)


def array_equal(a: Any, b: Any, *, equal_nan: bool = False) -> bool:
    """Return whether `a` and `b` have the same structure, shapes and values. Dtypes may differ.

    >>> testing.array_equal(keras.ops.ones((2,), "bfloat16"), [1, 1])
    True

    Args:
        a: Anything that `allclose` takes.
        b: The same.
        equal_nan: Whether NaN equals NaN.
    """
    return _match(a, b, lambda x, y: bool(np.all((x == y) | (equal_nan & (x != x) & (y != y)))))


def _match(a: Any, b: Any, compare: Compare) -> bool:
    a, b = (x.to_list() if hasattr(x, "ragged_rank") else x for x in (a, b))
    if a is None or b is None:
        return a is b
    if isinstance(a, Mapping) or isinstance(b, Mapping):
        both = isinstance(a, Mapping) and isinstance(b, Mapping) and a.keys() == b.keys()
        return both and all(_match(a[key], b[key], compare) for key in a)
    if is_sparse(a) or is_sparse(b):
        return _match_sparse(host_entries(a), host_entries(b), compare)
    if isinstance(a, list | tuple) or isinstance(b, list | tuple):
        a, b = (x if isinstance(x, list | tuple) else _to_array(x) for x in (a, b))
        if any(isinstance(x, np.ndarray) and not x.ndim for x in (a, b)) or len(a) != len(b):
            return False
        if not len(a):  # No row is left to show the other axes.
            return np.shape(a) == np.shape(b)
        return all(_match(x, y, compare) for x, y in zip(a, b, strict=True))
    a, b = _to_array(a), _to_array(b)
    return a.shape == b.shape and compare(a, b)


def _match_sparse(a: Any, b: Any, compare: Compare) -> bool:
    """Compare at each position that either stores. A stored zero equals a missing entry."""
    if a.shape != b.shape:
        return False
    positions, slots = np.unique(
        np.concatenate([a.indices, b.indices]), return_inverse=True, axis=0
    )
    aligned = []
    for entries, own in zip((a, b), np.split(slots.ravel(), [len(a.indices)]), strict=True):
        values = _to_array(entries.values)
        aligned.append(np.zeros(len(positions), values.dtype))
        aligned[-1][own] = values
    return compare(*aligned)


def _to_array(x: Any) -> np.ndarray:
    owner = owner_of(x)
    if owner.is_symbolic(x) or not (owner.is_tensor(x) or np.isscalar(x)):
        raise TypeError(
            f"Only numbers and tensors with values can be compared. Received: {summarize(x)}."
        )
    array = to_numpy(x)
    # NumPy has no arithmetic for bfloat16 and its like, and float32 holds them exactly.
    return array.astype("float32") if "float" in array.dtype.name and array.itemsize < 4 else array
