"""The values of names, their specs, and what a name holds once two paths have met again.

A spec is a value with a `Leaf` for each tensor or number that a conditional or a loop carries.
"""

import collections
import copy
import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple, NoReturn

import keras

from kerasutils._autograph.runtime import numbers
from kerasutils._autograph.runtime.context import ConversionError, current, fail_if
from kerasutils._autograph.runtime.numbers import TYPES, Number, Range, as_number
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import kind_of, may_be_equal, read_tensor
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_of, path_text, summarize
from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor

WHOLE, SOMEWHERE = "whole", "somewhere"
_SETTINGS: dict = {collections.deque: "maxlen", collections.defaultdict: "default_factory"}


class Storage(NamedTuple):
    """The memory that a value would share with others in plain Python, on NumPy's arrays.

    A tensor or a container that has come out of a traced statement is a copy. It gets the buffers
    of all that it may stand for.
    """

    buffers: frozenset[Any]
    region: Any = WHOLE  # Or `SOMEWHERE`, or the tuple that indexes it in the whole.
    is_written: bool = False  # Whether an item's assignment has made it, for one local name.

    def joined(self, other: "Storage") -> "Storage":
        is_whole = self.region is WHOLE and other.region is WHOLE
        return Storage(self.buffers | other.buffers, WHOLE if is_whole else SOMEWHERE)

    def part(self, index: Any = SOMEWHERE) -> "Storage":
        return Storage(self.buffers, index if self.region is WHOLE else SOMEWHERE)


class Buffer:
    def __init__(self) -> None:
        # Weak references to its views, by an axis and a position on it. `aliases` keeps them.
        self.views: dict[int | None, dict[int | None, list[Any]]] = {}


def known_storage(x: Any) -> Storage | None:
    entry = current().storages.get(id(x))
    return entry[1] if entry and entry[0]() is x else None


def storage_of(x: Any) -> Storage:
    return known_storage(x) or set_storage(x, Storage(frozenset([Buffer()])))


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


def is_conflict(x: Any) -> bool:
    return type(x) is Undefined and x is not UNUSED and x is not UNBOUND


class Meeting:
    """A statement after which two paths meet."""

    def __init__(self, text: str, is_loop: bool = False, is_by_sizes: bool = False) -> None:
        self.text, self.is_loop, self.is_by_sizes = text, is_loop, is_by_sizes


@dataclasses.dataclass(eq=False, repr=False)
class Broadcast:
    """A Python 0 on one path and a tensor on another, as the start of a sum is.

    It is carried in the shape of the tensor. Elementwise arithmetic gives the same either way, and
    with a tensor of that shape it gives a plain tensor again. Any other use would show the shape.
    """

    tensor: Any
    is_number: Any
    origin: Meeting

    def checked(self) -> Tensor:
        """Give the tensor, and fail at run time wherever Python would have a number."""
        if self.is_number is not False:
            pred = getattr(self.is_number, "tensor", True)
            fail_if(pred, TypeError, "is still the 0 that a sum starts from, and has no shape")
        return self.tensor

    def resolved(self) -> Tensor:
        if not self.origin.is_by_sizes:  # There, only an empty axis can leave it a number.
            raise ConversionError(
                f"The line {caller_place()} needs the shape of a value that is a Python 0 on one "
                f"path through {self.origin.text}, and a tensor on another. Start it as "
                "`keras.ops.zeros_like` that tensor."
            )
        return self.checked()

    def __getattr__(self, name: str) -> Any:
        if (
            name.startswith("_")
            or name in self.__dataclass_fields__
            or not hasattr(self.tensor, name)
        ):
            raise AttributeError(name)
        return getattr(self.checked(), name)  # A number would raise here too.

    def __bool__(self) -> bool:
        return bool(self.resolved())


def resolved(x: Any) -> Any:
    return x.resolved() if type(x) is Broadcast else x


def elementwise(function: Callable, *arguments: Any) -> Any:
    """Call a function that broadcasts its arguments, some of which are a `Broadcast`."""
    uncertain = [x for x in arguments if type(x) is Broadcast]
    result = function(*(x.tensor if type(x) is Broadcast else x for x in arguments))
    shapes = (x.shape for x in arguments if owner_of(x).is_tensor(x))
    if any(tuple(shape) == tuple(result.shape) for shape in shapes):
        return result
    is_number = functools.reduce(operator.or_, (x.is_number for x in uncertain))
    return Broadcast(result, is_number, min((x.origin for x in uncertain), key=_is_by_sizes))


_is_by_sizes = operator.attrgetter("is_by_sizes")


class AnyOrder(dict):
    """A dict whose keys have one order on one path, and another on the other."""

    def _refuse(self) -> NoReturn:
        raise ConversionError(
            f"The line {caller_place()} goes through a dict whose keys are in an order that is "
            "known only at run time. Write them in one order on every path."
        )

    __iter__ = __reversed__ = keys = values = items = popitem = _refuse


@dataclasses.dataclass
class Leaf:
    shape: Any
    dtype: str
    storage: Storage | None = None  # Of a tensor.
    kinds: frozenset[type] = frozenset()  # Of a number.
    range: Range = numbers.ANY

    def tensor(self, x: Any) -> Tensor:
        if (number := as_number(x)) is None:
            return read_tensor(x, "a value")
        return (numbers.in_dtype if self.storage else numbers.stored)(number, self.dtype)

    def value(self, tensor: Tensor) -> Any:
        if self.storage is None:
            return Number(tensor, self.kinds, self.range)
        set_storage(tensor, self.storage)
        return tensor

    def lacks(self, x: Any) -> bool:
        """Whether `x` can fill this only with zeros, of sizes that it may not know."""
        return x is UNUSED or bool(len(self.shape) and _is_zero(x))


def _number_leaf(kinds: frozenset[type], range: Range) -> Leaf:
    return Leaf((), numbers.dtype_for(numbers.base_kind(kinds), range), None, kinds, range)


class Node(NamedTuple):
    """A container that must be made anew."""

    kind: type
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
        return dict(heap.items_of(x))
    if hasattr(type(x), "__dataclass_fields__"):
        fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
        return fields | getattr(x, "__dict__", {})
    return None


def maker_of(x: Any) -> Callable[[dict], Any]:
    """Give a function that makes a container like `x` from its children."""
    kind = _kind_of(x)
    if kind is dict:
        return AnyOrder if type(x) is AnyOrder else dict
    if isinstance(x, collections.deque):
        return functools.partial(_sequence, functools.partial(kind, maxlen=x.maxlen))
    if isinstance(x, list | tuple):
        return functools.partial(_sequence, getattr(kind, "_make", kind))
    return functools.partial(_like, copy.copy(x))


def _kind_of(x: Any) -> Any:
    """Give the type of a container. Keras wraps a layer's lists and dicts in types of its own."""
    is_wrapped = heap.package_of_value(x) in ("keras", "kerasutils", "tensorflow", "torch")
    plain = (kind for kind in (list, dict, tuple) if isinstance(x, kind))
    return next(plain, type(x)) if is_wrapped and not hasattr(x, "_make") else type(x)


def _sequence(make: Callable, children: dict) -> Any:
    return make(children.values())


def _like(example: Any, children: dict) -> Any:
    new = copy.copy(example)
    for key, value in children.items():
        (operator.setitem if isinstance(new, dict) else object.__setattr__)(new, key, value)
    return new


def _is_zero(x: Any) -> bool:
    return type(x) in TYPES and x == 0


def node_for(x: Any, children: dict) -> Node:
    storage = None if isinstance(x, tuple | Broadcast) else storage_of(x)
    return Node(_kind_of(x), maker_of(x), children, storage)


def leaf_for(x: Any) -> Leaf | None:
    if type(x) is Leaf:
        return x
    if (number := as_number(x)) is not None:
        return _number_leaf(numbers.kinds_of(number), numbers.range_of(number))
    if not owner_of(x).is_tensor(x):
        return None
    tensor = read_tensor(x, "a value")
    return Leaf(tensor.shape, dtype_of(tensor), storage_of(x))


def spec_of(x: Any, outside: Container[int]) -> Any:
    """Put a leaf for each tensor and traced number that is not from `outside` the block."""
    if id(x) in outside or x is None or type(x) in (*TYPES, str, Undefined):
        return x
    if (children := children_of(x)) is not None:
        return node_for(x, {key: spec_of(value, outside) for key, value in children.items()})
    if (leaf := leaf_for(x)) is not None:
        return leaf
    if isinstance(x, keras.Layer):
        return x
    new = [
        each for each in heap.walk([("", x)], heap.held_by_objects) if id(each[1]) not in outside
    ]
    is_traced = any(heap.tensors_among(new)) or any(type(y) is Number for _, y in new)
    return Escaped(type(x)) if is_traced else x


def _parts(x: Any, kind: type) -> dict:
    """Give the children of `x`, a value or a spec, which stands in the place of a `kind`."""
    if x is UNUSED:
        return {}
    if kind is Broadcast and not _origin_of(x):
        return {"tensor": x, "is_number": _is_zero(x)}
    return x.children if type(x) is Node else children_of(read(x))  # type: ignore[return-value]


def _origin_of(x: Any) -> Meeting | None:
    if type(x) is Node:
        return x.children["origin"] if x.kind is Broadcast else None
    return x.origin if type(x) is Broadcast else None


def leaves_of(spec: Any, x: Any = UNUSED) -> Iterator[tuple[Leaf, Any]]:
    """Give each leaf of `spec`, with what `x`, a value or another spec, has in its place."""
    if type(spec) is Leaf:
        yield spec, x
    elif type(spec) is Node:
        own = _parts(x, spec.kind)
        for key, child in spec.children.items():
            yield from leaves_of(child, own.get(key, UNUSED))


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
        return spec.make is AnyOrder, {key: form_of(x) for key, x in spec.children.items()}
    if type(spec) is Leaf:
        is_whole = spec.storage and spec.storage.region is WHOLE
        return spec.dtype, len(spec.shape), spec.kinds, spec.range, is_whole
    return spec is UNUSED or (type(spec) is Undefined and "undefined")


def leaves_only(spec: Any) -> Any:
    """Give the part of a spec that holds for another run of the same code, `UNUSED` elsewhere."""
    if type(spec) is Node and spec.kind is not Broadcast:
        children = {key: leaves_only(x) for key, x in spec.children.items()}
        return spec._replace(children=children)
    return spec if type(spec) in (Leaf, Node) else UNUSED


class Conflict(Exception):
    """Says how two values differ, in words that follow their name and come before "through"."""


@dataclasses.dataclass
class Merging:
    meeting: Meeting
    changed: Container[int] = ()  # The containers whose contents are carried apart from any name.
    broadcasts_zero: bool = False

    def result(self, a: Any, b: Any, subject: str = "The value") -> Any:
        """Give one spec for two. A conflict becomes a value that raises when it is read."""
        try:
            return self.merged(a, b)
        except Conflict as conflict:
            return Undefined(
                f"{subject} {conflict} through {self.meeting.text}, which is decided only at run "
                "time. Give it one type, structure, shape and dtype on every path."
            )

    def merged(self, a: Any, b: Any, path: tuple = ()) -> Any:
        part = f"holds at {path_text(path)}" if path else "is"
        for x in (a, b):
            if type(x) is Escaped:
                raise Conflict(f"{part} a {x.kind.__name__} that holds the tensors of a path")
            if is_conflict(x):
                return x
        if a is UNUSED or b is UNUSED:
            a = b = b if a is UNUSED else a
            if type(a) is not Node:
                return a
        if type(a) is not Node and (a is b or _are_equal_constants(a, b)):
            return a
        if a is UNBOUND or b is UNBOUND:
            raise Conflict("is bound on only one path")
        if (spec := self._broadcast(a, b) or self._container(a, b, path)) is not None:
            return spec
        if (leaf := self._common_leaf(a, b)) is None:
            raise Conflict(f"{part} {_shown(a)} on one path and {_shown(b)} on another")
        return leaf

    def _broadcast(self, a: Any, b: Any) -> Node | None:
        origins = list(filter(None, map(_origin_of, (a, b))))
        if not (origins or (self.broadcasts_zero and (_is_zero(a) or _is_zero(b)))):
            return None
        left, right = _parts(a, Broadcast), _parts(b, Broadcast)
        leaf = self._common_leaf(left["tensor"], right["tensor"], zero_fits=True)
        if leaf is None or not len(leaf.shape):
            return None
        children = {
            "tensor": leaf,
            "is_number": self.merged(left["is_number"], right["is_number"]),
            "origin": min(origins or [self.meeting], key=_is_by_sizes),
        }
        return Node(Broadcast, lambda fields: Broadcast(**fields), children, None)

    def _container(self, a: Any, b: Any, path: tuple) -> Node | None:
        left, right = map(self._as_node, (a, b))
        if not (left and right and left.kind is right.kind):
            return None
        if left.children.keys() != right.children.keys():
            return None
        if setting := _SETTINGS.get(left.kind):
            first, second = (getattr(x.make({}), setting) for x in (left, right))
            if first != second:
                raise Conflict(f"has another `{setting}` on one path")
        make = AnyOrder if right.make is AnyOrder else left.make
        if issubclass(left.kind, dict) and list(left.children) != list(right.children):
            if left.kind is not dict:
                raise Conflict("has its keys in another order on one path")
            make = AnyOrder
        pairs = ((key, x, right.children[key]) for key, x in left.children.items())
        children = {key: self.merged(x, y, (*path, key)) for key, x, y in pairs}
        storages = [x.storage for x in (left, right) if x.storage]
        return Node(
            left.kind, make, children, storages[0].joined(storages[-1]) if storages else None
        )

    def _as_node(self, x: Any) -> Node | None:
        if type(x) in (Node, Leaf):
            return x if type(x) is Node else None
        if id(x) in self.changed:
            raise Conflict(
                f"is another {type(x).__name__} than the one changed in place, on a path"
            )
        return None if (children := children_of(x)) is None else node_for(x, children)

    def _common_leaf(self, x: Any, y: Any, zero_fits: bool = False) -> Leaf | None:
        a, b = leaf_for(x), leaf_for(y)
        if a is None or b is None:
            return None
        if a.storage and b.storage:
            is_alike = a.dtype == b.dtype and may_be_equal(a.shape, b.shape)
            return Leaf(a.shape, a.dtype, a.storage.joined(b.storage)) if is_alike else None
        if a.storage or b.storage:  # A number takes the dtype of the tensor, if that can hold it.
            tensor, number, value = (a, b, y) if a.storage else (b, a, x)
            fits = not len(tensor.shape) or (zero_fits and _is_zero(value))
            fits &= kind_of(number.dtype) <= kind_of(tensor.dtype)
            return tensor if fits and numbers.can_hold(tensor.dtype, value) else None
        kinds, span = a.kinds | b.kinds, numbers.joined(a.range, b.range)
        if self.meeting.is_loop and (kind := numbers.base_kind(kinds)) is not bool:
            span = numbers.widened(span, kind)
        return _number_leaf(kinds, span)


def _are_equal_constants(a: Any, b: Any) -> bool:
    return type(a) is type(b) and type(a) in (*TYPES, str, bytes) and repr(a) == repr(b)


def _shown(x: Any) -> str:
    if _origin_of(x):
        return f"0 or {_shown(_parts(x, Broadcast)['tensor'])}"
    children = x.children if type(x) is Node else None if type(x) is Leaf else children_of(x)
    if children is not None:
        kind = x.kind if type(x) is Node else _kind_of(x)
        return f"{kind.__name__} [{', '.join(map(_shown, children.values()))}]"
    if x is None or type(x) in TYPES or (leaf := leaf_for(x)) is None:
        return summarize(x)
    return f"{leaf.dtype} of shape {tuple(leaf.shape)}"
