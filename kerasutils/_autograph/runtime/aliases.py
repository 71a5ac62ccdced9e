"""Refusing a write that Python would have shown through another name too.

`x[i] = v` gives `x` a new tensor. NumPy would change the old one, and all else that holds it, or a
view of it, would see that. So the write looks for such holders among all that may still be read.
Likewise, a container that a traced statement has chosen is a copy, and may not be changed while its
original can be seen.
"""

import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import keras
from keras import ops

from kerasutils._autograph.rewrite.syntax import RESULT, RUNTIME
from kerasutils._autograph.runtime import values
from kerasutils._autograph.runtime.context import ConversionError, current, line_for_check, running
from kerasutils._autograph.runtime.side_effects import outliving
from kerasutils._autograph.runtime.values import (
    SOMEWHERE,
    WHOLE,
    Storage,
    known_storage,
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
    storage = values.set_storage(view, storage_of(base).part(region))
    axis, position = _row_of(storage.region)
    for buffer in storage.buffers:
        buffer.views.setdefault(axis, {}).setdefault(position, []).append(weakref.ref(view))


# The functions and methods that give a view in NumPy, by their names there and in `keras.ops`.
VIEWS = {
    *("array_split", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_to", "diag", "diagonal"),
    *("dsplit", "einsum", "expand_dims", "flip", "fliplr", "flipud", "hsplit", "imag", "moveaxis"),
    *(
        "matrix_transpose",
        "permute_dims",
        "ravel",
        "real",
        "rearrange",
        "reshape",
        "rot90",
        "slice",
    ),
    *("split", "squeeze", "swapaxes", "transpose", "trim_zeros", "unstack", "view", "vsplit"),
}


def _memory_of(x: Any) -> Any:
    """torch has more kinds of view, but in an eager call it tells which tensors share memory."""
    # A scalar is a copy in NumPy.
    if hasattr(type(x), "untyped_storage") and getattr(x, "ndim", 0) and not current().is_traced:
        with contextlib.suppress(RuntimeError):  # It is sparse, or under `torch.func`.
            return x.untyped_storage()
    return x


def note_views(name: str, given: tuple, result: Any) -> Any:
    """Note what the library function `name` has made of the tensors among `given`."""
    bases = list(filter(ops.is_tensor, given))
    is_view = name in VIEWS and (name != "einsum" or len(bases) == 1)
    for view in filter(ops.is_tensor, result if isinstance(result, list | tuple) else [result]):
        for base in (
            bases[:1] if is_view else (x for x in bases if _memory_of(x) is _memory_of(view))
        ):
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


class Holder(NamedTuple):
    """The name, attribute or item that holds a tensor which is written into."""

    text: str  # How the user's code spells it.
    put: Any  # Gives it a new tensor, if anything can.
    is_private: bool  # Whether it is a local name, which `shared` watches and is read again.


def replace(holder: Holder, old: Tensor, new: Tensor, index: Any, waiting: tuple) -> Any:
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
    unread = [x for rest in call.iterated for x in rest() if x.buffers & storage.buffers]
    is_new_use = not holder.is_private if storage.is_written else storage.region is not WHOLE
    check = functools.partial(_check, holder, new, index, waiting, views, unread)
    if call.is_traced or views or unread or is_new_use:
        return functools.partial(check, old)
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
    holder: Holder, new: Tensor, index: Any, waiting: tuple, views: list, unread: list, old: Any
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
        if not kept and all(
            x is not new for x in (*(x for _, x in live), *values.held(call.arguments))
        ):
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

    if storage_of(new).region is not WHOLE or other.region is WHOLE or other.region is SOMEWHERE:
        raise ConversionError(message(caller_place()))
    if not in_shape_inference():
        line = line_for_check() if current().is_traced else caller_place()
        check([], _overlaps(new, index, other.region), message(line))


def _overlaps(x: Tensor, index: Any, region: tuple) -> Any:
    sizes, region = backend.ops.of(x), values.as_index(region)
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
    if values.has_traced_length(x):
        values.refuse_list("to assign or delete an item")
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
