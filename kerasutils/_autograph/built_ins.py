"""`len`, `min`, `max` and `in`, which Python would settle while the function is being traced."""

import functools
import types
from typing import Any

from kerasutils._autograph.conditions import any_true, compare, either, truth
from kerasutils._autograph.iterables import steps_of
from kerasutils._autograph.values import is_dynamic, is_scalar
from kerasutils.backends import backend


def built_in(function: Any, /, *arguments: Any) -> Any:
    """Call what is named `len`, `min` or `max`. The name may be bound to something else."""
    if function is len and len(arguments) == 1 and (steps := steps_of(arguments[0])):
        return steps.length
    if function is not min and function is not max:
        return function(*arguments)
    operands = arguments
    if len(arguments) == 1 and isinstance(arguments[0], list | tuple | types.GeneratorType):
        operands = tuple(arguments[0])
        arguments = (operands,)
    elif len(arguments) == 1:
        return function(*arguments)
    if not any(map(is_dynamic, operands)):
        return function(*arguments)
    return functools.reduce(functools.partial(_extreme, function is min), operands)


def _extreme(is_min: bool, best: Any, other: Any) -> Any:
    if all(isinstance(x, int) or backend.sizes.is_size(x) for x in (best, other)):
        # The result stays a size, so that it can still bound a slice or a loop.
        shorter = backend.loops.shorter
        return shorter(best, other) if is_min else -shorter(-best, -other)
    pred = truth(compare("lt" if is_min else "gt", other, best))
    if type(pred) is bool:
        return other if pred else best
    return either(pred, lambda: other, lambda: best)


def contains(item: Any, container: Any) -> Any:
    """Give `item in container`. JAX would say that an open size is equal to no number."""
    if type(item) is int:
        (item,) = backend.sizes.marked([item])
    is_searched = isinstance(container, list | tuple) or (
        is_dynamic(item) and isinstance(container, set | frozenset | dict | range)
    )
    if not (is_scalar(item) and is_searched):
        return item in container
    tensors = [x for x in (item, *container) if is_dynamic(x)]
    if not tensors or not all(map(is_scalar, tensors)):
        return item in container
    return any_true(x is item or compare("eq", item, x) for x in container if is_scalar(x))
