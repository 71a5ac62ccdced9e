"""Whether two runs of one model gave the same numbers."""

from typing import Any

import keras
import numpy as np

from kerasutils._core.arguments import to_numpy
from kerasutils.backends import backend
from kerasutils.backends.keras_internals import flatten_layers


def flat_arrays(outputs: Any) -> list[np.ndarray]:
    """Copy every tensor of a nested structure to the host."""
    return [to_numpy(y).copy() for y in keras.tree.flatten(outputs) if y is not None]


def tolerance_for(layer: keras.Layer, full_precision: bool = False) -> float:
    """Give the relative error that two correct runs of `layer` may have."""
    if {inner.compute_dtype for inner in flatten_layers(layer)} & {"float16", "bfloat16"}:
        return 5e-2
    # GPUs multiply float32 matrices with 10 bits of mantissa.
    return 1e-2 if not full_precision and backend.runtime.is_gpu_available() else 1e-4


def difference(
    actual: list[np.ndarray],
    expected: list[np.ndarray],
    tolerance: float,
    noun: str = "output",
    scales: list[float] | None = None,
) -> str:
    """Say how `actual` differs from `expected`, or give an empty string.

    The tolerance is relative to each array's scale, which by default is its largest value.
    """
    if len(actual) != len(expected):
        return f"it gives {len(actual)} {noun}s, not {len(expected)}"
    for position, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if a.shape != b.shape:
            return f"{noun} {position} has shape {a.shape}, not {b.shape}"
        if b.dtype.kind in "OSU":
            if not np.array_equal(a, b):
                return f"{noun} {position} holds other strings"
            continue
        allowed = 0 if b.dtype.kind in "biu" else tolerance
        a, b = a.astype("complex128"), b.astype("complex128")
        scale = scales[position] if scales else np.abs(b[np.isfinite(b)]).max(initial=1e-2)
        close = np.isclose(a, b, allowed, allowed * scale, equal_nan=True)
        if not close.all():
            return f"{noun} {position} is off by up to {np.abs(a[~close] - b[~close]).max():.3g}"
    return ""
