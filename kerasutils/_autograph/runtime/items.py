"""Reading and assigning items, `x[i]`, and the operators that give a value or change one."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._autograph.runtime import aliases, lists, numbers, values
from kerasutils._autograph.runtime.conditions import binary, nothing
from kerasutils._autograph.runtime.context import ConversionError, current, running
from kerasutils._autograph.runtime.numbers import Number
from kerasutils._autograph.runtime.values import Mixed, as_index, is_tensor, resolved
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import read_tensor
from kerasutils._core.arguments import dtype_of
from kerasutils._core.operations import is_keras_tensor
from kerasutils._indexing.operation import update
from kerasutils._indexing.updating import updated
from kerasutils.backends import backend, owner_of

_CONTAINERS = {list, tuple, dict, str}
_BASIC = {Number, int, slice, type(None), type(...)}


def indexed(x: Any, index: Any) -> Callable[[], Any]:
    """Give `x[index]`."""
    if type(index) is list and set(map(type, index)) == {int} and ops.is_tensor(x):
        # As when it is assigned to. TensorFlow would read `x[[1, 0]]` as `x[1, 0]`.
        return partial(backend.ops.take, x, lists.position(index, backend.ops.of(x)[0]))
    if not ((call := running()) and call.is_traced):
        return partial(operator.getitem, x, index)
    x, index = x.checked() if type(x) is Mixed else x, resolved(index)
    if values.has_traced_length(x):
        return partial(lists.item_of, x, index)
    if isinstance(x, list | tuple) and _is_traced(index):
        return partial(lists.item_at_run_time, x, index)
    if isinstance(x, list | tuple | dict | str):
        return partial(operator.getitem, x, index)
    entries = tuple(map(resolved, _entries_of(index)))
    is_picked = _makes_view(entries) and any(map(_is_traced_integer, entries))
    if is_picked and isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.type in numbers.TYPES:
        return partial(lists.item_at_run_time, x, index)  # As a tensor, it would lose 32 bits.
    if isinstance(x, np.ndarray | keras.Variable) and any(map(_is_traced, entries)):
        x = read_tensor(x, "an array")
    if not ops.is_tensor(x):
        index = tuple(map(_to_the_end, index)) if type(index) is tuple else _to_the_end(index)
    elif is_picked:
        return partial(_picked, x, entries)
    return partial(operator.getitem, x, as_index(index))


def viewed(x: Any, index: Any) -> Callable[[], Any]:
    """Like `indexed`, for an item that may be kept. NumPy would give a view."""
    if type(x) in _CONTAINERS or not ops.is_tensor(x):
        return indexed(x, index)
    view, entries = indexed(x, index)(), _entries_of(index)
    if len(view.shape) and _makes_view(entries):
        aliases.note_view(view, x, entries)
    return lambda: view


def _entries_of(index: Any) -> tuple:
    return index if type(index) is tuple else (index,)


def _makes_view(entries: tuple) -> bool:
    return all(
        type(x) in _BASIC or not len(getattr(x, "shape", [1])) or numbers.is_size(x)
        for x in entries
    )


def _is_traced(x: Any) -> bool:
    return type(x) is Number or (is_tensor(x) and owner_of(x).is_symbolic(x))


def _is_traced_integer(x: Any) -> bool:
    return _is_traced(x) and (type(x) is Number or dtype_of(x) != "bool")


def _to_the_end(entry: Any) -> Any:
    """Spell out the end of `i:`. To `at`, a slice that starts at a tensor may be shorter."""
    if type(entry) is slice and type(entry.start) is Number and entry.stop is entry.step is None:
        return slice(entry.start, numbers.INT32[1])
    return entry


def _picked(x: Any, entries: tuple) -> Any:
    """Index by run-time integers. JAX would clamp one out of range, and torch need its value."""
    sizes, rest = backend.ops.of(x), list[Any]()
    axis, skipped = 0, len(sizes) - sum(e is not None and e is not ... for e in entries)
    positions: dict[int, Any] = {}
    for entry in entries:
        if _is_traced_integer(entry) and skipped >= 0:
            positions[axis] = lists.position(entry, sizes[axis])
        else:
            rest.append(as_index(entry))
        axis += skipped if entry is ... else entry is not None
    for axis in reversed(positions):
        x = backend.ops.pick(x, axis, positions[axis])
    is_whole = all(type(e) is slice and e.start is e.stop is e.step is None for e in rest)
    return x if is_whole else x[tuple(rest)]


def augmented(function: Callable, old: Any, value: Any) -> Callable[[], Any]:
    """Give `old` after `+=` or its like. A tensor is never changed in place, as torch would."""
    in_place = f"__i{function.__name__.rstrip('_')}__"
    is_fixed = owner_of(old) is backend.values and not backend.values.is_variable(old)
    if is_fixed or not hasattr(type(old), in_place):
        return binary(function, old, value)
    if owner_of(aliases.changing(old)).is_tensor(old):
        value = values.plain_arguments((old, value), {})[0][1]
    return partial(getattr(operator, in_place), old, value)


def bind(reader: Any, value: Any) -> Any:
    """Bind the one name that the function `reader` reads."""
    if reader.__closure__:
        reader.__closure__[0].cell_contents = value
    else:
        reader.__globals__[reader.__code__.co_names[0]] = value
    return value


class _Item(NamedTuple):
    """An item that is assigned: of a tensor by any number of indices, or of a container by one."""

    x: Any
    indices: tuple
    holder: aliases.Holder | None  # Of a tensor.


def located(text: str, root: Any, holder: Any, indices: tuple, is_private: bool) -> _Item:
    """Find `root[i][j]`. `holder` is a function that reads the name, or names an attribute."""
    x, put = root, holder and partial(bind, holder)
    if isinstance(holder, str):
        x, put = (
            getattr(root, holder),
            lambda new: setattr(aliases.changing(root, holder), holder, new),
        )
    while not _is_written_by_us(x := resolved(x)):
        if len(indices) == 1:
            return _Item(x, indices, None)
        put = None if isinstance(x, tuple) else partial(_put_item, x, indices[0])
        x, indices = indexed(x, indices[0])(), indices[1:]
    return _Item(x, indices, aliases.Holder(text, put, is_private and x is root))


def _is_written_by_us(x: Any) -> bool:
    """A framework's own variables keep their own ways."""
    return is_tensor(x) and (isinstance(x, keras.Variable) or not owner_of(x).is_variable(x))


def _put_item(container: Any, index: Any, value: Any) -> None:
    aliases.changing_item(container)[index] = value


def store(value: Any, item: _Item, *waiting: Any, mode: Any = "set") -> Callable[[], Any]:
    """Assign to `item`. `waiting` are the values that the same statement has yet to assign."""
    old, indices, holder = item
    if holder is None:
        return partial(operator.setitem, aliases.changing_item(old), indices[0], value)
    if current().is_traced:
        if type(value) is Number and (mode == "set" or "float" in dtype_of(old)):
            value = numbers.in_dtype(value, dtype_of(old))
        value = value.tensor if type(value) is Mixed else value  # A number is broadcast here too.
        indices, value = as_index(indices), values.as_plain(value)
    new = _updated(old, indices, value, mode)
    if isinstance(old, keras.Variable):
        aliases.check_copy(old).assign(new)
        return nothing
    return aliases.replace(holder, old, new, indices[0], waiting) or nothing


def store_augmented(function: Callable, item: _Item, value_fn: Callable) -> Callable[[], Any]:
    if item.holder is None:
        return store(augmented(function, indexed(item.x, *item.indices)(), value_fn())(), item)
    if function is operator.truediv and "float" not in (dtype := dtype_of(item.x)):
        raise TypeError(
            f"`{item.holder.text}` is of {dtype}, which cannot hold the result of `/=`."
        )
    return store(value_fn(), item, mode=function)


def _updated(x: Any, indices: tuple, value: Any, mode: Any) -> Any:
    index, inner = indices[0], indices[1:]
    if inner:
        if not _makes_view(_entries_of(index)):
            raise ConversionError(
                f"The line {caller_place()} writes into a copy. Join its indices in one."
            )
        value, mode = _updated(indexed(x, index)(), inner, value, mode), "set"
    if not is_keras_tensor(x, value):
        return updated(x, index, value, mode, is_plain=True)
    return update(x, index, value if mode == "set" else mode(x[index], value), "set", True)
