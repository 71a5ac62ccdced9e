"""Marks that a framework reads from a function, set without importing the framework."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def plain_python(function: Function) -> Function:
    """Have TensorFlow's AutoGraph call `function` as written, also in `tf.data` on any backend.

    This is what `tf.autograph.experimental.do_not_convert` does, without a wrapper's call cost.
    """
    function.__dict__["autograph_info__"] = None
    return function
