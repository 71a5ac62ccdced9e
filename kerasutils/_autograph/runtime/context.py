"""The state of one call of a converted function, and the errors that arise in it."""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from kerasutils._autograph.rewrite.syntax import RUNTIME
from kerasutils._compat.frames import caller_place, frames, is_library, module_of
from kerasutils._trace.checks import check
from kerasutils.backends.types import Tensor


class ConversionError(ValueError):
    """Python that cannot mean the same once a value is known only at run time."""

    can_retry = True  # Whether the traced code has left no change behind.


class Call:
    """What a decorated function shares with the functions that it calls."""

    # Whether anything may be traced. Until then, each operator is Python's own.
    is_traced = False
    has_traced_lists = False  # Whether some list holds a `values.TracedItems`.
    snapshot: Any = None  # The `side_effects.Snapshot` of the innermost block that is being traced.
    raised: BaseException | None = None  # What a `raise` there has just raised.
    handlers: tuple[Any, ...] = ()  # For each `try` and `with` around here, if it catches an error.
    guard: Any = None  # If it is given, a failure counts only where this tensor is true.
    deciding: tuple[Any, ...] = ()  # The `StepLimit` of each loop that the running test may end.
    # The options of the decorated functions that are running. They hold for their helpers too.
    max_steps: int | None = None  # There, it only limits a loop that must be unrolled.
    checkpoints: int | None = None
    is_in_loop = False
    numbers_given = 0  # How often a traced number has gone to code that is not converted.
    # For `items`:
    iterated: tuple[Any, ...] = ()  # What the running `for` loops have yet to read.
    outliving: dict[int, Any] | None = None  # A cache.

    def __init__(self) -> None:
        self.functions: dict[int, Any] = {}  # Those that were written outside of this call.
        self.arguments: list[Any] = []  # Those given by code that is not converted.
        self.storages: dict[int, Any] = {}  # By the id of a tensor or a container.
        self.written: set[Any] = set()  # The buffers that have been written into.
        self.read_whole: set[int] = set()  # The ids of the tensors that may have a second holder.
        self.wide_sizes: dict[int, Any] = {}  # By the id of a size that may have overflowed.
        self.learned: dict[Any, Any] = {}  # What earlier traces have shown about each statement.


CALL = ContextVar[Call | None]("kerasutils.autograph", default=None)
running = CALL.get


def current() -> Call:
    """Give the running call. A generator may outlive its own, and then has nothing to share."""
    return running() or Call()


class Setting:
    """A context in which some attributes of the running call have other values."""

    def __init__(self, **fields: Any) -> None:
        self._call, self._fields = current(), fields

    def __enter__(self) -> Any:
        self._outer = {name: getattr(self._call, name) for name in self._fields}
        vars(self._call).update(self._fields)

    def __exit__(self, *error: Any) -> Any:
        vars(self._call).update(self._outer)


# Errors on a path that may not be taken.

ESCAPED = "_left_a_traced_block"  # Marks an error, in its attributes.


def line_for_check() -> str:
    """Name the running line of converted code. An export holds the text, so it has no folder."""
    # A loop must make the same checks in each trace, so the line cannot be one of a framework's.
    lines = [(x.f_code, x.f_lineno) for x in frames() if RUNTIME in x.f_code.co_freevars]
    # Once the function has returned, its result is checked at the line of its `def`.
    lines += [(x.__code__, x.__code__.co_firstlineno) for x in current().functions.values()]
    return next((f"{os.path.basename(code.co_filename)}:{line}" for code, line in lines), "?")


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
    call, place = current(), getattr(error, "raised_at", None) or caller_place()
    if any(catches(error) for catches in call.handlers):
        raise ConversionError(
            f"The line {place} has a `raise`, an `assert` or a division that may fail only at run "
            f"time, where the {type(error).__name__} can no longer be caught by the `try` around "
            "it. Write an `if` in place of the `try`."
        ) from None
    if call.guard is not None:
        pred = call.guard if pred is True else call.guard & pred
    text = " ".join(part for part in error.args if isinstance(part, str))
    check([], pred, f"{type(error).__name__}: {text or f'raised at {os.path.basename(place)}'}")


def fail_if(pred: bool | Tensor, kind: type[Exception], trouble: str) -> None:
    fail_with(kind(f"A Python number at {line_for_check()} {trouble}."), pred)


def _is_from_tracing(error: BaseException) -> bool:
    """Whether the function itself might never have met `error`."""
    return isinstance(error, ConversionError) or ESCAPED in vars(error) or bool(explained(error))


def handling() -> None:
    """Begins each `except`."""
    error: Any = sys.exception()
    if isinstance(error, ConversionError):
        raise
    if _is_from_tracing(error):
        raise explained(error) or ConversionError(
            f"The `except` at {caller_place()} would catch an error from under a condition that is "
            f"known only at run time, on every path: {error!r}. Put the `try` inside the branch or "
            "the loop, or write an `if` in its place."
        ) from error


def trying(kinds: Callable[[], Any]) -> Setting:
    """Stands around the body of a `try`. `kinds` gives the errors that it catches."""
    return Setting(handlers=(*current().handlers, lambda error: isinstance(error, kinds())))


class _Managed(Setting):
    def __init__(self, manager: Any) -> None:
        def catches(error: BaseException) -> bool:
            is_suppress = isinstance(manager, contextlib.suppress)
            return is_suppress and manager.__exit__(type(error), error, None)

        super().__init__(handlers=(*current().handlers, catches))
        self._manager = manager

    def __enter__(self) -> Any:
        value = type(self._manager).__enter__(self._manager)
        super().__enter__()
        return value

    def __exit__(self, *error: Any) -> Any:
        super().__exit__()
        is_swallowed = type(self._manager).__exit__(self._manager, *error)
        return is_swallowed and error[1] is not None and not _is_from_tracing(error[1])


def managed(manager: Any) -> Any:
    """Give the context manager of a `with`, in a form that swallows no error of tracing."""
    return _Managed(manager) if hasattr(type(manager), "__exit__") else manager


# What the frameworks say when Python needs the value of a traced tensor.

_NEEDS_A_SIZE = re.compile(
    "NonConcreteBooleanIndex|Array slice indices|Slice entries must|dynamic shape"
    r"|(jnp|numpy)\.(nonzero|repeat|unique|argwhere|compress)|DynamicOutputShape"
)
_NEEDS_A_VALUE = re.compile(
    r"ConcretizationTypeError|Tracer\w+ConversionError|on traced array|unhashable type: '\w*Tracer"
    r"|OperatorNotAllowedInGraphError|[Cc]annot convert a symbolic|Tensor is unhashable"
    r"|SymbolicTensor'? (object )?(has no attribute '(numpy|tolist)|cannot be interpreted)"
    r"|not '?SymbolicTensor|len is not well defined|(Tracer|SymbolicTensor)\.__format__"
    r"|Tracer has no attribute numpy|'SymbolicTensor' is not iterable"
    r"|GuardOnDataDependent|data-dependent control flow|vmap: .*\.item\(\)|on meta tensors"
    r"|out of meta tensor|convert \S+ device type|doesn't have storage|for tensor subclasses"
)


def explained(error: BaseException) -> ConversionError | None:
    """Give our own error, with the user's line, for a framework's complaint about a tracer."""
    if isinstance(error, ConversionError):
        return None
    text = " ".join([f"{type(error).__name__}:", *(x for x in error.args if type(x) is str)])
    if found := _NEEDS_A_SIZE.search(text):
        trouble = (
            "gives a tensor whose size depends on values, which cannot be compiled. Use "
            "`kerasutils.compress` or `kerasutils.repeat_each`, which pad to a fixed size."
        )
    elif found := _NEEDS_A_VALUE.search(text):
        trouble = (
            "needs the value of a tensor in Python, but that is known only at run time. Compute "
            "with `keras.ops`, and choose with `if` or `for`. If the line is in a sublayer or a "
            "special method, decorate that with `kerasutils.autograph` too."
        )
    else:
        return None
    lines = [x for x in traceback.walk_tb(error.__traceback__) if not is_library(module_of(x[0]))]
    place = f"{lines[-1][0].f_code.co_filename}:{lines[-1][1]}" if lines else caller_place()
    said = next(line for line in text.splitlines() if found.group() in line)
    return ConversionError(f"The line {place} {trouble} The framework said: {said}")
