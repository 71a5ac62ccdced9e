"""torch's conventions for dtypes, dimensions and `out=`, and saving a call in a model."""

import functools
import typing
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._core.arguments import as_axis, as_float, as_tensor, dtype_name, summarize
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils.backends import backend
from kerasutils.backends.types import Function, Tensor

NUMBERS = (bool, int, float)
HALVES = ("float16", "bfloat16")
_ALIASES = {
    "long": "int64",
    "int": "int32",
    "double": "float64",
    "float": "float32",
    "half": "float16",
}


@functools.cache
def _name(dtype: Any) -> str:
    name = dtype_name(dtype)
    if "complex" in name:  # Keras's ops would drop the imaginary part, each in its own way.
        raise TypeError(f"torchlike does not compute with complex numbers. Received: {name}.")
    return name


def real_dtype(x: Tensor) -> str:
    """Name the dtype of `x`, and refuse a complex one."""
    return _name(x.dtype)


def read_dtype(dtype: Any) -> str:
    """Read a dtype of Keras's, NumPy's or torch's, as the nearest that this backend has."""
    if dtype is int or dtype is float:
        dtype = f"{dtype.__name__}64"
    try:
        return backend.runtime.nearest_dtype(_name(_ALIASES.get(dtype, dtype)))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f'`dtype` must be a real one such as "float32". Received: {summarize(dtype)}.'
        ) from error


def cast(x: Tensor, dtype: str) -> Tensor:
    if real_dtype(x) == dtype:
        return x
    return WideCast(to=dtype)(x) if "64" in dtype and is_keras_tensor(x) else ops.cast(x, dtype)


@register
class WideCast(Operation):
    """A saved cast to 64 bits, which a backend without them reads as the nearest that it has."""

    def call(self, x: Tensor) -> Tensor:
        return cast(x, read_dtype(self.options["to"]))

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(x.shape, read_dtype(self.options["to"]))


def kind_of(x: Any) -> int:
    """Rank bools below integers, and those below floats."""
    dtype = type(x).__name__ if type(x) in NUMBERS else real_dtype(x)
    return 0 if dtype == "bool" else 1 if "int" in dtype else 2


def common_dtype(*tensors: Tensor) -> str:
    """Give the dtype that torch promotes tensors with dimensions to."""
    kind = max(map(kind_of, tensors))
    dtypes = [real_dtype(x) for x in tensors if kind_of(x) == kind]
    # Keras's promotion would narrow a 64-bit type on torch.
    return next((d for d in dtypes if "64" in d), None) or keras.backend.result_type(*dtypes)


def operands(a: Any, b: Any, keep_scalar: bool = False) -> tuple[Any, Any]:
    """Prepare two operands so that Keras's type promotion gives what torch's would.

    With `keep_scalar`, a scalar tensor `b` is not rounded to a half-precision `a`.
    """
    if (
        type(a) is type(b)
        and type(a) not in NUMBERS
        and backend.values.is_tensor(a)
        and a.dtype == b.dtype
    ):
        return a, b
    if type(b) in NUMBERS:
        a = _operand(a, "input")
        if type(a) in NUMBERS:
            return ops.convert_to_tensor(a), b
        return a if kind_of(a) == 2 else _towards(a, b), b
    refuse_untracked(a, b)
    a, b = _operand(a, "input"), _operand(b, "other")
    if type(a) in NUMBERS and type(b) in NUMBERS:
        return ops.convert_to_tensor(a), b
    if keep_scalar and is_half_by_scalar(a, b):
        return a, b
    return _towards(a, b), _towards(b, a)


def is_half_by_scalar(a: Any, b: Any) -> bool:
    """Whether torch multiplies or divides these in float32, and rounds to the dtype of `a`."""
    if type(a) in NUMBERS or real_dtype(a) not in HALVES:
        return False
    return type(b) in NUMBERS or (not len(b.shape) and (len(a.shape) > 0 or b.dtype == a.dtype))


def refuse_untracked(*values: Any) -> None:
    """Refuse a variable beside a `KerasTensor`: a functional model has only its layers' weights."""
    for x in values:
        if isinstance(x, keras.KerasTensor) and any(isinstance(v, keras.Variable) for v in values):
            raise TypeError(
                "A `keras.Variable` cannot be combined with a `KerasTensor`: the functional model "
                "would neither track nor train it. Make the variable in a layer's `build`, and "
                "use it in that layer's `call`."
            )


def _operand(x: Any, name: str) -> Any:
    if isinstance(x, np.generic) and x.dtype.kind != "c":
        return x.item()
    return x if type(x) in NUMBERS else as_tensor(x, name)


def _towards(x: Any, other: Any) -> Any:
    if type(x) in NUMBERS:
        return x
    if type(other) in NUMBERS:
        if kind_of(other) <= kind_of(x):
            return x
        return as_float(x) if type(other) is float else cast(x, read_dtype(int))
    # A scalar tensor gives way to one with dimensions, unless it is of a higher kind.
    gives_way = not len(x.shape) and len(other.shape) and kind_of(x) == kind_of(other)
    return cast(x, real_dtype(other)) if gives_way or kind_of(x) < kind_of(other) else x


def read_dim(dim: Any, x: Tensor, name: str = "dim") -> int:
    """torch lets a scalar have one dimension."""
    return as_axis(dim, len(x.shape) or 1, name)


def deliver(result: Tensor, out: Any) -> Any:
    """Assign `result` to `out`. Callers skip this when `out` is None."""
    if not isinstance(out, keras.Variable):
        raise TypeError(
            f"`out` must be a `keras.Variable`, since tensors cannot be written to. Received: "
            f"{summarize(out)}. Use the returned value instead."
        )
    if isinstance(result, keras.KerasTensor):
        raise TypeError(
            "`out` cannot take a `KerasTensor`, which has no value. Use the returned tensor, or "
            "assign inside a layer's `call`."
        )
    if kind_of(result) > kind_of(out):
        raise TypeError(f"`out` is {summarize(out)}, which cannot hold {summarize(result)}.")
    sizes = zip(result.shape, out.shape, strict=False)
    if len(result.shape) != len(out.shape) or any(
        backend.ops.is_fixed(a) and a != b for a, b in sizes
    ):
        raise ValueError(
            f"`out` is {summarize(out)} and the result is {summarize(result)}. A variable cannot "
            "be resized."
        )
    out.assign(backend.ops.reshape(result, list(out.shape)))
    return out


_functions: dict[str, Callable[..., Any]] = {}


def recordable(function: Function) -> Function:
    """The function's name is then a part of the saved format."""
    _functions[function.__name__] = function

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not is_keras_tensor(*args, *kwargs.values()):
            return function(*args, **kwargs)
        refuse_untracked(*args, *kwargs.values())
        if kwargs.get("dtype") is not None:
            kwargs["dtype"] = read_dtype(kwargs["dtype"])
        return TorchlikeCall(function=function.__name__)(*args, **kwargs)

    return typing.cast(Function, run)


@register
class TorchlikeCall(Operation):
    def call(self, *args: Any, **kwargs: Any) -> Any:
        return _functions[self.options["function"]](*args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # On JAX, Keras would trace the numbers of a tuple such as `dims`. So it gets only tensors.
        leaves = keras.tree.flatten((args, kwargs))

        def on_tensors(*tensors: Any) -> Any:
            remaining = iter(tensors)
            filled = [next(remaining) if is_keras_tensor(x) else x for x in leaves]
            positional, named = keras.tree.pack_sequence_as((args, kwargs), filled)
            return self.call(*positional, **named)

        operation = keras.Operation(name=self.name)
        operation.call = on_tensors
        try:
            return operation.compute_output_spec(*filter(is_keras_tensor, leaves))
        except (RuntimeError, TypeError, ValueError) as error:
            # Keras rewords it as a fault of this class.
            raise error.__context__ or error from None
