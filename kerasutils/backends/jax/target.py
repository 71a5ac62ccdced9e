"""What the code being traced will be converted to, where that limits the ops it may use."""

import contextlib
import threading
from collections.abc import Iterator


class _Target(threading.local):
    is_onnx = False
    has_control_flow = True


target = _Target()


@contextlib.contextmanager
def tracing_for_onnx(control_flow: bool) -> Iterator[None]:
    target.is_onnx, target.has_control_flow = True, control_flow
    try:
        yield
    finally:
        target.is_onnx, target.has_control_flow = False, True
