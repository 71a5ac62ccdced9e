"""Which tensors would be one piece of storage, or views of one, if they were NumPy's arrays.

A list or a dict that a run-time path has rebuilt counts as one with those that it stands for.
"""

import collections
import copy
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import keras

from kerasutils._autograph.runtime import numbers
from kerasutils._autograph.runtime.context import ConversionError, current
from kerasutils._autograph.runtime.numbers import INT32, KINDS, Number, Range, as_number
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import kind_of, may_be_equal, read_tensor
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_of, path_text, summarize
from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor

WHOLE, SOMEWHERE = "whole", "somewhere"


class Storage(NamedTuple):
    tokens: frozenset[object]  # One for each piece that it may be.
    region: Any = WHOLE  # Or `SOMEWHERE`, or the tuple that indexes it in the whole.

    def joined(self, other: "Storage") -> "Storage":
        is_whole = self.region is WHOLE and other.region is WHOLE
        return Storage(self.tokens | other.tokens, WHOLE if is_whole else SOMEWHERE)

    def part(self, index: Any = SOMEWHERE) -> "Storage":
        return Storage(self.tokens, index if self.region is WHOLE else SOMEWHERE)


def known_storage(x: Any) -> Storage | None:
    entry = current().storages.get(id(x))
    return entry[1] if entry and entry[0]() is x else None


def storage_of(x: Any) -> Storage:
    return known_storage(x) or set_storage(x, Storage(frozenset([object()])))


def set_storage(x: Any, storage: Storage) -> Storage:
    try:
        reference: Any = weakref.ref(x)
    except TypeError:  # A list or a dict.
        reference = lambda: x  # noqa: E731
    current().storages[id(x)] = reference, storage
    return storage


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
        raise ConversionError(f"{value.reason} It is needed at {caller_place()}.")
    raise UnboundLocalError(f"cannot access local variable '{name}' before it is assigned")


@dataclasses.dataclass
class Leaf:
    shape: Any
    dtype: str
    storage: Storage | None = None  # Of a tensor.
    kinds: frozenset[type] = frozenset()  # Of a number.
    range: Range = numbers.ANY

    def tensor(self, x: Any) -> Tensor:
        number = as_number(x)
        return read_tensor(x, "a value") if number is None else numbers.in_dtype(number, self.dtype)

    def value(self, tensor: Tensor) -> Any:
        if self.storage is None:
            return Number(tensor, self.kinds, self.range)
        set_storage(tensor, self.storage)
        return tensor

    def lacks(self, x: Any) -> bool:
        """Whether `x` can fill this only with zeros, of sizes that it may not know."""
        return x is UNUSED or bool(type(x) is not Leaf and len(self.shape) and is_zero(x))


class Node(NamedTuple):
    """A container that must be made anew."""

    make: Callable[[dict], Any]
    children: dict
    storage: Storage | None


class Escaped(NamedTuple):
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
    return Node(maker_of(x), children, None if isinstance(x, tuple) else storage_of(x))


def leaf_for(x: Any) -> Leaf | None:
    if type(x) is Leaf:
        return x
    if (number := as_number(x)) is not None:
        kinds = numbers.kinds_of(number)
        dtype = numbers.storage_dtype(max(kinds, key=KINDS.index))
        return Leaf((), dtype, None, kinds, numbers.range_of(number))
    if not owner_of(x).is_tensor(x):
        return None
    tensor = read_tensor(x, "a value")
    return Leaf(tensor.shape, dtype_of(tensor), storage_of(x))


def spec_of(x: Any, outside: Container[int]) -> Any:
    """Put a leaf for each tensor and run-time number that is not from `outside` the block."""
    if id(x) in outside or x is None or type(x) in (*KINDS, str, Undefined):
        return x
    if (children := children_of(x)) is not None:
        return node_for(x, {key: spec_of(value, outside) for key, value in children.items()})
    if (leaf := leaf_for(x)) is not None:
        return leaf
    held = heap.tensors_among(heap.walk([("", x)], heap.held_by_objects))
    is_safe = isinstance(x, keras.Layer) or all(id(y) in outside for _, y in held)
    return x if is_safe else Escaped(type(x))


def leaves_of(spec: Any, x: Any = UNUSED) -> Iterator[tuple[Leaf, Any]]:
    """Give each leaf of `spec`, with what `x`, a value or another spec, has in its place."""
    if type(spec) is Leaf:
        yield spec, x
    elif type(spec) is Node:
        own = x.children if type(x) is Node else {} if x is UNUSED else children_of(read(x))
        for key, child in spec.children.items():
            yield from leaves_of(child, own.get(key, UNUSED))  # type: ignore[union-attr]


def filled(spec: Any, tensors: Iterator[Tensor]) -> Any:
    if type(spec) is Leaf:
        return spec.value(next(tensors))
    if type(spec) is not Node:
        return spec
    new = spec.make({key: filled(child, tensors) for key, child in spec.children.items()})
    if spec.storage:
        set_storage(new, spec.storage)
    return new


def form_of(spec: Any) -> Any:
    """Give something that is equal for two specs if a loop can use either."""
    if type(spec) is Node:
        return {key: form_of(child) for key, child in spec.children.items()}
    if type(spec) is Leaf:
        region = spec.storage and spec.storage.region
        return spec.dtype, len(spec.shape), spec.kinds, spec.range, str(region)[:5]
    return spec is UNUSED or (type(spec) is Undefined and "undefined")


class Conflict(Exception):
    """Says how two values differ, in words that follow their name and come before "through"."""


@dataclasses.dataclass
class Merging:
    changed: Container[int] = ()  # The containers whose contents are carried apart from any name.
    is_loop: bool = False
    zero_has_any_shape: bool = True

    def merged(self, a: Any, b: Any, path: tuple = ()) -> Any:
        """Give one spec for two, or raise `Conflict`."""
        part = f"holds at {path_text(path)}" if path else "is"
        for x in (a, b):
            if type(x) is Escaped:
                raise Conflict(f"{part} a {x.kind.__name__} that holds the tensors of a path")
            if type(x) is Undefined and x.reason and x is not UNUSED:
                return x
        if a is UNUSED or b is UNUSED:
            a = b = b if a is UNUSED else a
            if type(a) is not Node:
                return a
        if type(a) is not Node and (a is b or _are_equal_constants(a, b)):
            return a
        if a is UNBOUND or b is UNBOUND:
            raise Conflict("is bound on only one path")
        left, right = map(self._as_node, (a, b))
        if left and right and left.children.keys() == right.children.keys():
            pairs = ((key, x, right.children[key]) for key, x in left.children.items())
            children = {key: self.merged(x, y, (*path, key)) for key, x, y in pairs}
            storages = [x.storage for x in (left, right) if x.storage]
            return Node(left.make, children, storages[0].joined(storages[-1]) if storages else None)
        if left or right or (leaf := self._common_leaf(a, b)) is None:
            raise Conflict(f"{part} {_shown(a)} on one path and {_shown(b)} on another")
        return leaf

    def _as_node(self, x: Any) -> Node | None:
        if type(x) in (Node, Leaf):
            return x if type(x) is Node else None
        if id(x) in self.changed:
            raise Conflict(
                f"is another {type(x).__name__} than the one changed in place, on a path"
            )
        return None if (children := children_of(x)) is None else node_for(x, children)

    def _common_leaf(self, x: Any, y: Any) -> Leaf | None:
        a, b = leaf_for(x), leaf_for(y)
        if a is None or b is None:
            return None
        if a.storage and b.storage:
            is_alike = a.dtype == b.dtype and may_be_equal(a.shape, b.shape)
            return Leaf(a.shape, a.dtype, a.storage.joined(b.storage)) if is_alike else None
        if a.storage or b.storage:  # A number takes the dtype of the tensor, if that can hold it.
            tensor, number, value = (a, b, y) if a.storage else (b, a, x)
            fits = not len(tensor.shape) or (self.zero_has_any_shape and is_zero(value))
            return tensor if fits and kind_of(number.dtype) <= kind_of(tensor.dtype) else None
        both = min(a.range[0], b.range[0]), max(a.range[1], b.range[1])
        dtype = max(a.dtype, b.dtype, key=kind_of)
        is_widened = self.is_loop and dtype != "bool"
        return Leaf((), dtype, None, a.kinds | b.kinds, _widened(both) if is_widened else both)


def _are_equal_constants(a: Any, b: Any) -> bool:
    return type(a) is type(b) and type(a) in (int, float, str, bytes) and repr(a) == repr(b)


def _widened(both: Range) -> Range:
    """Give one of a few ranges, so that a loop's is found in a few passes."""
    low = next(x for x in (0, INT32[0], -math.inf) if x <= both[0])
    return low, next(x for x in (0, INT32[1], math.inf) if x >= both[1])


def _shown(x: Any) -> str:
    children = x.children if type(x) is Node else None if type(x) is Leaf else children_of(x)
    if children is not None:
        return f"[{', '.join(map(_shown, children.values()))}]"
    if x is None or type(x) in KINDS or (leaf := leaf_for(x)) is None:
        return summarize(x)
    return f"{leaf.dtype} of shape {tuple(leaf.shape)}"


def refused(subject: str, conflict: Conflict, where: str) -> Undefined:
    return Undefined(
        f"{subject} {conflict} through {where}, which is decided only at run time. Give it one "
        "structure, shape and dtype on every path."
    )
