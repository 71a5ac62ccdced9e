"""The state of one call of a converted function, which its helpers share."""

from typing import Any

from kerasutils.backends.trace import Slot


class Refusal(ValueError):
    """Python that cannot mean the same once a value is known only at run time."""


class Call:
    # Whether anything may be traced. Until then, each operator is Python's own.
    is_traced = False
    has_runs = False  # Whether some list holds a `runs.Run`.
    watch: Any = None  # The `side_effects.Watch` of the innermost block that is being traced.
    raised: BaseException | None = None  # What a `raise` there has just raised.
    handlers: tuple[Any, ...] = ()  # For each `try` around here, a function for what it catches.
    deciding: tuple[Any, ...] = ()  # The `Bound` of each loop that the running test may end.
    room: int | None = None  # How many steps a gradient stores, of a loop that has no bound.
    numbers_given = 0  # How often a run-time number has gone to code that is not converted.
    # For `aliases`:
    iterated: tuple[Any, ...] = ()  # What the running `for` loops have yet to read.
    written: frozenset[object] = frozenset()
    kept: list[Any] | None = None

    def __init__(self) -> None:
        self.functions: dict[int, Any] = {}  # Those that were written outside of this call.
        self.arguments: list[Any] = []  # Those given by code that is not converted.
        self.memories: dict[int, Any] = {}


CALL = Slot[Call | None](None)
running = CALL.get


def current() -> Call:
    """Give the running call. A generator may outlive its own, and then has nothing to share."""
    return running() or Call()
