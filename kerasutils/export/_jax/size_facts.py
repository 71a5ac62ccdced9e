"""Telling JAX what it cannot prove about derived sizes, so that the user need not declare it.

JAX refuses an op unless it can prove it valid at every size. It cannot see that the product of two
pooled sizes is not negative, and `n - 2` really may be. Wherever the model runs at all, such a
condition holds. So each one that stops the trace is added to the constraints, and it starts again.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.errors import InconclusiveDimensionOperation

from kerasutils.backends.types import ExportJob, Size, SizeTest
from kerasutils.export._jax import export_shapes
from kerasutils.export._jax.size_internals import listened_scope

_MAX_FACTS = 64


def with_size_facts(write: Callable[[ExportJob], Any]) -> Callable[[ExportJob], Any]:
    """Have a writer that cannot decide a comparison try again, with more constraints."""

    def write_again(job: ExportJob) -> Any:
        try:
            return write(job)
        except InconclusiveDimensionOperation:
            if not (found := _needed_facts(job)):
                raise
        with export_shapes.facts.holding(tuple(fact.text for fact in found)):
            write(job)
        # In a branch that a size guards, the model may run where a fact fails. The check looks.
        return found

    return write_again


def _needed_facts(job: ExportJob) -> list[SizeTest]:
    found: list[SizeTest] = []
    for _ in range(_MAX_FACTS):
        known = [*export_shapes.constraints(job), *(fact.text for fact in found)]
        scope, questions = listened_scope(known)
        texts = map(export_shapes.shape_text, job.inputs)
        shapes = [jax.export.symbolic_shape(text, scope=scope) for text in texts]
        dtypes = (export_shapes.live_dtype(x.example.dtype) for x in job.inputs)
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
