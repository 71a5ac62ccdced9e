"""A NumPy array whose values are known only at run time, with NumPy's dtypes and arithmetic.

It comes of an array that a run-time number indexes or meets, or that a run-time branch chooses.
With no axes, it stands for a scalar of a type that no `Number` has, such as float32.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import keras
import numpy as np
from keras import ops

from kerasutils._autograph.runtime import numbers
from kerasutils._autograph.runtime.context import ConversionError, current, fail_if
from kerasutils._autograph.runtime.numbers import ANY, TYPES, Number, Packed, as_number, computed
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import read_tensor
from kerasutils._core.arguments import dtype_of
from kerasutils.backends import backend
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor

_TOTALS = ("cumsum", "mean", "prod", "sum")  # These are computed in the dtype of their result.
METHODS = (*_TOTALS, "all", "any", "argmax", "argmin", "max", "min", "ravel", "squeeze")


class Array(Packed):
    __slots__ = ("__weakref__", "base", "dtype", "shape")

    def __init__(self, tensor: Tensor, dtype: Any) -> None:
        self.tensor, self.dtype = tensor, np.dtype(dtype)
        self.base: Array | None = None  # What NumPy would make it a view of.
        self.tensor_dtype = _tensor_dtype(dtype)
        is_packed = dtype_of(tensor) != self.tensor_dtype
        if is_packed and "64" not in self.tensor_dtype:  # As for uint32 on torch.
            self.refuse(f"of {self.dtype}, which this backend lacks")
        self.shape = tuple(tensor.shape)[: -1 if is_packed else None]
        current().is_traced = True

    ndim = property(lambda x: len(x.shape))
    size = property(lambda x: math.prod(backend.ops.shape(x.tensor)[: x.ndim]))
    T = property(lambda x: x._view(lambda y: backend.ops.transpose(y, list(range(x.ndim))[::-1])))

    def as_tensor(self, dtype: str | None = None) -> Tensor:
        """Give it as a tensor for the user's code, by default as a layer would read it."""
        dtype = dtype or dtype_when_read(self.dtype)
        if "int" in dtype and not np.can_cast(self.tensor_dtype, dtype):
            is_outside = binary("ne", self.astype(dtype), self).any()
            fail_if(is_outside.tensor, OverflowError, f"makes an array too large for {dtype}")
        return computed(lambda x: x, dtype, self)

    def astype(self, dtype: Any) -> Any:
        return _applied(lambda x: x, dtype, dtype, self)

    def copy(self) -> "Array":
        return Array(self.tensor, self.dtype)

    def reshape(self, *shape: Any) -> Any:
        sizes = list(map(numbers.as_int32, keras.tree.flatten(shape)))
        return self._view(lambda x: _method_of(x, "reshape")(sizes))

    def part(self, index: Callable[[Tensor, tuple], Tensor], entries: tuple) -> Any:
        """Index it, and leave alone the axis that packing may have added."""
        packing = (slice(None),) * (len(self.tensor.shape) - self.ndim)
        return self._owning(_tried(partial(index, self.tensor, entries + packing), self.dtype))

    def example(self) -> Any:
        """Give something of its type, for NumPy to answer questions about."""
        is_scalar = not self.ndim and self.dtype.type not in TYPES
        return self.dtype.type(1) if is_scalar else np.ones([1] * self.ndim, self.dtype)

    def scalar(self) -> Number:
        """Give its one element as Python's number."""
        wide = {"b": bool, "f": float}.get(self.dtype.kind, int)
        is_whole = wide is not float or self.dtype.itemsize == 8
        return numbers.as_python(
            self.reshape(()).astype(wide) if is_whole else Number(self.reshape(()).tensor)
        )

    def __getitem__(self, index: Any) -> Any:
        return self.part(operator.getitem, index if type(index) is tuple else (index,))

    def __len__(self) -> int:
        len(self.example())  # A scalar has none.
        return self.shape[0] if type(self.shape[0]) is int else self.refuse("for its length")

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return partial(self._method, name)
        if name == "flatten":
            return self.copy().ravel
        if not name.startswith("_") and hasattr(np.ndarray, name):
            self.refuse(f"for its `{name}`")
        raise AttributeError(f"A NumPy array has no attribute '{name}'.")

    def _method(self, name: str, *arguments: Any, **options: Any) -> Any:
        dtype = getattr(np.ones([1] * self.ndim, self.dtype), name)(*arguments, **options).dtype
        if name == "cumsum" and options.get("axis", next(iter(arguments), None)) is None:
            return self.ravel().cumsum(0)  # torch needs an axis.
        if name in ("ravel", "squeeze"):
            return self._view(lambda x: _method_of(x, name)(*arguments, **options))
        if name.startswith("arg"):  # JAX compiles these two with no 64 bits.
            best = getattr(self, name[3:])(*arguments[:1], **options | {"keepdims": True})
            is_best = (self == best) | (self != self)
            first = lambda x: _method_of(x, "argmax")(*arguments, **options)  # noqa: E731
            return Array(computed(first, "int32", is_best, to="int32"), "int32").astype(dtype)
        own = dtype if name in _TOTALS else "int32" if self.dtype == bool else self.dtype
        function = lambda x: _method_of(x, name)(*arguments, **options)  # noqa: E731
        return _applied(function, own, dtype, self, may_grow=name in _TOTALS)

    def _view(self, function: Callable) -> Any:
        return self._owning(_applied(function, self.dtype, self.dtype, self))

    def _owning(self, view: Any) -> Any:
        if type(view) is Array and view.ndim:
            view.base = self
        return view

    @staticmethod
    def refuse(use: str) -> NoReturn:
        raise ConversionError(
            f"The line {caller_place()} needs a NumPy array {use}, but its values are known only "
            "at run time. Make it a tensor with `keras.ops.convert_to_tensor`."
        )


def _tried(compute: Callable[[], Tensor], dtype: Any) -> Any:
    """Give the `result` of `compute`. Each framework lacks some of NumPy's indices and options."""
    try:
        return result(compute(), dtype)
    except ConversionError:
        raise
    except Exception as error:
        Array.refuse(f"for what this backend refuses ({str(error).splitlines()[0]})")


def dtype_when_read(dtype: Any) -> str:
    return dtype_of(read_tensor(np.zeros(1, dtype), "an array"))


def _tensor_dtype(dtype: Any) -> str:
    name = np.dtype(dtype).name
    return name if current_target().has_64_bits else name.replace("64", "32")


def _method_of(x: Tensor, name: str) -> Callable:
    """A tensor's own methods keep 64 bits. TensorFlow's has none, but there Keras keeps them."""
    names = (f"a{name}", name) if name in ("max", "min") else (name,)  # torch's `max` gives a pair.
    own = (getattr(x, each) for each in names if hasattr(x, each))
    return next(own, None) or partial(getattr(ops, name), x)


def is_array(x: Any) -> bool:
    is_numpys = type(x) is np.ndarray or (isinstance(x, np.generic) and type(x) not in TYPES)
    return type(x) is Array or (is_numpys and x.dtype.kind in "biuf")


def scalar_as_array(x: Number) -> Array | None:
    """Give a number that is one of NumPy's on every path, which has an array's methods."""
    kind, *others = x.kinds
    is_numpys = not others and kind not in numbers.KINDS
    return Array(numbers.stored(x, _tensor_dtype(kind)), kind) if is_numpys else None


def as_array(x: Any) -> Array:
    if type(x) is Array:
        return x
    dtype = _tensor_dtype(x.dtype)
    if "int" in dtype and (x.astype(dtype) != x).any():
        raise ConversionError(f"The array at {caller_place()} is too large for {dtype}.")
    return Array(computed(lambda x: x, dtype, x.astype(dtype)), x.dtype)


def result(tensor: Tensor, dtype: Any) -> Any:
    """NumPy gives a scalar for a result with no axes."""
    array = Array(tensor, dtype)
    is_number = not array.ndim and array.dtype.type in TYPES
    return Number(tensor, [array.dtype.type], ANY) if is_number else array


def _applied(function: Callable, own: Any, dtype: Any, *xs: Any, may_grow: bool = False) -> Any:
    """Apply `function` to some arrays and numbers in the dtype `own`, for a result of `dtype`."""
    if may_grow and np.dtype(dtype).kind in "iu" and (narrow := _tensor_dtype(dtype)) != dtype:
        is_large = computed(lambda *x: ops.any(abs(function(*x)) >= 2.0**31), "float32", *xs)
        fail_if(is_large, OverflowError, f"makes an array too large for {narrow}")
    run = partial(computed, function, _tensor_dtype(own), *xs, to=_tensor_dtype(dtype))
    return _tried(run, dtype)


def is_operand(x: Any) -> bool:
    return is_array(x) or as_number(x) is not None or isinstance(x, list | tuple)


def binary(name: str, a: Any, b: Any) -> Any:
    """Apply the function `name` of `operator` to an array, and another or a number."""
    if not (is_operand(a) and is_operand(b)):
        return NotImplemented
    a, b = (n if (n := as_number(x)) is not None else _from_plain(x) for x in (a, b))
    function, examples = getattr(operator, name), list(map(_example_of, (a, b)))
    own = dtype = function(*examples).dtype  # NumPy itself says what the result's is.
    if name in numbers.COMPARISONS:
        own = np.result_type(*examples)
        if own.kind != "f":
            own = np.result_type(*map(np.array, examples))  # A Python int need not fit the array.
        elif _tensor_dtype(own) != own:
            numbers.refuse_to_round()
    if name in ("lshift", "rshift"):  # TensorFlow has neither.
        return binary("mul" if name == "lshift" else "floordiv", a, 2**b).astype(dtype)
    if own.kind in "iu" and name in ("floordiv", "mod", "pow"):
        is_wrong = b < 0 if name == "pow" else b == 0
        is_wrong = is_wrong.any() if type(b) is Array else is_wrong
        trouble = "is divided by zero, or is an int to a negative power"
        if is_wrong is not False:
            fail_if(getattr(is_wrong, "tensor", is_wrong), ArithmeticError, trouble)
            b = b + abs(b - 1) * is_wrong  # Some runtimes crash on it, on any path.
    if name == "matmul":
        if own.kind != "f" or 1 in (a.ndim, b.ndim):
            return _sum_of_products(a, b).astype(dtype)
        function = lambda x, y: _method_of(x, "matmul")(y)  # noqa: E731
    if own.kind == "b" and name not in numbers.BITWISE:
        own = np.dtype("int32")
    is_growing = name in ("add", "sub", "mul", "pow", "matmul")
    return _applied(function, own, dtype, a, b, may_grow=is_growing)


def _sum_of_products(a: Any, b: Any) -> Any:
    """Give `a @ b`. TensorFlow's takes no vector, and on a GPU torch's takes no ints."""
    return (
        (a * b).sum(-1)
        if b.ndim == 1
        else (a[..., None] * (b if a.ndim == 1 else b[..., None, :, :])).sum(-2)
    )


def _from_plain(x: Any) -> Array:
    return as_array(x if type(x) is Array else np.asarray(x))


def _example_of(x: Any) -> Any:
    if type(x) is Array:
        return np.ones(1, x.dtype)
    kinds = numbers.kinds_of(x)
    return (next(iter(kinds)) if len(kinds) == 1 else numbers.base_kind(kinds))(1)


def _inverted(x: Any) -> Any:
    return x ^ True if x.dtype == bool else -1 - x


_METHODS = {
    "neg": lambda x: x * np.array(-1).astype(x.dtype),
    "pos": Array.copy,
    "invert": _inverted,
}
_METHODS |= {"abs": lambda x: _applied(abs, x.dtype, x.dtype, x)}
numbers.give_operators(Array, binary, _METHODS | numbers.CONVERSIONS)
