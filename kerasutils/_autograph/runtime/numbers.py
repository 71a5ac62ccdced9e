"""A Python bool, int or float whose value is known only at run time."""

import itertools
import math
import operator
from typing import Any, NoReturn

import keras
import numpy as np
from keras import ops

from kerasutils._autograph.runtime.context import ConversionError, current, fail_if, running
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import kind_of, read_tensor
from kerasutils._core.arguments import as_dtype, dtype_of
from kerasutils.backends import backend, owner_of
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor, Unknown

Range = tuple[float, float]  # The least and the most that an int may be.
ANY: Range = (-math.inf, math.inf)
INT32: Range = (-(2**31), 2**31 - 1)
KINDS = (bool, int, float)


class Number:
    """Holds a scalar tensor. `arithmetic` gives it Python's operators.

    Args:
        kinds: The types that it may have, such as int on one path and float on another.
    """

    __slots__ = ("kinds", "range", "tensor")
    __array_ufunc__ = None  # NumPy then leaves an operator to us.

    def __init__(self, tensor: Tensor, kinds: Any = None, range: Range = ANY) -> None:
        self.kinds = frozenset(kinds or [KINDS[min(kind_of(dtype_of(tensor)), 2)]])
        self.tensor = as_dtype(tensor, storage_dtype(self.kind))
        self.range = {bool: (0, 1), int: range, float: ANY}[self.kind]
        current().is_traced = True

    @property
    def kind(self) -> type:
        return max(self.kinds, key=KINDS.index)

    def to(self, dtype: str) -> Tensor:
        is_narrowed = dtype_of(self.tensor) == "int64" and dtype == "int32"
        if is_narrowed and not is_within(self.range, INT32):
            is_outside = (self.tensor < INT32[0]) | (self.tensor > INT32[1])
            fail_if(is_outside, OverflowError, "is too large for int32")
        return as_dtype(self.tensor, dtype)

    def as_tensor(self) -> Tensor:
        """Give the tensor that Keras would make of a Python number of this kind."""
        return self.to({bool: "bool", int: "int32", float: keras.config.floatx()}[self.kind])

    def refuse(self, use: str) -> NoReturn:
        raise ConversionError(
            f"The line {caller_place()} needs a Python {self.kind.__name__} {use}, but a tensor's "
            "branch or loop has made its value known only at run time. Compute with it through "
            "operators and `keras.ops`, or decide it with Python values."
        )

    def __bool__(self) -> NoReturn:
        self.refuse("as a condition that is not converted")

    def __index__(self) -> NoReturn:
        self.refuse("itself")

    __int__ = __float__ = __complex__ = __index__

    def __hash__(self) -> NoReturn:
        self.refuse("as a key")

    def __format__(self, spec: str = "") -> NoReturn:
        self.refuse("as text")

    __str__ = __repr__ = __format__


def storage_dtype(kind: type) -> str:
    """Python's numbers get 64 bits where there are that many. Some runtimes of exports have not."""
    if kind is bool:
        return "bool"
    name = kind.__name__
    return f"{name}32" if current_target().is_export else backend.runtime.nearest_dtype(f"{name}64")


def is_within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def is_size(x: Any) -> bool:
    """Whether `x` is an int in an eager call, and here a size that is not known."""
    owner = owner_of(x)
    if owner.is_symbolic_size(x):
        return True
    is_integer = owner.is_symbolic(x) and x.shape == () and dtype_of(x).startswith("int")
    return is_integer and backend.ops.is_size(x) and isinstance(owner.value_of(x), Unknown)


def as_number(x: Any) -> Any:
    """Give `x` as a Python number or a `Number`, or None if it is neither in an eager call."""
    if type(x) in (bool, int, float, Number):
        return x
    if isinstance(x, np.integer | np.floating | np.bool_):
        return x.item()
    if is_size(x):
        return Number(backend.ops.to_scalar(x), None, INT32)
    return None


def kinds_of(x: Any) -> frozenset[type]:
    return x.kinds if type(x) is Number else frozenset([type(x)])


def range_of(x: Any) -> Range:
    return x.range if type(x) is Number else ANY if type(x) is float else (int(x), int(x))


def in_dtype(x: Any, dtype: str) -> Tensor:
    """Give a Python number or a `Number` as a tensor."""
    if type(x) is Number:
        return x.to(dtype)
    if "int" in dtype and not is_within(range_of(x), (np.iinfo(dtype).min, np.iinfo(dtype).max)):
        raise ConversionError(f"The number {x} at {caller_place()} is too large for {dtype}.")
    return backend.runtime.to_tensor(np.array(x, dtype), dtype)


def adapted(number: Number, x: Any) -> tuple[Tensor, Tensor]:
    """Give a number and a tensor in one dtype, which is the tensor's if that is of a wide kind."""
    x = x if ops.is_tensor(x) else read_tensor(x, "an operand")
    if kind_of(dtype_of(x)) >= KINDS.index(number.kind):
        return number.to(dtype_of(x)), x
    tensor = number.as_tensor()
    return tensor, as_dtype(x, dtype_of(tensor))


def as_int32(x: Any) -> Any:
    """Read `x` as an index or as an argument of `range`. A `Number` becomes an int32 tensor."""
    if type(x) is not Number:
        return operator.index(x) if isinstance(x, np.integer) else x
    if x.kind is float:
        x.refuse("as an index, which only an int can be")
    return x.to("int32")


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BITWISE = ("and_", "or_", "xor")
_DIVISIONS = ("truediv", "floordiv", "mod")
_KEEPING_SIZES = ("add", "sub", "mul", "floordiv", "mod")
_SMALL_STEP = 64  # A counter that moves by no more would take hours to overflow.


def operands(name: str, a: Any, b: Any) -> tuple[Any, Any]:
    """Give two operands in the forms for which the operator `name` does what Python would."""
    if not ((call := running()) and call.is_traced):
        return a, b
    if type(a) is not Number and type(b) is not Number:
        # On TensorFlow an unknown size is an int32 tensor, which mixes with no float.
        sizes = [owner_of(x).is_tensor(x) and is_size(x) for x in (a, b)]
        are_whole = all(size or type(x) is int for size, x in zip(sizes, (a, b), strict=True))
        if not any(sizes) or (are_whole and name in _KEEPING_SIZES):
            return a, b
    return as_operands(a, b)


def as_operands(a: Any, b: Any) -> tuple[Any, Any]:
    """Make sizes numbers, and adapt a run-time number to the tensor that it meets."""
    a, b = (x if (number := as_number(x)) is None else number for x in (a, b))
    if type(a) is Number and owner_of(b).is_tensor(b):
        return adapted(a, b)
    if type(b) is Number and owner_of(a).is_tensor(a):
        return adapted(b, a)[::-1]
    return a, b


def _binary(name: str, a: Any, b: Any) -> Any:
    a, b = as_operands(a, b)
    if type(a) is not Number and type(b) is not Number:
        return getattr(operator, name)(a, b)
    if not all(type(x) in (*KINDS, Number) for x in (a, b)):
        return NotImplemented
    pairs = list(itertools.product(kinds_of(a), kinds_of(b)))
    kinds = {float if float in pair else int for pair in pairs}
    if name in _COMPARISONS:
        fits = all(is_within(range_of(x), _limits()) for x in (a, b) if type(x) is not Number)
        return Number(_applied(name, a, b, int if kinds == {int} and fits else float))
    if name in (*_BITWISE, "lshift", "rshift") and float in kinds:
        return NotImplemented
    if name in _BITWISE:
        kinds = {bool if pair == (bool, bool) else int for pair in pairs}
        return Number(_applied(name, a, b, max(kinds, key=KINDS.index)), kinds, _bits(a, b))
    if name in ("lshift", "rshift"):
        if range_of(b)[0] < 0:
            fail_if(in_dtype(b, "int32") < 0, ValueError, "is a negative count for a shift")
            b = Number(in_dtype(b, "int32"), None, (0, range_of(b)[1]))
        return a * 2**b if name == "lshift" else a // 2**b
    if name in _DIVISIONS:
        b = _as_divisor(b)
    if name == "truediv" or (name == "pow" and range_of(b)[1] < 0):
        kinds = {float}
    elif name == "pow" and range_of(b)[0] < 0:
        kinds.add(float)
    if float in kinds:
        return Number(_applied(name, a, b, float), kinds)
    return _whole(name, a, b)


def _applied(name: str, a: Any, b: Any, kind: type) -> Any:
    a, b = (in_dtype(x, storage_dtype(kind)) for x in (a, b))
    return getattr(operator, name)(a, b)


def _limits() -> Range:
    limits = np.iinfo(storage_dtype(int))
    return limits.min, limits.max


def _as_divisor(x: Any) -> Any:
    if type(x) is not Number:
        return x if x else 1 // x
    if not x.range[0] <= 0 <= x.range[1]:
        return x
    tensor = x.to(storage_dtype(float if x.kind is float else int))
    fail_if(is_zero := tensor == 0, ZeroDivisionError, "is divided by zero")
    # Some runtimes crash on an integer division by zero, even on a path that is not taken.
    return Number(backend.ops.select(is_zero, tensor + 1, tensor), x.kinds - {bool}, x.range)


def _whole(name: str, a: Any, b: Any) -> Number:
    """Python's ints have no limit, so one that may pass its dtype's is checked."""
    low, high = _range(name, range_of(a), range_of(b))
    small, large = sorted(map(range_of, (a, b)), key=lambda r: max(-r[0], r[1]))
    is_counting = name in ("add", "sub") and is_within(small, (-_SMALL_STEP, _SMALL_STEP))
    limits = INT32 if is_counting and is_within(large, INT32) else _limits()
    if not (is_counting or name in _DIVISIONS or is_within((low, high), limits)):
        rough, limit = _applied(name, a, b, float), float(limits[1])
        is_outside = (rough >= limit) | (rough <= -limit)
        fail_if(is_outside, OverflowError, f"is too large for {storage_dtype(int)}")
    return Number(_applied(name, a, b, int), None, (max(low, limits[0]), min(high, limits[1])))


def _range(name: str, a: Range, b: Range) -> Range:
    if name in ("add", "sub"):
        return (a[0] + b[0], a[1] + b[1]) if name == "add" else (a[0] - b[1], a[1] - b[0])
    if name == "mul":
        products = [x and y and x * y for x in a for y in b]
        return min(products), max(products)
    size = max(-a[0], a[1])
    if name == "pow":
        size = max(size, 1) ** b[1] if b[1] < 64 else math.inf
    elif name == "mod":
        return (0, b[1]) if b[0] >= 0 else (min(b[0], 0), max(b[1], 0))
    return (0 if a[0] >= 0 and b[0] >= 0 else -size), size


def _bits(a: Any, b: Any) -> Range:
    low, high = (f(range_of(a) + range_of(b)) for f in (min, max))
    if is_within((low, high), INT32):
        return (0, 2 ** int(high).bit_length() - 1) if low >= 0 else INT32
    return (0, math.inf) if low >= 0 else ANY


def _rounded(x: Number, op: Any) -> Number:
    if x.kind is not float:
        return +x  # type: ignore[operator]
    rounded = op(ops.stop_gradient(x.tensor))
    fail_if(~(ops.abs(rounded) < float(INT32[1])), OverflowError, "is not finite, or too large")
    return Number(as_dtype(rounded, "int32"), None, INT32)


def _absolute(x: Any) -> Number:
    a, b = +x, -x
    size = max(-a.range[0], a.range[1])
    return Number(backend.ops.select(a.tensor < 0, b.tensor, a.tensor), a.kinds, (0, size))


def truncated(x: Number) -> Number:
    return _rounded(x, lambda t: backend.ops.select(t < 0, ops.ceil(t), ops.floor(t)))


def _round(x: Any, digits: int | None = None) -> Any:
    if digits is not None:
        x.refuse("to round it to some digits")
    return _rounded(x, ops.round)


def _give_operators() -> None:
    for name in (*_KEEPING_SIZES, "truediv", "pow", "lshift", "rshift", *_BITWISE, *_COMPARISONS):
        setattr(Number, f"__{name.rstrip('_')}__", lambda a, b, name=name: _binary(name, a, b))
        if name not in _COMPARISONS:
            setattr(Number, f"__r{name.rstrip('_')}__", lambda b, a, name=name: _binary(name, a, b))
    others = {
        "pos": lambda x: x + 0,
        "neg": lambda x: 0 - x,
        "invert": lambda x: -1 - x,
        "abs": _absolute,
        "divmod": lambda a, b: (a // b, a % b),
        "rdivmod": lambda b, a: (a // b, a % b),
        "floor": lambda x: _rounded(x, ops.floor),
        "ceil": lambda x: _rounded(x, ops.ceil),
        "trunc": truncated,
        "round": _round,
    }
    for name, method in others.items():
        setattr(Number, f"__{name}__", method)


_give_operators()
