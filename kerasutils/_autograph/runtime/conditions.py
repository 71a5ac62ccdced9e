"""`if`, `and`, `or`, `not` and `assert`. A function that gives a function has it called at once."""

import functools
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any

from keras import ops

from kerasutils._autograph.rewrite.nodes import BlockInfo
from kerasutils._autograph.runtime import context, lists
from kerasutils._autograph.runtime.blocks import BlockState, choose_traced, run_if
from kerasutils._autograph.runtime.context import ConversionError, current, running
from kerasutils._autograph.runtime.numbers import Number, as_number, as_operands, is_size
from kerasutils._autograph.runtime.side_effects import check_iterator
from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._control.selectors import read_predicate
from kerasutils._core import heap
from kerasutils._trace.listening import open_listeners, visit
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor

_VALUE_LABELS = ("the value before `if`", "the value after `else`")
_eager_truth = backend.control.eager_truth


def nothing() -> None:
    """The block of a missing `else`."""


def truth(value: Any) -> bool | Tensor:
    """Give Python's truth of `value` if it is known now, and else a rank-0 bool tensor."""
    if value is True or value is False:
        return value
    if (known := _eager_truth(value)) is not None:
        note_decision()
        return known
    if lists.has_traced_length(value):
        value = lists.length_of(value)
    if type(number := as_number(value)) is Number:
        value = number.tensor if number.kind is bool else number.tensor != 0
    elif not is_tensor(value):
        return bool(value)
    else:
        note_decision()
        if "float" in str(value.dtype):
            value = ops.not_equal(value, 0)
    known = read_predicate(value, "a condition")
    if isinstance(known, bool) or in_shape_inference():
        return known
    known = backend.control.fold(known)
    return known if backend.control.is_traced(known) else bool(known)


def is_tensor(x: Any) -> bool:
    """Whether `x` is a tensor or a variable. NumPy's arrays stay plain Python."""
    return owner_of(x).is_tensor(x) and type(x).__module__ != "numpy"


def note_decision() -> None:
    """Tell the loops that the running test may end that a tensor has had a say in it."""
    if call := running():
        for bound in call.deciding:
            bound.is_by_tensor = True


def as_bool(value: Any) -> bool | Number:
    return pred if type(pred := truth(value)) is bool else Number(pred)


def logical_not(value: Any) -> bool | Number:
    return not pred if type(pred := truth(value)) is bool else Number(ops.logical_not(pred))


def choose(test: Any, body: Callable, orelse: Callable, site: BlockInfo) -> Callable[[], Any]:
    if type(pred := truth(test)) is not bool:
        scope = BlockState([body, orelse], site)
        return functools.partial(run_if, pred, (body, orelse), scope, site.labels, visit("cond"))
    block = body if pred else orelse
    return functools.partial(_events, pred, block, site.labels) if open_listeners else block


def choose_value(test: Any, true_fn: Callable, false_fn: Callable) -> Callable[[], Any]:
    if type(pred := truth(test)) is not bool:
        return functools.partial(
            choose_traced, pred, true_fn, false_fn, _VALUE_LABELS, visit("cond")
        )
    block = true_fn if pred else false_fn
    return functools.partial(_events, pred, block, _VALUE_LABELS) if open_listeners else block


def _events(pred: bool, block: Callable[[], Any], labels: tuple[str, str]) -> Any:
    (events := visit("cond")).chose(pred)
    with events.part(labels[not pred]):
        return block()


def unless(flag: Callable[[], Any], block: Callable, site: BlockInfo) -> Callable[[], Any]:
    """Run `block` unless a jump has set the flag that the first function reads."""
    if type(pred := truth(flag())) is bool:
        return nothing if pred else block
    return functools.partial(run_unless, pred, flag, block, BlockState([block, flag], site))


def run_unless(pred: Tensor, flag: Callable, block: Callable, scope: BlockState) -> None:
    (cell,) = heap.cells_of(flag).values()

    def side(has_jumped: bool, then: Callable[[], Any]) -> None:
        cell.cell_contents = has_jumped  # On each side, its value is known.
        then()

    run_if(pred, (lambda: side(True, nothing), lambda: side(False, block)), scope)


def logical_and(left: Any, right_fn: Callable[[], Any]) -> Any:
    if type(pred := truth(left)) is bool:
        return right_fn() if pred else left
    return choose_traced(pred, right_fn, lambda: False if _is_flag(left) else left)


def logical_or(left: Any, right_fn: Callable[[], Any]) -> Any:
    if type(pred := truth(left)) is bool:
        return left if pred else right_fn()
    return choose_traced(pred, lambda: True if _is_flag(left) else left, right_fn)


def _is_flag(x: Any) -> bool:
    return type(x) is Number and x.kind is bool


def assertion_fails(test: Any, make_error: Callable[[], AssertionError]) -> bool:
    if type(pred := truth(test)) is bool:
        return not pred
    current().is_traced = True
    try:
        error = make_error()
    except ConversionError:  # The message needs a value that is not known yet.
        error = AssertionError()
    context.fail_with(error, ops.logical_not(pred))
    return False


class _Source(str):
    def __format__(self, spec: str) -> str:
        return str(self)

    def __repr__(self) -> str:
        return str(self)


def shown(value: Any, source: str) -> Any:
    """Give a part of an error's message. A value that is not known yet is shown as its source."""
    if current().is_traced:
        for _, x in heap.walk([("", value)], heap.held_as_values):
            if type(x) is Number or owner_of(x).is_symbolic(x):
                return _Source(f"{{{source}}}")
    return value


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
    elif lists.has_traced_length(a) or lists.has_traced_length(b):
        lists.refuse("in a comparison")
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
        return logical_not(self != other)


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
    return logical_and(result, lambda: chained(right, *rest)) if rest else result


def contains(item: Any, container: Any) -> Callable[[], Any]:
    plain = functools.partial(operator.contains, container, item)
    if not is_dynamic(item) and not ((call := running()) and call.is_traced):
        return plain
    check_iterator(container)
    if lists.has_traced_length(container):
        lists.refuse("after `in`")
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
