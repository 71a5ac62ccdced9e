"""What the code being traced will be converted to, where that limits the ops it may use."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Target(NamedTuple):
    is_export: bool = False
    is_onnx: bool = False
    has_control_flow: bool = True
    has_tensor_lists: bool = True
    has_run_time_sizes: bool = True  # Whether a size may depend on data, and so be zero.


_current = ContextVar("target", default=Target())  # noqa: B039  (A `Target` is immutable.)
current_target = _current.get


@contextlib.contextmanager
def targeting(**changes: bool) -> Iterator[None]:
    """Change some fields of the current target, and put the enclosing one back afterwards."""
    token = _current.set(current_target()._replace(**changes))
    try:
        yield
    finally:
        _current.reset(token)
