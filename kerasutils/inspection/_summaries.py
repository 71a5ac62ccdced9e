"""Reducing a tensor to a `Summary`, in three passes over its values if all are finite."""

import functools
import math
from typing import Any

import numpy as np

from kerasutils.backends import backend
from kerasutils.backends.types import Description, Tensor
from kerasutils.inspection._records import Summary
from kerasutils.inspection.portable import Inspection

BINS = 16
_SAMPLE = 4096


def summary_of(x: Tensor, form: Description) -> Summary:
    shape = tuple(form.shape or ())
    values = None if form.dtype == "string" else backend.part(Inspection).stored_values(x)
    if values is None or not values.size:
        return Summary(shape, form.dtype)
    values = as_real_numbers(values).ravel(order="K")
    low, high = values.min().item(), values.max().item()  # NaN, if any value is.
    counts: dict[str, Any] = {}
    if not (math.isfinite(low) and math.isfinite(high)):
        finite = values[np.isfinite(values)]
        counts = {
            "nonfinite": values.size - finite.size,
            "nan": int(np.isnan(values).sum()),
            "minus_infinity": int(np.isneginf(values).sum()),
        }
        if not finite.size:
            return Summary(shape, form.dtype)._replace(**counts)
        values, low, high = finite, finite.min().item(), finite.max().item()
    found = Summary(shape, form.dtype, low, high, _mean(values, max(-low, high)))
    return found._replace(histogram=_histogram(values, low, high), **counts)


def as_real_numbers(values: np.ndarray) -> np.ndarray:
    """Give an array that NumPy reduces quickly. A complex number is replaced by its magnitude."""
    if values.dtype.kind == "c":
        return np.abs(values)
    if values.dtype.kind == "b":
        return values.view(np.uint8)
    is_native = values.dtype.kind in "iu" or values.dtype in (np.float32, np.float64)
    return values if is_native else values.astype(np.float32)


def is_finite(x: Tensor) -> bool:
    values = backend.part(Inspection).stored_values(x)
    return values is None or bool(np.isfinite(as_real_numbers(values)).all())


def _mean(values: np.ndarray, largest: float) -> float:
    if values.dtype.kind != "f":
        return float(values.mean(dtype=np.float64))
    if largest * values.size > 1e38:  # The sum could overflow.
        return float((values / largest).mean()) * largest
    return float(values.sum()) / values.size


@functools.cache
def _spread() -> np.ndarray:
    """Give fractions that fill [0, 1) evenly. A fixed stride could meet only one channel."""
    return np.sort(np.arange(_SAMPLE) * (math.sqrt(5) - 1) / 2 % 1)


def _histogram(values: np.ndarray, low: float, high: float) -> tuple[int, ...]:
    if values.size > _SAMPLE:
        values = values.take((_spread() * values.size).astype(np.intp))
    # In halves, since the distance between two floats may be too large for one.
    width = high / 2 - low / 2
    fractions = (values * np.float64(0.5) - low / 2) / (width or 1)
    bins = np.minimum((fractions * BINS).astype(np.intp), BINS - 1)
    return tuple(np.bincount(np.maximum(bins, 0), minlength=BINS).tolist())
