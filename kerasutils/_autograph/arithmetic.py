"""Python's arithmetic on run-time numbers. Importing this gives `Number` its operators."""

import itertools
import math
import operator
from typing import Any

import numpy as np
from keras import ops

from kerasutils._autograph.failures import fail_if
from kerasutils._autograph.numbers import (
    ANY,
    INT32,
    KINDS,
    Number,
    Range,
    adapted,
    as_number,
    in_dtype,
    is_size,
    is_within,
    kinds_of,
    range_of,
    storage_dtype,
)
from kerasutils._autograph.running import running
from kerasutils._core.arguments import as_dtype
from kerasutils.backends import backend, owner_of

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
