"""Refusing a write that Python would have shown through another name too.

`x[i] = v` gives `x` a new tensor. NumPy would change the old one, and all else that holds it, or a
view of it, would see that. So the write looks for such holders among all that may still be read.
"""

import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import keras
from keras import ops

from kerasutils._autograph.rewrite.nodes import RESULT, RUNTIME
from kerasutils._autograph.runtime.boundary import as_index
from kerasutils._autograph.runtime.context import ConversionError, current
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
        is_closed = name == RUNTIME or isinstance(x, keras.Layer)  # `kept_tensors` looks there.
        return [] if is_closed else heap.held_by_objects(name, x)

    return heap.walk([*live_values(), *(("the next value", x) for x in extra)], held_by)


def kept_tensors() -> list[heap.Named]:
    """Give the tensors that outlive the call, such as a layer's attributes."""
    call = current()
    if call.kept is None:
        function = next(iter(call.functions.values()), holders)
        call.kept = list(heap.tensors_among(outliving(call, heap.package_of(function.__globals__))))
    return call.kept


def sharing(storage: Storage, found: Iterable[heap.Named]) -> Iterator[tuple[str, Any, Storage]]:
    for name, x in found:
        if (other := known_storage(x)) and not other.tokens.isdisjoint(storage.tokens):
            yield name, x, other


def check_write(text: str, old: Tensor, new: Tensor, index: Any, waiting: Iterable[Any]) -> None:
    """Fail if the write at `index`, which has made `new` of `old`, would show anywhere else."""
    call, storage = current(), storage_of(old)
    found = itertools.chain(holders(waiting), kept_tensors())
    others = [(name, other) for name, x, other in sharing(storage, found) if x is not new]
    for rest in call.iterated:
        others += [
            ("the `for` around it", m) for m in rest() if not m.tokens.isdisjoint(storage.tokens)
        ]
    for name, other in others:
        message = (
            f"The line {caller_place()} writes into `{text}`. In Python that would change "
            f"{name if ' ' in name else f'`{name}`'} too, but here a tensor never changes: only "
            f"`{text}` gets a new one. Make one of them a `keras.ops.copy`, or use `kerasutils.at`."
        )
        if storage.region is not WHOLE or other.region is WHOLE or other.region is SOMEWHERE:
            raise ConversionError(message)
        if not in_shape_inference():
            check([], _overlaps(old, index, other.region), message)
    call.written |= storage.tokens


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


def check_container(x: Any) -> None:
    """Refuse to change a list or a dict that a run-time path has split from its other names."""
    if current().is_traced and (storage := known_storage(x)):
        for name, other, _ in sharing(storage, holders()):
            if other is not x:
                raise ConversionError(
                    f"The line {caller_place()} changes a {type(x).__name__} in place, which may "
                    f"or may not be the one that `{name}` holds, by a condition that is known only "
                    "at run time. Change it inside the branches, or copy it."
                )


def check_lost_write(arguments: Any, storage: Storage) -> None:
    """Refuse a write whose only purpose can be to change the tensor of a caller."""
    for name, _, _ in sharing(storage, heap.walk(arguments, heap.held_as_values)):
        raise ConversionError(
            f"At {caller_place()}, a function writes into its argument `{name}`, and makes no use "
            "of the result. Its caller's tensor never changes. Return the new one."
        )
