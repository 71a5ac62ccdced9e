"""Indexed updates that work the same on every backend."""

from typing import Any

from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import as_tensor, summarize
from kerasutils._indexing.operation import update
from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor

__all__ = ["at"]


@plain_python
def at(x: Any) -> "_Indexer":
    """Give `x` with some elements changed: `at(x)[index].set(values)`.

    >>> x = keras.ops.zeros((2, 3))
    >>> ku.constant_value(ku.at(x)[:, -1].set([1, 2])).tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 2.0]]
    >>> ku.constant_value(ku.at(x[0])[[0, 0, 2]].add(1)).tolist()
    [2.0, 0.0, 1.0]

    In place of `set` there are `add`, `multiply`, `min` and `max`. These act once for each time
    that the index names an element, and `set` keeps the last value. `values` is broadcast to what
    the index selects, and cast to the dtype of `x`. `x` itself never changes, and the result has a
    gradient in both.

    The index is NumPy's: integers, slices, `...`, None, and arrays or tensors of integers or bools.
    A slice may start at a tensor, and then has the length of `values`. An index out of range fails
    as `error_if` does.

    Args:
        x: A dense tensor, a variable, an array or a `KerasTensor`. The result keeps its mask.
    """
    description = owner_of(x).describe(x)
    if description is not None and (description.sparse or description.ragged):
        raise TypeError(f"`at` takes a dense tensor. Received: {summarize(x)}.")
    return _Indexer(x if owner_of(x).is_tensor(x) else as_tensor(x, "x"))


class _Indexer:
    def __init__(self, x: Tensor) -> None:
        self._x = x

    @plain_python
    def __getitem__(self, index: Any) -> "_Selected":
        return _Selected(self._x, index)


class _Selected:
    def __init__(self, x: Tensor, index: Any) -> None:
        self._x, self._index = x, index

    @plain_python
    def set(self, values: Any) -> Tensor:
        """Give the tensor with `values` in place of the selected elements."""
        return update(self._x, self._index, values, "set")

    @plain_python
    def add(self, values: Any) -> Tensor:
        """Give the tensor with `values` added to the selected elements."""
        return update(self._x, self._index, values, "add")

    @plain_python
    def multiply(self, values: Any) -> Tensor:
        """Give the tensor with the selected elements multiplied by `values`."""
        return update(self._x, self._index, values, "multiply")

    @plain_python
    def min(self, values: Any) -> Tensor:
        """Give the tensor with the selected elements lowered to `values`, where those are less."""
        return update(self._x, self._index, values, "min")

    @plain_python
    def max(self, values: Any) -> Tensor:
        """Give the tensor with the selected elements raised to `values`, where those are more."""
        return update(self._x, self._index, values, "max")
