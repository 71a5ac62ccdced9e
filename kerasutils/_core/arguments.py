"""Reading the arguments of public functions and their dtypes, and showing them in errors."""

import functools
import math
import numbers
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils.backends import backend, backend_for, owner_of
from kerasutils.backends.types import Tensor


def summarize(x: Any) -> str:
    """Show a tensor as dtype and shape, and anything else as its type and a short repr."""
    description = owner_of(x).describe(x)
    if description is not None:
        return f"{'sparse ' * description.sparse}{'ragged ' * description.ragged}{description}"
    return "None" if x is None else f"{type(x).__name__} {x!r:.60}"


def path_text(path: Iterable[Any]) -> str:
    """Write a path through a nested structure as Python subscripts."""
    return "".join(f"[{step!r}]" for step in path)


def as_int(value: Any, name: str, minimum: int | None = None) -> int:
    """Return a Python or NumPy integer as an int, and refuse anything else."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"`{name}` must be an int. Received: {summarize(value)}.")
        value = int(value)
    if minimum is not None and value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}. Received: {value}.")
    return value


def as_probability(value: Any, name: str) -> float:
    """Return a real number from 0 to 1 as a float, and refuse anything else."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a float. Received: {summarize(value)}.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"`{name}` must be from 0 to 1. Received: {value}.")
    return float(value)


def as_axis(axis: Any, rank: int, name: str = "axis") -> int:
    """Return an axis of a tensor of this rank, counted from the front."""
    if type(axis) is not int:
        axis = as_int(axis, name)
    if not -rank <= axis < rank:
        raise ValueError(f"`{name}` is {axis}, which is out of range for a tensor of rank {rank}.")
    return axis % rank


def as_list(items: Any, name: str, may_be_empty: bool = True) -> list:
    if isinstance(items, dict | set | str) or not isinstance(items, Iterable):
        raise TypeError(f"`{name}` must be a list or a tuple. Received: {summarize(items)}.")
    if not (items := list(items)) and not may_be_empty:
        raise ValueError(f"`{name}` is empty. Pass at least one.")
    return items


def as_non_negative(value: Any, name: str) -> float:
    """Return a finite real number that is not negative as a float, and refuse anything else."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a float. Received: {summarize(value)}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"`{name}` must be finite and not negative. Received: {value}.")
    return float(value)


def as_several(value: Any) -> list:
    """Give the items of a list, a tuple or a vector, or else `value` alone."""
    return list(value) if isinstance(value, list | tuple) or np.ndim(value) == 1 else [value]


_ready_types: set[type] = set()


def as_tensor(x: Any, name: str) -> Any:
    """Return a `KerasTensor` as it is, and an array, variable or list as a backend tensor."""
    if type(x) in _ready_types:
        return x
    if isinstance(x, keras.KerasTensor) or (owner_of(x) is backend.values and ops.is_tensor(x)):
        _ready_types.add(type(x))
        return x
    if backend_for(x) is not backend:
        return x
    if not (owner_of(x).is_tensor(x) or isinstance(x, list | tuple | bool | int | float)):
        raise TypeError(f"`{name}` must be a tensor or an array. Received: {summarize(x)}.")
    return backend.runtime.to_tensor(x.value if isinstance(x, keras.Variable) else x)


def to_numpy(x: Any) -> np.ndarray:
    """Copy a dense tensor or variable of any framework, on any device, to the host."""
    if isinstance(x, keras.Variable):
        x = x.value
    return owner_of(x).to_numpy(x)


def as_seed(seed: Any) -> int | None:
    if seed is not None and as_int(seed, "seed", minimum=0) >= 2**31:
        raise ValueError(f"`seed` must be below 2**31, to fit every backend. Received: {seed}.")
    return None if seed is None else int(seed)


# Cached, since Keras takes several times as long as the smallest eager op to name a dtype.
dtype_name = functools.cache(keras.backend.standardize_dtype)


def dtype_of(x: Tensor) -> str:
    return dtype_name(x.dtype)


def as_dtype(x: Tensor, dtype: str) -> Tensor:
    return x if dtype_of(x) == dtype else ops.cast(x, dtype)


def as_float(x: Any) -> Any:
    """Turn a bool or an integer, as a number or a tensor, into the default float."""
    if type(x) in (bool, int, float):
        return float(x)
    dtype = dtype_of(x)
    if "complex" in dtype:  # The cast would drop the imaginary part.
        raise TypeError(f"This does not compute with complex numbers. Received: {dtype}.")
    return x if "float" in dtype else ops.cast(x, keras.config.floatx())


def widened(x: Tensor) -> Tensor:
    """Cast to a dtype that can be summed in: a bfloat16 sum stops growing at 256."""
    wider = {"bfloat16": "float32", "float16": "float32", "bool": "int32"}.get(dtype_of(x))
    return ops.cast(x, wider) if wider else x


def as_tensor_beside(x: Any, name: str, others: Iterable[Any]) -> Tensor:
    """Like `as_tensor`, but give a tensor of the framework that computes with `others`."""
    x = as_tensor(x, name)
    for framework in map(backend_for, others):
        if framework is not backend and framework is not backend_for(x):
            return framework.ops.constant(to_numpy(x), None)
    return x
