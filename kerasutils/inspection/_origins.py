"""Following each non-finite value back to the call that made it.

Only the tensors that enter and leave calls are seen. One that was seen before keeps its origin. Any
other was computed by the running layer's own code, from what that code had at hand: its inputs and
its sublayers' outputs. If one of those was not finite, it passes its origin on. If all were, the
running layer is the origin.

Minus infinity is the exception, since masks make it on purpose. What comes after one gets an origin
of its own, which `settle` keeps only if a very negative number in its place would not have helped.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import Literal

from kerasutils.inspection._records import Call, Summary

Cause = Literal["layer", "weight", "inputs", "targets", "loss"]


@dataclasses.dataclass(eq=False)
class Origin:
    call: Call
    cause: Cause
    finding: str
    is_minus_infinity: bool  # And nothing worse.
    suspects: list["Origin"]  # The minus infinities that may have led to it, earliest first.
    sightings: list[int]  # When it was seen, as a count of the tensors seen before.
    was_absorbed: bool = False  # Whether some call took it, and gave only finite outputs.


def is_only_minus_infinity(summary: Summary) -> bool:
    return summary.nonfinite == summary.minus_infinity


def likeliest(origins: Iterable[Origin]) -> Origin | None:
    """Prefer what no layer has dealt with, and what a layer made to what the data came with."""

    def rank(origin: Origin) -> tuple:
        is_given = origin.cause in ("inputs", "targets")
        return origin.is_minus_infinity, origin.was_absorbed, is_given, origin.sightings[0]

    return min(origins, key=rank, default=None)


def inherited(at_hand: Iterable[Origin]) -> Origin | None:
    return likeliest(origin for origin in at_hand if not origin.is_minus_infinity)


def suspects_among(at_hand: Iterable[Origin]) -> list[Origin]:
    found = {suspect for origin in at_hand for suspect in (origin, *origin.suspects)}
    return sorted(found, key=lambda origin: origin.sightings[0])


def settle(origin: Origin, rerun: Callable[[Collection[int]], Collection[int]]) -> Origin:
    """Give `origin`, or else the minus infinity without which it would have been finite.

    `rerun(sightings)` runs the model with a very negative number for each minus infinity at those
    sightings, and gives the sightings that are still not finite.
    """

    def is_cured_without(suspects: list[Origin]) -> bool:
        return origin.sightings[0] not in rerun({n for s in suspects for n in s.sightings})

    if not origin.suspects or not is_cured_without(origin.suspects):
        return origin
    for count, suspect in enumerate(origin.suspects[:-1], 1):
        if is_cured_without(origin.suspects[:count]):
            return suspect
    return origin.suspects[-1]
