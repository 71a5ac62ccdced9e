"""The inputs of an export as JAX describes them: with symbolic sizes, and constraints on those.

JAX refuses an op unless it can prove it valid at every size. It cannot see that the product of two
pooled sizes is not negative, and `n - 2` really may be. Wherever the model runs at all, such a
condition holds. So each one that stops the trace is added to the constraints, and it starts again.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.errors import InconclusiveDimensionOperation

from kerasutils.backends import backend
from kerasutils.backends.trace import Slot
from kerasutils.backends.types import ExportInput, ExportJob, SizeTest

_inferred: Slot[tuple[str, ...]] = Slot(())  # The constraints that the model's ops need.
_REFUSALS = (TypeError, ValueError, IndexError)  # These are how JAX refuses an op's shapes.
_MAX_INFERRED = 64  # Past this many, JAX's own error is raised.
# JAX's error says only in words which comparison it could not decide.
_UNDECIDED = re.compile(r"comparison '([^']+)' ([<>]=?) '([^']+)' is inconclusive")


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
    return _inferred.get() + tuple(
        f"{symbol} {comparison} {(limit - offset_of(bounds)) // bounds.step}"
        for symbol, bounds in declared.items()
        for comparison, limit in ((">=", bounds[0]), ("<=", bounds[-1]))
    )


def with_inferred_constraints(write: Callable[[ExportJob], Any]) -> Callable[[ExportJob], Any]:
    """Have a writer that cannot decide a comparison try again, with more constraints."""

    def write_again(job: ExportJob) -> Any:
        try:
            return write(job)
        except InconclusiveDimensionOperation as error:
            if not (found := _needed_constraints(job, error)):
                raise
        with _inferred.holding(tuple(found)):
            write(job)
        # In a branch that a size guards, the model may run where one fails. The check looks.
        return list(found.values())

    return write_again


def abstract_inputs(job: ExportJob, scope: jax.export.SymbolicScope) -> list[ShapedArray]:
    shapes = (jax.export.symbolic_shape(shape_text(x), scope=scope) for x in job.inputs)
    return [*map(ShapedArray, shapes, (live_dtype(x.example.dtype) for x in job.inputs))]


def _needed_constraints(job: ExportJob, error: Exception | None) -> dict[str, SizeTest]:
    """Settle each undecided comparison, for as long as only one of its answers is valid."""
    found: dict[str, SizeTest] = {}
    while (undecided := _UNDECIDED.search(str(error))) and len(found) < _MAX_INFERRED:
        known = [*constraints(job), *found]
        text, opposite, test = _as_in_example(job, known, *undecided.groups())
        # If the model takes the other sizes too, a constraint against them would lose a branch.
        if text in known or not isinstance(_error_of(job, [*known, opposite]), _REFUSALS):
            break
        found[text], error = test, _error_of(job, [*known, text])
    return found


def _error_of(job: ExportJob, known: list[str]) -> Exception | None:
    try:
        jax.eval_shape(job.run_flat, *abstract_inputs(job, jax.export.SymbolicScope(known)))
    except (InconclusiveDimensionOperation, *_REFUSALS) as error:
        return error
    return None


def _as_in_example(
    job: ExportJob, known: list[str], left: str, relation: str, right: str
) -> tuple[str, str, SizeTest]:
    """Give the answer that a comparison has for the example, the other one, and its test."""
    a, b = jax.export.symbolic_shape(f"{left}, {right}", scope=jax.export.SymbolicScope(known))
    # The comparison holds where this is not negative.
    size = str({">=": a - b, ">": a - b - 1, "<=": b - a, "<": b - a - 1}[relation])
    places = {
        symbol: (i, axis)
        for i, x in enumerate(job.inputs)
        for axis, symbol in x.symbols.items()
        if re.search(rf"\b{symbol}\b", size)
    }

    def is_negative(shapes: Sequence[tuple[int, ...]]) -> bool:
        equalities = []
        for symbol, (i, axis) in places.items():
            bounds = job.inputs[i].bounds.get(axis, range(1, 2))
            equalities.append(f"{symbol} == {(shapes[i][axis] - offset_of(bounds)) // bounds.step}")
        return jax.export.symbolic_shape(size, constraints=equalities)[0] < 0

    expected = is_negative([x.example.shape for x in job.inputs])
    limits = tuple(map(int, re.findall(r"\b\d+\b", size)))
    test = SizeTest(lambda shapes: is_negative(shapes) == expected, tuple(places.values()), limits)
    answers = f"{size} >= 0", f"{size} <= -1"
    return answers[expected], answers[not expected], test
