"""Handing values to code that is not converted, which knows neither our numbers nor our lists."""

from typing import Any

from keras import ops

from kerasutils._autograph.runtime import lists
from kerasutils._autograph.runtime.context import ConversionError, current
from kerasutils._autograph.runtime.numbers import Number, as_int32, checked_size
from kerasutils._autograph.runtime.side_effects import check_iterator
from kerasutils._autograph.runtime.values import (
    AnyOrder,
    Broadcast,
    children_of,
    maker_of,
    resolved,
    set_storage,
    storage_of,
)
from kerasutils._compat.frames import caller_place
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_of
from kerasutils.backends import owner_of

_PLAIN = {bool, int, float, str, type(None)}


def as_plain(x: Any, floats: str | None = None, is_result: bool = False, seen: tuple = ()) -> Any:
    """Give `x` with a tensor for each traced number. A float takes the dtype `floats`."""
    if type(x) is Number:
        current().numbers_given += 1
        return x.to(floats) if floats and x.kind is float else x.as_tensor()
    if type(x) is Broadcast:
        return x.checked() if is_result else x.resolved()
    if type(x) is lists.TracedItems:
        lists.refuse("in code that is not converted")
    if type(x) in _PLAIN or id(x) in seen or (children := children_of(x)) is None:
        return checked_size(x)
    new = {key: as_plain(y, floats, is_result, (*seen, id(x))) for key, y in children.items()}
    if is_result and type(x) is AnyOrder:
        return new
    if all(new[key] is value for key, value in children.items()):
        return x
    copy = maker_of(x)(new)
    if not (is_result or isinstance(x, tuple)):
        set_storage(copy, storage_of(x))
    return copy


def plain_arguments(arguments: tuple, options: dict) -> tuple[tuple, dict]:
    floats = (dtype_of(x) for x in arguments if ops.is_tensor(x) and "float" in str(x.dtype))
    dtype = next(floats, None)
    return as_plain(arguments, dtype), {key: as_plain(x, dtype) for key, x in options.items()}


def as_index(index: Any) -> Any:
    """Give an index with a tensor for each run-time number."""
    if type(index) in (tuple, list):
        return type(index)(map(as_index, index))
    if type(index) is slice:
        return slice(*map(as_index, (index.start, index.stop, index.step)))
    current().numbers_given += type(index) is Number
    return as_int32(resolved(index))


def iterated(x: Any) -> Any:
    """Give what Python is about to run over by itself."""
    if current().is_traced:
        check_iterator(x)
        if lists.has_traced_length(x):
            lists.refuse("item by item")
    return resolved(x)


def static_subject(x: Any) -> Any:
    """Give the subject of a statement that stays Python's, such as a `match`."""
    for _, part in (
        heap.walk([("", iterated(x))], heap.held_as_values) if current().is_traced else ()
    ):
        if type(part) is Number:
            part.refuse("in a statement that is not converted")
        if owner_of(part).is_symbolic_size(part) and not isinstance(part, int):
            raise ConversionError(
                f"The statement at {caller_place()} is not converted, so it cannot test a size "
                "that is known only at run time. Write it with `if`."
            )
    return x
