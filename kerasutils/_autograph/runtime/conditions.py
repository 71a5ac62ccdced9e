"""`if`, `assert`, and the operators of expressions.

A function here that gives a function has it called at once, by the user's own line.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any, NoReturn

from keras import ops

from kerasutils._autograph.rewrite.statements import Site
from kerasutils._autograph.runtime import arrays, blocks, context, lists, numbers, values
from kerasutils._autograph.runtime.arrays import Array
from kerasutils._autograph.runtime.blocks import EXPRESSION, BlockState, choose_traced, run_if
from kerasutils._autograph.runtime.context import ConversionError, current, running
from kerasutils._autograph.runtime.numbers import Number, as_number, is_open_size, is_size
from kerasutils._autograph.runtime.values import Mixed, has_traced_length, is_tensor, resolved
from kerasutils._compat.frames import caller_place
from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._control.cond import read_predicate
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_of
from kerasutils._trace.listening import Visit, open_listeners, visit
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor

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
    if has_traced_length(value):
        value = lists.length_of(value)
    elif type(value) is Mixed and value.tensor.dtype != value.is_number.tensor.dtype:
        value = value != 0
    if type(number := as_number(value := resolved(value))) is Number:
        value = (number if number.kind is bool else operator.ne(number, 0)).tensor
    elif not is_tensor(value):
        return bool(values.used(value))
    else:
        note_decision()
        if "float" in str(value.dtype):
            value = ops.not_equal(value, 0)
    known = read_predicate(value, "a condition")
    if isinstance(known, bool) or in_shape_inference():
        return known
    known = backend.control.fold(known)
    return known if backend.control.is_traced(known) else bool(known)


def note_decision() -> None:
    """Tell the loops that the running test may end that a tensor has had a say in it."""
    if call := running():
        for limit in call.deciding:
            limit.is_by_tensor = True


def as_bool(value: Any) -> bool | Number:
    return pred if type(pred := truth(value)) is bool else Number(pred)


def logical_not(value: Any) -> bool | Number:
    return not pred if type(pred := truth(value)) is bool else Number(ops.logical_not(pred))


def choose(test: Any, body: Callable, orelse: Callable, site: Site = EXPRESSION) -> Callable:
    """Give an `if` statement, or with no `site` the value of `a if test else b`."""
    if type(pred := truth(test)) is bool and not open_listeners:
        return body if pred else orelse
    pred = (events := visit("cond")).steer(pred, site.labels[::-1])
    if type(pred) is bool:
        return partial(_reported, events, pred, site.labels[not pred], body if pred else orelse)
    if site is EXPRESSION:
        return partial(choose_traced, pred, body, orelse, events=events)
    return partial(run_if, pred, (body, orelse), BlockState([body, orelse], site), events)


def _reported(events: Visit, choice: int, label: str, block: Callable[[], Any]) -> Any:
    events.chose(choice)
    with events.part(label):
        return block()


def choose_among(tests: tuple, arms: tuple, site: Site) -> Callable[[], Any]:
    """Run a long chain of `elif`: a row of tests finds the arm, and a balanced tree runs it."""
    events, possible = visit("cond"), list[int]()
    is_found: Any = False
    index: Any = 0  # Among the possible arms.

    def tested(arm: int, test: Callable[[], Any]) -> Any:
        answer = test()
        if answer is not False and arm not in possible:
            possible.append(arm)
        return answer

    with events.part(""):
        for arm, test in enumerate([*tests, lambda: True]):
            is_found = logical_or(is_found, partial(tested, arm, test))
            if is_found is True:
                break
            index += logical_not(is_found) if arm in possible else 0
    if len(possible) == 1:
        arm = events.steer(possible[0], site.labels)
        return partial(_reported, events, arm, site.labels[arm], arms[arm])
    selector = events.steer(as_number(index).as_tensor(), [site.labels[arm] for arm in possible])

    def traced(arm: int) -> None:
        with events.part(site.labels[arm], is_traced=True):
            arms[arm]()

    def scope(part: slice) -> BlockState:
        return BlockState([arms[arm] for arm in possible[part]], site)

    return partial(blocks.run_switch, selector, [partial(traced, arm) for arm in possible], scope)


def unless(flag: Callable[[], Any], block: Callable, site: Site) -> Callable[[], Any]:
    """Run `block` unless a jump has set the flag that the first function reads."""
    if type(pred := truth(flag())) is bool:
        return nothing if pred else block
    return partial(run_unless, pred, flag, block, BlockState([block, flag], site))


def run_unless(pred: Tensor, flag: Any, block: Callable, scope: BlockState) -> None:
    (cell,) = heap.cells_of(flag).values()

    def side(has_jumped: bool, then: Callable[[], Any]) -> None:
        cell.cell_contents = has_jumped  # On each side, its value is known.
        then()

    run_if(pred, (lambda: side(True, nothing), lambda: side(False, block)), scope)


def _short_circuit(stops_at: bool, left: Any, *others: Callable[[], Any]) -> Any:
    for right_fn in others:
        if (pred := truth(left)) is stops_at:
            break
        if type(pred) is bool:
            left = right_fn()
            continue
        # On the path that stops, the value of a bool is known.
        kept = stops_at if type(left) is Number and left.kinds == {bool} else left
        functions = right_fn, lambda kept=kept: kept
        left = choose_traced(pred, *functions[:: -1 if stops_at else 1])
    return left


logical_and, logical_or = partial(_short_circuit, False), partial(_short_circuit, True)


def static_filter(test: Any) -> bool:
    if type(pred := truth(test)) is not bool:
        raise ConversionError(
            f"The comprehension at {caller_place()} has an `if` that is known only at run time, so "
            "its length is too. Write `a if test else b` for each item, or stack the items and use "
            "`kerasutils.compress`."
        )
    return pred


def static_subject(x: Any) -> Any:
    """Give the subject of a statement that stays Python's, such as a `match`."""
    for part in values.held(values.iterated(x)) if current().is_traced else ():
        is_symbol = owner_of(part).is_symbolic_size(part) and not isinstance(part, int)
        if is_symbol or type(part) in (Number, Mixed, Array):
            raise ConversionError(
                f"The statement at {caller_place()} is not converted, so it cannot test a size or "
                "a number that is known only at run time. Write it with `if`."
            )
    return x


def assertion_fails(test: Any, make_error: Callable[[], AssertionError]) -> bool:
    backend.checks.begin()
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
    parts = values.held(value) if current().is_traced else ()
    is_known = not any(isinstance(x, numbers.Packed) or owner_of(x).is_symbolic(x) for x in parts)
    return value if is_known else _Source(f"{{{source}}}")


def formatted(text: Any, parts: Any) -> Any:
    """Give `text % parts` in an error's message, where a part may be shown as its source."""
    is_known = _Source not in map(type, parts if type(parts) is tuple else [parts])
    return text % parts if is_known else f"{text} % {parts}"


def binary(function: Callable, a: Any, b: Any) -> Callable[[], Any]:
    """Apply one of the functions of `operator`."""
    if not ((call := running()) and call.is_traced):
        return partial(function, a, b)
    is_test = (name := function.__name__) in numbers.COMPARISONS
    if has_traced_length(a) or has_traced_length(b):
        return values.refuse_list("in a comparison") if is_test else partial(function, a, b)
    if name in ("eq", "ne") and _are_shapes_of_one_rank(a, b):
        pairs = zip(a, b, strict=True)
        differs = any_true(x is not y and binary(operator.ne, x, y)() for x, y in pairs)
        return partial(as_bool if name == "ne" else logical_not, differs)
    is_run_time = any(type(x) in (Number, Array) or is_open_size(x) for x in (a, b))
    if is_run_time and any(map(arrays.is_array, (a, b))):
        if arrays.is_operand(a) and arrays.is_operand(b):
            return partial(arrays.binary, name, a, b)
        a, b = _beside(a, b), _beside(b, a)
    if not all(type(x) is Mixed or is_scalar(x) or owner_of(x).is_tensor(x) for x in (a, b)):
        values.hidden_from(a, b) if is_test else (values.used(a), values.used(b))
        return partial(function, a, b)
    if Mixed in (type(a), type(b)):
        if name == "matmul":
            return partial(function, resolved(a), resolved(b))
        return partial(values.elementwise, lambda *x: binary(function, *x)(), a, b)
    if is_test:
        return _comparison(function, a, b)
    if is_open_size(a) or is_open_size(b):
        return partial(numbers.size_arithmetic, name, a, b)
    has_number = Number in (type(a), type(b))
    return partial(numbers.binary, name, a, b) if has_number else partial(function, a, b)


def _beside(x: Any, other: Any) -> Any:
    """Give an `Array` as the tensor that the framework would make of it beside `other`."""
    other = other.tensor if type(other) is Mixed else other
    if type(x) is not Array or not is_tensor(other):
        return x
    return x.as_tensor(None if backend.ops.promotes else dtype_of(other))


def negative(x: Any) -> Callable[[], Any]:
    is_wide = (call := running()) and id(x) in call.wide_sizes
    return partial(numbers.size_arithmetic, "sub", 0, x) if is_wide else partial(operator.neg, x)


def is_dynamic(x: Any) -> bool:
    """Whether `x` is a tensor, a run-time number or a size that is kept open."""
    return type(x) in (Number, Mixed, Array) or is_tensor(x) or owner_of(x).is_symbolic_size(x)


def is_scalar(x: Any) -> bool:
    x = x.tensor if type(x) is Mixed else x
    return (
        isinstance(x, Real)
        or type(x) is Number
        or (is_dynamic(x) and not len(getattr(x, "shape", ())))
    )


def _comparison(function: Callable, a: Any, b: Any) -> Callable[[], Any]:
    """Compare sizes as Python's numbers. JAX itself says that `size == 4` is false."""
    if type(a) is int and type(b) is int:
        a, b = backend.ops.mark_unknown([a, b])
    if not any(type(x) is Number or is_size(x) for x in (a, b)):
        return partial(function, a, b)
    are_symbols = all(owner_of(x).is_symbolic_size(x) and not isinstance(x, int) for x in (a, b))
    if are_symbols and str(a) == str(b):
        return partial(function, 0, 0)
    return partial(numbers.binary, function.__name__, a, b)


def _are_shapes_of_one_rank(a: Any, b: Any) -> bool:
    are_alike = any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list))
    return are_alike and len(a) == len(b) and all(map(is_scalar, (*a, *b)))


def any_true(tests: Iterable[Any]) -> Any:
    unknown = []
    for pred in map(as_bool, tests):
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
    plain = partial(operator.contains, container, item)
    if not is_dynamic(item) and not ((call := running()) and call.is_traced):
        return plain
    if type(values.iterated(container)) is Array or (
        arrays.is_array(container) and type(item) is Number
    ):
        return lambda: as_bool(binary(operator.eq, container, item)().any())
    values.hidden_from(item, *[container] * (not isinstance(container, dict)))
    if type(item) is int:
        (item,) = backend.ops.mark_unknown([item])
    kinds = (list, tuple, set, frozenset, dict, range) if is_dynamic(item) else (list, tuple)
    if not (is_scalar(item) and isinstance(container, kinds)):
        return plain
    dynamic = [x for x in (item, *container) if is_dynamic(x)]
    if not dynamic or not all(map(is_scalar, dynamic)):
        return plain
    tests = (x is item or binary(operator.eq, item, x)() for x in container if is_scalar(x))
    return partial(any_true, tests)


def same(a: Any, b: Any) -> Any:
    """Give `a is b`."""
    if a is b or not current().is_traced:
        return a is b
    if Mixed in (type(a), type(b)) and all(is_dynamic(x) or is_scalar(x) for x in (a, b)):
        refuse_identity()
    if type(a) is not Number and type(b) is not Number:
        first, second = values.known_storage(a), values.known_storage(b)
        if first and second and first.buffers & second.buffers:
            refuse_identity()
        return False
    number, other = (a, b) if type(a) is Number else (b, a)
    kinds = other.kinds if type(other) is Number else {type(other)}
    if number.kinds.isdisjoint(kinds):
        return False
    if number.kinds | kinds != {bool}:
        number.refuse("for `is`")
    return number == other


def refuse_identity() -> NoReturn:
    raise ConversionError(
        f"The line {caller_place()} asks which object a name holds, but that depends on a "
        "condition that is known only at run time. Set a flag in the branch, and test that."
    )
