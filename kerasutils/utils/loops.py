"""Loops that are plain Python when values are at hand, and the framework's own when traced."""

from collections.abc import Callable
from typing import Any, TypeVar

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._compat.upstream import plain_python
from kerasutils._control.loop import read_checkpoints, run_scan, run_while
from kerasutils._control.masked_scan import masked_scan, read_step_mask
from kerasutils._control.state import read_tensor
from kerasutils._core.arguments import as_axis, as_int, path_text, summarize
from kerasutils._core.masks import spread
from kerasutils._core.sizes import read_size, sizes_of
from kerasutils._core.structures import Layout, by_path
from kerasutils.backends import backend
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
    *,
    checkpoints: int | None = None,
) -> State:
    """Replace the state by `body_fn(state)` for as long as `cond_fn(state)` is true.

    >>> x, steps = ku.smart_while(
    ...     lambda state: state[0] > 1, lambda state: (state[0] / 2, state[1] + 1), (40.0, 0)
    ... )
    >>> float(x), int(steps)
    (0.625, 6)

    `assign`, `add_loss`, random draws, masks and `error_if` behave as in a plain `while`. The
    loop has a gradient however many steps it takes.

    Args:
        cond_fn: A function from the state to a predicate, as for `smart_cond`.
        body_fn: A function from the state to the next one, of the same structure, shapes and
            dtypes.
        init: The first state: tensors, arrays or Python numbers, in any nesting.
        max_steps: The loop stops after this many steps at the latest, with no error.
        name: A name for the loop in the graph.
        checkpoints: The most copies of the state that the gradient keeps. It runs the steps
            between them again. By default a compiled loop keeps up to 100, and fewer of a large
            state, while an eager one keeps every step.

    Returns:
        The last state, as tensors.
    """
    _check_function(cond_fn, "cond_fn", "the state")
    _check_function(body_fn, "body_fn", "the state")
    max_steps = None if max_steps is None else read_size(max_steps, "max_steps")
    with backend.runtime.name_scope(name):
        return run_while(
            cond_fn, body_fn, init, max_steps, checkpoints=read_checkpoints(checkpoints)
        )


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
    mask: Any = None,
    checkpoints: int | None = None,
) -> tuple[State, Any]:
    """Carry a state along one axis of `xs`, and stack what each step gives.

    >>> total, sums = ku.smart_scan(lambda total, x: (total + x,) * 2, 0.0, np.array([1.0, 2, 3]))
    >>> float(total), ku.constant_value(sums).tolist()
    (6.0, [1.0, 3.0, 6.0])

    The length may be unknown until run time, or zero. Effects are as for `smart_while`. Each
    slice has its part of the Keras mask of `xs`, and the outputs' masks are stacked with them.

    Args:
        body_fn: A function `(state, x) -> (state, y)`. `x` is laid out like `xs`, without `axis`.
            `y` is any nesting of tensors, or None.
        init: The first state: tensors, arrays or Python numbers, in any nesting.
        xs: Tensors in any nesting, all of one length on `axis`. With None, `x` is None.
        length: The number of steps, if there is no `xs`: an int, or a size from `shape_list`.
        axis: The axis of `xs` to run along, and the one on which the outputs are stacked.
        reverse: Whether to start at the end. Each output still lands at the place of its input.
        name: A name for the loop in the graph.
        mask: Bools of shape `(batch, length)`, whatever `axis` is. As in an RNN, a row keeps its
            state at a step where this is false, and repeats its last output, or gives zeros if it
            has had none. States and outputs have the batch as their first axis, or are scalars,
            which no mask holds back.
        checkpoints: As for `smart_while`. By default the gradient keeps every step.

    Returns:
        The last state, and the stacked outputs, laid out like `y`.
    """
    _check_function(body_fn, "body_fn", "the state and one slice of `xs`")
    checkpoints = read_checkpoints(checkpoints)
    axis, layout, leaves = as_int(axis, "axis"), Layout(xs), by_path(xs)
    inputs: dict[str, Tensor] = {}
    shared_masks: dict[str, Tensor] = {}  # Those that end before `axis`, and hold for every step.
    labels = [f"xs{path_text(path)}" for path in leaves]
    for label, leaf in zip(labels, leaves.values(), strict=True):
        x = read_tensor(leaf, label)
        source = as_axis(axis, len(sizes_of(x)), "axis")
        inputs[label] = _moved(x, source, 0)
        if (own := get_mask(leaf)) is not None and len(own.shape) > source:
            inputs[f"the mask of {label}"] = _moved(own, source, 0)
        elif own is not None:
            shared_masks[f"the mask of {label}"] = own
    if mask is not None:
        inputs["mask"] = _moved(read_step_mask(mask), 1, 0)
    is_length_given, length = length is not None, _common_length(inputs, length)

    def step(state: Any, slices: list[Tensor]) -> Any:
        if shared_masks or len(inputs) > len(labels):
            named = shared_masks | dict(zip(inputs, slices, strict=True))
            slices = [named[label] for label in labels]
            for label, x in zip(labels, slices, strict=True):
                set_mask(x, named.get(f"the mask of {label}"))
        return body_fn(state, layout.pack(slices))

    with backend.runtime.name_scope(name):
        flat = list(inputs.values())
        if len(labels) + is_length_given + (mask is not None) > 1:
            flat = [_of_length(x, length) for x in flat]
        flat = [backend.ops.flip(x) if reverse else x for x in flat]
        scan: Callable = run_scan if mask is None else masked_scan
        state, output, stacks = scan(step, init, flat, length, checkpoints=checkpoints)
        return state, output.layout.pack([_in_place(y, axis, reverse) for y in stacks])


def _of_length(x: Tensor, length: Size) -> Tensor:
    """Lengths that differ at run time must fail then."""
    is_sure = backend.ops.is_fixed(length) and x.shape[0] == length
    return x if is_sure else backend.ops.split_axis(x, 0, [length])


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
    fixed = {label: size for label, size in lengths.items() if backend.ops.is_fixed(size)}
    if len(set(fixed.values())) > 1:
        found = ", ".join(f"{size} for {label}" for label, size in fixed.items())
        raise ValueError(f"There must be one number of steps, but it is {found}. Check `axis`.")
    return next(iter((fixed or lengths).values()))


def _moved(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(target, source)
    return x if source == target else backend.ops.transpose(x, order)


def _in_place(stack: Tensor, axis: int, reverse: bool) -> Tensor:
    """Put the steps of a stack, and of its mask, on `axis` and in the order of the inputs."""
    rank = len(stack.shape)
    if not -rank <= axis < rank:
        raise ValueError(
            f"The outputs are stacked on axis {axis}, but one of them has only {rank - 1} axes. "
            "Give it more with `keras.ops.expand_dims`, or scan with `axis=0`."
        )

    def placed(x: Tensor) -> Tensor:
        return _moved(backend.ops.flip(x) if reverse else x, 0, axis % rank)

    y = placed(stack)
    if (mask := get_mask(stack)) is not None:
        set_mask(y, placed(spread(mask, sizes_of(stack)[: axis % rank + 1])))
    return y
