"""Reading items, `x[i]`, by run-time numbers and from lists of a run-time length."""

import functools
import operator
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._autograph import runs
from kerasutils._autograph.conditions import is_tensor
from kerasutils._autograph.crossing import as_index
from kerasutils._autograph.failures import fail_with
from kerasutils._autograph.memory import memory_of, note_memory
from kerasutils._autograph.merging import Conflict, Merging
from kerasutils._autograph.numbers import (
    INT32,
    Number,
    as_number,
    is_size,
    is_within,
    whole_number,
)
from kerasutils._autograph.running import Refusal, running
from kerasutils._autograph.values import Slot
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import read_tensor
from kerasutils._core.arguments import dtype_of
from kerasutils._indexing.entries import by_integers
from kerasutils.backends import backend, owner_of

_CONTAINERS = {list, tuple, dict, str}
_BASIC = {Number, int, slice, type(None), type(...)}


class _Answer:
    """Gives its index, for an item that has been worked out already."""

    def __getitem__(self, item: Any) -> Any:
        return item


def indexed(x: Any, index: Any) -> tuple[Any, Any]:
    """Give `x` and `index` in forms for which `x[index]` does what Python would."""
    if not ((call := running()) and call.is_traced):
        return x, index
    if runs.has_run(x):
        return _Answer(), _item_with_runs(x, index)
    is_traced = type(index) is Number or (is_tensor(index) and owner_of(index).is_symbolic(index))
    if isinstance(x, list | tuple) and is_traced:
        return _Answer(), _item_at_run_time(x, index)
    if isinstance(x, list | tuple | dict | str):
        return x, index
    entries = entries_of(index)
    is_by_tensor = any(type(e) is Number or _is_symbolic(e) for e in entries)
    if is_by_tensor and isinstance(x, np.ndarray | keras.Variable):
        x = read_tensor(x, "an array")
    if ops.is_tensor(x) and makes_view(entries) and any(map(_is_run_time_integer, entries)):
        return _Answer(), _picked(x, entries)
    if not ops.is_tensor(x):
        index = tuple(map(_to_the_end, index)) if type(index) is tuple else _to_the_end(index)
    return x, as_index(index)


def _to_the_end(entry: Any) -> Any:
    """Spell out the end of `i:`. To `at`, a slice that starts at a tensor may be shorter."""
    if type(entry) is slice and type(entry.start) is Number and entry.stop is entry.step is None:
        return slice(entry.start, INT32[1])
    return entry


def _is_run_time_integer(x: Any) -> bool:
    return type(x) is Number or (_is_symbolic(x) and dtype_of(x) != "bool")


def _picked(x: Any, entries: tuple) -> Any:
    """Index by run-time integers. JAX would clamp one out of range, and torch need its value."""
    sizes, rest = backend.ops.of(x), list[Any]()
    axis, skipped = 0, len(sizes) - sum(e is not None and e is not ... for e in entries)
    positions: dict[int, Any] = {}
    for entry in entries:
        if _is_run_time_integer(entry) and skipped >= 0:
            positions[axis] = _position(entry, sizes[axis])
        else:
            rest.append(as_index(entry))
        axis += skipped if entry is ... else entry is not None
    for axis in reversed(positions):
        x = backend.ops.pick(x, axis, positions[axis])
    is_whole = all(type(e) is slice and e.start is e.stop is e.step is None for e in rest)
    return x if is_whole else x[tuple(rest)]


def _position(index: Any, size: Any) -> Any:
    """Give an integer as an int32 scalar from 0 on, and fail if it is out of range."""
    if type(index) is Number and type(size) is int and is_within(index.range, (0, size - 1)):
        return whole_number(index)
    index = whole_number(index)
    index = np.asarray(index) if type(index) is int else backend.ops.to_scalar(index)
    picked = by_integers(index, size, 0)
    if picked.is_wrong is not None:
        fail_with(IndexError(f"The index at {caller_place()} is out of range."), picked.is_wrong)
    return ops.convert_to_tensor(picked.positions, "int32")


def entries_of(index: Any) -> tuple:
    return index if type(index) is tuple else (index,)


def _is_symbolic(x: Any) -> bool:
    return owner_of(x).is_symbolic(x)


def _item_with_runs(items: Any, index: Any) -> Any:
    known = next(i for i, item in enumerate(items) if type(item) is runs.Run)
    if type(index) is int and 0 <= index < known:
        return items[index]
    if type(index) is int and index < 0:
        is_kept = all(-index <= len(x.tail) for x in items if type(x) is runs.Run)
        if is_kept:
            return runs.item_from_end(items, -index)
    if type(index) is not slice:
        return _row(runs.as_rows(items, "at that index"), index)
    start, stop, step = index.start or 0, index.stop, index.step
    if type(start) is int and 0 <= start <= known and step is None:
        if stop is None or (type(stop) is int and 0 <= stop <= known):
            return items[index]
    elif index.start is None and stop is None and step == -1:
        return runs.reversed_items(items)
    return runs.refuse("with that slice")


def _row(rows: Any, index: Any) -> Any:
    return backend.ops.pick(rows, 0, _position(index, backend.ops.of(rows)[0]))


def _item_at_run_time(items: Any, index: Any) -> Any:
    """Pick from a list of numbers, or of tensors that are alike."""
    try:
        slot = functools.reduce(Merging(zero_has_any_shape=False).merged, items)
    except (Conflict, TypeError):
        slot = None
    if type(slot) is not Slot and (slot is None or as_number(slot) is None):
        raise Refusal(
            f"The line {caller_place()} picks from a list by an index that is known only at run "
            "time, so the items must be numbers, or tensors of one shape and dtype. To call one of "
            "several layers, use `kerasutils.smart_switch`."
        )
    if type(slot) is not Slot:  # They are all equal.
        _row(ops.zeros(len(items)), index)
        return slot
    return slot.value(_row(backend.ops.stack(list(map(slot.tensor, items))), index))


class _Viewer:
    __slots__ = ("_x",)

    def __init__(self, x: Any) -> None:
        self._x = x

    def __getitem__(self, index: Any) -> Any:
        view, entries = operator.getitem(*indexed(self._x, index)), entries_of(index)
        if len(view.shape) and makes_view(entries):
            note_memory(view, memory_of(self._x).part(entries))
        return view


def makes_view(entries: tuple) -> bool:
    return all(
        type(x) in _BASIC or not len(getattr(x, "shape", [1])) or is_size(x) for x in entries
    )


def viewed(x: Any, index: Any) -> tuple[Any, Any]:
    """Like `indexed`, for an item that may be kept. NumPy would give a view."""
    if type(x) in _CONTAINERS or not ops.is_tensor(x):
        return indexed(x, index)
    return _Viewer(x), index


def transposed(x: Any, name: str) -> Any:
    view = getattr(x, name)
    if ops.is_tensor(x):
        note_memory(view, memory_of(x).part())
    return view
