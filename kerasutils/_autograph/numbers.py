"""A Python bool, int or float whose value is known only at run time."""

import math
import operator
from typing import Any, NoReturn

import keras
import numpy as np
from keras import ops

from kerasutils._autograph.failures import fail_if
from kerasutils._autograph.running import Refusal, current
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
        raise Refusal(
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
        raise Refusal(f"The number {x} at {caller_place()} is too large for {dtype}.")
    return backend.runtime.to_tensor(np.array(x, dtype), dtype)


def adapted(number: Number, x: Any) -> tuple[Tensor, Tensor]:
    """Give a number and a tensor in one dtype, which is the tensor's if that is of a wide kind."""
    x = x if ops.is_tensor(x) else read_tensor(x, "an operand")
    if kind_of(dtype_of(x)) >= KINDS.index(number.kind):
        return number.to(dtype_of(x)), x
    tensor = number.as_tensor()
    return tensor, as_dtype(x, dtype_of(tensor))


def whole_number(x: Any) -> Any:
    """Read `x` as an index or as an argument of `range`. A `Number` becomes an int32 tensor."""
    if type(x) is not Number:
        return operator.index(x) if isinstance(x, np.integer) else x
    if x.kind is float:
        x.refuse("as an index, which only an int can be")
    return x.to("int32")
