"""`if`, `and`, `or`, `not` and `assert`. A function that gives a function has it called at once."""

import functools
from collections.abc import Callable
from typing import Any

from keras import ops

from kerasutils._autograph import failures, runs
from kerasutils._autograph.blocks import either, run_if
from kerasutils._autograph.numbers import Number, as_number
from kerasutils._autograph.running import Refusal, current, running
from kerasutils._autograph.scope import Scope
from kerasutils._autograph.syntax.sites import Site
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
    if runs.has_run(value):
        value = runs.length_of(value)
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


def negated(value: Any) -> bool | Number:
    return not pred if type(pred := truth(value)) is bool else Number(ops.logical_not(pred))


def choose(test: Any, body: Callable, orelse: Callable, site: Site) -> Callable[[], Any]:
    if type(pred := truth(test)) is not bool:
        scope = Scope([body, orelse], site)
        return functools.partial(run_if, pred, (body, orelse), scope, site.labels, visit("cond"))
    block = body if pred else orelse
    return functools.partial(_heard, pred, block, site.labels) if open_listeners else block


def choose_value(test: Any, true_fn: Callable, false_fn: Callable) -> Callable[[], Any]:
    if type(pred := truth(test)) is not bool:
        return functools.partial(either, pred, true_fn, false_fn, _VALUE_LABELS, visit("cond"))
    block = true_fn if pred else false_fn
    return functools.partial(_heard, pred, block, _VALUE_LABELS) if open_listeners else block


def _heard(pred: bool, block: Callable[[], Any], labels: tuple[str, str]) -> Any:
    (heard := visit("cond")).chose(pred)
    with heard.part(labels[not pred]):
        return block()


def unless(flag: Callable[[], Any], block: Callable, site: Site) -> Callable[[], Any]:
    """Run `block` unless a jump has set the flag that the first function reads."""
    if type(pred := truth(flag())) is bool:
        return nothing if pred else block
    return functools.partial(run_unless, pred, flag, block, Scope([block, flag], site))


def run_unless(pred: Tensor, flag: Callable, block: Callable, scope: Scope) -> None:
    (cell,) = heap.cells_of(flag).values()

    def side(has_jumped: bool, then: Callable[[], Any]) -> None:
        cell.cell_contents = has_jumped  # On each side, its value is known.
        then()

    run_if(pred, (lambda: side(True, nothing), lambda: side(False, block)), scope)


def both(left: Any, right_fn: Callable[[], Any]) -> Any:
    if type(pred := truth(left)) is bool:
        return right_fn() if pred else left
    return either(pred, right_fn, lambda: False if _is_flag(left) else left)


def one_of(left: Any, right_fn: Callable[[], Any]) -> Any:
    if type(pred := truth(left)) is bool:
        return left if pred else right_fn()
    return either(pred, lambda: True if _is_flag(left) else left, right_fn)


def _is_flag(x: Any) -> bool:
    return type(x) is Number and x.kind is bool


def assertion_fails(test: Any, make_error: Callable[[], AssertionError]) -> bool:
    if type(pred := truth(test)) is bool:
        return not pred
    current().is_traced = True
    try:
        error = make_error()
    except Refusal:  # The message needs a value that is not known yet.
        error = AssertionError()
    failures.fail_with(error, ops.logical_not(pred))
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
