"""Reducing over axes, with masked positions left out."""

import math
from typing import Any

import keras
import numpy as np

from kerasutils._core.arguments import summarize
from kerasutils._core.dtypes import dtype_of
from kerasutils._core.sizes import product, sizes_of
from kerasutils.backends import backend_for
from kerasutils.backends.types import Tensor

REDUCTIONS = ("mean", "sum", "max", "min", "prod", "any", "all")

_NARROW = ("bool", "int8", "int16", "uint8", "uint16")


def check_reduction(reduction: Any) -> None:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise (ValueError if isinstance(reduction, str) else TypeError)(
            f"`reduction` must be one of {REDUCTIONS}. Received: {summarize(reduction)}."
        )


def reduced_dtype(dtype: str, reduction: str) -> str:
    if reduction in ("any", "all"):
        return "bool"
    if reduction == "mean" and (dtype == "bool" or "int" in dtype):
        return keras.config.floatx()
    return "int32" if reduction in ("sum", "prod") and dtype in _NARROW else dtype


def reduced(x: Tensor, axes: tuple[int, ...], reduction: str, keep: Tensor | None = None) -> Tensor:
    """Reduce `x` where `keep`, which has its leading axes, is true. With nothing left, give 0."""
    kernels, given = backend_for(x).axes, dtype_of(x)
    dtype = reduced_dtype(given, reduction)
    if dtype != given:
        x = kernels.cast(x, dtype)
    if dtype == "bool":  # Not every runtime reduces bools.
        numbers = kernels.cast(x, "int32")
        if reduction in ("any", "max"):
            return reduced(numbers, axes, "sum", keep) > 0
        zeros = reduced(1 - numbers, axes, "sum", keep)
        return (
            zeros < 1 if keep is None else (zeros < 1) & (reduced(numbers, axes, "sum", keep) > 0)
        )
    if keep is None:
        return kernels.reduce(x, axes, reduction) if axes else x

    sizes, covered = sizes_of(x), len(keep.shape)
    keep = kernels.repeat(keep, dict.fromkeys(range(covered, len(sizes)), 1))
    # A select, since NaN in the padding would survive a product with 0.
    x = kernels.where(keep, x, _neutral(reduction, dtype))
    if reduction == "sum" or any(type(sizes[axis]) is int and not sizes[axis] for axis in axes):
        return reduced(x, axes, "sum")
    count = reduced(kernels.cast(keep, "int32"), axes, "sum")
    if reduction != "mean":
        return kernels.where(count > 0, reduced(x, axes, reduction), 0)
    count = count * product([sizes[axis] for axis in axes if axis >= covered])
    wide = "float32" if dtype in ("float16", "bfloat16") else dtype
    total = reduced(kernels.cast(x, wide), axes, "sum")
    return kernels.cast(total / kernels.cast(kernels.where(count > 0, count, 1), wide), dtype)


def _neutral(reduction: str, dtype: str) -> float:
    if reduction not in ("max", "min"):
        return int(reduction == "prod")
    low, high = (
        (np.iinfo(dtype).min, np.iinfo(dtype).max) if "int" in dtype else (-math.inf, math.inf)
    )
    return low if reduction == "max" else high
