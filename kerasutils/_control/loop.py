"""The two loops that all the public ones are made of.

With values at hand, each is a plain Python loop. While tracing, the body is traced once to learn
what it writes, and again as the framework's loop, with those effects among what it carries.
"""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from kerasutils._compat.keras_internals import get_mask, in_shape_inference, set_mask
from kerasutils._control import replay
from kerasutils._control.cond import Branch, read_predicate, run_time_cond, with_every_gradient
from kerasutils._control.state import PureStep, StateSpec
from kerasutils._core.arguments import summarize
from kerasutils._core.masks import all_true, keep_mask
from kerasutils._trace import recording
from kerasutils._trace.checks import check
from kerasutils._trace.effect import only_shapes_matter, sketching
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


def run_while(
    cond_fn: Callable[[Any], Any],
    body_fn: Callable[[Any], Any],
    init: Any,
    max_steps: Size | None,
    label: str = "`body_fn`",
    events: Visit | None = None,
    room: int | None = None,
) -> Any:
    """Loop for at most `max_steps` steps. With no limit, a gradient may store `room` steps."""
    spec = StateSpec(init, "state", _STATE_RULE)
    events, is_traced = events or visit("loop"), False

    def goes_on(state: Flat) -> bool | Tensor:
        with events.part(""):
            return read_predicate(spec.call(cond_fn, state), "cond_fn(state)")

    def advance(state: Flat) -> Flat:
        with events.part(label, is_traced):
            return spec.matched(spec.call(body_fn, state), adapt=True)

    state, steps = spec.tensors, 0
    if only_shapes_matter():
        goes_on(state := _opaque(state))
        return spec.layout.pack(_once(goes_on, lambda: advance(_own_copies(state)), spec))
    state = _own_copies(state)
    is_tracing = backend.loops.is_tracing() or not isinstance(max_steps, int | None)
    while not (type(max_steps) is int and steps >= max_steps):
        go = goes_on(state)
        if is_tracing or (not isinstance(go, bool) and backend.control.is_traced(go)):
            is_traced, left = True, None if max_steps is None else max_steps - steps
            return spec.layout.pack(
                _traced_while(spec, state, go, goes_on, advance, left, room, body_fn)
            )
        if not go:
            break
        state, steps = advance(state), steps + 1
        spec.adopt_dtypes()
        spec.is_at_start = False
    events.chose(steps)
    return with_every_gradient(spec.layout.pack(state))


def _own_copies(tensors: Flat) -> Flat:
    """On torch, `total += x` in a body would change the caller's tensor, or an earlier output."""
    copies = list(map(backend.runtime.own_copy, tensors))
    return [x if x is old else keep_mask(x, old) for x, old in zip(copies, tensors, strict=True)]


def _once(
    goes_on: Callable[[Flat], bool | Tensor], step: Callable[[], Flat], spec: StateSpec
) -> Flat:
    """Run a body once, as if in a loop, where only shapes and effects matter."""
    results = recording.apply(recording.record(step))
    spec.adopt_dtypes()
    spec.is_at_start = False
    return entangled([*results, ops.convert_to_tensor(goes_on(results))])[:-1]


def _traced_while(
    spec: StateSpec,
    state: Flat,
    go: bool | Tensor,
    goes_on: Callable[[Flat], bool | Tensor],
    advance: Callable[[Flat], Flat],
    max_steps: Size | None,
    room: int | None,
    body_fn: Any,
) -> Flat:
    if not backend.loops.has_loops():
        return _unrolled_while(state, go, goes_on, advance, max_steps, room)
    limit = None if max_steps is None else ops.cast(backend.ops.to_scalar(max_steps), "int32")
    cond_writes = False

    def body(state: Flat, slices: Flat) -> Flat:
        nonlocal cond_writes
        (steps,), state = slices, advance(state)
        is_allowed = limit is None or steps + 1 < limit

        def test() -> Tensor:
            return ops.convert_to_tensor(goes_on(state), "bool")

        if cond_writes and limit is not None:  # A plain loop does not test after its last step.
            stop = Branch("`max_steps`", lambda: is_allowed)
            go = run_time_cond(is_allowed, Branch("`cond_fn`", test), stop, None)
        else:
            outcome = recording.record(test, carried={})
            cond_writes, go = bool(outcome.effects), recording.apply(outcome)
        return [*state, go if limit is None else ops.logical_and(go, is_allowed)]

    def step(values: Flat) -> Flat:
        _, steps, *carry = values
        *carry, go = pure.step([*carry, steps])
        for has_ended in pure.endings(carry):
            go = ops.logical_and(go, ops.logical_not(has_ended))
        return [go, steps + 1, *carry]

    pure, zero = PureStep(spec, state, body, body_fn), ops.zeros((), "int32")
    go = ops.convert_to_tensor(go, "bool")
    carry = [
        go if limit is None else ops.logical_and(go, zero < limit),
        zero,
        *pure.plan([zero]),
    ]
    if (program := backend.loops.stage(step, carry)) is None:
        return pure.finish(backend.loops.repeat(step, carry, max_steps)[2:])
    is_cut = type(max_steps) is int
    results = replay.replayed_while(program, carry, max_steps if is_cut else room, is_cut)
    return pure.finish(results[2:])


def _unrolled_while(
    state: Flat,
    go: bool | Tensor,
    goes_on: Callable[[Flat], bool | Tensor],
    advance: Callable[[Flat], Flat],
    max_steps: Size | None,
    room: int | None,
) -> Flat:
    """Write the loop as a row of conditionals, where the framework has no loop to give."""
    is_cut = max_steps is not None
    count = max_steps if is_cut or current_target().is_export else room  # A file serves any size.
    if type(count) is not int:
        raise NeedsLoops(
            "Here `smart_while` must be unrolled, as under `torch.jit.trace` or `vectorized_map` "
            "on torch, so it needs an int as `max_steps`. `kerasutils.export_model` needs none."
        )
    values = [ops.convert_to_tensor(go, "bool"), *state]
    for left in reversed(range(count)):

        def step(values: Flat = values, is_last: bool = is_cut and not left) -> Flat:
            state = advance(values[1:])
            return [ops.convert_to_tensor(not is_last and goes_on(state), "bool"), *state]

        stay = Branch("`init`", lambda values=values: values)  # type: ignore[misc]
        values = run_time_cond(values[0], Branch("`body_fn`", step), stay, None)
    return values[1:] if is_cut else check(values[1:], values[0], _TOO_LONG_TO_UNROLL)


def run_scan(
    body_fn: Callable[[Any, Flat], Any],
    init: Any,
    xs: Flat,
    length: Size,
    events: Visit | None = None,
) -> tuple[Any, StateSpec, Flat]:
    """Scan along axis 0 of `xs`. Give the last state, the form of one output, and the stacks.

    An output with a mask gives a stack with the stack of those masks.
    """
    spec, outputs = StateSpec(init, "state", _STATE_RULE), list[StateSpec]()
    count, events, is_fixed = len(spec.tensors), events or visit("loop"), type(length) is int
    is_plain = is_fixed and not (backend.loops.is_tracing() and backend.loops.has_loops())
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
        slices = [x[0] if is_fixed and length else zero_slice(x) for x in xs]
        first = _own_copies(spec.tensors)
        if only_shapes_matter():
            first, slices = _opaque(first), _opaque(slices)
        with sketching():
            outcome = recording.record(lambda: traced_body(first, slices), carried={})
        recording.initialize_variables()
        spec.adopt_dtypes()
        # With no step to take, the body ran only to show the shapes of its outputs.
        results = recording.apply(outcome) if only_shapes_matter() else outcome.result
        state = results[:count] if only_shapes_matter() else spec.tensors
        stacks = [stack_for(y, length) for y in results[count:]]
        tied = [*state, *stacks, *results[count:]]
        tied = entangled(tied) if only_shapes_matter() else tied
        state, stacks = tied[:count], _with_masks(tied[count : count + len(stacks)], has_mask)
    elif is_plain:
        state, rows = _own_copies(spec.tensors), []
        columns = [backend.ops.unstack(backend.runtime.own_copy(x)) for x in xs]
        for row in zip(*columns, strict=True) if xs else [()] * length:
            results = body(state, list(row))
            state = results[:count]
            spec.adopt_dtypes()
            spec.is_at_start = False
            rows.append(_own_copies(results[count:]))
        stacks = list(map(_stacked, zip(*rows, strict=True)))
    else:
        results = _traced_scan(PureStep(spec, spec.tensors, traced_body, body_fn), xs, length)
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


def _stacked(steps: Sequence[Tensor]) -> Tensor:
    stack, masks = backend.ops.stack(list(steps)), list(map(get_mask, steps))
    if known := [mask for mask in masks if mask is not None]:
        whole = all_true(backend.ops.of(known[0]))
        set_mask(stack, ops.stack([whole if m is None else ops.cast(m, "bool") for m in masks]))
    return stack


def _traced_scan(pure: PureStep, xs: Flat, length: Size) -> Flat:
    if not backend.loops.has_loops():
        raise NeedsLoops(
            "Here `smart_scan` must be unrolled, so its length must be fixed. "
            "`kerasutils.export_model` writes a real loop."
        )
    slices = list(map(zero_slice, xs))
    carry = pure.plan(slices)
    program = backend.loops.stage(pure.step, [*carry, *slices])
    if program is None or (program.suits_native_scan and type(length) is int):
        step = pure.step if program is None else lambda x: program(x, program.captures)
        results = backend.loops.scan(step, carry, xs, length, pure.outputs)
    else:
        results = replay.replayed_scan(program, carry, xs, length)
    return pure.finish(results)


def _opaque(tensors: Flat) -> Flat:
    """Keep constants from being folded. A counter at 0 would hide what later steps do."""
    if not backend.loops.is_tracing():
        return tensors
    return [x if (y := backend.control.hide(x)) is x else keep_mask(y, x) for x in tensors]


def entangled(tensors: Flat) -> Flat:
    """Make results unknown, and show an enclosing route that each may follow from the others."""
    region, tensors = current_trace().region, _opaque(tensors)
    if region is None or not region.routed_as or in_shape_inference() or not tensors:
        return tensors
    return list(map(keep_mask, backend.control.together(tensors), tensors))
