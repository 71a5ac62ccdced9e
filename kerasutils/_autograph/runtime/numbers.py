"""A Python bool, int or float whose value is known only at run time, with Python's arithmetic.

Each has a range that is known while tracing. It is kept in 32 bits if those hold all of its range
exactly, and otherwise in 64. Where even those may not do, it is checked at run time.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import keras
import numpy as np
from keras import ops

from kerasutils._autograph.runtime.context import ConversionError, current, fail_if
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import kind_of, read_tensor
from kerasutils._core.arguments import as_dtype, dtype_of
from kerasutils.backends import backend, owner_of
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor, Unknown

KINDS = (bool, int, float)
# NumPy's narrower scalars wrap and round, so `arrays` has them.
TYPES: dict[type, type] = {x: x for x in KINDS} | {np.bool_: bool, np.int64: int, np.float64: float}

Range = tuple[float, float]  # The least and the most that an int may be.
ANY: Range = (-math.inf, math.inf)
INT32: Range = (-(2**31), 2**31 - 1)
SIZES: Range = (-(2**30), 2**30)
FLOAT32: Range = (-(2**24), 2**24)  # The ints that float32 holds. Also given to any float it holds.
# The bound of a loop's int that starts below half of it. Adding up to `_STEP` needs no check,
# since it would take 2**45 additions to reach the bound.
_COUNTER, _STEP = 2**62, 2**16


class _Native64:
    """How a framework that has 64-bit tensors keeps them. `_jax` is the other way."""

    enabled = contextlib.nullcontext
    cast = staticmethod(as_dtype)
    constant = staticmethod(backend.runtime.to_tensor)
    pack = unpack = staticmethod(lambda x, dtype=None: x)


def _wide() -> Any:
    if backend.runtime.nearest_dtype("int64") == "int64":
        return _Native64
    from kerasutils._autograph import _jax

    return _jax


def dtype_for(kind: type, range: Range) -> str:
    if kind is bool:
        return "bool"
    fits = is_within(range, INT32 if kind is int else FLOAT32)
    return f"{kind.__name__}{64 if current_target().has_64_bits and not fits else 32}"


def base_kind(kinds: Iterable[type]) -> type:
    return max(map(TYPES.__getitem__, kinds), key=KINDS.index)


class Packed:
    """Holds a tensor of `tensor_dtype`, or its packed form."""

    __slots__ = ("tensor", "tensor_dtype")
    __array_ufunc__ = None  # NumPy then leaves an operator to us.
    tensor: Tensor
    tensor_dtype: str


class Number(Packed):
    """A bool, an int or a float.

    Args:
        kinds: The types that it may have, such as int on one path and float on another.
    """

    __slots__ = ("kind", "kinds", "range")

    def __init__(self, tensor: Tensor, kinds: Any = None, range: Range | None = None) -> None:
        self.kinds = frozenset(kinds or [KINDS[min(kind_of(dtype_of(tensor)), 2)]])
        self.kind = base_kind(self.kinds)
        self.range = (0, 1) if self.kind is bool else range or _limits(dtype_of(tensor))
        self.tensor_dtype = dtype_for(self.kind, self.range)
        if self.kind is int:
            self.range = clipped(self.range, _limits(self.tensor_dtype))
        if not len(tensor.shape) and (
            dtype_of(tensor) != self.tensor_dtype or "64" in self.tensor_dtype
        ):
            with (wide := _wide()).enabled():
                tensor = wide.pack(wide.cast(tensor, self.tensor_dtype))
        self.tensor = tensor
        current().is_traced = True

    def within(self, range: Range) -> "Number":
        """Give the same number, which is known to lie in `range`."""
        return Number(stored(self, dtype_for(self.kind, range)), self.kinds, range)

    def to(self, dtype: str) -> Tensor:
        """Give it as a tensor for the user's code."""
        if "int" in dtype and not is_within(self.range, limits := _limits(dtype)):
            too_low: Any = self.range[0] < limits[0] and binary("lt", self, limits[0])
            too_high: Any = self.range[1] > limits[1] and binary("gt", self, limits[1])
            fail_if((too_low | too_high).tensor, OverflowError, f"is too large for {dtype}")
        return self.tensor if dtype == self.tensor_dtype else computed(lambda x: x, dtype, self)

    def as_tensor(self) -> Tensor:
        """Give the tensor that Keras would make of a Python number of this kind."""
        return self.to({bool: "bool", int: "int32", float: keras.config.floatx()}[self.kind])

    def __getattr__(self, name: str) -> Any:
        from kerasutils._autograph.runtime.arrays import scalar_as_array

        if not name.startswith("_") and any(hasattr(kind, name) for kind in self.kinds):
            array = scalar_as_array(self) if hasattr(np.ndarray, name) else None
            return self.refuse(f"for its `{name}`") if array is None else getattr(array, name)
        raise AttributeError(f"A Python number has no attribute '{name}'.")

    def refuse(self, use: str) -> NoReturn:
        raise ConversionError(
            f"The line {caller_place()} needs a Python {self.kind.__name__} {use}, but a tensor's "
            "branch or loop has made its value known only at run time. Compute with it through "
            "operators and `keras.ops`, or decide it with Python values."
        )


def _limits(dtype: str) -> Range:
    if "int" in dtype:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return ANY if dtype == "float64" else FLOAT32


def is_within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def joined(*ranges: Range) -> Range:
    return min(x[0] for x in ranges), max(x[1] for x in ranges)


def clipped(range: Range, limits: Range) -> Range:
    return max(range[0], limits[0]), min(range[1], limits[1])


def widened(range: Range, kind: type) -> Range:
    """Give one of a few ranges, so that a loop's is found in a few passes."""
    largest, bound = (FLOAT32[1], FLOAT32[1]) if kind is float else (_COUNTER // 2, _COUNTER)
    low, high = (
        0 if end <= 0 else bound if end <= largest or end == bound else math.inf
        for end in (-range[0], range[1])
    )
    return -low, high


def is_size(x: Any) -> bool:
    """Whether `x` is an int in an eager call, and here a size that is not known."""
    owner = owner_of(x)
    if owner.is_symbolic_size(x):
        return True
    is_integer = owner.is_symbolic(x) and x.shape == () and dtype_of(x).startswith("int")
    return is_integer and backend.ops.is_size(x) and isinstance(owner.value_of(x), Unknown)


def as_number(x: Any) -> Any:
    """Give `x` as a Python number or a `Number`, or None if it is neither in an eager call."""
    if type(x) in TYPES or type(x) is Number:
        return x
    if id(x) in (wide_sizes := current().wide_sizes):
        _, name, *operands = wide_sizes[id(x)]
        return binary(name, *map(as_number, operands))
    return Number(backend.ops.to_scalar(x), [int], SIZES) if is_size(x) else None


def kinds_of(x: Any) -> frozenset[type]:
    return x.kinds if type(x) is Number else frozenset([type(x)])


def range_of(x: Any) -> Range:
    if type(x) is Number:
        return x.range
    if isinstance(x, float):
        is_exact = not math.isfinite(x) or (abs(x) < 1e38 and float(np.float32(x)) == x)
        return FLOAT32 if is_exact else ANY
    return int(x), int(x)


def can_hold(dtype: str, x: Any) -> bool:
    """Say False if `x` is a constant that `dtype` would wrap, or turn into infinity."""
    if type(x) not in TYPES or dtype == "bool" or not math.isfinite(x):
        return True
    with np.errstate(over="ignore"):
        is_float = "int" not in dtype
        return np.isfinite(np.array(x, dtype)) if is_float else is_within((x, x), _limits(dtype))


def computed(function: Callable[..., Tensor], dtype: str, *xs: Any, to: str = "") -> Tensor:
    """Apply `function` to some values as tensors of `dtype`. A 64-bit result is packed."""
    dtypes = dtype, to, *(x.tensor_dtype for x in xs if isinstance(x, Packed))
    wide = _wide() if any("64" in x for x in dtypes) else _Native64

    def tensor(x: Any) -> Tensor:
        if isinstance(x, Packed):
            return wide.cast(wide.unpack(x.tensor, x.tensor_dtype), dtype)
        if "int" in dtype and not can_hold(dtype, x):
            raise ConversionError(f"The number {x} at {caller_place()} is too large for {dtype}.")
        return wide.constant(np.array(x, dtype), dtype)

    with wide.enabled():
        result = function(*map(tensor, xs))
        return wide.pack(wide.cast(result, to) if to else result)


def in_dtype(x: Any, dtype: str) -> Tensor:
    """Give a Python number or a `Number` as a tensor for the user's code."""
    return x.to(dtype) if type(x) is Number else stored(x, dtype)


def stored(x: Any, dtype: str) -> Tensor:
    """Give what a `Number` of `dtype` would hold for `x`."""
    return (
        x.tensor
        if type(x) is Number and x.tensor_dtype == dtype
        else computed(lambda x: x, dtype, x)
    )


def picked(table: Any, *positions: Tensor) -> Number:
    """Give one of the constant numbers in a list or an array, by its position on each axis."""
    ends = table if isinstance(table, list) else [table.min(), table.max()]
    kinds = frozenset(map(type, ends))
    span = ANY if base_kind(kinds) is float else joined(*map(range_of, ends))
    pick = functools.partial(functools.reduce, lambda x, at: backend.ops.pick(x, 0, at), positions)
    return Number(computed(pick, dtype_for(base_kind(kinds), span), table), kinds, span)


def as_int32(x: Any) -> Any:
    """Read `x` as an index or as an argument of `range`. A `Number` becomes an int32 tensor."""
    if isinstance(x, Packed) and type(x) is not Number:
        x = x.scalar()  # type: ignore[attr-defined]
    if type(x) is not Number:
        return operator.index(x) if isinstance(x, np.integer) else checked_size(x)
    if x.kind is float:
        x.refuse("as an index, which only an int can be")
    return x.to("int32")


# Sizes stay the framework's own, so that they can still make a shape. They have 32 bits, so one
# that arithmetic may have wrapped is computed again, as a `Number`, where its value matters.

_SIZE_OPERATORS = ("add", "sub", "mul", "floordiv", "mod", "pow")


def is_open_size(x: Any) -> bool:
    """torch's stand-in for a size, while it infers shapes, is an int."""
    return not isinstance(x, int) and is_size(x)


def size_arithmetic(name: str, a: Any, b: Any) -> Any:
    """Apply an operator to two values, of which one or both are open sizes."""
    wide_sizes = current().wide_sizes
    are_small = (is_size(x) or (type(x) is int and abs(x) <= SIZES[1]) for x in (a, b))
    is_whole = name != "pow" or (type(b) is int and b >= 0)
    if not (name in _SIZE_OPERATORS and is_whole and all(are_small)):
        return binary(name, a, b)
    size = getattr(operator, name)(a, b)
    may_wrap = id(a) in wide_sizes or id(b) in wide_sizes
    if may_wrap and name in _DIVISIONS and owner_of(size).is_tensor(size):
        size = stored(binary(name, a, b), "int32")  # A quotient may fit where its parts do not.
    is_large = any(type(x) is int and abs(x) > FLOAT32[1] for x in (a, b))
    is_sum = name == "add" and type(a) is not int and type(b) is not int
    may_wrap |= is_large or is_sum or name in ("mul", "pow")
    if may_wrap and type(size) is not int and size is not a and size is not b:
        wide_sizes[id(size)] = size, name, a, b
    return size


def checked_size(x: Any) -> Any:
    """Give `x`, and fail at run time if it is a size that has wrapped."""
    if entry := current().wide_sizes.get(id(x)):
        as_number(x).to("int32")
        if not owner_of(x).is_tensor(x):  # A symbol is evaluated step by step, in 32 bits.
            list(map(checked_size, entry[2:]))
    return x


# Arithmetic.

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
BITWISE = ("and_", "or_", "xor")
_DIVISIONS = ("truediv", "floordiv", "mod")
_OPERATORS = (*_SIZE_OPERATORS, "truediv", "lshift", "rshift", *BITWISE)


def _as_operands(a: Any, b: Any) -> tuple[Any, Any]:
    """Make sizes numbers, and adapt a traced number to the tensor that it meets."""
    a, b = (x if (number := as_number(x)) is None else number for x in (a, b))
    if type(a) is Number and type(b) not in TYPES and owner_of(b).is_tensor(b):
        return _adapted(a, b)
    if type(b) is Number and type(a) not in TYPES and owner_of(a).is_tensor(a):
        return _adapted(b, a)[::-1]
    return a, b


def _adapted(number: Number, x: Any) -> tuple[Tensor, Tensor]:
    """Give a number and a tensor in one dtype, which is the tensor's if that is of a wide kind."""
    x = x if ops.is_tensor(x) else read_tensor(x, "an operand")
    if kind_of(dtype_of(x)) >= KINDS.index(number.kind):
        return number.to(dtype_of(x)), x
    tensor = number.as_tensor()
    return tensor, as_dtype(x, dtype_of(tensor))


def _is_int_tensor(x: Any) -> bool:
    return ops.is_tensor(x) and x.shape == () and dtype_of(x) == "int32" and not is_size(x)


def binary(name: str, a: Any, b: Any) -> Any:
    """Apply the function `name` of `operator`, where `a` or `b` is a `Number` or a size."""
    function = getattr(operator, name)
    if name in COMPARISONS and sum(map(_is_int_tensor, (a, b))) == 1:
        x, y = (Number(x) if _is_int_tensor(x) else x for x in (a, b))
        if all(type(each) is Number and each.kind is int for each in (x, y)):
            return _compared(function, x, y)  # The number need not fit the tensor's dtype.
    a, b = _as_operands(a, b)
    if type(a) is not Number and type(b) is not Number:
        return function(a, b)
    if not all(type(x) in TYPES or type(x) is Number for x in (a, b)):
        return NotImplemented
    # Python and NumPy themselves say what types the result may have.
    kinds = {type(function(x(1), y(1))) for x, y in itertools.product(kinds_of(a), kinds_of(b))}
    if name in COMPARISONS:
        return Number(_compared(function, a, b), kinds)
    if not kinds <= TYPES.keys() or (np.bool_ in kinds and name not in BITWISE):
        (a if type(a) is Number else b).refuse("for arithmetic, and this may be NumPy's")
    if name in BITWISE:
        span = _bits(joined(range_of(a), range_of(b)))
        return Number(computed(function, dtype_for(base_kind(kinds), span), a, b), kinds, span)
    if name in ("lshift", "rshift"):
        if range_of(b)[0] < 0:
            fail_if(in_dtype(b, "int32") < 0, ValueError, "is a negative count for a shift")
            b = Number(in_dtype(b, "int32"), None, (0, min(range_of(b)[1], INT32[1])))
        return a * 2**b if name == "lshift" else a // 2**b
    if name in _DIVISIONS:
        b = _as_divisor(b)
    if name == "pow" and type(a) is Number and type(b) is not Number and b < 0:
        a = _as_divisor(a)
    if name == "pow" and range_of(b)[0] < 0 and int in kinds:
        kinds = {float} if range_of(b)[1] < 0 else kinds | {float}
    if base_kind(kinds) is int:
        return _int_arithmetic(name, a, b, kinds)
    function = _float_floordiv if name == "floordiv" else function
    return Number(computed(function, dtype_for(float, ANY), a, b), kinds, ANY)


def _compared(function: Callable, a: Any, b: Any) -> Tensor:
    span, kind = joined(range_of(a), range_of(b)), base_kind([int, *kinds_of(a), *kinds_of(b)])
    for x in (a, b):
        _check_precision(x)
    constants = [range_of(x) for x in (a, b) if type(x) is not Number]
    if kind is int and not all(is_within(x, _limits(dtype_for(int, span))) for x in constants):
        kind = float
    return computed(function, dtype_for(kind, span), a, b)


def _check_precision(x: Any) -> None:
    """A float's last bits decide a comparison such as `0.1 + 0.2 > 0.3`."""
    if type(x) is Number and x.tensor_dtype == "float32" and not is_within(x.range, FLOAT32):
        refuse_to_round()


def refuse_to_round() -> NoReturn:
    raise ConversionError(
        f"The line {caller_place()} compares or rounds a Python float that is computed at run "
        "time, but this format has no float64, so the answer may not be Python's. Count with an "
        "int, or make the float a tensor."
    )


def _float_floordiv(a: Tensor, b: Tensor) -> Tensor:
    return ((a - a % b) / b + 0.5) // 1  # `1.0 // 0.1` is 9, though `1.0 / 0.1` is 10.


def _as_divisor(x: Any) -> Any:
    if type(x) is not Number:
        return x if x else 1 // int(x)
    if not x.range[0] <= 0 <= x.range[1]:
        return x
    is_zero = computed(operator.eq, "int32" if x.kind is bool else x.tensor_dtype, x, 0)
    fail_if(is_zero, ZeroDivisionError, "is divided by zero")
    # Some runtimes crash on an integer division by zero, even on a path that is not taken.
    return Number(
        backend.ops.select(is_zero, stored(1, x.tensor_dtype), x.tensor), x.kinds, x.range
    )


def _int_arithmetic(name: str, a: Any, b: Any, kinds: set[type]) -> Number:
    """Python's ints have no limit, so one that may pass its dtype's is checked."""
    function, span = getattr(operator, name), _range(name, range_of(a), range_of(b))
    limits = _limits(dtype_for(int, ANY))
    step, bound = sorted(max(-low, high) for low, high in map(range_of, (a, b)))
    if name in ("add", "sub") and bound == _COUNTER and step <= _STEP:
        span = clipped(span, (-bound, bound))
    elif name not in _DIVISIONS and not is_within(span, limits):
        is_outside = computed(
            lambda a, b: abs(function(a, b)) >= float(limits[1]), dtype_for(float, ANY), a, b
        )
        fail_if(is_outside, OverflowError, f"is too large for {dtype_for(int, ANY)}")
    span = clipped(span, limits)
    every = joined(span, range_of(a), range_of(b))
    return Number(computed(function, dtype_for(int, every), a, b), kinds, every).within(span)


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


def _bits(span: Range) -> Range:
    """Give the range of `&`, `|` or `^` on ints in `span`."""
    size = max(-span[0] - 1, span[1])
    size = size if math.isinf(size) else 2 ** int(size).bit_length() - 1
    return 0 if span[0] >= 0 else -size - 1, size


def truncated(x: Any) -> Any:
    if x.kind is not float:
        return as_python(x) + 0
    _check_precision(x)
    limit = _COUNTER // 2 if current_target().has_64_bits else SIZES[1]
    fail_if(~(abs(x) < float(limit)).tensor, OverflowError, "is not finite, or too large")
    return Number(stored(x, dtype_for(int, ANY)), [int], (-limit, limit))


def _floor(x: Any) -> Any:
    return (whole := truncated(x)) - as_python(whole > x)


def _round(x: Any, digits: int | None = None) -> Any:
    if digits is not None:
        x.refuse("to round it to some digits")
    low = _floor(x)
    middle = (low + 0.5).within(x.range)
    return low + as_python((x > middle) | ((x == middle) & (low % 2 == 1)))


def as_python(x: Number) -> Any:
    """Give `x` with Python's types in place of NumPy's."""
    return Number(x.tensor, {TYPES[kind] for kind in x.kinds}, x.range)


def _absolute(x: Any) -> Number:
    a, b = x if x.kind is float else x + 0, -x
    span = x.range if x.kind is float else (0, max(a.range[1], b.range[1]))
    dtype = dtype_for(a.kind, span)
    tensor = backend.ops.select((x < 0).tensor, stored(b, dtype), stored(a, dtype))
    return Number(tensor, a.kinds, span)


def _inverted(x: Any) -> Any:
    if np.bool_ not in x.kinds:
        return -1 - x
    if len(x.kinds) > 1:
        x.refuse("for `~`, which means `not` only on NumPy's bools")
    return Number(ops.logical_not(x.tensor), x.kinds)


def _negative(x: Any) -> Number:
    if x.kind is not float:
        return 0 - x
    return Number(computed(operator.neg, x.tensor_dtype, x), x.kinds, x.range)


def give_operators(kind: type, apply: Callable[[str, Any, Any], Any], others: dict) -> None:
    """Give a class its binary operators, which call `apply` with their name, and some `others`."""
    methods = {"divmod": lambda a, b: (a // b, a % b), "rdivmod": lambda b, a: (a // b, a % b)}
    for name in (*_OPERATORS, *COMPARISONS):
        methods[name.rstrip("_")] = lambda a, b, name=name: apply(name, a, b)  # type: ignore[misc]
    for name in _OPERATORS:
        methods[f"r{name.rstrip('_')}"] = lambda b, a, name=name: apply(name, a, b)  # type: ignore[misc]
    for name, method in (methods | others).items():
        setattr(kind, f"__{name}__", method)


def _refusing(use: str) -> Callable:
    return lambda x, *args, **kwargs: x.refuse(use)


_METHODS = {
    **{"neg": _negative, "pos": lambda x: x * 1, "abs": _absolute, "invert": _inverted},
    **{"round": _round, "floor": _floor, "ceil": lambda x: -_floor(-x), "trunc": truncated},
}
CONVERSIONS = {
    **{"bool": _refusing("as a condition that is not converted"), "hash": _refusing("as a key")},
    **dict.fromkeys(["index", "int", "float", "complex", "array"], _refusing("itself")),
    **dict.fromkeys(["format", "str", "repr"], _refusing("as text")),
}
give_operators(Number, binary, _METHODS | CONVERSIONS)
