"""Seeing which of Keras's functions a layer calls, without patching any."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

BLIND = "a profiler is running, and hides {} from the check"


def is_blind() -> bool:
    """Whether a profiler is running. One that is written in C could not be put back afterwards."""
    return sys.getprofile() is not None


@contextlib.contextmanager
def calls_to(functions: Iterable[Callable[..., Any]]) -> Iterator[list[tuple[str, dict[str, Any]]]]:
    """Collect the name and the arguments of each call, unless `is_blind()`."""
    # By id, since hashing a code object at every call is slow.
    watched = {id(inspect.unwrap(function).__code__) for function in functions}
    calls: list[tuple[str, dict[str, Any]]] = []

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and id(frame.f_code) in watched:
            calls.append((frame.f_code.co_name, dict(frame.f_locals)))

    if is_blind():
        yield calls
        return
    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
