"""What a trace freezes, and a few calls need not show: Python state and Python randomness."""

import itertools
from collections.abc import Iterator

import numpy as np

from kerasutils._probing.comparing import difference
from kerasutils.testing._checks.base import Advice, Failure, phase
from kerasutils.testing._checks.records import CallRecord
from kerasutils.testing._generators import HIGHEST, LOWEST, rig_next_draws

FROZEN = Advice(
    "NumPy or Python randomness, or state kept outside the layer's own weights. A trace runs the "
    "Python code once and keeps what it saw.",
    "draw with `keras.random` and a `SeedGenerator` attribute, and keep state in "
    "`add_weight(trainable=False)`, changed with `assign`.",
)
_DRAWS = 200


def check_attributes(
    actual: list[CallRecord], expected: list[CallRecord], under: str, tolerance: float
) -> None:
    """Look at Python state directly, since a counter may take many steps to reach the output."""
    for name, last in expected[-2].attributes.items():
        is_state = difference([last], [expected[-3].attributes.get(name, last)], 0)
        if is_state and difference(
            [actual[-2].attributes.get(name, np.array(np.nan))], [last], tolerance
        ):
            raise Failure(
                f"{under}, {name} does not change at each call, as it does eagerly.", FROZEN
            )


def check_variety(actual: list[CallRecord], expected: list[CallRecord], under: str) -> None:
    """Fail if the compiled output never changes, though the eager one often does."""
    if any(_changes(actual[-2], _DRAWS)):
        return
    if sum(_changes(expected[-2], 32)) >= 8:
        raise Failure(f"{under}, training gives the same output at every call.", FROZEN)


def check_global_draws(
    actual: list[CallRecord], expected: list[CallRecord], under: str, tolerance: float
) -> None:
    """Fail if a global generator changes the eager output, but not the compiled one."""
    for compiled, eager in zip(actual[-2:], expected[-2:], strict=True):
        if compiled.drew_globally or not eager.drew_globally:
            continue
        matters = _python_draws_matter(eager, tolerance)
        if matters and not _python_draws_matter(compiled, tolerance):
            raise Failure(
                f"{under}, a draw from Python's or NumPy's generator {phase(eager.training)} is "
                "made only once. Eagerly it is made at each call, and changes the output.",
                FROZEN,
            )


def check_eager_draws(calls: list[CallRecord], tolerance: float) -> None:
    """With no compiler at hand, fail on a draw that any compiler would make only once."""
    for call in calls[-2:]:
        if call.drew_globally and _python_draws_matter(call, tolerance):
            raise Failure(
                f"A draw from Python's or NumPy's generator {phase(call.training)} changes the "
                "output. On TensorFlow and JAX, and in an export, it would be made only once.",
                FROZEN,
            )


def has_python_state(calls: list[CallRecord]) -> bool:
    """Whether eager calls draw from a Python generator, or change a number in an attribute."""
    before, after = calls[-3].attributes, calls[-2].attributes
    changes = (difference([x], [before.get(name, x)], 0) for name, x in after.items())
    return any(call.drew_globally for call in calls[2:]) or any(changes)


def _changes(call: CallRecord, times: int) -> Iterator[bool]:
    """Repeat a call, and say each time whether it gave something else than the time before."""
    for before, after in itertools.pairwise(call.repeat() for _ in range(times + 1)):
        yield bool(difference(after, before, 1e-6))


def _python_draws_matter(call: CallRecord, tolerance: float) -> bool:
    """Whether a call ever gives another answer. The extreme draws show even a rare branch."""

    def answer(word: int | None) -> list[np.ndarray]:
        call.assign(call.before)  # Seed generators too, so only other randomness is left.
        if word is not None:
            rig_next_draws(word)
        return call.repeat()

    answers = map(answer, [*[None] * _DRAWS, LOWEST, HIGHEST])
    return any(difference(b, a, tolerance) for a, b in itertools.pairwise(answers))
