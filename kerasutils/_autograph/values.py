"""The values of names, and their outlines.

An outline is a value with a `Slot` for each tensor or number that a conditional or a loop carries.
"""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import keras

from kerasutils._autograph import numbers
from kerasutils._autograph.memory import Memory, memory_of, note_memory
from kerasutils._autograph.numbers import KINDS, Number, Range, as_number
from kerasutils._autograph.running import Refusal
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import read_tensor
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_of
from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor


class Undefined:
    """The value of a name that has none. Reading the name raises."""

    def __init__(self, reason: str = "") -> None:
        self.reason = reason


UNBOUND = Undefined()
# On a path where nothing reads it again, so that it can be whatever the other path needs.
UNUSED = Undefined("A name is read in a way that `autograph` could not foresee, such as by `eval`.")


def read(value: Any, name: str = "") -> Any:
    if type(value) is not Undefined:
        return value
    if value.reason:
        raise Refusal(f"{value.reason} It is needed at {caller_place()}.")
    raise UnboundLocalError(f"cannot access local variable '{name}' before it is assigned")


@dataclasses.dataclass
class Slot:
    shape: Any
    dtype: str
    memory: Memory | None = None  # Of a tensor.
    kinds: frozenset[type] = frozenset()  # Of a number.
    range: Range = numbers.ANY

    def tensor(self, x: Any) -> Tensor:
        number = as_number(x)
        return read_tensor(x, "a value") if number is None else numbers.in_dtype(number, self.dtype)

    def value(self, tensor: Tensor) -> Any:
        if self.memory is None:
            return Number(tensor, self.kinds, self.range)
        note_memory(tensor, self.memory)
        return tensor

    def lacks(self, x: Any) -> bool:
        """Whether `x` can fill this only with zeros, of sizes that it may not know."""
        return x is UNUSED or bool(type(x) is not Slot and len(self.shape) and is_zero(x))


class Node(NamedTuple):
    """A container that must be made anew."""

    make: Callable[[dict], Any]
    children: dict
    memory: Memory | None


class Made(NamedTuple):
    """An object that holds the tensors of a trace which has ended."""

    kind: type


def children_of(x: Any) -> dict | None:
    if isinstance(x, list | tuple | collections.deque):
        return dict(enumerate(x))
    if isinstance(x, dict):
        return dict(x)
    if hasattr(type(x), "__dataclass_fields__"):
        return {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    return None


def maker_of(x: Any) -> Callable[[dict], Any]:
    """Give a function that makes a container like `x` from its children."""
    kind: Any = type(x)
    if isinstance(x, collections.deque):
        return functools.partial(_sequence, functools.partial(kind, maxlen=x.maxlen))
    if isinstance(x, list | tuple):
        plain = list if isinstance(x, list) else tuple
        return functools.partial(_sequence, getattr(kind, "_make", plain))
    if kind is dict:
        return dict
    return functools.partial(_like, copy.copy(x))


def _sequence(make: Callable, children: dict) -> Any:
    return make(children.values())


def _like(example: Any, children: dict) -> Any:
    new = copy.copy(example)
    for key, value in children.items():
        new.update({key: value}) if isinstance(new, dict) else object.__setattr__(new, key, value)
    return new


def is_zero(x: Any) -> bool:
    return type(number := as_number(x)) in KINDS and number == 0


def node_for(x: Any, children: dict) -> Node:
    return Node(maker_of(x), children, None if isinstance(x, tuple) else memory_of(x))


def slot_for(x: Any) -> Slot | None:
    if type(x) is Slot:
        return x
    if (number := as_number(x)) is not None:
        kinds = numbers.kinds_of(number)
        dtype = numbers.storage_dtype(max(kinds, key=KINDS.index))
        return Slot((), dtype, None, kinds, numbers.range_of(number))
    if not owner_of(x).is_tensor(x):
        return None
    tensor = read_tensor(x, "a value")
    return Slot(tensor.shape, dtype_of(tensor), memory_of(x))


def outlined(x: Any, outside: Container[int]) -> Any:
    """Put a slot for each tensor and run-time number that is not from `outside` the block."""
    if id(x) in outside or x is None or type(x) in (*KINDS, str, Undefined):
        return x
    if (children := children_of(x)) is not None:
        return node_for(x, {key: outlined(value, outside) for key, value in children.items()})
    if (slot := slot_for(x)) is not None:
        return slot
    held = heap.tensors_among(heap.walk([("", x)], heap.held_by_objects))
    is_safe = isinstance(x, keras.Layer) or all(id(y) in outside for _, y in held)
    return x if is_safe else Made(type(x))


def slots_of(outline: Any, x: Any = UNUSED) -> Iterator[tuple[Slot, Any]]:
    """Give each slot of `outline`, with what `x`, a value or another outline, has in its place."""
    if type(outline) is Slot:
        yield outline, x
    elif type(outline) is Node:
        own = x.children if type(x) is Node else {} if x is UNUSED else children_of(read(x))
        for key, child in outline.children.items():
            yield from slots_of(child, own.get(key, UNUSED))  # type: ignore[union-attr]


def filled(outline: Any, tensors: Iterator[Tensor]) -> Any:
    if type(outline) is Slot:
        return outline.value(next(tensors))
    if type(outline) is not Node:
        return outline
    new = outline.make({key: filled(child, tensors) for key, child in outline.children.items()})
    if outline.memory:
        note_memory(new, outline.memory)
    return new


def form_of(outline: Any) -> Any:
    """Give something that is equal for two outlines if a loop can use either."""
    if type(outline) is Node:
        return {key: form_of(child) for key, child in outline.children.items()}
    if type(outline) is Slot:
        region = outline.memory and outline.memory.region
        return outline.dtype, len(outline.shape), outline.kinds, outline.range, str(region)[:5]
    return outline is UNUSED or (type(outline) is Undefined and "undefined")
