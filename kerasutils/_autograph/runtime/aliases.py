"""Refusing a write that Python would have shown through another name too.

`x[i] = v` gives `x` a new tensor. NumPy would change the old one, and all else that holds it, or a
view of it, would see that. So the write looks for such holders among all that may still be read.
Likewise, a container that a traced statement has chosen is a copy, and may not be changed while its
original can be seen.
"""

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import keras
from keras import ops

from kerasutils._autograph.rewrite.nodes import RESULT, RUNTIME
from kerasutils._autograph.runtime import lists
from kerasutils._autograph.runtime.boundary import as_index
from kerasutils._autograph.runtime.context import ConversionError, current, line_for_check, running
from kerasutils._autograph.runtime.side_effects import outliving
from kerasutils._autograph.runtime.values import (
    SOMEWHERE,
    WHOLE,
    Storage,
    known_storage,
    set_storage,
    storage_of,
)
from kerasutils._compat.frames import caller_place, frames
from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._core import heap
from kerasutils._indexing.entries import by_integers, is_array, is_mask, read_entries
from kerasutils._indexing.updating import updated
from kerasutils._trace.checks import check
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor


def live_values() -> Iterator[heap.Named]:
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
        if id(code) in runtime.functions:
            live = waiting.pop((id(runtime), code.co_firstlineno), None)
            for name, x in frame.f_locals.items():
                if live is None or name in live:
                    yield "the return value" if name == RESULT else name, x


def _live_at(runtime: Any, code: types.CodeType, instruction: int) -> tuple | None:
    if (key := (id(code), instruction)) not in runtime.live:
        line, end_line, column, end = next(
            itertools.islice(code.co_positions(), instruction // 2, None)
        )
        first, last = (line, column), (end_line, end)
        around = [
            s
            for s in runtime.statements
            if column is not None and s.first <= first and last <= s.last
        ]
        statement = max(around, key=lambda s: s.first, default=None)
        # What the statement reads outside of the running call may be used once that has returned.
        runtime.live[key] = statement and (
            statement.function,
            statement.live
            | {n for n, *place in statement.reads if not first <= tuple(place) < last},
        )
    return runtime.live[key]


def holders(extra: Iterable[Any] = ()) -> Iterator[heap.Named]:
    def held_by(name: str, x: Any) -> list[heap.Named]:
        is_closed = name == RUNTIME or isinstance(x, keras.Layer)  # `_outliving` looks there.
        return [] if is_closed else heap.held_by_objects(name, x)

    return heap.walk([*live_values(), *(("the next value", x) for x in extra)], held_by)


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


def note_view(view: Any, base: Any, region: Any = SOMEWHERE) -> None:
    if view is base:
        shared(base)
        return
    storage = set_storage(view, storage_of(base).part(region))
    axis, position = _row_of(storage.region)
    for buffer in storage.buffers:
        buffer.views.setdefault(axis, {}).setdefault(position, []).append(weakref.ref(view))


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


class Write(NamedTuple):
    text: str  # How the user's code spells the tensor.
    put: Callable[[Any], Any]  # Gives its holder a new one.
    is_private: bool  # Whether that is a local name, which `shared` watches and is read again.
    waiting: tuple  # The values that the same statement has yet to assign.


def replace(write: Write, old: Tensor, new: Tensor, index: Any) -> Callable[[], Any] | None:
    """Put `new` in the place of `old`. Give a check to run once the caller has let go of `old`."""
    call, storage = current(), storage_of(old)
    is_unshared = write.is_private and id(old) not in call.read_whole
    set_storage(new, Storage(storage.buffers, storage.region, write.is_private))
    call.read_whole.discard(id(new))
    call.written |= storage.buffers
    write.put(new)
    views = _views_at(storage, index)
    unread = [x for rest in call.iterated for x in rest() if x.buffers & storage.buffers]
    is_new_use = not write.is_private if storage.is_written else storage.region is not WHOLE
    if call.is_traced or views or unread or is_new_use:
        return functools.partial(_check, write, old, new, index, views, unread)
    if is_unshared and storage.is_written:
        return None
    if is_unshared and len(call.functions) == 1 and _is_sole_argument(write.text, old):
        return None  # The caller's tensor stays as it was, whoever else holds it.
    reference = weakref.ref(old)

    def check_if_alive() -> None:
        if (old := reference()) is not None:
            _check(write, old, new, index, [], [])

    return check_if_alive


def _is_sole_argument(name: str, x: Tensor) -> bool:
    others = [each for each in current().arguments if each[0] != name or each[1] is not x]
    is_argument = len(others) < len(current().arguments)
    return is_argument and all(y is not x for _, y in heap.walk(others, heap.held_as_values))


def _check(
    write: Write,
    old: Any,
    new: Tensor,
    index: Any,
    views: list,
    unread: list,
) -> None:
    """Fail, and put `old` back, if the write at `index` would show anywhere else."""
    call, storage = current(), storage_of(new)
    live = list(holders(write.waiting))
    kept = list(_sharing(storage, _outliving().values()))
    others = [each for each in (*_sharing(storage, live), *kept) if each[1] is not new]
    try:
        if kept and backend.loops.is_tracing() and any(x is old or x is new for _, x, _ in kept):
            refuse_write(write.text, "this one outlives the call")
        for name, _, other in (*others, *(("the `for` around it", None, x) for x in unread)):
            _check_apart(write.text, name, new, index, other)
        given = heap.walk(call.arguments, heap.held_as_values)
        if not kept and all(x is not new for _, x in (*live, *given)):
            check_lost_write(call.arguments, storage)
    except ValueError:
        write.put(old)
        raise
    seen = {id(x) for _, x, _ in others}
    for references in views:  # One that nothing will read is of no further interest.
        references[:] = [view for view in references if id(view()) in seen]


def refuse_write(text: str, reason: str) -> NoReturn:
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

    if storage_of(new).region is not WHOLE or other.region is WHOLE or other.region is SOMEWHERE:
        raise ConversionError(message(caller_place()))
    if not in_shape_inference():
        line = line_for_check() if current().is_traced else caller_place()
        check([], _overlaps(new, index, other.region), message(line))


def _overlaps(x: Tensor, index: Any, region: tuple) -> Any:
    sizes, region = backend.ops.of(x), as_index(region)
    written, seen = (read_entries(each, len(sizes)) for each in (index, region))
    firsts = [*written[:1], *seen[:1]]
    are_rows = all(is_array(e) and not is_mask(e) and not len(e.shape) for e in firsts)
    if len(firsts) == 2 and len(seen) == 1 and are_rows:
        return ops.equal(*(by_integers(entry, sizes[0], 0).positions for entry in firsts))
    zeros = backend.ops.zeros(sizes, ops.zeros((), "int32"))
    marks = (updated(zeros, each, 1, "set", is_plain=True) > 0 for each in (index, region))
    return functools.reduce(ops.logical_and, marks)


def changing(x: Any, attribute: str = "") -> Any:
    """Give the object that converted code is about to store into."""
    if call := running():
        call.outliving = None
        if call.snapshot is not None:
            call.snapshot.check_store(x, attribute)
        if call.is_traced:
            check_copy(x)
    return x


def changing_item(x: Any) -> Any:
    if lists.has_traced_length(x):
        lists.refuse("to assign or delete an item")
    return changing(x)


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
