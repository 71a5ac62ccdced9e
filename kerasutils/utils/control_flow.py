"""Python's own control flow on tensors."""

import functools
import inspect
import types
from typing import Any

from kerasutils._core.arguments import as_int, summarize
from kerasutils.backends.marks import plain_python

__all__ = ["autograph"]


def autograph(function: Any = None, *, max_steps: int | None = None) -> Any:
    """Let a function or a method use `if`, `while` and `for` on tensors, compiled and exported too.

    >>> @ku.autograph(max_steps=20)
    ... def shrink(x):
    ...     if keras.ops.min(x) < 0:
    ...         return keras.ops.zeros_like(x)
    ...     while keras.ops.max(x) > 1:
    ...         x = x / 2
    ...     return x
    >>> ku.constant_value(shrink(keras.ops.array([3.0, 1.0]))).tolist()
    [0.75, 0.25]

    A statement whose condition is known now stays plain Python. Any other becomes `smart_cond`,
    `smart_while` or `smart_scan`, with their rules for state, randomness, masks and gradients.
    Under such a condition, code may bind local names and assign variables. Changing a Python
    object there, or a `raise`, gives a ValueError that names the line.

    Functions and lambdas written inside `function` are converted with it. Functions that it calls
    are not: decorate those too. It needs the `autograph` extra, and the function's source.

    Args:
        function: A function or a method, such as a layer's `call`.
        max_steps: The most steps of a `while` that tensors control, or of a `for` over the `range`
            of a tensor. Compiled training needs it. At this bound the loop ends as if by `break`,
            eagerly too.

    Returns:
        A function with the same signature.
    """
    if max_steps is not None:
        max_steps = as_int(max_steps, "max_steps", minimum=0)
    if function is None:
        return functools.partial(autograph, max_steps=max_steps)
    if inspect.ismethod(function):
        return types.MethodType(
            autograph(function.__func__, max_steps=max_steps), function.__self__
        )
    if isinstance(function, staticmethod | classmethod):
        return type(function)(autograph(function.__func__, max_steps=max_steps))
    if inspect.isfunction(function) and "ag__" in function.__code__.co_freevars:
        if max_steps is None or not hasattr(function, "__wrapped__"):
            return function
        function = function.__wrapped__
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        raise TypeError(
            f"`autograph` takes a function or a method, as it was written. Received: "
            f"{summarize(function)}. Put it right above the `def`, below any other decorator, and "
            "pass `max_steps` by keyword."
        )
    from kerasutils._autograph.converting import convert  # Keeps the import light.

    return plain_python(convert(function, max_steps))
