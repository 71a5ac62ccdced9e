"""What a name may hold once two paths have met again, beside tensors and numbers.

Code that is not converted knows none of these, so `as_plain` hands it tensors in their place.
"""

import collections
import copy
import dataclasses
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Container, Iterator
from functools import partial, partialmethod, reduce
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np
from keras import ops

from kerasutils._autograph.rewrite.syntax import RUNTIME
from kerasutils._autograph.runtime import arrays, context, numbers
from kerasutils._autograph.runtime.arrays import Array
from kerasutils._autograph.runtime.context import ConversionError, Setting, current, running
from kerasutils._autograph.runtime.numbers import TYPES, Number, Packed, as_number
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import kind_of, may_be_equal, read_tensor
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_of, path_text, summarize
from kerasutils.backends import backend, owner_of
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
        raise ConversionError(f"{value.reason} It is needed at {caller_place()}.")
    raise UnboundLocalError(f"cannot access local variable '{name}' before it is assigned")


def is_conflict(x: Any) -> bool:
    return type(x) is Undefined and x is not UNUSED and x is not UNBOUND


def users_names(names: dict[str, Any]) -> dict[str, Any]:
    """Give what `locals()` would."""
    ours = [n for n in names if n.startswith("ag_") and n.endswith("__")]
    return {n: read(x) for n, x in names.items() if n not in ours and x is not UNBOUND}


def is_tensor(x: Any) -> bool:
    """Whether `x` is a tensor or a variable. NumPy's arrays stay plain Python."""
    return owner_of(x).is_tensor(x) and type(x).__module__ != "numpy"


# The memory that values would share.

WHOLE, SOMEWHERE = "whole", "somewhere"


class Buffer:
    def __init__(self) -> None:
        # Weak references to its views, by an axis and a position on it. `items` keeps them.
        self.views: dict[int | None, dict[int | None, list[Any]]] = {}


class Storage(NamedTuple):
    """The memory that a value would share with others in plain Python, on NumPy's arrays.

    A tensor or a container that has come out of a traced statement is a copy. It gets the buffers
    of all that it may stand for.
    """

    buffers: frozenset[Buffer]
    region: Any = WHOLE  # Or `SOMEWHERE`, or the tuple that indexes it in the whole.
    is_written: bool = False  # Whether an item's assignment has made it, for one local name.

    def joined(self, other: "Storage") -> "Storage":
        is_whole = self.region is WHOLE and other.region is WHOLE
        return Storage(self.buffers | other.buffers, WHOLE if is_whole else SOMEWHERE)

    def part(self, index: Any = SOMEWHERE) -> "Storage":
        return Storage(self.buffers, index if self.region is WHOLE else SOMEWHERE)


def known_storage(x: Any) -> Storage | None:
    entry = current().storages.get(id(x))
    if entry and entry[0]() is x:
        return entry[1]
    return known_storage(x.base) if type(x) is Array and x.base is not None else None


def storage_of(x: Any) -> Storage:
    return known_storage(x) or set_storage(x, Storage(frozenset([Buffer()])))


def set_storage(x: Any, storage: Storage) -> Storage:
    reference = weakref.ref(x) if type(x).__weakrefoffset__ else lambda: x
    current().storages[id(x)] = reference, storage
    return storage


# Lists whose length is not known.


@dataclasses.dataclass(eq=False, repr=False)
class TracedItems:
    """The items that a list has gained at run time. The list stays a real one, which holds this."""

    count: Any  # A size or a `Number`.
    tail: list[Any]  # The last item, the one before it, and so on.
    rows: Tensor | None = None  # All of them, stacked, if sizes alone decide their number.
    holds_numbers: bool = False

    def __repr__(self) -> NoReturn:
        refuse_list("as text")


def hidden_from(*xs: Any) -> None:
    """Refuse to let code that is not converted reach such a list. It would count a wrong length."""
    if current().has_traced_lists:
        found = heap.walk((("", x) for x in xs), _held_outside_layers)
        if any(type(x) is TracedItems for _, x in found):
            refuse_list("in code that is not converted")


def _held_outside_layers(name: str, x: Any) -> list[heap.Named]:
    is_converted = isinstance(x, types.FunctionType) and RUNTIME in x.__code__.co_freevars
    return [] if is_converted or isinstance(x, keras.Layer) else heap.held_by_objects(name, x)


def used(x: Any) -> Any:
    """Give `x`, whose special methods Python is about to call. The user's own are not converted."""
    if current().has_traced_lists and heap.has_attributes(x):
        hidden_from(x)
    return x


def has_traced_length(x: Any) -> bool:
    is_searched = (call := running()) and call.has_traced_lists and isinstance(x, list | tuple)
    return bool(is_searched) and TracedItems in map(type, x)


def refuse_list(use: str) -> NoReturn:
    raise ConversionError(
        f"The line {caller_place()} uses a list {use}, but its length is known only at run time. "
        "Such a list has `append`, `len` and `[-1]`. If sizes alone decide its length and it has "
        "only been appended to, it has `[::-1]`, `keras.ops.stack` and `concatenate` too, once the "
        "loop has ended. Otherwise, make a tensor of the largest length first, and assign its rows."
    )


# A number on one path, and a tensor on another.


@dataclasses.dataclass(eq=False, repr=False)
class Mixed:
    """A Python number on some paths and a tensor on the others, as the start of a sum is.

    `tensor` holds the value on every path. If that is a scalar, `number` keeps Python's arithmetic
    beside it. Otherwise the number was 0, and only elementwise arithmetic does not show its shape.
    """

    tensor: Any
    is_number: Any
    number: Any
    origin: str  # Where the paths met, or "" if only an empty axis can leave it a number.

    __array_ufunc__ = None  # NumPy then leaves an operator to us.

    def checked(self) -> Tensor:
        """Give the tensor, and fail at run time wherever Python's value would have no shape."""
        if len(self.tensor.shape):
            trouble = "is still the 0 that a sum starts from, and has no shape"
            context.fail_if(self.is_number.tensor, TypeError, trouble)
        return self.tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "tensor" or not hasattr(self.tensor, name):
            raise AttributeError(name)
        return getattr(self.checked(), name)

    def __invert__(self) -> Any:
        if bool in numbers.kinds_of(self.number):  # `~True` is -2.
            refuse_mixed(self, "has an operator that means two things for")
        return elementwise(operator.invert, self)

    def _unary(self, function: Callable) -> Any:
        return elementwise(function, self)

    def _converted(self, function: Callable) -> Any:
        return function(resolved(self))

    __neg__, __abs__ = partialmethod(_unary, operator.neg), partialmethod(_unary, abs)
    __bool__, __float__ = partialmethod(_converted, bool), partialmethod(_converted, float)
    __pos__ = partialmethod(_unary, operator.pos)
    __index__ = partialmethod(_converted, operator.index)


def resolved(x: Any) -> Any:
    """Give a `Mixed` or an `Array` as its tensor, and anything else as it is."""
    if type(x) is not Mixed:
        return x.as_tensor() if type(x) is Array else x
    if x.origin and has_shape(x):
        raise ConversionError(
            f"The line {caller_place()} needs the shape of a value that is a Python 0 on one path "
            f"through {x.origin}, and a tensor on another. Start it as `keras.ops.zeros_like` that "
            "tensor."
        )
    return x.checked()


def has_shape(x: Any) -> bool:
    """Whether `x` is a `Mixed` whose tensor is no scalar."""
    return type(x) is Mixed and len(x.tensor.shape) > 0


def _can_stand_for(dtype: str, number: Any) -> bool:
    leaf = leaf_for(number)
    return bool(leaf and kind_of(leaf.dtype) <= kind_of(dtype) and numbers.can_hold(dtype, number))


def elementwise(function: Callable, *arguments: Any) -> Any:
    """Call a function that broadcasts its arguments, some of which are `Mixed`."""
    arguments = tuple(resolved(x) if type(x) is Array else x for x in arguments)
    mixed = [x for x in arguments if type(x) is Mixed]
    tensors = [x for x in arguments if owner_of(x).is_tensor(x) and as_number(x) is None]
    for x, other in itertools.product(mixed, map(dtype_of, filter(is_tensor, tensors))):
        # A number would take the other's dtype. A float that stays wider loses nothing.
        own = dtype_of(x.tensor)
        if own != other and kind_of(own) == kind_of(other) and not other.endswith("float16"):
            refuse_mixed(x, f"meets a tensor of {other} with")
    result = function(*(x.tensor if type(x) is Mixed else x for x in arguments))
    if shaped := list(filter(has_shape, mixed)):
        if any(tuple(x.shape) == tuple(result.shape) for x in tensors):
            return result
        is_number = reduce(operator.or_, (x.is_number for x in shaped))
        return Mixed(result, is_number, 0, max(x.origin for x in shaped))
    if tensors:
        return result
    is_number = reduce(operator.and_, (x.is_number for x in mixed))
    with Setting(guard=is_number.tensor):
        try:
            number = as_number(function(*(x.number if type(x) is Mixed else x for x in arguments)))
        except (ArithmeticError, TypeError, ValueError) as error:
            context.fail_if(True, type(error), "cannot take the operator that a tensor there could")
            return result
        if not _can_stand_for(dtype_of(result), number):
            refuse_mixed(mixed[0], "has an operator that means two things for")
        exact = numbers.in_dtype(number, dtype_of(result))
    result = backend.ops.select(is_number.tensor, exact, result)
    return Mixed(result, is_number, number, mixed[0].origin)


def refuse_mixed(x: Mixed, use: str) -> NoReturn:
    raise ConversionError(
        f"The line {caller_place()} {use} a value that is a Python number on one path through "
        f"{x.origin or 'a loop'}, and a tensor on another. Make it a tensor on every path, with "
        "`keras.ops.array`."
    )


numbers.give_operators(Mixed, lambda name, *x: elementwise(partial(numbers.binary, name), *x), {})


# Containers.


def children_of(x: Any) -> dict | None:
    if isinstance(x, list | tuple | collections.deque):
        return dict(enumerate(x))
    if isinstance(x, dict):
        return dict(heap.items_of(x))
    if hasattr(type(x), "__dataclass_fields__"):
        fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
        return fields | getattr(x, "__dict__", {})
    return None


def _container_type(x: Any) -> Any:
    """Keras wraps a layer's lists and dicts in types of its own, which count as the plain ones."""
    is_wrapped = heap.package_of_value(x) in ("keras", "kerasutils", "tensorflow", "torch")
    plain = (kind for kind in (list, dict, tuple) if isinstance(x, kind))
    return next(plain, type(x)) if is_wrapped and not hasattr(x, "_make") else type(x)


def _rebuilt(example: Any, children: dict) -> Any:
    """Make a container like `example` that holds `children`."""
    if (kind := _container_type(example)) is dict:
        return children
    if isinstance(example, collections.deque):
        return kind(children.values(), example.maxlen)
    if isinstance(example, list | tuple):
        return getattr(kind, "_make", kind)(children.values())
    if is_dict := isinstance(new := copy.copy(example), dict):
        new.clear()
    for key, value in children.items():
        (operator.setitem if is_dict else object.__setattr__)(new, key, value)
    return new


# Handing values to code that is not converted.


def as_plain(x: Any, floats: str | None = None, is_result: bool = False, seen: tuple = ()) -> Any:
    """Give `x` with a tensor for each traced number. A float takes the dtype `floats`."""
    if type(x) is Number:
        current().numbers_given += 1
        return x.to(floats) if floats and x.kind is float else x.as_tensor()
    if type(x) in (Mixed, Array):
        return x.checked() if is_result and type(x) is Mixed else resolved(x)
    if type(x) is TracedItems:
        refuse_list("in code that is not converted")
    if type(x) in heap.PLAIN or id(x) in seen or (children := children_of(x)) is None:
        return numbers.checked_size(x)
    new = {key: as_plain(y, floats, is_result, (*seen, id(x))) for key, y in children.items()}
    if all(new[key] is value for key, value in children.items()):
        return x
    plain = _rebuilt(x, new)
    if not (is_result or isinstance(x, tuple)):
        set_storage(plain, storage_of(x))
    return plain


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
    if type(index) is Number and bool in map(numbers.TYPES.get, index.kinds):
        index.refuse("as an index, where a bool adds an axis")
    current().numbers_given += type(index) is Number
    return numbers.as_int32(resolved(index))


def iterated(x: Any) -> Any:
    """Give what Python is about to run over by itself."""
    if (snapshot := current().snapshot) is not None:
        snapshot.check_iterator(x)
    if has_traced_length(x):
        refuse_list("item by item")
    return resolved(x) if has_shape(x) else used(x)


def held(*values: Any) -> list[Any]:
    """Give some values, with all that the containers among them hold, but for plain constants."""
    return [x for _, x in heap.walk((("", x) for x in values), heap.held_as_values)]


# Specs: values with a `Leaf` for each tensor or number that a conditional or a loop carries.


@dataclasses.dataclass
class Leaf:
    shape: Any
    dtype: str
    storage: Storage | None = None  # Of a tensor.
    kinds: frozenset[type] = frozenset()  # Of a number.
    range: numbers.Range = numbers.ANY
    is_array: bool = False  # Whether it is NumPy's on every path.

    def tensor(self, x: Any) -> Tensor:
        if self.is_array and arrays.is_array(x):
            return arrays.as_array(x).tensor
        if (number := as_number(x)) is None:
            return read_tensor(resolved(x), "a value")
        return (numbers.in_dtype if self.storage else numbers.stored)(number, self.dtype)

    def value(self, tensor: Tensor) -> Any:
        if self.storage is None:
            return Number(tensor, self.kinds, self.range)
        tensor = tensor if len(self.shape) else backend.ops.as_data(tensor)  # It is no size.
        set_storage(value := Array(tensor, self.dtype) if self.is_array else tensor, self.storage)
        return value

    def as_tensor_leaf(self) -> "Leaf | None":
        """Give None for an array that a tensor would narrow."""
        if self.is_array and arrays.dtype_when_read(self.dtype) != self.dtype:
            return None
        return dataclasses.replace(self, is_array=False)

    def lacks(self, x: Any) -> bool:
        """Whether `x` can fill this only with zeros, of sizes that it may not know."""
        return x is UNUSED or bool(len(self.shape) and _is_zero(x))


class Node(NamedTuple):
    """A container that must be made anew, like `example`."""

    example: Any
    children: dict
    storage: Storage | None = None


class _Escaped(NamedTuple):
    """An object that holds the tensors of a trace which has ended."""

    kind: type


def _is_zero(x: Any) -> bool:
    return type(x) in TYPES and x == 0


def is_mixed(x: Any) -> bool:
    return type(x.example if type(x) is Node else x) is Mixed


def _number_leaf(kinds: frozenset[type], range: numbers.Range) -> Leaf:
    return Leaf((), numbers.dtype_for(numbers.base_kind(kinds), range), None, kinds, range)


def leaf_for(x: Any) -> Leaf | None:
    if type(x) is Leaf:
        return x
    if (number := as_number(x)) is not None:
        return _number_leaf(numbers.kinds_of(number), numbers.range_of(number))
    if arrays.is_array(x):
        return Leaf(x.shape, x.dtype.name, storage_of(x), is_array=True)
    if not owner_of(x).is_tensor(x):
        return None
    tensor = read_tensor(x, "a value")
    return Leaf(tensor.shape, dtype_of(tensor), storage_of(x))


def _node_for(x: Any) -> Node | None:
    if type(x) in (Node, Leaf) or (children := children_of(x)) is None:
        return x if type(x) is Node else None
    return Node(x, children, None if isinstance(x, tuple | Mixed) else storage_of(x))


def spec_of(x: Any, outside: Container[int]) -> Any:
    """Put a leaf for each tensor and traced number that is not from `outside` the block."""
    if id(x) in outside or x is None or type(x) in (*TYPES, str, Undefined):
        return x
    if node := _node_for(x):
        return node._replace(children={k: spec_of(y, outside) for k, y in node.children.items()})
    if (leaf := leaf_for(x)) is not None or isinstance(x, keras.Layer | np.ndarray):
        return leaf or x
    new = [y for _, y in heap.walk([("", x)], heap.held_by_objects) if id(y) not in outside]
    is_traced = any(heap.tensors_among(("", y) for y in new)) or any(
        isinstance(y, Packed) for y in new
    )
    return _Escaped(type(x)) if is_traced else x


def as_mixed(x: Any) -> dict:
    """Give the fields of a `Mixed` for `x`, which may also be a number, a tensor or a spec."""
    if is_mixed(x):
        return x.children if type(x) is Node else vars(x)
    is_number = x.storage is None if type(x) is Leaf else as_number(x) is not None
    return {"tensor": x, "is_number": is_number, "number": x if is_number else UNUSED}


def leaves_of(spec: Any, x: Any = UNUSED) -> Iterator[tuple[Leaf, Any]]:
    """Give each leaf of `spec`, with what `x`, a value or another spec, has in its place."""
    if type(spec) is Leaf:
        yield spec, x
    elif type(spec) is Node:
        own: Any = {}
        if x is not UNUSED:
            own = as_mixed(x) if is_mixed(spec) else _node_for(read(x)).children  # type: ignore[union-attr]
        for key, child in spec.children.items():
            yield from leaves_of(child, own.get(key, UNUSED))


def filled(spec: Any, tensors: Iterator[Tensor]) -> Any:
    if type(spec) is not Node:
        return spec.value(next(tensors)) if type(spec) is Leaf else spec
    new = _rebuilt(spec.example, {k: filled(x, tensors) for k, x in spec.children.items()})
    if spec.storage:
        set_storage(new, spec.storage)
    return new


def form_of(spec: Any) -> Any:
    """Give something that is equal for two specs if a loop can use either."""
    if type(spec) is Node:
        return tuple((key, form_of(x)) for key, x in spec.children.items())
    if type(spec) is Leaf:
        is_whole = spec.storage and spec.storage.region is WHOLE
        return spec.dtype, len(spec.shape), spec.kinds, spec.range, is_whole, spec.is_array
    return spec is UNUSED or (type(spec) is Undefined and "undefined")


def leaves_only(spec: Any) -> Any:
    """Give the part of a spec that holds for another run of the same code, `UNUSED` elsewhere."""
    if type(spec) is Node and not is_mixed(spec):
        return spec._replace(children={key: leaves_only(x) for key, x in spec.children.items()})
    return spec if type(spec) in (Leaf, Node) else UNUSED


class _Conflict(Exception):
    """Says how two values differ, in words that follow their name and come before "through"."""


class Meeting(NamedTuple):
    """A statement after which two paths meet."""

    text: str
    changed: Container[int] = ()  # The containers whose contents are carried apart from any name.
    is_loop: bool = False
    is_by_sizes: bool = False  # Whether sizes alone decide the number of a loop's steps.
    broadcasts_zero: bool = False  # Whether a 0 may meet a tensor of any shape.

    def merged(self, a: Any, b: Any, subject: str = "The value") -> Any:
        """Give one spec for two. A conflict becomes a value that raises when it is read."""
        try:
            return self._merged(a, b, ())
        except _Conflict as conflict:
            return Undefined(
                f"{subject} {conflict} through {self.text}, which is decided only at run time. "
                "Give it one type, structure, shape and dtype, and one order of keys, on all paths."
            )

    def _merged(self, a: Any, b: Any, path: tuple) -> Any:
        part = f"holds at {path_text(path)}" if path else "is"
        for x in (a, b):
            if type(x) is _Escaped:
                raise _Conflict(f"{part} a {x.kind.__name__} that holds the tensors of a path")
            if is_conflict(x):
                return x
        if a is UNUSED or b is UNUSED:
            a = b = b if a is UNUSED else a
        is_constant = type(a) is type(b) and type(a) in (*TYPES, str, bytes)
        if type(a) is not Node and (a is b or (is_constant and repr(a) == repr(b))):
            return a
        if a is UNBOUND or b is UNBOUND:
            raise _Conflict("is bound on only one path")
        for x in (a, b):
            if id(x) in self.changed:
                kind = type(x).__name__
                raise _Conflict(f"is another {kind} than the one changed in place, on a path")
        if (spec := self._node(a, b, path) or self._leaf(a, b) or self._mixed(a, b)) is None:
            raise _Conflict(f"{part} {_shown(a)} on one path and {_shown(b)} on another")
        return spec

    def _node(self, a: Any, b: Any, path: tuple) -> Node | None:
        left, right = _node_for(a), _node_for(b)
        if not (left and right and _kind(left) == _kind(right)) or is_mixed(a):
            return None
        pairs = ((key, x, right.children[key]) for key, x in left.children.items())
        children = {key: self._merged(x, y, (*path, key)) for key, x, y in pairs}
        return Node(left.example, children, left.storage and left.storage.joined(right.storage))  # type: ignore[arg-type]

    def _leaf(self, x: Any, y: Any) -> Leaf | None:
        a, b = leaf_for(x), leaf_for(y)
        if a and b and a.is_array != b.is_array:
            a, b = a.as_tensor_leaf(), b.as_tensor_leaf()
        if a is None or b is None or (a.storage is None) != (b.storage is None):
            return None
        if a.storage and b.storage:
            is_alike = a.dtype == b.dtype and may_be_equal(a.shape, b.shape)
            return dataclasses.replace(a, storage=a.storage.joined(b.storage)) if is_alike else None
        kinds, span = a.kinds | b.kinds, numbers.joined(a.range, b.range)
        if self.is_loop and (kind := numbers.base_kind(kinds)) is not bool:
            span = numbers.widened(span, kind)
        return _number_leaf(kinds, span)

    def _mixed(self, a: Any, b: Any) -> Node | None:
        """Merge a tensor with a number, which takes its dtype if that can hold it."""
        left, right = sorted(map(as_mixed, (a, b)), key=lambda x: x["is_number"] is True)
        origins = [x["origin"] for x in (left, right) if "origin" in x]
        x, y, is_number = left["tensor"], right["tensor"], right["is_number"] is True
        leaf = self._leaf(x, x if is_number else y)
        if (leaf := leaf and leaf.as_tensor_leaf()) is None:
            return None
        if is_number:
            fits = not len(leaf.shape) or (_is_zero(y) and (self.broadcasts_zero or origins))
            if not (fits and _can_stand_for(leaf.dtype, y)):
                return None
        children = {
            "tensor": leaf,
            "is_number": self._merged(left["is_number"], right["is_number"], ()),
            "number": 0 if len(leaf.shape) else self._merged(left["number"], right["number"], ()),
            "origin": max(origins or ["" if self.is_by_sizes else self.text]),
        }
        return Node(Mixed(**children), children)


def _kind(node: Node) -> tuple:
    """Give what two containers must have in common, to stand for each other."""
    x, names = node.example, sorted({"maxlen", "default_factory"}.difference(node.children))
    settings = [f" with {name}={getattr(x, name)!r}" for name in names if hasattr(x, name)]
    return _container_type(x), list(node.children), settings


def _shown(x: Any) -> str:
    if is_mixed(x):
        return f"a number or {_shown(as_mixed(x)['tensor'])}"
    if node := _node_for(x):
        kind, _, settings = _kind(node)
        parts = [f"{k!r}: " * issubclass(kind, dict) + _shown(y) for k, y in node.children.items()]
        return f"{kind.__name__} [{', '.join(parts)}]{''.join(settings)}"
    if x is None or type(x) in TYPES or (leaf := leaf_for(x)) is None:
        return summarize(x)
    return f"{'a NumPy array of ' * leaf.is_array}{leaf.dtype} of shape {tuple(leaf.shape)}"
