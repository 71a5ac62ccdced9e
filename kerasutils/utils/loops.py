"""Loops that are plain Python when values are at hand, and the framework's own when traced."""

from collections.abc import Callable
from typing import Any, TypeVar

from kerasutils._control.loop import run_scan, run_while
from kerasutils._control.state import read_tensor
from kerasutils._core.arguments import as_axis, as_int, path_text, summarize
from kerasutils._core.sizes import read_size, sizes_of
from kerasutils._core.structures import Layout, by_path
from kerasutils.backends import backend
from kerasutils.backends.marks import plain_python
from kerasutils.backends.types import Size, Tensor

__all__ = ["smart_scan", "smart_while"]

State = TypeVar("State")


@plain_python
def smart_while(
    cond_fn: Callable[[State], Any],
    body_fn: Callable[[State], State],
    init: State,
    max_steps: int | None = None,
    name: str | None = None,
) -> State:
    """Replace the state by `body_fn(state)` for as long as `cond_fn(state)` is true.

    >>> x, steps = ku.smart_while(
    ...     lambda state: state[0] > 1, lambda state: (state[0] / 2, state[1] + 1), (40.0, 0)
    ... )
    >>> float(x), int(steps)
    (0.625, 6)

    `assign`, random draws and masks behave as in a plain `while`. A compiled loop has a gradient
    only with `max_steps`, and its training then stores that many copies of the state. As in a
    branch, a traced body must not call `add_loss`; `layers.Repeat` counts such losses.

    Args:
        cond_fn: A function from the state to a predicate, as for `smart_cond`.
        body_fn: A function from the state to the next one, of the same structure, shapes and
            dtypes.
        init: The first state: tensors, arrays or Python numbers, in any nesting.
        max_steps: The loop stops after this many steps at the latest.
        name: A name for the loop in the graph.

    Returns:
        The last state, as tensors.
    """
    _check_function(cond_fn, "cond_fn", "the state")
    _check_function(body_fn, "body_fn", "the state")
    most = None if max_steps is None else read_size(max_steps, "max_steps")
    with backend.runtime.name_scope(name):
        return run_while(cond_fn, body_fn, init, most)


@plain_python
def smart_scan(
    body_fn: Callable[[State, Any], tuple[State, Any]],
    init: State,
    xs: Any = None,
    length: int | None = None,
    *,
    axis: int = 0,
    reverse: bool = False,
    name: str | None = None,
) -> tuple[State, Any]:
    """Carry a state along one axis of `xs`, and stack what each step gives.

    >>> total, sums = ku.smart_scan(lambda total, x: (total + x,) * 2, 0.0, np.array([1.0, 2, 3]))
    >>> float(total), ku.constant_value(sums).tolist()
    (6.0, [1.0, 3.0, 6.0])

    The length may be unknown until run time, or zero. Effects are as for `smart_while`.

    Args:
        body_fn: A function `(state, x) -> (state, y)`. `x` is laid out like `xs`, without `axis`.
            `y` is any nesting of tensors, or None.
        init: The first state: tensors, arrays or Python numbers, in any nesting.
        xs: Tensors in any nesting, all of one length on `axis`. With None, `x` is None.
        length: The number of steps, if there is no `xs`: an int, or a size from `shape_list`.
        axis: The axis of `xs` to run along, and the one on which the outputs are stacked.
        reverse: Whether to start at the end. Each output still lands at the place of its input.
        name: A name for the loop in the graph.

    Returns:
        The last state, and the stacked outputs, laid out like `y`.
    """
    _check_function(body_fn, "body_fn", "the state and one slice of `xs`")
    axis, layout, leaves = as_int(axis, "axis"), Layout(xs), by_path(xs)
    inputs = {}
    for path, leaf in leaves.items():
        x = read_tensor(leaf, label := f"xs{path_text(path)}")
        inputs[label] = _moved(x, as_axis(axis, len(sizes_of(x)), "axis"), 0)
    is_length_given, length = length is not None, _common_length(inputs, length)
    with backend.runtime.name_scope(name):
        flat = list(inputs.values())
        if len(flat) + is_length_given > 1:  # Lengths that differ at run time must fail then.
            flat = [
                x
                if backend.sizes.is_fixed(length) and x.shape[0] == length
                else backend.sizes.split_axis(x, 0, [length])
                for x in flat
            ]
        state, output, stacks = run_scan(
            lambda state, slices: body_fn(state, layout.pack(slices)),
            init,
            [backend.sizes.flip(x) if reverse else x for x in flat],
            length,
        )
        stacks = [backend.sizes.flip(y) if reverse else y for y in stacks]
        return state, output.layout.pack([_on_axis(y, axis) for y in stacks])


def _check_function(function: Any, name: str, arguments: str) -> None:
    if not callable(function):
        raise TypeError(
            f"`{name}` must be a function of {arguments}. Received: {summarize(function)}."
        )


def _common_length(inputs: dict[str, Tensor], length: Any) -> Size:
    lengths = {f"`{label}`": sizes_of(x)[0] for label, x in inputs.items()}
    if length is not None:
        lengths["`length`"] = read_size(length, "length")
    if not lengths:
        raise ValueError("`smart_scan` needs `xs` or `length`, to know how many steps to take.")
    fixed = {label: size for label, size in lengths.items() if backend.sizes.is_fixed(size)}
    if len(set(fixed.values())) > 1:
        found = ", ".join(f"{size} for {label}" for label, size in fixed.items())
        raise ValueError(f"There must be one number of steps, but it is {found}. Check `axis`.")
    return next(iter((fixed or lengths).values()))


def _moved(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(target, source)
    return x if source == target else backend.sizes.transpose(x, order)


def _on_axis(stack: Tensor, axis: int) -> Tensor:
    rank = len(stack.shape)
    if not -rank <= axis < rank:
        raise ValueError(
            f"The outputs are stacked on axis {axis}, but one of them has only {rank - 1} axes. "
            "Give it more with `keras.ops.expand_dims`, or scan with `axis=0`."
        )
    return _moved(stack, 0, axis % rank)
