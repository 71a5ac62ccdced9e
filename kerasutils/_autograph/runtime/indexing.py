"""Reading and assigning items, `x[i]`, and the operators that give a value or change one."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._autograph.runtime import aliases, lists
from kerasutils._autograph.runtime.boundary import as_index, as_plain
from kerasutils._autograph.runtime.conditions import binary, is_tensor, nothing
from kerasutils._autograph.runtime.context import (
    ConversionError,
    current,
    fail_with,
    line_for_check,
    running,
)
from kerasutils._autograph.runtime.numbers import (
    INT32,
    Number,
    as_int32,
    as_number,
    in_dtype,
    is_size,
    is_within,
)
from kerasutils._autograph.runtime.values import (
    Broadcast,
    Conflict,
    Leaf,
    Meeting,
    Merging,
    resolved,
)
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import read_tensor
from kerasutils._core.arguments import dtype_of
from kerasutils._core.operations import is_keras_tensor
from kerasutils._indexing.entries import by_integers
from kerasutils._indexing.operation import update
from kerasutils._indexing.updating import updated
from kerasutils.backends import backend, owner_of

_CONTAINERS = {list, tuple, dict, str}
_BASIC = {Number, int, slice, type(None), type(...)}


class _Answer:
    """Gives its index, for an item that has been worked out already."""

    def __getitem__(self, item: Any) -> Any:
        return item


def indexed(x: Any, index: Any) -> tuple[Any, Any]:
    """Give `x` and `index` in forms for which `x[index]` does what Python would."""
    if type(index) is list and set(map(type, index)) == {int} and ops.is_tensor(x):
        # As when it is assigned to. TensorFlow would read `x[[1, 0]]` as `x[1, 0]`.
        return _Answer(), backend.ops.take(x, _position(np.array(index), backend.ops.of(x)[0]))
    if not ((call := running()) and call.is_traced):
        return x, index
    x, index = x.checked() if type(x) is Broadcast else x, resolved(index)
    if lists.has_traced_length(x):
        return _Answer(), _item_of_traced_list(x, index)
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
    """Give integers as int32 from 0 on, and fail if one is out of range."""
    if type(index) is Number and type(size) is int and is_within(index.range, (0, size - 1)):
        return as_int32(index)
    index = as_int32(index)
    index = (
        np.asarray(index) if isinstance(index, int | np.ndarray) else backend.ops.to_scalar(index)
    )
    picked = by_integers(index, size, 0)
    if picked.is_wrong is not None:
        fail_with(IndexError(f"The index at {line_for_check()} is out of range."), picked.is_wrong)
    return ops.convert_to_tensor(picked.positions, "int32")


def entries_of(index: Any) -> tuple:
    return index if type(index) is tuple else (index,)


def _is_symbolic(x: Any) -> bool:
    return owner_of(x).is_symbolic(x)


def _item_of_traced_list(items: Any, index: Any) -> Any:
    known = next(i for i, item in enumerate(items) if type(item) is lists.TracedItems)
    if type(index) is int and 0 <= index < known:
        return items[index]
    if type(index) is int and index < 0:
        is_kept = all(-index <= len(x.tail) for x in items if type(x) is lists.TracedItems)
        if is_kept:
            return lists.item_from_end(items, -index)
    if type(index) is not slice:
        return _row(lists.as_rows(items, "at that index"), index)
    start, stop, step = index.start or 0, index.stop, index.step
    if type(start) is int and 0 <= start <= known and step is None:
        if stop is None or (type(stop) is int and 0 <= stop <= known):
            return items[index]
    elif index.start is None and stop is None and step == -1:
        return lists.reversed_items(items)
    return lists.refuse("with that slice")


def _row(rows: Any, index: Any) -> Any:
    return backend.ops.pick(rows, 0, _position(index, backend.ops.of(rows)[0]))


def _item_at_run_time(items: Any, index: Any) -> Any:
    """Pick from a list of numbers, or of tensors that are alike."""
    try:
        leaf = functools.reduce(Merging(Meeting("")).merged, items)
    except (Conflict, TypeError):
        leaf = None
    if type(leaf) is not Leaf and (leaf is None or as_number(leaf) is None):
        raise ConversionError(
            f"The line {caller_place()} picks from a list by an index that is known only at run "
            "time, so the items must be numbers, or tensors of one shape and dtype. To call one of "
            "several layers, use `kerasutils.smart_switch`."
        )
    if type(leaf) is not Leaf:  # They are all equal.
        _row(ops.zeros(len(items)), index)
        return leaf
    return leaf.value(_row(backend.ops.stack(list(map(leaf.tensor, items))), index))


class _Viewer:
    __slots__ = ("_x",)

    def __init__(self, x: Any) -> None:
        self._x = x

    def __getitem__(self, index: Any) -> Any:
        view, entries = operator.getitem(*indexed(self._x, index)), entries_of(index)
        if len(view.shape) and makes_view(entries):
            aliases.note_view(view, self._x, entries)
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
        aliases.note_view(view, x)
    return view


def augmented(name: str, plain: Callable, in_place: Callable, old: Any, value: Any) -> Callable:
    """Give `old` after `+=` or its like. A tensor is never changed in place, as torch would."""
    is_fixed = owner_of(old) is backend.values and not backend.values.is_variable(old)
    if is_fixed or not hasattr(type(old), f"__{in_place.__name__}__"):
        return binary(name, plain, old, value)
    return binary(name, in_place, aliases.changing(old), value)


def store(
    value: Any, text: str, root: Any, holder: Any, indices: tuple, is_private: bool, waiting: tuple
) -> Callable:
    """Assign to `root[i][j]`. `holder` is a function that reads the name, or names an attribute."""
    x, put, indices = _innermost(root, holder, indices)
    if _is_written_by_us(x):
        return _write(
            aliases.Write(text, put, is_private and x is root, waiting), x, indices, value, "set"
        )
    return functools.partial(operator.setitem, aliases.changing_item(x), indices[0], value)


def store_augmented(
    text: str,
    root: Any,
    holder: Any,
    indices: tuple,
    is_private: bool,
    value_fn: Callable,
    name: str,
    *ways: Callable,
) -> Callable:
    x, put, indices = _innermost(root, holder, indices)
    if not _is_written_by_us(x):
        new = augmented(name, *ways, operator.getitem(*indexed(x, indices[0])), value_fn())()  # type: ignore[call-arg]
        return functools.partial(operator.setitem, aliases.changing_item(x), indices[0], new)
    if name == "truediv" and "float" not in dtype_of(x):
        raise TypeError(f"`{text}` is of {dtype_of(x)}, which cannot hold the result of `/=`.")
    return _write(
        aliases.Write(text, put, is_private and x is root, ()), x, indices, value_fn(), ways[0]
    )


def _is_written_by_us(x: Any) -> bool:
    """A framework's own variables keep their own ways."""
    return is_tensor(x) and (isinstance(x, keras.Variable) or not owner_of(x).is_variable(x))


def _innermost(root: Any, holder: Any, indices: tuple) -> tuple[Any, Any, tuple]:
    """Go down to the first tensor, or the last container. Also give what would replace that."""
    x, put = root, None
    if isinstance(holder, str):
        x, put = getattr(root, holder), functools.partial(_put_attribute, root, holder)
    elif holder is not None:
        put = functools.partial(bind, holder)
    while len(indices) > 1 and not _is_written_by_us(x):
        put = None if isinstance(x, tuple) else functools.partial(_put_item, x, indices[0])
        x, indices = operator.getitem(*indexed(x, indices[0])), indices[1:]
    return resolved(x), put, indices


def _put_item(container: Any, index: Any, value: Any) -> None:
    aliases.changing_item(container)[index] = value


def _put_attribute(owner: Any, name: str, value: Any) -> None:
    setattr(aliases.changing(owner, name), name, value)


def bind(reader: Any, value: Any) -> Any:
    """Bind the one name that the function `reader` reads."""
    if reader.__closure__:
        reader.__closure__[0].cell_contents = value
    else:
        reader.__globals__[reader.__code__.co_names[0]] = value
    return value


def _write(write: aliases.Write, old: Any, indices: tuple, value: Any, mode: Any) -> Callable:
    if current().is_traced:
        if type(value) is Number and (mode == "set" or "float" in dtype_of(old)):
            value = in_dtype(value, dtype_of(old))
        # A number would be broadcast here too.
        indices, value = (
            as_index(indices),
            as_plain(value.tensor if type(value) is Broadcast else value),
        )
    new = _updated(old, indices, value, mode)
    if isinstance(old, keras.Variable):
        aliases.check_copy(old)
        old.assign(new)
        return nothing
    if write.put is None:
        aliases.refuse_write(write.text, "no name here can take a new one")
    return aliases.replace(write, old, new, indices[0]) or nothing


def _updated(x: Any, indices: tuple, value: Any, mode: Any) -> Any:
    index, *inner = indices
    if inner:
        if not makes_view(entries_of(index)):
            raise ConversionError(
                f"The line {caller_place()} writes into a copy. Join its indices in one."
            )
        value, mode = (
            _updated(operator.getitem(*indexed(x, index)), tuple(inner), value, mode),
            "set",
        )
    if not is_keras_tensor(x, value):
        return updated(x, index, value, mode, is_plain=True)
    return update(x, index, value if mode == "set" else mode(x[index], value), "set", True)
