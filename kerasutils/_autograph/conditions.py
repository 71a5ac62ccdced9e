"""`if`, `and`, `or`, `not`, comparisons and `assert`."""

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from keras import ops

from kerasutils._autograph.blocks import Names, run_if
from kerasutils._autograph.side_effects import Refusal, refuse
from kerasutils._autograph.values import is_dynamic, is_scalar, read
from kerasutils._control.selectors import read_predicate
from kerasutils._core.dtypes import dtype_of
from kerasutils._trace.listening import visit
from kerasutils.backends import backend, owner_of
from kerasutils.backends.frames import caller_place
from kerasutils.backends.keras_internals import in_shape_inference
from kerasutils.backends.types import Tensor

_IF_LABELS = ("the `if` branch", "the `else` branch")
_eager_truth = backend.control.eager_truth


class _Decisions(threading.local):
    """Which eager decisions a tensor made, since a loop that one of them ends obeys `max_steps`."""

    is_by_tensor = False  # Of the condition being evaluated.
    bound_names: frozenset[str] = frozenset()  # By `if`s on tensors, since the loop began.


decisions = _Decisions()


class Written:
    """The condition of an `if` that the user wrote. malt adds others, for `break` and `return`."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def truth(value: Any) -> bool | Tensor:
    """Give Python's truth of `value` if it is known now, and else a rank-0 bool tensor."""
    if value is True or value is False:
        return value
    if (known := _eager_truth(value)) is None:
        if not is_dynamic(value):
            return bool(value)
        if "float" in str(getattr(value, "dtype", "")):
            value = ops.not_equal(value, 0)
        known = read_predicate(value, "a condition")
        if not (isinstance(known, bool) or in_shape_inference()):
            known = backend.control.fold(known)
            known = known if backend.control.is_traced(known) else bool(known)
    decisions.is_by_tensor = True
    return known


def taking(label: str, choice: bool) -> Any:
    (heard := visit("cond")).chose(choice)
    return heard.part(label)


def if_stmt(
    test: Any, body: Callable, orelse: Callable, get: Any, set: Any, names: Sequence[str], kept: int
) -> None:
    is_written = type(test) is Written
    pred = truth(test.value if is_written else test)
    if decisions.is_by_tensor:
        decisions.is_by_tensor, decisions.bound_names = False, decisions.bound_names.union(names)
    if type(pred) is not bool:
        labels = _IF_LABELS if is_written else ("", "")
        run_if(pred, (body, orelse), labels, Names(names, get, set, [body, orelse]), kept)
        return
    if is_written:
        with taking(_IF_LABELS[not pred], pred):
            body() if pred else orelse()
    else:
        body() if pred else orelse()


def either(
    pred: Tensor, true_fn: Callable, false_fn: Callable, labels: Sequence[str] = ("", "")
) -> Any:
    """Choose a value at run time. Coverage leaves out a side that has no label."""
    result: list[Any] = [None]

    def put(values: Sequence[Any]) -> None:
        result[:] = values

    scope = Names([""], result.copy, put, [true_fn, false_fn])
    run_if(pred, (lambda: put([true_fn()]), lambda: put([false_fn()])), labels, scope, 1)
    return read(result[0])


def if_exp(test: Any, true_fn: Callable, false_fn: Callable, text: str) -> Any:
    labels = ("the value before `if`", "the value after `else`")
    if type(pred := truth(test)) is not bool:
        return either(pred, true_fn, false_fn, labels)
    with taking(labels[not pred], pred):
        return true_fn() if pred else false_fn()


def and_(left_fn: Callable, right_fn: Callable) -> Any:
    if type(pred := truth(left := left_fn())) is bool:
        return right_fn() if pred else left
    return either(pred, right_fn, lambda: left)


def or_(left_fn: Callable, right_fn: Callable) -> Any:
    if type(pred := truth(left := left_fn())) is bool:
        return left if pred else right_fn()
    return either(pred, lambda: left, right_fn)


def not_(value: Any) -> bool | Tensor:
    return not pred if type(pred := truth(value)) is bool else ops.logical_not(pred)


def any_true(values: Iterable[Any]) -> bool | Tensor:
    unknown = []
    for pred in map(truth, values):
        if pred is True:
            return True
        if pred is not False:
            unknown.append(pred)
    return functools.reduce(ops.logical_or, unknown) if unknown else False


def compare(name: str, a: Any, b: Any) -> Any:
    """Compare as Python does, but sizes that are kept open as tensors, which JAX needs."""
    if type(a) is int and type(b) is int:
        a, b = backend.sizes.marked([a, b])
    elif name in ("eq", "ne") and _are_shapes_of_one_rank(a, b):
        pairs = zip(a, b, strict=True)
        differs = any_true(x is not y and compare("ne", x, y) for x, y in pairs)
        return differs if name == "ne" else not_(differs)
    if owner_of(a).is_symbolic_size(a) or owner_of(b).is_symbolic_size(b):
        if str(a) == str(b) and not isinstance(a, int):  # The same expression of sizes.
            a = b = 0
        a, b = (_as_scalar(x) if owner_of(x).is_symbolic_size(x) else x for x in (a, b))
    return getattr(operator, name)(a, b)


def _are_shapes_of_one_rank(a: Any, b: Any) -> bool:
    are_alike = any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list))
    return are_alike and len(a) == len(b) and all(map(is_scalar, (*a, *b)))


def _as_scalar(size: Any) -> Tensor:
    x = backend.control.to_scalar(size)
    return x if dtype_of(x) == "int32" else ops.cast(x, "int32")


def asserted(test: Any) -> bool:
    if type(pred := truth(test)) is not bool:
        raise Refusal(
            f"The `assert` at {caller_place()} tests a value that is known only at run "
            "time, and compiled code cannot raise. Check the data before it reaches the model."
        )
    if not pred:
        refuse("has an `assert` that fails")
    decisions.is_by_tensor = False
    return pred
