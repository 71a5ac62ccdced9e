"""Reading and assigning items, and refusing a change that Python would show through another name.

`x[i] = v` gives `x` a new tensor. NumPy would change the old one, and all else that holds it, or a
view of it, would see that. So the write looks for such holders among all that may still be read.
Likewise, a container that a traced statement has chosen is a copy, and may not be changed while its
original can be seen.
"""

import contextlib
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np
from keras import ops

from kerasutils._autograph.rewrite.syntax import RESULT, RUNTIME
from kerasutils._autograph.runtime import arrays, conditions, lists, numbers, values
from kerasutils._autograph.runtime.arrays import Array
from kerasutils._autograph.runtime.context import ConversionError, current, line_for_check, running
from kerasutils._autograph.runtime.numbers import Number
from kerasutils._autograph.runtime.side_effects import outliving
from kerasutils._autograph.runtime.values import WHOLE, Storage, as_index, known_storage, storage_of
from kerasutils._compat.frames import caller_place, frames, is_library
from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._control.state import read_tensor
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_of
from kerasutils._core.operations import is_keras_tensor
from kerasutils._indexing.entries import by_integers, is_array, is_mask, read_entries
from kerasutils._indexing.operation import update
from kerasutils._indexing.updating import updated
from kerasutils._trace.checks import check
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor

_CONTAINERS = {list, tuple, dict, str}
_BASIC = {Number, int, slice, type(None), type(...)}


def indexed(x: Any, index: Any) -> Callable[[], Any]:
    """Give `x[index]`."""
    if type(index) is list and set(map(type, index)) == {int} and ops.is_tensor(x):
        # As when it is assigned to. TensorFlow would read `x[[1, 0]]` as `x[1, 0]`.
        return partial(backend.ops.take, x, lists.position(index, backend.ops.shape(x)[0]))
    if not ((call := running()) and call.is_traced):
        return partial(operator.getitem, x, index)
    x = x.checked() if type(x) is values.Mixed else x
    index = index.scalar() if type(index) is Array and not index.ndim else values.resolved(index)
    if values.has_traced_length(x):
        return partial(lists.item_of, x, index)
    if isinstance(x, list | tuple) and _is_traced(index):
        return partial(lists.item_at_run_time, x, index)
    if isinstance(values.used(x), list | tuple | dict | str):
        return partial(operator.getitem, x, index)
    entries = tuple(map(values.resolved, _entries_of(index)))
    is_picked = _makes_view(entries) and any(map(_is_traced_integer, entries))
    is_table = type(x) is np.ndarray and x.dtype.type in numbers.TYPES
    if is_table and is_picked and x.size and [*map(conditions.is_scalar, entries)] == [1] * x.ndim:
        return lambda: numbers.picked(x, *map(lists.position, entries, x.shape))
    if type(x) is Number and (scalar := arrays.scalar_as_array(x)) is not None:
        x = scalar
    if type(x) is Array or (arrays.is_array(x) and any(map(_is_traced, entries))):
        return partial(_part_of_array, x, entries)
    if isinstance(x, np.ndarray | keras.Variable) and any(map(_is_traced, entries)):
        x = read_tensor(x, "an array")
    elif heap.has_attributes(x) and not is_library(type(x).__module__):
        from kerasutils._autograph.runtime import calls

        return calls.call(x.__getitem__, index)
    elif not ops.is_tensor(x):
        index = tuple(map(_to_the_end, index)) if type(index) is tuple else _to_the_end(index)
        return partial(operator.getitem, x, as_index(index))
    if is_picked:
        return partial(_picked, x, entries)
    return partial(operator.getitem, x, as_index(index))


def _part_of_array(x: Any, entries: tuple) -> Any:
    array, (first, *others) = arrays.as_array(x), entries
    if _makes_view(entries):
        if type(part := array.part(_picked, entries)) is Array:
            values.set_storage(part, storage_of(x))
        return part
    first = ops.convert_to_tensor(first) if isinstance(first, list | np.ndarray) else first
    if any(map(_is_partial, others)) or not ops.is_tensor(first) or "int" not in dtype_of(first):
        return array[as_index(entries)]
    positions = lists.position(first, backend.ops.shape(array.tensor)[0], is_many=True)
    return arrays.result(backend.ops.take(array.tensor, positions), x.dtype)


def viewed(x: Any, index: Any) -> Callable[[], Any]:
    """Like `indexed`, for an item that may be kept. NumPy would give a view."""
    if type(x) in _CONTAINERS or not ops.is_tensor(x):
        return indexed(x, index)
    view, entries = indexed(x, index)(), _entries_of(index)
    if len(view.shape) and _makes_view(entries):
        note_view(view, x, entries)
    return lambda: view


def _entries_of(index: Any) -> tuple:
    return index if type(index) is tuple else (index,)


def _makes_view(entries: tuple) -> bool:
    others = (x for x in entries if type(x) not in _BASIC)
    return all(not len(getattr(x, "shape", [1])) or numbers.is_size(x) for x in others)


def _is_traced(x: Any) -> bool:
    return type(x) is Number or (values.is_tensor(x) and owner_of(x).is_symbolic(x))


def _is_traced_integer(x: Any) -> bool:
    return _is_traced(x) and dtype_of(x.tensor if type(x) is Number else x) != "bool"


def _to_the_end(entry: Any) -> Any:
    """Spell out the end of `i:`. To `at`, a slice that starts at a tensor may be shorter."""
    if type(entry) is slice and type(entry.start) is Number and entry.stop is entry.step is None:
        return slice(entry.start, numbers.INT32[1])
    return entry


def _picked(x: Any, entries: tuple) -> Any:
    """Index by run-time integers. JAX would clamp one out of range, and torch need its value."""
    sizes, rest = backend.ops.shape(x), list[Any]()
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
    return x[tuple(rest)] if any(map(_is_partial, rest)) else x


def _is_partial(entry: Any) -> bool:
    return not (type(entry) is slice and entry.start is entry.stop is entry.step is None)


def augmented(function: Callable, old: Any, value: Any) -> Callable[[], Any]:
    """Give `old` after `+=` or its like. A tensor is never changed in place, as torch would."""
    in_place = f"__i{function.__name__.rstrip('_')}__"
    is_run_time = type(value) in (Number, Array) or numbers.is_open_size(value)
    is_array = type(old) is Array and type(old.example()) is np.ndarray
    if is_array or (type(old) is np.ndarray and is_run_time):
        raise ConversionError(
            f"The line {caller_place()} changes a NumPy array in place, with values that are known "
            "only at run time. Bind a new one, as in `a = a + b`."
        )
    is_fixed = owner_of(old) is backend.values and not backend.values.is_variable(old)
    if is_fixed or not hasattr(type(old), in_place):
        return conditions.binary(function, old, value)
    if owner_of(changing(old, is_item=False)).is_tensor(old):
        value = values.plain_arguments((old, value), {})[0][1]
    elif type(old) is not list:
        values.iterated(value), values.used(old)
    return partial(getattr(operator, in_place), old, value)


def bind(reader: Any, value: Any) -> Any:
    """Bind the one name that the function `reader` reads."""
    if reader.__closure__:
        reader.__closure__[0].cell_contents = value
    else:
        reader.__globals__[reader.__code__.co_names[0]] = value
    return value


class _Holder(NamedTuple):
    """The name, attribute or item that holds a tensor which is written into."""

    text: str  # How the user's code spells it.
    put: Any  # Gives it a new tensor, if anything can.
    is_private: bool  # Whether it is a local name, which `shared` watches and is read again.


class _Item(NamedTuple):
    """An item that is assigned: of a tensor by any number of indices, or of a container by one."""

    x: Any
    indices: tuple
    holder: _Holder | None  # Of a tensor.


def located(text: str, root: Any, holder: Any, indices: tuple, is_private: bool) -> _Item:
    """Find `root[i][j]`. `holder` is a function that reads the name, or names an attribute."""
    x, put = root, holder and partial(bind, holder)
    if isinstance(holder, str):
        x, put = getattr(root, holder), lambda new: setattr(changing(root, holder), holder, new)
    while not _is_written_by_us(x := x if type(x) is Array else values.resolved(x)):
        if len(indices) == 1:
            return _Item(x, indices, None)
        put = None if isinstance(x, tuple) else partial(_put, x, indices[0])
        x, indices = indexed(x, indices[0])(), indices[1:]
    return _Item(x, indices, _Holder(text, put, is_private and x is root))


def _is_written_by_us(x: Any) -> bool:
    """A framework's own variables keep their own ways."""
    return values.is_tensor(x) and (isinstance(x, keras.Variable) or not owner_of(x).is_variable(x))


def _put(container: Any, index: Any, value: Any) -> None:
    changing(container)[index] = value


def store(value: Any, item: _Item, *waiting: Any, mode: Any = "set") -> Callable[[], Any]:
    """Assign to `item`. `waiting` are the values that the same statement has yet to assign."""
    old, indices, holder = item
    if holder is None:
        return partial(operator.setitem, changing(values.used(old)), indices[0], value)
    if current().is_traced:
        if type(value) is Number and (mode == "set" or "float" in dtype_of(old)):
            value = numbers.in_dtype(value, dtype_of(old))
        if type(value) is values.Mixed:  # A number would be broadcast here too.
            value = value.tensor
        indices, value = as_index(indices), values.as_plain(value)
    new = _updated(old, indices, value, mode)
    if isinstance(old, keras.Variable):
        check_copy(old).assign(new)
        return conditions.nothing
    return _replace(holder, old, new, indices[0], waiting) or conditions.nothing


def store_augmented(function: Callable, item: _Item, value_fn: Callable) -> Callable[[], Any]:
    if item.holder is None:
        return store(augmented(function, indexed(item.x, *item.indices)(), value_fn())(), item)
    if function is operator.truediv and "float" not in (dtype := dtype_of(item.x)):
        raise TypeError(f"`{item.holder.text}` is of {dtype}, which cannot hold a quotient.")
    return store(value_fn(), item, mode=function)


def _updated(x: Any, indices: tuple, value: Any, mode: Any) -> Any:
    index, inner = indices[0], indices[1:]
    if inner:
        if not _makes_view(_entries_of(index)):
            raise ConversionError(f"The line {caller_place()} writes into a copy. Use one index.")
        value, mode = _updated(indexed(x, index)(), inner, value, mode), "set"
    if not is_keras_tensor(x, value):
        return updated(x, index, value, mode, is_plain=True)
    return update(x, index, value if mode == "set" else mode(x[index], value), "set", True)


# Who else holds a tensor or a container.


def _live_values() -> Iterator[heap.Named]:
    """Give the names of every running converted function that may be read again."""
    waiting: dict[tuple, frozenset[str]] = {}
    for frame in frames():
        code = frame.f_code
        if RUNTIME not in code.co_freevars:
            continue
        runtime = frame.f_locals[RUNTIME]
        # A function's innermost frame, which may be a block's, says where it is.
        if found := _live_at(runtime, code, frame.f_lasti):
            waiting.setdefault((id(runtime), found[0]), found[1])
        if id(code) in runtime.conversion.function_ids:
            live = waiting.pop((id(runtime), code.co_firstlineno), None)
            for name, x in frame.f_locals.items():
                if live is None or name in live:
                    yield "the return value" if name == RESULT else name, x


def _live_at(runtime: Any, code: types.CodeType, instruction: int) -> tuple | None:
    if (key := (id(code), instruction)) not in runtime.live:
        places = itertools.islice(code.co_positions(), instruction // 2, None)
        line, end_line, column, end = next(places)
        first, last = (line, column), (end_line, end)
        noted = runtime.conversion.statements if column is not None else ()
        around = [each for each in noted if each.first <= first and last <= each.last]
        runtime.live[key] = None
        if statement := max(around, key=lambda each: each.first, default=None):
            # What it reads outside of the running call may be used once that has returned.
            outside = {name for name, *at in statement.reads if not first <= tuple(at) < last}
            runtime.live[key] = statement.function, statement.live | outside
    return runtime.live[key]


def holders(extra: Iterable[Any] = ()) -> Iterator[heap.Named]:
    def held_by(name: str, x: Any) -> list[heap.Named]:
        is_closed = name == RUNTIME or isinstance(x, keras.Layer)  # `_outliving` looks there.
        return [] if is_closed else heap.held_by_objects(name, x)

    return heap.walk([*_live_values(), *(("the next value", x) for x in extra)], held_by)


def _outliving() -> dict[int, heap.Named]:
    call = current()
    if call.outliving is None:
        call.outliving = outliving(call)
    return call.outliving


def _sharing(storage: Storage, found: Iterable[heap.Named]) -> Iterator[tuple[str, Any, Storage]]:
    for name, x in found:
        if (other := known_storage(x)) and not other.buffers.isdisjoint(storage.buffers):
            yield name, x, other


# That search is slow, so an eager write makes it only if something else may hold the memory: a view
# of the part that is written, or the old tensor itself.


def shared(x: Any) -> Any:
    """Stands around each read that may give a second holder to a name whose items are assigned."""
    if call := running():
        call.read_whole.add(id(x))
        call.outliving = None
    return x


def note_view(view: Any, base: Any, region: Any = values.SOMEWHERE) -> None:
    if view is base:
        shared(base)
        return
    storage = values.set_storage(view, storage_of(base).part(region))
    axis, position = _row_of(storage.region)
    for buffer in storage.buffers:
        buffer.views.setdefault(axis, {}).setdefault(position, []).append(weakref.ref(view))


# The functions and methods that give a view in NumPy, under their names there.
VIEWS = {
    *("array_split", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_to", "diag", "diagonal"),
    *("dsplit", "einsum", "expand_dims", "flip", "fliplr", "flipud", "hsplit", "imag", "moveaxis"),
    *("matrix_transpose", "permute_dims", "ravel", "real", "reshape", "rot90", "split", "squeeze"),
    *("swapaxes", "transpose", "trim_zeros", "unstack", "view", "vsplit"),
}


def _memory_of(x: Any) -> Any:
    """torch has more kinds of view, but in an eager call it tells which tensors share memory."""
    has_axes = hasattr(type(x), "untyped_storage") and getattr(x, "ndim", None)
    if has_axes and not current().is_traced:  # A scalar would be a copy in NumPy.
        with contextlib.suppress(RuntimeError):  # It is sparse, or under `torch.func`.
            return x.untyped_storage()
    return x


def note_views(name: str, given: tuple, result: Any) -> Any:
    """Note what the library function `name` has made of the tensors among `given`."""
    bases = list(filter(ops.is_tensor, given))
    is_view = name in VIEWS and (name != "einsum" or len(bases) == 1)
    for view in filter(ops.is_tensor, result if isinstance(result, list | tuple) else [result]):
        for base in bases[:1] if is_view else bases:
            if is_view or _memory_of(base) is _memory_of(view):
                note_view(view, base)
    return result


def attribute_view(x: Any, name: str) -> Any:
    return note_views("view", (x,), getattr(x, name)) if ops.is_tensor(x) else getattr(x, name)


def _row_of(index: Any) -> tuple[int | None, int | None]:
    """Give an axis on which `index` picks just one position, and that position."""
    for axis, entry in enumerate(index if type(index) is tuple else (index,)):
        if type(entry) is not slice:
            return (axis, entry) if type(entry) is int and entry >= 0 else (None, None)
    return None, None


def _views_at(storage: Storage, index: Any) -> list[list[Any]]:
    """Give the lists of references to views that are alive, and that `index` may reach."""
    axis, position = _row_of(index if storage.region is WHOLE else None)
    found = []
    for own_axis, rows in (each for buffer in storage.buffers for each in buffer.views.items()):
        for key in [position] if own_axis == axis else list(rows):
            if alive := [view for view in rows.pop(key, ()) if view() is not None]:
                found.append(rows.setdefault(key, alive))
    return found


def _replace(holder: _Holder, old: Tensor, new: Tensor, index: Any, waiting: tuple) -> Any:
    """Put `new` in the place of `old`. Give a check to run once the caller has let go of `old`."""
    if holder.put is None:
        _refuse_write(holder.text, "no name here can take a new one")
    call, storage = current(), storage_of(old)
    is_unshared = holder.is_private and id(old) not in call.read_whole
    values.set_storage(new, Storage(storage.buffers, storage.region, holder.is_private))
    call.read_whole.discard(id(new))
    call.written |= storage.buffers
    holder.put(new)
    views = _views_at(storage, index)
    unread = [x for rest in call.iterated if (x := rest()).buffers & storage.buffers]
    is_new_use = not holder.is_private if storage.is_written else storage.region is not WHOLE
    check = partial(_check, holder, new, index, waiting, views, unread)
    if call.is_traced or views or unread or is_new_use:
        return partial(check, old)
    if is_unshared and storage.is_written:
        return None
    if is_unshared and len(call.functions) == 1 and _is_sole_argument(holder.text, old):
        return None  # The caller's tensor stays as it was, whoever else holds it.
    # A view keeps its base alive, but what torch has detached keeps only the memory.
    reference = weakref.ref(_memory_of(old) if holder.is_private and not is_unshared else old)
    return lambda: reference() is None or check(reference())


def _is_sole_argument(name: str, x: Tensor) -> bool:
    others = [y for key, y in current().arguments if key != name or y is not x]
    is_argument = len(others) < len(current().arguments)
    return is_argument and all(_memory_of(y) is not _memory_of(x) for y in values.held(*others))


def _check(
    holder: _Holder, new: Tensor, index: Any, waiting: tuple, views: list, unread: list, old: Any
) -> None:
    """Fail if the write at `index` would show anywhere else. `old` may be only its memory."""
    call, storage = current(), storage_of(new)
    live, memory = list(holders(waiting)), _memory_of(old)
    for _, x in (*live, *_outliving().values()):
        if _memory_of(x) is memory and not any(_sharing(storage, [("", x)])):
            note_view(x, new)
    kept = list(_sharing(storage, _outliving().values()))
    others = [each for each in (*_sharing(storage, live), *kept) if each[1] is not new]
    try:
        if kept and backend.loops.is_tracing() and any(x is old or x is new for _, x, _ in kept):
            _refuse_write(holder.text, "this one outlives the call")
        for name, _, other in (*others, *(("the `for` around it", None, x) for x in unread)):
            _check_apart(holder.text, name, new, index, other)
        used = (*(x for _, x in live), *values.held(call.arguments))
        if not kept and all(x is not new for x in used):
            check_lost_write(call.arguments, storage)
    except ValueError:
        if ops.is_tensor(old):
            holder.put(old)
        raise
    seen = {id(x) for _, x, _ in others}
    for references in views:  # One that nothing will read is of no further interest.
        references[:] = [view for view in references if id(view()) in seen]


def _refuse_write(text: str, reason: str) -> NoReturn:
    raise ConversionError(
        f"The line {caller_place()} writes into `{text}`, but a tensor never changes, and "
        f"{reason}. Write into a `keras.ops.copy` of it, or keep the state in a "
        "`keras.Variable`."
    )


def _check_apart(text: str, name: str, new: Tensor, index: Any, other: Storage) -> None:
    def message(line: str) -> str:
        return (
            f"The line {line} writes into `{text}`. In Python that would change "
            f"{name if ' ' in name else f'`{name}`'} too, but here a tensor never changes: only "
            f"`{text}` gets a new one. Make one of them a `keras.ops.copy`, or use `kerasutils.at`."
        )

    if storage_of(new).region is not WHOLE or type(other.region) is not tuple:
        raise ConversionError(message(caller_place()))
    if not in_shape_inference():
        line = line_for_check() if current().is_traced else caller_place()
        check([], _overlaps(new, index, other.region), message(line))


def _overlaps(x: Tensor, index: Any, region: tuple) -> Any:
    sizes, region = backend.ops.shape(x), as_index(region)
    written, seen = (read_entries(each, len(sizes)) for each in (index, region))
    firsts = [*written[:1], *seen[:1]]
    are_rows = all(is_array(e) and not is_mask(e) and not len(e.shape) for e in firsts)
    if len(firsts) == 2 and len(seen) == 1 and are_rows:
        return ops.equal(*(by_integers(entry, sizes[0], 0).positions for entry in firsts))
    zeros = backend.ops.zeros(sizes, ops.zeros((), "int32"))
    marks = (updated(zeros, each, 1, "set", is_plain=True) > 0 for each in (index, region))
    return ops.logical_and(*marks)


def changing(x: Any, attribute: str = "", is_item: bool = True) -> Any:
    """Give the object that converted code is about to store into."""
    if is_item and values.has_traced_length(x):
        values.refuse_list("to assign or delete an item")
    if type(x) is Array:
        x.refuse("to change it")
    if call := running():
        call.outliving = None
        if call.snapshot is not None:
            call.snapshot.check_store(x, attribute)
        if call.is_traced:
            check_copy(x)
    return x


def check_copy(x: Any) -> Any:
    """Refuse to change an object that a traced statement has split from its other names."""
    if storage := known_storage(x):
        given = heap.walk(current().arguments, heap.held_as_values)
        for name, other, _ in _sharing(storage, (*holders(), *given, *_outliving().values())):
            if other is not x:
                raise ConversionError(
                    f"The line {caller_place()} changes a {type(x).__name__} in place, which may "
                    f"or may not be the one that `{name}` holds, by a condition that is known only "
                    "at run time. Change it inside the branches, or copy it."
                )
    return x


def check_lost_write(arguments: Any, storage: Storage) -> None:
    """Refuse a write whose only purpose can be to change the tensor of a caller."""
    for name, _, _ in _sharing(storage, heap.walk(arguments, heap.held_as_values)):
        raise ConversionError(
            f"At {caller_place()}, a function writes into its argument `{name}`, and makes no use "
            "of the result. Its caller's tensor never changes. Return the new one."
        )
