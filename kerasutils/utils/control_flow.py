"""Python's own control flow on tensors."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, Protocol, overload

from kerasutils._control.loop import read_checkpoints
from kerasutils._core.arguments import as_int, summarize
from kerasutils.backends.types import Function

__all__ = ["autograph"]


class _Autograph(Protocol):
    """The type of `autograph`, which is a function with an attribute."""

    @overload
    def __call__(
        self, function: Function, *, max_steps: int | None = ..., checkpoints: int | None = ...
    ) -> Function: ...
    @overload
    def __call__(
        self, *, max_steps: int | None = ..., checkpoints: int | None = ...
    ) -> Callable[[Function], Function]: ...
    def skip(self, function: Function) -> Function: ...


def skip(function: Function) -> Function:
    """Have converted code call `function` as it was written.

    >>> @ku.autograph.skip
    ... def is_even(number):
    ...     return number % 2 == 0

    Its `if`s and loops then need values that are known while tracing.
    """
    from kerasutils._autograph.runtime.functions import SKIPPED

    inner = getattr(function, "__func__", function)
    if not inspect.isfunction(inner):
        raise TypeError(
            f"`autograph.skip` takes a function or a method. Received: {summarize(function)}."
        )
    setattr(inner, SKIPPED, True)
    return function


def _with_skip(decorator: Any) -> _Autograph:
    decorator.skip = skip
    return decorator


@_with_skip
def autograph(
    function: Any = None, *, max_steps: int | None = None, checkpoints: int | None = None
) -> Any:
    """Let a function or a method use `if`, `while` and `for` on tensors, compiled and exported too.

    >>> @ku.autograph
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
    `x[i] = v` on a tensor becomes `at`, and `assert` and `raise` become `error_if`. A list may be
    appended to in a loop, and stacked after it. What cannot mean the same as in Python, such as
    changing an attribute of the layer in a branch, gives a ValueError that names the line.

    The functions that it calls are converted too, but not those of Keras, the frameworks, other
    installed packages or the standard library, nor a sublayer's `call`. `autograph.skip` leaves one
    out. The source of each must be readable.

    Args:
        function: A function or a method, such as a layer's `call`.
        max_steps: The most steps of each loop in `function` that a tensor can end: a `while` with
            a tensor in its test or in a test on the way to its end, and a `for` over the `range`
            of a tensor. At this bound the loop ends as if by `break`, eagerly too.
        checkpoints: The most copies of a loop's state that its gradient keeps, as for
            `smart_while`. It holds for the loops of the function's helpers too.

    Returns:
        A function with the same signature.
    """
    if max_steps is not None:
        max_steps = as_int(max_steps, "max_steps", minimum=0)
    again = functools.partial(
        autograph, max_steps=max_steps, checkpoints=read_checkpoints(checkpoints)
    )
    if function is None:
        return again
    if inspect.ismethod(function):
        return types.MethodType(again(function.__func__), function.__self__)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(again(function.__func__))
    from kerasutils._autograph.runtime.functions import convert, is_converted

    is_written = inspect.isfunction(function) and not hasattr(function, "__wrapped__")
    if not (is_written or is_converted(function)):
        raise TypeError(
            f"`autograph` takes a function or a method, as it was written. Received: "
            f"{summarize(function)}. Put it right above the `def`, below any other decorator, and "
            "pass `max_steps` by keyword."
        )
    return convert(function, **again.keywords)
