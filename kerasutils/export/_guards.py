"""Checks on an artifact's inputs, added where it would otherwise answer them wrongly.

Runtimes differ from the frameworks at the edges. Many give an ordinary number for a NaN or for the
maximum of nothing, and some crash. The artifact then has to fail there, as `error_if` does.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import ml_dtypes
from keras import ops

from kerasutils._core.arguments import dtype_of
from kerasutils._trace.checks import check
from kerasutils.backends.types import Tensor

NONFINITE = {"NaN": math.nan, "infinity": math.inf, "minus infinity": -math.inf}
NOT_A_MASK = "a number other than 0 or 1"


class ValueGuard(NamedTuple):
    position: int  # Of the input.
    value: str  # A key of `NONFINITE`, or `NOT_A_MASK`.
    text: str  # What holds for the inputs that it refuses.


class EmptyGuard(NamedTuple):
    members: tuple[tuple[int, int], ...]  # Each as (input, axis).
    text: str


Guard = ValueGuard | EmptyGuard


def nonempty_axes(guards: Iterable[Guard], position: int) -> tuple[int, ...]:
    members = (member for guard in guards if type(guard) is EmptyGuard for member in guard.members)
    return tuple(axis for i, axis in members if i == position)


def checked(inputs: Sequence[Tensor], guards: Iterable[Guard]) -> list[Tensor]:
    """Give inputs that have passed the checks. Inside `guarded`, those reach every output too."""
    inputs = list(inputs)
    for guard in guards:
        message = f"This export has no answer when {guard.text}."
        if isinstance(guard, ValueGuard):
            x = inputs[guard.position]
            (inputs[guard.position],) = check([x], _holds(x, guard.value), message)
        else:
            for i, _ in guard.members:
                # From the data, since a trace takes for granted that no size is zero.
                count = ops.sum(ops.ones_like(inputs[i], "float32"))
                (inputs[i],) = check([inputs[i]], ops.equal(count, 0), message)
    return inputs


def _holds(x: Tensor, value: str) -> Tensor:
    if value == NOT_A_MASK:
        return (x < 0) | (x > 1)
    # LiteRT's converter would turn a constant infinity into the largest float.
    number, largest = NONFINITE[value], float(ml_dtypes.finfo(dtype_of(x)).max)
    return ops.isnan(x) if math.isnan(number) else x > largest if number > 0 else x < -largest
