"""The inputs of an export as JAX describes them: with symbolic sizes, and constraints on those."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.errors import InconclusiveDimensionOperation

from kerasutils.backends import backend
from kerasutils.backends.trace import Slot
from kerasutils.backends.types import ExportInput, ExportJob, Size, SizeTest
from kerasutils.export._jax.size_internals import listened_scope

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


_MAX_FACTS = 64


def with_size_facts(write: Callable[[ExportJob], Any]) -> Callable[[ExportJob], Any]:
    """Have a writer that cannot decide a comparison try again, with more constraints."""

    def write_again(job: ExportJob) -> Any:
        try:
            return write(job)
        except InconclusiveDimensionOperation:
            if not (found := _needed_facts(job)):
                raise
        with facts.holding(tuple(fact.text for fact in found)):
            write(job)
        # In a branch that a size guards, the model may run where a fact fails. The check looks.
        return found

    return write_again


def _needed_facts(job: ExportJob) -> list[SizeTest]:
    found: list[SizeTest] = []
    for _ in range(_MAX_FACTS):
        known = [*constraints(job), *(fact.text for fact in found)]
        scope, questions = listened_scope(known)
        texts = map(shape_text, job.inputs)
        shapes = [jax.export.symbolic_shape(text, scope=scope) for text in texts]
        dtypes = (live_dtype(x.example.dtype) for x in job.inputs)
        try:
            jax.eval_shape(job.run_flat, *map(jax.ShapeDtypeStruct, shapes, dtypes))
        except InconclusiveDimensionOperation:
            if questions.needed is not None:
                fact = _fact(questions.needed, shapes, [x.example.shape for x in job.inputs])
                if fact.text not in known:
                    found.append(fact)
                    continue
        break
    return found


def _fact(size: Size, shapes: list[tuple], examples: list[tuple[int, ...]]) -> SizeTest:
    """State that `size` has the sign which it has for the examples, at which the model runs."""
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

    expected = is_negative(examples)
    text = f"{size} <= -1" if expected else f"{size} >= 0"
    return SizeTest(
        text,
        holds=lambda real: is_negative(real) == expected,
        axes=tuple(place[:2] for place in places.values()),
        limits=tuple(map(int, re.findall(r"\b\d+\b", text))),
    )


def _symbols_in(size: Size) -> set[str]:
    return set(re.findall(r"\b[A-Za-z_]\w*\b(?!\()", str(size)))


def _value_at(size: Size, symbols: dict[str, int]) -> int:
    equalities = [f"{symbol} == {number}" for symbol, number in symbols.items()]
    return jax.export.symbolic_shape(str(size), constraints=equalities)[0]
