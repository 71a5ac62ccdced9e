"""Indexed updates, and selecting by the data, the same on every backend."""

import numbers
from typing import Any

import keras
import numpy as np

from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import as_tensor, dtype_of, path_text, summarize
from kerasutils._core.sizes import as_size
from kerasutils._core.structures import Layout, by_path
from kerasutils._indexing.operation import update
from kerasutils._indexing.repeating import repeated
from kerasutils._routing.independence.watching import note_slices
from kerasutils.backends import owner_of
from kerasutils.backends.types import Size, Tensor

__all__ = ["at", "compress", "repeat_each"]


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
        note_slices(index)  # For the proof that a routed branch has no capacity.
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


@plain_python
def compress(
    x: Any, mask: Tensor, size: Size | None = None, *, fill_value: Any = 0
) -> tuple[Any, Tensor]:
    """Return the items that `mask` keeps, padded to `size`, and a mask of the real ones.

    >>> x = np.int32([[3, -1, 4, -1], [-9, -2, 6, -5]])
    >>> values, valid = ku.compress(x, x > 0, 3)
    >>> ku.constant_value(values).tolist()
    [[3, 4, 0], [6, 0, 0]]
    >>> ku.constant_value(valid).tolist()
    [[True, True, False], [True, False, False]]

    This is `x[mask]` with a shape that does not depend on the data, so it compiles and exports.
    More items than `size` fail as `error_if` does.

    Args:
        x: Arrays, tensors or `KerasTensor`s, in any nesting. An item that the Keras mask of one of
            them hides is left out.
        mask: Bools, with the leading sizes of `x`. Along its last axis, the kept items move to the
            front, in order.
        size: The number of places on that axis: an int, or a size such as `dim_size(x, 1) // 2`.
            By default, as many as before.
        fill_value: What the other places hold: a number, or one for each tensor, nested like `x`.

    Returns:
        `(values, valid)`. `values` is nested like `x`, and has `valid` as its Keras mask.
    """
    mask = _read_counts(mask, "mask")
    if dtype_of(mask) != "bool":
        raise TypeError(
            f"`mask` must hold bools. Received: {summarize(mask)}. Say what you mean with a "
            "comparison, such as `mask > 0`."
        )
    return _repeat_nested(x, mask, size if size is None else as_size(size, "size"), fill_value)


@plain_python
def repeat_each(x: Any, counts: Tensor, size: Size, *, fill_value: Any = 0) -> tuple[Any, Tensor]:
    """Return each item as often as `counts` says, padded to `size`, and a mask of the real ones.

    >>> values, valid = ku.repeat_each([7, 8, 9], [2, 0, 1], 5, fill_value=-1)
    >>> ku.constant_value(values).tolist()
    [7, 7, 9, -1, -1]

    This is `np.repeat` with a shape that does not depend on the data, so it compiles and exports.
    More items than `size`, or a negative count, fail as `error_if` does.

    Args:
        x: As for `compress`.
        counts: Integers, with the leading sizes of `x`. Items are repeated along its last axis.
        size: The number of places on that axis: an int, or a size such as `4 * dim_size(x, 1)`.
        fill_value: As for `compress`.

    Returns:
        `(values, valid)`, as `compress` does.
    """
    counts = _read_counts(counts, "counts")
    if not dtype_of(counts).startswith(("bool", "int", "uint")):
        raise TypeError(
            f"`counts` must hold integers. Received: {summarize(counts)}. Round it, and cast it "
            'with `keras.ops.cast(counts, "int32")`.'
        )
    return _repeat_nested(x, counts, as_size(size, "size"), fill_value)


def _is_literal(x: Any) -> bool:
    """Whether `x` is a list of numbers, which stands for one array and not for a nesting."""
    are_numbers = (isinstance(leaf, numbers.Number | np.generic) for leaf in keras.tree.flatten(x))
    return isinstance(x, list | tuple) and all(are_numbers)


def _read_counts(counts: Any, name: str) -> Tensor:
    if _is_literal(counts):
        counts = np.array(counts, None if keras.tree.flatten(counts) else bool)
    return as_tensor(counts, name)


def _repeat_nested(
    x: Any, counts: Tensor, size: Size | None, fill_value: Any
) -> tuple[Any, Tensor]:
    x = as_tensor(x, "x") if _is_literal(x) else x
    leaves = by_path(x)
    fills = (
        by_path(fill_value)
        if keras.tree.is_nested(fill_value)
        else dict.fromkeys(leaves, fill_value)
    )
    if fills.keys() != leaves.keys():
        raise ValueError(
            f"`fill_value` must be one number, or be nested like `x`. Received: {fill_value!r}."
        )
    tensors = [as_tensor(leaf, f"x{path_text(path)}") for path, leaf in leaves.items()]
    values, valid = repeated(tensors, counts, size, [fills[path] for path in leaves])
    return Layout(x).pack(values), valid
