"""The state of one call of a converted function, which its helpers share."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import keras

from kerasutils._autograph.rewrite.nodes import RUNTIME
from kerasutils._compat.frames import caller_place, frames
from kerasutils._trace.checks import check
from kerasutils.backends.trace import Slot
from kerasutils.backends.types import Tensor


class ConversionError(ValueError):
    """Python that cannot mean the same once a value is known only at run time."""


class Call:
    # Whether anything may be traced. Until then, each operator is Python's own.
    is_traced = False
    has_traced_lists = False  # Whether some list holds a `runs.TracedItems`.
    snapshot: Any = None  # The `side_effects.Snapshot` of the innermost block that is being traced.
    raised: BaseException | None = None  # What a `raise` there has just raised.
    handlers: tuple[Any, ...] = ()  # For each `try` around here, a function for what it catches.
    deciding: tuple[Any, ...] = ()  # The `StepLimit` of each loop that the running test may end.
    room: int | None = None  # How many steps a gradient stores, of a loop that has no bound.
    numbers_given = 0  # How often a run-time number has gone to code that is not converted.
    # For `aliases`:
    iterated: tuple[Any, ...] = ()  # What the running `for` loops have yet to read.
    written: frozenset[object] = frozenset()
    kept: list[Any] | None = None

    def __init__(self) -> None:
        self.functions: dict[int, Any] = {}  # Those that were written outside of this call.
        self.arguments: list[Any] = []  # Those given by code that is not converted.
        self.storages: dict[int, Any] = {}


CALL = Slot[Call | None](None)
running = CALL.get


def current() -> Call:
    """Give the running call. A generator may outlive its own, and then has nothing to share."""
    return running() or Call()


_ESCAPED = "_left_a_traced_block"


def raised(error: Any) -> Any:
    """Note what a `raise` raises. If that leaves a traced block, it fails at run time instead."""
    call = current()
    if call.snapshot is not None:
        call.raised = error = error() if isinstance(error, type) else error
        with contextlib.suppress(AttributeError):  # It is no exception, as Python will now say.
            error.raised_at = caller_place()
    return error


def fail_with(error: BaseException, pred: bool | Tensor) -> None:
    """Fail at run time with the message of `error`, if `pred` is true."""
    place = getattr(error, "raised_at", None) or caller_place()
    for kinds in current().handlers:
        if isinstance(error, tuple(keras.tree.flatten(kinds()))):
            raise ConversionError(
                f"The line {place} has a `raise`, an `assert` or a division that may fail only at "
                f"run time, where the {type(error).__name__} can no longer be caught by the `try` "
                "around it. Write an `if` in place of the `try`."
            ) from None
    text = " ".join(part for part in error.args if isinstance(part, str))
    check([], pred, f"{type(error).__name__}: {text or f'raised at {place}'}")


def fail_if(pred: Tensor, kind: type[Exception], trouble: str) -> None:
    # A loop must make the same checks in each trace, so the line cannot be one of a framework's.
    lines = (f for f in frames() if RUNTIME in f.f_code.co_freevars)
    place = next((f" at {f.f_code.co_filename}:{f.f_lineno}" for f in lines), "")
    fail_with(kind(f"A Python number{place} {trouble}."), pred)


def mark_escaped(error: BaseException) -> None:
    setattr(error, _ESCAPED, True)


def _is_final(error: BaseException | None) -> bool:
    """Whether `error` comes from tracing, so that the function itself might never have met it."""
    return isinstance(error, ConversionError) or getattr(error, _ESCAPED, False)


def handling() -> None:
    """Begins each `except`."""
    if isinstance(error := sys.exception(), ConversionError):
        raise
    if _is_final(error):
        raise ConversionError(
            f"The `except` at {caller_place()} would catch an error from under a condition that is "
            f"known only at run time, on every path: {error!r}. Put the `try` inside the branch or "
            "the loop, or write an `if` in its place."
        ) from error


class Trying:
    """Stands around the body of a `try`. `kinds` gives the errors that it catches."""

    def __init__(self, kinds: Callable[[], Any]) -> None:
        self._kinds, self._call = kinds, current()

    def __enter__(self) -> None:
        self._call.handlers += (self._kinds,)

    def __exit__(self, *error: Any) -> None:
        self._call.handlers = self._call.handlers[:-1]


class _Managed(Trying):
    def __init__(self, manager: Any) -> None:
        super().__init__(self._suppressed)
        self._manager = manager

    def _suppressed(self) -> list[type]:
        """Ask a `suppress` about each kind of error, since it has no public list of its own."""
        if not isinstance(self._manager, contextlib.suppress):
            return []
        kinds, found = [BaseException], list[type]()
        for kind in kinds:
            if issubclass(kind, BaseExceptionGroup):
                continue
            if self._manager.__exit__(kind, None, None):
                found.append(kind)
            else:
                kinds += type.__subclasses__(kind)
        return found

    def __enter__(self) -> Any:
        value = type(self._manager).__enter__(self._manager)
        super().__enter__()
        return value

    def __exit__(self, *error: Any) -> Any:
        super().__exit__()
        return type(self._manager).__exit__(self._manager, *error) and not _is_final(error[1])


def managed(manager: Any) -> Any:
    """Give the context manager of a `with`, in a form that swallows no error of tracing."""
    return _Managed(manager) if hasattr(type(manager), "__exit__") else manager
