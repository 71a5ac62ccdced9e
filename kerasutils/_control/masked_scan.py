"""A scan whose rows stand still at the steps that a mask hides, as those of an RNN do."""

from collections.abc import Callable
from typing import Any

from keras import ops

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._control.loop import hidden, run_scan
from kerasutils._control.state import may_be_equal, read_tensor
from kerasutils._core.arguments import as_dtype, dtype_of, path_text, summarize
from kerasutils._core.masks import keep_mask, with_trailing_axes
from kerasutils._core.structures import Layout, by_path
from kerasutils._trace import recording
from kerasutils._trace.effect import Loss, Mask, only_shapes_matter
from kerasutils._trace.listening import NO_VISIT
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, floats, zero_slice
from kerasutils.backends.trace import current_target, tracing
from kerasutils.backends.types import Size, Tensor

Body = Callable[[Any, Flat], Any]  # From the state and the slices, to the next state and `y`.


def read_step_mask(mask: Any) -> Tensor:
    mask = read_tensor(mask, "mask")
    if len(mask.shape) != 2:
        raise ValueError(
            f"`mask` must have the shape (batch, length). Received: {summarize(mask)}."
        )
    return as_dtype(mask, "bool")


def masked_scan(body: Body, init: Any, xs: Flat, length: Size, checkpoints: int | None) -> tuple:
    """Like `run_scan`, where the last of `xs` tells which rows are real at each step."""
    mask, spares = xs[-1], None
    if backend.loops.records_gradients() and not (
        current_target().is_export or only_shapes_matter()
    ):
        spares = [_spare(x, mask) if _has_rows(x, mask.shape[1], axis=1) else None for x in xs]

    def step(state: Any, slices: Flat) -> Any:
        is_real = slices[-1]
        before = {path: _own(x) for path, x in by_path(state).items() if ops.is_tensor(x)}
        if spares is not None and (backend.control.is_traced(is_real) or not ops.all(is_real)):
            state, slices = _without_padding(body, state, slices, spares)
        return _held(body(state, slices), before, is_real)

    state, output, stacks = run_scan(step, init, xs, length, checkpoints=checkpoints)
    return state, output, _repeating_at_masked_steps(stacks, mask, length)


def _without_padding(body: Body, state: Any, slices: Flat, spares: Flat) -> tuple[Any, Flat]:
    """Give each masked row the inputs of a real one, if the body's results stay the same.

    A masked row's results are thrown away, so their gradient is zero. But zero times the infinite
    slope that padding may have, as in `log(0)`, is NaN, and that reaches the weights too.

    A body that mixes rows, or sums them into a scalar, does see the padding. Only running it both
    ways tells, and such a body keeps its own inputs.
    """
    layout, is_real = Layout(state), slices[-1]
    own = [*by_path(state).values(), *slices]
    others = [x if _has_rows(x, is_real.shape[0]) else None for x in own[: -len(slices)]] + spares
    # A number for each row is often a weight or a mask, which a sum over the rows needs as it is.
    are_numbers = [False] * len(layout.paths) + [x is not None and not len(x.shape) for x in spares]

    def inputs(*keeps: Tensor) -> tuple[Any, Flat]:
        """`keeps` has the rows to leave as they are: first of all else, then of those numbers."""
        values = [
            _own(x) if other is None else _filled(x, keeps[i], _first_real(x, is_real, other))
            for x, other, i in zip(own, others, are_numbers, strict=True)
        ]
        return layout.pack(values), values[len(layout.paths) :]

    def results(*keeps: Tensor) -> dict[Any, Tensor]:
        restore_generator = backend.runtime.random_state()  # Each run must draw the same numbers.
        with tracing(listeners=()):
            outcome = recording.record(lambda: body(*inputs(*keeps)), carried={})
        restore_generator()
        return by_path(outcome.result) | outcome.effects

    # Hidden, so that a compiler treats all runs alike, and they round alike.
    (every,) = hidden([ops.ones_like(is_real)])
    plain = results(every, every)
    if any(isinstance(key, Loss) for key in plain):  # A regularizer sums over every row's state.
        others[: len(layout.paths)] = [None] * len(layout.paths)
    differs = still_differs = _differ(plain, results(is_real, is_real), is_real)
    if any(are_numbers):
        still_differs = differs & _differ(plain, results(is_real, every), is_real)
    return inputs(is_real | still_differs, is_real | differs)


def _differ(plain: dict[Any, Tensor], filled: dict[Any, Tensor], is_real: Tensor) -> Tensor:
    """Whether two runs give other results for real rows, or else have no gradient to mend."""
    if plain.keys() != filled.keys():
        return ops.convert_to_tensor(True)
    differs = ops.logical_not(backend.loops.is_differentiated(floats(filled.values())))
    for key, x in plain.items():
        y = filled[key]  # NaN, which differs from itself, counts as the same.
        is_wrong = ops.not_equal(x, y) & (ops.equal(x, x) | ops.equal(y, y))
        has_rows = len(x.shape) and may_be_equal(is_real.shape, x.shape[:1])
        if isinstance(key, tuple | Mask) and has_rows:
            is_wrong &= with_trailing_axes(is_real, len(x.shape))
        differs |= ops.any(is_wrong)
    return differs


def _own(x: Any) -> Any:
    """On torch, a body may change its inputs in place."""
    return keep_mask(backend.runtime.own_copy(x), x) if ops.is_tensor(x) else x


def _has_rows(x: Any, count: int | None, axis: int = 0) -> bool:
    """Whether `x` holds numbers for each row, as far as its shape tells."""
    has_axis = ops.is_tensor(x) and len(x.shape) > axis and dtype_of(x) != "bool"
    return has_axis and x.shape[axis] in (count, None)


def _spare(xs: Tensor, mask: Tensor) -> Tensor:
    """Give a real slice, for the steps at which no row is real. If there is none, any must do."""
    has_real, half = ops.any(mask, 1), backend.ops.cast(ops.convert_to_tensor(0.5), dtype_of(xs))
    is_real = _first_real(ops.cast(mask, "int32"), has_real, ops.zeros((), "int32")) > 0
    return _first_real(_first_real(xs, has_real, half), is_real, half)


def _first_real(x: Tensor, is_real: Tensor, otherwise: Tensor) -> Tensor:
    is_first = with_trailing_axes(
        is_real & (ops.cumsum(ops.cast(is_real, "int32")) < 2), len(x.shape)
    )
    first = backend.ops.reduce(backend.ops.where(is_first, x, 0), (0,), "sum")
    return ops.stop_gradient(backend.ops.select(ops.any(is_real), first, otherwise))


def _filled(x: Tensor, keeps: Tensor, filler: Tensor) -> Tensor:
    return keep_mask(backend.ops.select(with_trailing_axes(keeps, len(x.shape)), x, filler), x)


def _held(result: Any, before: dict[tuple, Tensor], is_real: Tensor) -> Any:
    """Put the old state back in the masked rows. `run_scan` refuses a result of the wrong form."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        return result
    after = by_path(result[0])
    for path, old in before.items():
        new: Any = after.get(path)
        if ops.is_tensor(new) and new.dtype == old.dtype and may_be_equal(old.shape, new.shape):
            after[path] = _where_real(is_real, new, old, f"state{path_text(path)}")
    return Layout(result[0]).pack(list(after.values())), result[1]


def _where_real(is_real: Tensor, new: Tensor, old: Tensor, name: str) -> Tensor:
    if not len(new.shape):
        return new
    if not may_be_equal(is_real.shape, new.shape[:1]):
        raise ValueError(
            f"With `mask`, `{name}` must have the batch as its first axis, or be a scalar. It is "
            f"{summarize(new)}, and `mask` has {is_real.shape[0]} rows."
        )
    return _filled(new, is_real, old)


def _repeating_at_masked_steps(stacks: Flat, is_real: Tensor, length: Size) -> Flat:
    def step(last: Flat, slices: Flat) -> Any:
        last = [_where_real(slices[0], *pair, "y") for pair in zip(slices[1:], last, strict=True)]
        return last, last

    if not stacks:
        return stacks
    filled = run_scan(step, list(map(zero_slice, stacks)), [is_real, *stacks], length, NO_VISIT)[2]
    for new, old in zip(filled, stacks, strict=True):
        if (own := get_mask(old)) is not None and len(own.shape) > 1:
            set_mask(new, own & with_trailing_axes(is_real, len(own.shape)))
        elif len(new.shape) > 1:
            set_mask(new, is_real)
    return filled
