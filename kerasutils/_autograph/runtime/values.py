"""What stands in a name for a value that is known only at run time, beside tensors and numbers.

Code that is not converted knows none of these, so `as_plain` hands it tensors in their place.
"""

import collections
import copy
import dataclasses
import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from keras import ops

from kerasutils._autograph.runtime import numbers
from kerasutils._autograph.runtime.context import (
    ConversionError,
    Setting,
    current,
    fail_if,
    running,
)
from kerasutils._autograph.runtime.numbers import Number, as_number
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import kind_of
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_of
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor

PLAIN = {bool, int, float, str, type(None)}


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
        # Weak references to its views, by an axis and a position on it. `aliases` keeps them.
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
    return entry[1] if entry and entry[0]() is x else None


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


def has_traced_length(x: Any) -> bool:
    is_searched = (call := running()) and call.has_traced_lists and isinstance(x, list | tuple)
    return bool(is_searched) and TracedItems in map(type, x)


def refuse_list(use: str) -> NoReturn:
    raise ConversionError(
        f"The line {caller_place()} uses a list {use}, but its length is known only at run time. "
        "Such a list has `append`, `len` and `[-1]`. If sizes alone decide its length, it has "
        "`keras.ops.stack` and `concatenate` too, once the loop has ended. If values do, make a "
        "tensor of the largest length first, and assign its rows."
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
            fail_if(self.is_number.tensor, TypeError, trouble)
        return self.tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "tensor" or not hasattr(self.tensor, name):
            raise AttributeError(name)
        return getattr(self.checked(), name)


def resolved(x: Any) -> Any:
    """Give a `Mixed` as its tensor, and anything else as it is."""
    if type(x) is not Mixed:
        return x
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


def can_stand_for(dtype: str, number: Any) -> bool:
    kind = numbers.KINDS.index(numbers.base_kind(numbers.kinds_of(number)))
    return kind <= kind_of(dtype) and numbers.can_hold(dtype, number)


def elementwise(function: Callable, *arguments: Any) -> Any:
    """Call a function that broadcasts its arguments, some of which are `Mixed`."""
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
        is_number = functools.reduce(operator.or_, (x.is_number for x in shaped))
        return Mixed(result, is_number, 0, max(x.origin for x in shaped))
    if tensors:
        return result
    is_number = functools.reduce(operator.and_, (x.is_number for x in mixed))
    with Setting(guard=is_number.tensor):
        try:
            number = as_number(function(*(x.number if type(x) is Mixed else x for x in arguments)))
        except (ArithmeticError, TypeError, ValueError) as error:
            fail_if(True, type(error), "cannot take the operator that a tensor there could")
            return result
        if number is None or not can_stand_for(dtype_of(result), number):
            refuse_mixed(mixed[0], "has an operator that means two things for")
        exact = numbers.in_dtype(number, dtype_of(result))
    return Mixed(
        backend.ops.select(is_number.tensor, exact, result), is_number, number, mixed[0].origin
    )


def refuse_mixed(x: Mixed, use: str) -> NoReturn:
    raise ConversionError(
        f"The line {caller_place()} {use} a value that is a Python number on one path through "
        f"{x.origin or 'a loop'}, and a tensor on another. Make it a tensor on every path, with "
        "`keras.ops.array`."
    )


numbers.give_operators(
    Mixed,
    lambda name, a, b: elementwise(functools.partial(numbers.binary, name), a, b),
    **{
        x: functools.partialmethod(lambda x, f: elementwise(f, x), getattr(operator, x))
        for x in ("neg", "pos", "abs", "invert")
    },
    **{
        x.__name__: functools.partialmethod(lambda x, f: f(resolved(x)), x)
        for x in (bool, float, operator.index)
    },
)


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


def container_type(x: Any) -> Any:
    """Keras wraps a layer's lists and dicts in types of its own, which count as the plain ones."""
    is_wrapped = heap.package_of_value(x) in ("keras", "kerasutils", "tensorflow", "torch")
    plain = (kind for kind in (list, dict, tuple) if isinstance(x, kind))
    return next(plain, type(x)) if is_wrapped and not hasattr(x, "_make") else type(x)


def rebuilt(example: Any, children: dict) -> Any:
    """Make a container like `example` that holds `children`."""
    if (kind := container_type(example)) is dict:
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
    if type(x) is Mixed:
        return x.checked() if is_result else resolved(x)
    if type(x) is TracedItems:
        refuse_list("in code that is not converted")
    if type(x) in PLAIN or id(x) in seen or (children := children_of(x)) is None:
        return numbers.checked_size(x)
    new = {key: as_plain(y, floats, is_result, (*seen, id(x))) for key, y in children.items()}
    if all(new[key] is value for key, value in children.items()):
        return x
    plain = rebuilt(x, new)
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
    current().numbers_given += type(index) is Number
    return numbers.as_int32(resolved(index))


def iterated(x: Any) -> Any:
    """Give what Python is about to run over by itself."""
    if (snapshot := current().snapshot) is not None:
        snapshot.check_iterator(x)
    if has_traced_length(x):
        refuse_list("item by item")
    return resolved(x) if has_shape(x) else x


def held(*values: Any) -> list[Any]:
    """Give some values, with all that the containers among them hold, but for plain constants."""
    return [x for _, x in heap.walk((("", x) for x in values), heap.held_as_values)]
