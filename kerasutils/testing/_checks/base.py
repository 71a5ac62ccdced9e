"""What a check is, and how it reports."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kerasutils.testing._case import Case


class Advice(NamedTuple):
    cause: str
    fix: str


class Check(NamedTuple):
    run: Callable[[Case], None]
    advice: Advice  # For a failure that brings none of its own.


class Failure(Exception):
    def __init__(self, seen: str, advice: Advice | None = None) -> None:
        super().__init__(seen)
        self.seen, self.advice = seen, advice


class Skip(Exception):
    """The check cannot say whether the layer is right. The message says why."""


def check(cause: str, fix: str) -> Callable[[Callable[[Case], None]], Check]:
    return lambda run: Check(run, Advice(cause, fix))


@contextlib.contextmanager
def step(where: str, advice: Advice | None = None) -> Iterator[None]:
    """Say where an exception came from: "The layer raised an error <where>"."""
    try:
        yield
    except (Failure, Skip):
        raise
    except Exception as error:
        raise Failure(f"The layer raised an error {where}.", advice) from error


def phase(training: bool) -> str:
    return "in training" if training else "in inference"


def first_not_finite(arrays: list[np.ndarray]) -> int | None:
    for position, array in enumerate(arrays):
        if "float" in array.dtype.name and not np.isfinite(array.astype("float64")).all():
            return position
    return None
