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
from kerasutils.backends.types import ExportInput, ExportJob, Size, SizeTest

_inferred: Slot[tuple[str, ...]] = Slot(())  # The constraints that the model's ops need.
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
        with _inferred.holding(tuple(test.text for test in found)):
            write(job)
        # In a branch that a size guards, the model may run where one fails. The check looks.
        return found

    return write_again


def abstract_inputs(job: ExportJob, scope: jax.export.SymbolicScope) -> list[ShapedArray]:
    shapes = (jax.export.symbolic_shape(shape_text(x), scope=scope) for x in job.inputs)
    return [*map(ShapedArray, shapes, (live_dtype(x.example.dtype) for x in job.inputs))]


def _needed_constraints(job: ExportJob, error: Exception | None) -> list[SizeTest]:
    """Settle each undecided comparison, for as long as only one of its answers is valid."""
    found: list[SizeTest] = []
    known = list(constraints(job))
    while (undecided := _UNDECIDED.search(str(error))) and len(found) < _MAX_INFERRED:
        test, opposite = _as_in_example(job, known, *undecided.groups())
        if test.text in known or _goes_on(job, [*known, opposite]):
            break
        found.append(test)
        known.append(test.text)
        try:
            _trace(job, known)
            break
        except InconclusiveDimensionOperation as next_error:
            error = next_error
    return found


def _trace(job: ExportJob, known: list[str]) -> None:
    jax.eval_shape(job.run_flat, *abstract_inputs(job, jax.export.SymbolicScope(known)))


def _goes_on(job: ExportJob, known: list[str]) -> bool:
    """Whether the model takes such sizes, so that a constraint against them would lose a branch."""
    try:
        _trace(job, known)
    except InconclusiveDimensionOperation:  # It came as far as another comparison.
        return True
    except (TypeError, ValueError, IndexError):  # These are how JAX refuses an op's shapes.
        return False
    return True


def _as_in_example(
    job: ExportJob, known: list[str], left: str, relation: str, right: str
) -> tuple[SizeTest, str]:
    """Give the answer that a comparison has for the example, and the text of the other one."""
    scope = jax.export.SymbolicScope(known)
    shapes = [x.shape for x in abstract_inputs(job, scope)]
    a, b = jax.export.symbolic_shape(f"{left}, {right}", scope=scope)
    # The comparison holds where this is not negative.
    size = {">=": a - b, ">": a - b - 1, "<=": b - a, "<": b - a - 1}[relation]
    # Each dynamic axis is `step * symbol + offset`.
    places = {
        symbol: (i, axis, each)
        for i, shape in enumerate(shapes)
        for axis, each in enumerate(shape)
        for symbol in _symbols_in(each) & _symbols_in(size)
    }

    def is_negative(real: Sequence[tuple[int, ...]]) -> bool:
        symbols = {}
        for symbol, (i, axis, each) in places.items():
            first, second = (_value_at(each, {symbol: number}) for number in (1, 2))
            symbols[symbol] = (real[i][axis] - first) // (second - first) + 1
        return _value_at(size, symbols) < 0

    expected = is_negative([x.example.shape for x in job.inputs])
    answers = f"{size} >= 0", f"{size} <= -1"
    text = answers[expected]
    test = SizeTest(
        text,
        holds=lambda real: is_negative(real) == expected,
        axes=tuple(place[:2] for place in places.values()),
        limits=tuple(map(int, re.findall(r"\b\d+\b", text))),
    )
    return test, answers[not expected]


def _symbols_in(size: Size) -> set[str]:
    return set(re.findall(r"\b[A-Za-z_]\w*\b(?!\()", str(size)))


def _value_at(size: Size, symbols: dict[str, int]) -> int:
    equalities = [f"{symbol} == {number}" for symbol, number in symbols.items()]
    return jax.export.symbolic_shape(str(size), constraints=equalities)[0]
