"""Comparisons, `in` and `is`, where Python would settle them while the function is being traced."""

import functools
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any

from kerasutils._autograph import runs
from kerasutils._autograph.arithmetic import as_operands
from kerasutils._autograph.conditions import as_bool, both, is_tensor, negated
from kerasutils._autograph.numbers import Number, is_size
from kerasutils._autograph.running import running
from kerasutils._autograph.side_effects import check_iterator
from kerasutils.backends import backend, owner_of


def is_dynamic(x: Any) -> bool:
    """Whether `x` is a tensor, a run-time number or a size that is kept open."""
    return type(x) is Number or is_tensor(x) or owner_of(x).is_symbolic_size(x)


def is_scalar(x: Any) -> bool:
    return isinstance(x, numbers.Real) or (is_dynamic(x) and not len(getattr(x, "shape", ())))


def compared(a: Any, b: Any) -> tuple[Any, Any]:
    """Give two operands in forms that compare as in Python. JAX says that `size == 4` is false."""
    if not ((call := running()) and call.is_traced):
        return a, b
    if type(a) is int and type(b) is int:
        a, b = backend.ops.marked([a, b])
    elif runs.has_run(a) or runs.has_run(b):
        runs.refuse("in a comparison")
    elif _are_shapes_of_one_rank(a, b):
        return _Shape(a), tuple(b)
    if not any(type(x) is Number or is_size(x) for x in (a, b)):
        return a, b
    is_symbol = [owner_of(x).is_symbolic_size(x) and not isinstance(x, int) for x in (a, b)]
    return (0, 0) if all(is_symbol) and str(a) == str(b) else as_operands(a, b)


class _Shape(tuple):
    def __ne__(self, other: Any) -> Any:
        pairs = zip(self, other, strict=True)
        return _any_true(x is not y and operator.ne(*compared(x, y)) for x, y in pairs)

    def __eq__(self, other: Any) -> Any:
        return negated(self != other)


def _are_shapes_of_one_rank(a: Any, b: Any) -> bool:
    are_alike = any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list))
    return are_alike and len(a) == len(b) and all(map(is_scalar, (*a, *b)))


def _any_true(values: Iterable[Any]) -> Any:
    unknown = []
    for pred in map(as_bool, values):
        if pred is True:
            return True
        if pred is not False:
            unknown.append(pred)
    return functools.reduce(operator.or_, unknown) if unknown else False


def chained(left: Any, *links: tuple[Callable, Callable]) -> Any:
    """Give `a < b < c`. Each link has a comparison, and a function for its right side."""
    (compare, right_fn), *rest = links
    result = compare(left, right := right_fn())
    return both(result, lambda: chained(right, *rest)) if rest else result


def contains(item: Any, container: Any) -> Callable[[], Any]:
    plain = functools.partial(operator.contains, container, item)
    if not is_dynamic(item) and not ((call := running()) and call.is_traced):
        return plain
    check_iterator(container)
    if runs.has_run(container):
        runs.refuse("after `in`")
    if type(item) is int:
        (item,) = backend.ops.marked([item])
    is_searched = isinstance(container, list | tuple) or (
        is_dynamic(item) and isinstance(container, set | frozenset | dict | range)
    )
    if not (is_scalar(item) and is_searched):
        return plain
    dynamic = [x for x in (item, *container) if is_dynamic(x)]
    if not dynamic or not all(map(is_scalar, dynamic)):
        return plain
    tests = (x is item or operator.eq(*compared(item, x)) for x in container if is_scalar(x))
    return functools.partial(_any_true, tests)


def same(a: Any, b: Any) -> Any:
    """Give `a is b`."""
    if a is b or (type(a) is not Number and type(b) is not Number):
        return a is b
    number, other = (a, b) if type(a) is Number else (b, a)
    kinds = other.kinds if type(other) is Number else {type(other)}
    if number.kinds.isdisjoint(kinds):
        return False
    if number.kinds | kinds != {bool}:
        number.refuse("for `is`")
    return number == other
