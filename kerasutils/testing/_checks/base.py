"""What a check is, and how it reports."""

import contextlib
import enum
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kerasutils._compat.frames import Place
from kerasutils._probing.advice import Advice, cause_of
from kerasutils._probing.errors import place_of, reason_of
from kerasutils.testing._case import Case, is_float


class Needs(enum.Flag):
    """What a check takes for granted. Once another has shown that to be false, it is skipped."""

    NOTHING = 0
    CALL = enum.auto()  # An eager call works.
    FINITE = enum.auto()  # It gives no NaN.
    DETERMINISTIC = enum.auto()  # In inference, it gives the same each time.
    DRAWS = enum.auto()  # Its random draws can be traced.
    INFERENCE = enum.auto()  # Shape inference works.
    SHAPES = enum.auto()  # It is right too.
    WEIGHTS = enum.auto()  # Building makes all the weights.
    CONFIG = enum.auto()
    COMPILING = enum.auto()
    LOSSES = enum.auto()  # What it passes to `add_loss` can be collected.
    OPEN_SIZES = enum.auto()  # One trace serves every size.
    GRADIENTS = enum.auto()


class Check(NamedTuple):
    run: Callable[[Case], None]
    needs: Needs
    tests: Needs  # What a failure shows to be false, unless it says otherwise.
    may_break: Needs  # What a failure may show to be false besides.


class Failure(Exception):
    """`advice` is only for a cause that was observed.

    `same_as` names earlier checks that the same fault may fail. If one did, this one is skipped.
    """

    def __init__(
        self,
        seen: str,
        advice: Advice | None = None,
        breaks: Needs | None = None,
        same_as: tuple[str, ...] = (),
    ) -> None:
        super().__init__(seen)
        self.seen, self.advice, self.breaks, self.same_as = seen, advice, breaks, same_as
        self.place: Place | None = None  # The user's line.

    def __str__(self) -> str:
        reason = self.__cause__ and reason_of(self.__cause__)
        lines = (self.seen, reason, self.place and f"At {self.place}", self.advice)
        return "\n".join(str(line) for line in lines if line)

    @classmethod
    def from_error(
        cls,
        error: BaseException,
        seen: str,
        advice: Advice | None = None,
        breaks: Needs | None = None,
    ) -> "Failure":
        failure = cls(seen, cause_of(error) or advice, breaks)
        failure.__cause__, failure.place = error, place_of(error)
        return failure


class Skip(Exception):
    """The check cannot say whether the layer is right. The message says why."""


def check(
    needs: Needs = Needs.CALL, tests: Needs = Needs.NOTHING, may_break: Needs = Needs.NOTHING
) -> Callable[[Callable[[Case], None]], Check]:
    return lambda run: Check(run, needs, tests, may_break)


@contextlib.contextmanager
def stage(
    where: str, advice: Advice | None = None, sign: str = "", breaks: Needs | None = None
) -> Iterator[None]:
    """Say where an exception came from. `advice` is given if its words match `sign`."""
    try:
        yield
    except (Failure, Skip):
        raise
    except Exception as error:
        fits = re.search(sign, reason_of(error))
        seen = f"The layer raised an error {where}."
        raise Failure.from_error(error, seen, advice if fits else None, breaks) from error


@contextlib.contextmanager
def continuing_after_skip(case: Case) -> Iterator[None]:
    """Note a part of a check that cannot tell, and go on: another part may still find a fault."""
    try:
        yield
    except Skip as skip:
        case.untested.append(str(skip))


def is_stock(layer: object) -> bool:
    """Whether the class is Keras's or ours. One from a doctest only borrows our module's name."""
    kind = type(layer)
    is_there = hasattr(sys.modules.get(kind.__module__), kind.__qualname__.partition(".")[0])
    return is_there and kind.__module__.partition(".")[0] in ("keras", "kerasutils")


def phase(training: bool) -> str:
    return "in training" if training else "in inference"


def first_not_finite(arrays: list[np.ndarray]) -> int | None:
    for position, array in enumerate(arrays):
        if "float" in array.dtype.name and not np.isfinite(array.astype("float64")).all():
            return position
    return None


def first_invalid(outputs: list[np.ndarray]) -> int | None:
    """Like `first_not_finite`, but minus infinity beside other values is a mask, and valid."""
    unmasked = [y[y != -np.inf] if is_float(y) and (y != -np.inf).any() else y for y in outputs]
    return first_not_finite(unmasked)


def not_finite(given: list[np.ndarray], failure: Failure) -> Failure | Skip:
    """Give what to raise for NaN or infinity. A layer that was `given` some is not to blame."""
    if (position := first_not_finite(given)) is None:
        return failure
    return Skip(f"input {position} already holds NaN or infinity, which reaches the result")
