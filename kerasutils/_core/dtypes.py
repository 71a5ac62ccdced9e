"""Naming and converting dtypes."""

import functools
from typing import Any

import keras
from keras import ops

from kerasutils.backends.types import Tensor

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
