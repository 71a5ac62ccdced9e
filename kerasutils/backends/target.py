"""What the code being traced will be converted to, where that limits the ops it may use."""

import contextlib
from typing import NamedTuple

from kerasutils.backends.trace import Slot


class Target(NamedTuple):
    is_export: bool = False
    is_onnx: bool = False
    has_assertions: bool = True
    has_control_flow: bool = True
    has_tensor_lists: bool = True
    has_run_time_sizes: bool = True  # Whether a size may depend on data, and so be zero.


_target = Slot(Target())
current_target = _target.get


def targeting(**changes: bool) -> contextlib.AbstractContextManager:
    """Change some fields of the current target, and put the enclosing one back afterwards."""
    return _target.holding(current_target()._replace(**changes))
