"""The two loops that all the public ones are made of.

With values at hand, each is a plain Python loop. While tracing, the body is traced once to learn
what it writes, and again as the framework's loop, with those effects among what it carries.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from kerasutils._compat.keras_internals import get_mask, in_shape_inference, set_mask
from kerasutils._control import checkpointing
from kerasutils._control.cond import Branch, read_predicate, run_time_cond, with_every_gradient
from kerasutils._control.state import PureStep, StateSpec, read_tensor
from kerasutils._core.arguments import as_int, summarize
from kerasutils._core.masks import all_true, keep_mask
from kerasutils._trace import recording
from kerasutils._trace.checks import check, unless_failed
from kerasutils._trace.effect import abstract_evaluation, only_shapes_matter
from kerasutils._trace.listening import Visit, visit
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, NeedsLoops, stack_for, zero_slice
from kerasutils.backends.trace import current_target, current_trace
from kerasutils.backends.types import Size, Tensor

_STATE_RULE = (
    "A loop's state must keep its structure, shapes and dtypes from `init` on. Give `init` its "
    "final form, such as a buffer of zeros to write into, or cast in `body_fn`."
)
_OUTPUT_RULE = "Every step must give outputs of one structure, shape and dtype."
_TOO_LONG_TO_UNROLL = (
    "A loop took more than `max_steps` steps, and here it is unrolled for only that many. Raise "
    "`max_steps`."
)


def read_checkpoints(checkpoints: Any) -> int | None:
    return None if checkpoints is None else as_int(checkpoints, "checkpoints", minimum=1)


def uses_checkpoints(checkpoints: int | None) -> bool:
    """Whether a loop on values at hand must now be one that can run its steps again."""
    if checkpoints is None or backend.loops.is_tracing() or in_shape_inference():
        return False
    # A listener wants each step's own values.
    return backend.loops.records_gradients() and not current_trace().listeners


def run_while(
    cond_fn: Callable[[Any], Any],
    body_fn: Callable[[Any], Any],
    init: Any,
    max_steps: Size | None,
    label: str = "`body_fn`",
    events: Visit | None = None,
    max_unrolled: int | None = None,
    checkpoints: int | None = None,
) -> Any:
    """Do the work of `smart_while`. `label` is what listeners call the body.

    Where a loop with no `max_steps` must be unrolled, it fails after `max_unrolled` steps.
    """
    spec = StateSpec(init, "state", _STATE_RULE)
    events, is_traced = events or visit("loop"), False

    def goes_on(state: Flat) -> bool | Tensor:
        with events.part(""):
            return read_predicate(spec.call(cond_fn, state), "cond_fn(state)")

    def advance(state: Flat) -> Flat:
        with events.part(label, is_traced):
            return spec.matched(spec.call(body_fn, state), adapt=True)

    def step(index: int, state: Flat) -> Flat:
        state = advance(state)
        spec.settle()
        return [*state, index + 1 != max_steps and goes_on(state)]

    def is_symbolic(go: bool | Tensor) -> bool:
        return not isinstance(go, bool) and backend.control.is_traced(go)

    if only_shapes_matter():
        goes_on(first := hidden(spec.tensors))
        last = recording.apply(recording.record(lambda: advance(_own_copies(first))))
        spec.settle()
        return spec.layout.pack(_following_from(last, [goes_on(last), max_steps, *first]))
    state, steps, go, is_tracing = _own_copies(spec.tensors), 0, False, False
    if type(max_steps) is not int or max_steps:
        go = events.steer(goes_on(state), ("", label))
        is_tracing = _must_trace(checkpoints) or not isinstance(max_steps, int | None)
    with _python_steps(step, checkpoints, lambda _, state: advance(state), []) as run:
        while not (is_tracing or is_symbolic(go)) and go:
            *state, go = run(steps, state)
            steps += 1
    if not (is_tracing or is_symbolic(go)):
        events.chose(steps)
        return with_every_gradient(spec.layout.pack(state))
    is_traced, left = True, None if max_steps is None else max_steps - steps
    if not backend.loops.has_loops():
        return spec.layout.pack(_unrolled_while(state, go, goes_on, advance, left, max_unrolled))
    limit = None if left is None else ops.cast(backend.ops.to_scalar(left), "int32")
    test_has_effects = False

    def traced_body(state: Flat, slices: Flat) -> Flat:
        nonlocal test_has_effects
        state, is_allowed = advance(state), limit is None or slices[0] + 1 < limit

        def test() -> Tensor:
            return ops.convert_to_tensor(goes_on(state), "bool")

        if test_has_effects and limit is not None:  # Python does not test after its last step.
            stop = Branch("`max_steps`", lambda: is_allowed)
            go = run_time_cond(is_allowed, Branch("`cond_fn`", test), stop, None)
        else:
            outcome = recording.record(test, carried={})
            test_has_effects, go = bool(outcome.effects), recording.apply(outcome)
        return [*state, go if limit is None else go & is_allowed]

    go = unless_failed(ops.convert_to_tensor(go, "bool"))
    pure = PureStep(spec, state, traced_body, body_fn)
    last = _traced_while(pure, go if limit is None else go & (limit > 0), left, checkpoints)
    return spec.layout.pack(last)


def _must_trace(checkpoints: int | None) -> bool:
    return backend.loops.is_tracing() or (
        uses_checkpoints(checkpoints) and backend.loops.has_loops()
    )


def _python_steps(step: Callable, checkpoints: int | None, body: Callable, columns: list) -> Any:
    """Make a context for a plain loop, which gives the function to call in place of `step`."""
    if checkpoints is None or not uses_checkpoints(checkpoints) or backend.loops.has_loops():
        return contextlib.nullcontext(step)
    from kerasutils._control._torch.checkpoints import checkpointed_steps

    return checkpointed_steps(step, checkpoints, body, list(itertools.chain(*columns)))


def _own_copies(tensors: Flat) -> Flat:
    """On torch, `total += x` in a body would change the caller's tensor, or an earlier output."""
    copies = list(map(backend.runtime.own_copy, tensors))
    return [x if x is old else keep_mask(x, old) for x, old in zip(copies, tensors, strict=True)]


def _traced_while(pure: PureStep, go: Tensor, limit: Size | None, checkpoints: int | None) -> Flat:
    """`pure` takes the number of its step after the carry, and gives there whether to go on."""

    def step(values: Flat) -> Flat:
        _, steps, *carry = values
        *carry, go = pure.step([*carry, steps])
        for has_ended in pure.endings(carry):
            go = ops.logical_and(go, ops.logical_not(has_ended))
        return [go, steps + 1, *carry]

    carry = [go, zero := ops.zeros((), "int32"), *pure.plan([zero])]
    if (program := backend.loops.stage(step, carry, None, checkpoints)) is None:
        return pure.finish(backend.loops.repeat(step, carry, limit)[2:])
    return pure.finish(checkpointing.run_while(program, carry, limit, checkpoints)[2:])


def _unrolled_while(
    state: Flat,
    go: bool | Tensor,
    goes_on: Callable[[Flat], bool | Tensor],
    advance: Callable[[Flat], Flat],
    max_steps: Size | None,
    max_unrolled: int | None,
) -> Flat:
    """Write the loop as a row of conditionals, where the framework has no loop to give."""
    values, count = [ops.convert_to_tensor(go, "bool"), *state], max_steps
    is_open = max_steps is None and backend.loops.may_be_true(values[0]) is not None
    if max_steps is None and not (is_open or current_target().is_export):  # A file serves any size.
        count = max_unrolled
    if not (is_open or type(count) is int):
        raise NeedsLoops(
            "Here `smart_while` must be unrolled, as under `torch.jit.trace`, so it needs an int "
            "as `max_steps`. `kerasutils.export_model` needs none."
        )
    for index in itertools.count() if count is None else range(count):
        if backend.loops.may_be_true(values[0]) is False:
            return values[1:]

        def step(values: Flat = values, is_last: bool = index + 1 == max_steps) -> Flat:
            state = advance(values[1:])
            return [ops.convert_to_tensor(not is_last and goes_on(state), "bool"), *state]

        stay = Branch("`init`", lambda values=values: values)  # type: ignore[misc]
        values = run_time_cond(values[0], Branch("`body_fn`", step), stay, None)
    return check(values[1:], values[0], _TOO_LONG_TO_UNROLL) if max_steps is None else values[1:]


def run_scan(
    body_fn: Callable[[Any, Flat], Any],
    init: Any,
    xs: Flat,
    length: Size,
    events: Visit | None = None,
    checkpoints: int | None = None,
) -> tuple[Any, StateSpec, Flat]:
    """Scan along axis 0 of `xs`. Give the last state, the form of one output, and the stacks.

    An output with a mask gives a stack with the stack of those masks.
    """
    spec, outputs = StateSpec(init, "state", _STATE_RULE), list[StateSpec]()
    count, events, is_fixed = len(spec.tensors), events or visit("loop"), type(length) is int
    is_plain = is_fixed and not (_must_trace(checkpoints) and backend.loops.has_loops())
    has_mask: list[bool] = []

    def body(state: Flat, slices: Flat) -> Flat:
        with events.part("", is_traced=not is_plain):
            result = spec.call(lambda state: body_fn(state, slices), state)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"`body_fn` must return a pair, `(state, y)`. Received: {summarize(result)}. Write "
                "`return state, None` if there is nothing to stack."
            )
        state = spec.matched(result[0], adapt=True)
        if is_plain and outputs:
            return state + outputs[0].matched(result[1])
        outputs[:] = [StateSpec(result[1], "y", _OUTPUT_RULE)]
        return state + outputs[0].tensors

    def traced_body(state: Flat, slices: Flat) -> Flat:
        results = body(state, slices)
        masks = list(map(get_mask, results[count:]))
        has_mask[:] = [mask is not None for mask in masks]
        return results + [ops.cast(mask, "bool") for mask in masks if mask is not None]

    if only_shapes_matter() or (is_fixed and not length):
        slices = hidden([x[0] if is_fixed and length else zero_slice(x) for x in xs])
        first = hidden(_own_copies(spec.tensors))
        with abstract_evaluation():
            outcome = recording.record(lambda: traced_body(first, slices), carried={})
        recording.initialize_variables()
        spec.settle()
        # With no step to take, the body ran only to show the shapes of its outputs.
        results = [*spec.tensors, *(stack_for(y, length) for y in outcome.result[count:])]
        if only_shapes_matter():
            last = recording.apply(outcome)
            results = _following_from(last[:count] + results[count:], [length, *last, *first, *xs])
        state, stacks = results[:count], _with_masks(results[count:], has_mask)
    elif is_plain:
        state, rows = _own_copies(spec.tensors), []
        columns = [backend.ops.unstack(backend.runtime.own_copy(x)) for x in xs]

        def step(index: int, state: Flat) -> Flat:
            results = body(state, [column[index] for column in columns])
            spec.settle()
            return results

        with _python_steps(step, checkpoints, step, columns) as run:
            for index in range(length):
                results = run(index, state)
                state = results[:count]
                rows.append([(backend.runtime.own_copy(y), get_mask(y)) for y in results[count:]])
        stacks = list(map(_stacked, zip(*rows, strict=True)))
    else:
        pure = PureStep(spec, spec.tensors, traced_body, body_fn)
        results = _traced_scan(pure, xs, length, checkpoints)
        state, stacks = results[:count], _with_masks(results[count:], has_mask)
    if is_plain:
        events.chose(length)
    return spec.layout.pack(state), outputs[0], stacks


def _with_masks(stacks: Flat, has_mask: list[bool]) -> Flat:
    """Attach the stacks of masks, which come last, to the outputs that have one."""
    masks = iter(stacks[len(has_mask) :])
    for stack, is_masked in zip(stacks, has_mask, strict=False):
        set_mask(stack, next(masks) if is_masked else None)
    return stacks[: len(has_mask)]


def _stacked(steps: Sequence[tuple[Tensor, Tensor | None]]) -> Tensor:
    stack, masks = backend.ops.stack([y for y, _ in steps]), [mask for _, mask in steps]
    if known := [mask for mask in masks if mask is not None]:
        whole = all_true(backend.ops.shape(known[0]))
        set_mask(stack, ops.stack([whole if m is None else ops.cast(m, "bool") for m in masks]))
    return stack


def _traced_scan(pure: PureStep, xs: Flat, length: Size, checkpoints: int | None) -> Flat:
    if not backend.loops.has_loops():
        raise NeedsLoops(
            "Here `smart_scan` must be unrolled, so its length must be fixed. "
            "`kerasutils.export_model` writes a real loop."
        )
    slices = list(map(zero_slice, xs))
    carry = pure.plan(slices)
    if (program := backend.loops.stage(pure.step, [*carry, *slices], length, checkpoints)) is None:
        return pure.finish(backend.loops.scan(pure.step, carry, xs, length, pure.outputs))
    return pure.finish(checkpointing.run_scan(program, carry, xs, length, checkpoints))


def hidden(tensors: Flat) -> Flat:
    """Keep constants from being folded. A counter at 0 would hide what later steps do."""
    if not backend.loops.is_tracing():
        return tensors
    return [x if (y := backend.control.hide(x)) is x else keep_mask(y, x) for x in tensors]


def interdependent(tensors: Flat) -> Flat:
    """Make results unknown, and show an enclosing route that each may follow from the others."""
    region, tensors = current_trace().region, hidden(tensors)
    if region is None or not region.routed_as or in_shape_inference() or not tensors:
        return tensors
    return list(map(keep_mask, backend.control.together(tensors), tensors))


def _following_from(results: Flat, causes: list[Any]) -> Flat:
    """Give what a single run of the body stands for: results that depend on all the `causes`."""
    tensors = [read_tensor(x, "length") for x in causes if x is not None]
    return interdependent([*results, *tensors])[: len(results)]
