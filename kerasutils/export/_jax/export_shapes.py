"""The inputs of an export, as JAX describes them: with symbolic sizes, and often narrowed."""

from typing import Any

import numpy as np

from kerasutils.backends import backend
from kerasutils.backends.trace import Slot
from kerasutils.backends.types import ExportInput, ExportJob

facts: Slot[tuple[str, ...]] = Slot(())  # Constraints that size_facts.py has found to be needed.


def live_dtype(dtype: Any) -> np.dtype:
    """Give the dtype in which the live model gets an array of `dtype`."""
    return backend.runtime.to_tensor(np.zeros(1, dtype)).dtype


def shape_text(x: ExportInput) -> str:
    """Write a declared size as `step * symbol + offset`, so that JAX can divide it."""
    sizes = list(map(str, x.shape))
    for axis, bounds in x.bounds.items():
        sizes[axis] = f"{bounds.step} * {sizes[axis]} + {offset_of(bounds)}"
    return ", ".join(sizes)


def offset_of(bounds: range) -> int:
    # A symbol is at least 1, so the offset is negative if the first size is below the step.
    return bounds.start % bounds.step - bounds.step * (bounds.start < bounds.step)


def constraints(job: ExportJob) -> tuple[str, ...]:
    declared = {x.symbols[axis]: bounds for x in job.inputs for axis, bounds in x.bounds.items()}
    return facts.get() + tuple(
        f"{symbol} {comparison} {(limit - offset_of(bounds)) // bounds.step}"
        for symbol, bounds in declared.items()
        for comparison, limit in ((">=", bounds[0]), ("<=", bounds[-1]))
    )
