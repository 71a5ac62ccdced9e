"""Conditionals that decide now when they can, and at run time when they must."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import keras
from keras import ops

from kerasutils._compat.upstream import plain_python
from kerasutils._control.cond import (
    Branch,
    out_of_range,
    plain_types,
    read_predicate,
    read_selector,
    run_time_cond,
    with_every_gradient,
    with_variables_read,
)
from kerasutils._core.arguments import as_list, summarize
from kerasutils._core.structures import map_flat
from kerasutils._trace.checks import has_failed, spoiled
from kerasutils._trace.listening import Visit, open_listeners, visit
from kerasutils.backends import backend, backend_for
from kerasutils.backends.types import Tensor

__all__ = ["in_train_phase", "smart_case", "smart_cond", "smart_switch"]

Result = TypeVar("Result")

_eager_truth = backend.control.eager_truth


@plain_python
def smart_cond(
    pred: Any,
    true_fn: Callable[[], Result],
    false_fn: Callable[[], Result],
    name: str | None = None,
) -> Result:
    """Return `true_fn()` if `pred` is true, and otherwise `false_fn()`.

    >>> x = keras.ops.array([1.0, 2.0])
    >>> ku.smart_cond(keras.ops.sum(x) > 0, lambda: x * 2, lambda: x).shape[0]
    2
    >>> ku.smart_cond(None, lambda: "training", lambda: "inference")
    'inference'

    A predicate that is known now calls one branch and returns its result. Any other becomes the
    framework's own conditional. Either way, `assign`, `add_loss`, random draws, masks and
    `error_if` inside a branch behave as under a plain `if`. With a tensor predicate, a variable
    that a branch returns is read as the branch ends.

    Branches that are chosen at run time must agree in structure, shape and dtype.

    Args:
        pred: A bool, an int (true unless zero), None (false), or a one-element bool or integer
            array, tensor or variable.
        true_fn: A function of no arguments.
        false_fn: A function of no arguments.
        name: A name for the conditional in the graph.

    Returns:
        What the chosen branch returns.
    """
    try:  # Every nanosecond shows here, so only the call tests that the chosen branch is callable.
        if pred is True and not open_listeners and callable(false_fn):
            return true_fn()
        if pred is False and not open_listeners and callable(true_fn):
            return false_fn()
    except TypeError:
        if callable(true_fn) and callable(false_fn):
            raise
    if not open_listeners and callable(true_fn) and callable(false_fn):
        truth = False if pred is None else _eager_truth(pred)
        if truth is not None:
            result = true_fn() if truth else false_fn()
            is_plain = pred is None or type(result) in plain_types
            return result if is_plain else with_variables_read(result)
    events = visit("cond")
    true = _branch("true_fn", true_fn, events, True)
    return _cond(pred, "pred", true, _branch("false_fn", false_fn, events, False), name)


@plain_python
def smart_case(
    pred_fn_pairs: Iterable[tuple[Any, Callable[[], Result]]],
    default: Callable[[], Result],
    name: str | None = None,
) -> Result:
    """Call the function of the first true predicate, like a chain of `if` and `elif`.

    >>> size = 7
    >>> ku.smart_case([(size < 4, lambda: "S"), (size < 8, lambda: "M")], lambda: "L")
    'M'

    Args:
        pred_fn_pairs: Pairs of a predicate, as for `smart_cond`, and a function of no arguments.
        default: The function to call when no predicate is true.
        name: A name for the conditional in the graph.

    Returns:
        What the chosen function returns.
    """
    cases, pairs, events = [], as_list(pred_fn_pairs, "pred_fn_pairs"), visit("cond")
    for position, pair in enumerate(pairs):
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise TypeError(
                f"`pred_fn_pairs[{position}]` must be a pair, `(predicate, function)`. Received: "
                f"{summarize(pair)}."
            )
    for position, pred in enumerate(backend.control.read_together([pair[0] for pair in pairs])):
        pred = read_predicate(pred, f"pred_fn_pairs[{position}][0]")
        branch = _branch(f"pred_fn_pairs[{position}][1]", pairs[position][1], events, position)
        cases.append((events.steer(pred, ("", branch.label)), branch))

    last = _branch("default", default, events, len(pairs))
    undecided: list[tuple[Tensor, Branch]] = []  # Each with whether it or an earlier one is true.
    for pred, branch in cases:
        if pred is True:
            last = branch
            break
        if pred is not False:
            undecided.append((undecided[-1][0] | pred if undecided else pred, branch))
    return _run_chosen(_bisect(undecided, last, name), [pred for pred, _ in pairs])


@plain_python
def smart_switch(
    index: Any, branches: Iterable[Callable[[], Result]], name: str | None = None
) -> Result:
    """Return `branches[index]()`.

    >>> ku.smart_switch(1, [lambda: "low", lambda: "high"])
    'high'

    An index out of range fails as `error_if` does.

    Args:
        index: An int, or a one-element integer array, tensor or variable.
        branches: Functions of no arguments.
        name: A name for the conditional in the graph.

    Returns:
        What the chosen function returns.
    """
    functions = as_list(branches, "branches", may_be_empty=False)
    events = visit("cond")
    options = [_branch(f"branches[{i}]", each, events, i) for i, each in enumerate(functions)]
    selector, index = index, events.steer(read_selector(index, "index"), [x.label for x in options])
    if isinstance(index, int):
        if not 0 <= index < len(options):
            raise ValueError(out_of_range(f"`index` is {index}, which is", len(options)))
        return _run_chosen(options[index], [selector])
    if not keras.backend.standardize_dtype(index.dtype).endswith(("32", "64")):
        index = backend_for(index).ops.cast(index, "int32")
    failed = has_failed(
        (index < 0) | (index >= len(options)), out_of_range("`index` is", len(options))
    )
    (index,) = spoiled([index], failed)  # So that no branch runs before the check has.
    cases = [(index <= position, branch) for position, branch in enumerate(options[:-1])]
    return map_flat(lambda leaves: spoiled(leaves, failed), _bisect(cases, options[-1], name).run())


@plain_python
def in_train_phase(x: Any, alt: Any, training: Any = None) -> Any:
    """Return `x` in training and `alt` otherwise.

    >>> ku.in_train_phase(lambda: "noisy", "clean", training=True)
    'noisy'

    Args:
        x: A value, or a function of no arguments that is called only in training.
        alt: A value, or a function of no arguments that is called only in inference.
        training: The `training` argument of `call`: a bool, None (inference) or a tensor.

    Returns:
        The chosen value.
    """
    events = visit("cond")
    true = Branch("`x`", x if callable(x) else lambda: x, events, True)
    false = Branch("`alt`", alt if callable(alt) else lambda: alt, events, False)
    return _cond(training, "training", true, false, None)


def _cond(pred: Any, pred_name: str, true: Branch, false: Branch, name: str | None) -> Any:
    truth = true.visit.steer(read_predicate(pred, pred_name), (false.label, true.label))
    if isinstance(truth, bool):
        return _run_chosen(true if truth else false, [pred])
    return run_time_cond(truth, true, false, name)


def _run_chosen(branch: Branch, selectors: list[Any]) -> Any:
    """Run a branch. If a tensor chose it, give what the same call gives when that is traced."""
    result = branch.run()
    if not any(map(ops.is_tensor, selectors)):
        return result
    return with_every_gradient(with_variables_read(result))


def _bisect(cases: list[tuple[Tensor, Branch]], last: Branch, name: str | None) -> Branch:
    """Make one branch that runs the first case whose predicate holds, or else `last`.

    Each predicate implies all that follow. So they make a balanced tree of two-way conditionals,
    which stays shallow, and which every exporter understands.
    """
    if not cases:
        return last
    middle = len(cases) // 2
    pred, branch = cases[middle]
    low, high = _bisect(cases[:middle], branch, name), _bisect(cases[middle + 1 :], last, name)
    return Branch(low.label, lambda: run_time_cond(pred, low, high, name))


def _branch(name: str, function: Any, events: Visit, choice: int) -> Branch:
    if not callable(function):
        raise TypeError(
            f"`{name}` must be a function of no arguments. Received: {summarize(function)}. Write "
            "`lambda: value`, so that only the chosen branch is computed."
        )
    return Branch(f"`{name}`", function, events, choice)
