"""64-bit values on JAX, which by default narrows them wherever they meet its other code.

So they exist only inside `enabled`. Outside it they are packed into a last axis of 32-bit parts,
which any conditional or loop can carry.
"""

import functools

import jax
import numpy as np
from jax import lax

from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor

_BASE = 2**22

enabled = functools.partial(jax.enable_x64, True)


def cast(x: Tensor, dtype: str) -> Tensor:
    return lax.convert_element_type(x, np.dtype(dtype))


constant = cast


def pack(x: Tensor) -> Tensor:
    if x.dtype.itemsize < 8:
        return x
    if not current_target().is_onnx:
        return lax.bitcast_convert_type(x, np.uint32)
    # ONNX cannot reinterpret bits, so there the parts add up to the number.
    if x.dtype == np.int64:
        high = lax.div(x, base := cast(_BASE, "int64"))
        parts = [
            cast(y, "int32") for y in (lax.div(high, base), lax.rem(high, base), lax.rem(x, base))
        ]
    else:
        high = cast(x, "float32")
        rest = x - cast(high, "float64")
        rest = lax.select(lax.abs(high) < np.inf, rest, lax.full_like(rest, 0))
        middle = cast(rest, "float32")
        parts = [high, middle, cast(rest - cast(middle, "float64"), "float32")]
    return lax.concatenate([lax.expand_dims(part, [x.ndim]) for part in parts], x.ndim)


def unpack(x: Tensor, dtype: str) -> Tensor:
    if x.dtype == dtype:
        return x
    if x.dtype == np.uint32:
        return lax.bitcast_convert_type(x, np.dtype(dtype))
    high, middle, low = (cast(lax.index_in_dim(x, i, x.ndim - 1, False), dtype) for i in range(3))
    base = cast(_BASE if dtype == "int64" else 1, dtype)
    return (high * base + middle) * base + low
