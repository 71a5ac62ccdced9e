"""What the code being traced will be converted to, where that limits the ops it may use."""

import contextlib
import threading
from collections.abc import Iterator


class _Target(threading.local):
    is_export = False
    is_onnx = False
    has_control_flow = True


target = _Target()


@contextlib.contextmanager
def exporting(onnx: bool, control_flow: bool = True) -> Iterator[None]:
    target.is_export, target.is_onnx, target.has_control_flow = True, onnx, control_flow
    try:
        yield
    finally:
        target.is_export, target.is_onnx, target.has_control_flow = False, False, True
