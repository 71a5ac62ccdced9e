"""The one record of why code is running, where it is and who is listening.

It lies this low because the backends read it too. `_trace/` gives meaning to most of its fields.
"""

import contextlib
import enum
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar

Value = TypeVar("Value")


class Purpose(enum.Enum):
    CALL = "a real call"
    SHAPES = "a run that only finds shapes and effects"
    EXPORT = "writing an export"
    CHECK = "a check or an inspection"


class Trace(NamedTuple):
    purpose: Purpose = Purpose.CALL
    listeners: tuple[Any, ...] = ()  # Each a `_trace.listening.Listener`.
    place: Any = None  # A `_trace.listening.Place`, kept up only while someone listens.
    region: Any = None  # The innermost `_trace.effect.Region`, if effects are being held back.
    slots: Mapping["Slot", Any] = MappingProxyType({})


_current = ContextVar("kerasutils.trace", default=Trace())  # noqa: B039  (A `Trace` is immutable.)
current_trace = _current.get


@contextlib.contextmanager
def tracing(**changes: Any) -> Iterator[None]:
    """Change some fields of the current trace, and put the enclosing one back afterwards."""
    token = _current.set(current_trace()._replace(**changes))
    try:
        yield
    finally:
        _current.reset(token)


class Slot(Generic[Value]):
    """A value that one module keeps in the trace, for the code that runs inside it."""

    def __init__(self, default: Value) -> None:
        self._default = default

    def get(self) -> Value:
        return current_trace().slots.get(self, self._default)

    def holding(self, value: Value) -> contextlib.AbstractContextManager:
        return tracing(slots={**current_trace().slots, self: value})


class Target(NamedTuple):
    is_export: bool = False
    is_onnx: bool = False
    has_assertions: bool = True
    has_control_flow: bool = True
    has_tensor_lists: bool = True
    has_64_bits: bool = True
    keeps_nan: bool = False  # Whether an activation must hand a NaN on, even if that is slower.
    has_run_time_sizes: bool = True  # Whether a size may depend on data, and so be zero.


_target = Slot(Target())
current_target = _target.get


def targeting(**changes: bool) -> contextlib.AbstractContextManager:
    """Change some fields of the current target, and put the enclosing one back afterwards."""
    return _target.holding(current_target()._replace(**changes))
