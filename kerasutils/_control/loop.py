"""The two loops that all the public ones are made of.

With values at hand, each is a plain Python loop. While tracing, the body is traced once to learn
what it writes, and again as the framework's loop, with those effects among what it carries.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from keras import ops

from kerasutils._control import replay
from kerasutils._control.cond import Branch, run_time_cond
from kerasutils._control.selectors import read_predicate
from kerasutils._control.state import Form
from kerasutils._core.arguments import summarize
from kerasutils._trace import recording
from kerasutils._trace.effect import Effect, only_shapes_matter, sketching
from kerasutils._trace.listening import visit
from kerasutils._trace.masks import Mask, masks_of, masks_restored
from kerasutils.backends import backend, owner_of
from kerasutils.backends.portable.loops import Flat, stack_for, zero_slice
from kerasutils.backends.types import Outcome, Size, Tensor

_STATE_RULE = (
    "A loop's state must keep its structure, shapes and dtypes from `init` on. Give `init` its "
    "final form, such as a buffer of zeros to write into, or cast in `body_fn`."
)
_OUTPUT_RULE = "Every step must give outputs of one structure, shape and dtype."


class _Carrier:
    """Turns a body with effects into a pure step over flat tensors: the state, then the effects."""

    def __init__(
        self, form: Form, state: Flat, body: Callable[[Flat, Flat], Flat], user: Any
    ) -> None:
        """`body(state, slices)` gives the next state, and then any further outputs."""
        self._form, self._state, self._body, self._user = form, state, body, user
        self.outputs: list[Any] = []  # The description of each further output, once planned.
        self._first: dict[Effect, Tensor] = masks_of(state)

    def plan(self, slices: Flat) -> Flat:
        """Find the effects to carry, and give the first carry."""
        while True:
            found = self._sketch(slices)
            recording.initialize_variables()
            if self._form.adopt_dtypes():
                self._state = self._form.tensors
                continue
            new = [effect for effect in found.effects if effect not in self._first]
            start = Outcome(self._state, self._first)
            self._first |= dict(zip(new, start.carried(new, found), strict=True))
            # A mask that is new in the state may change what the body does.
            if not any(isinstance(effect, Mask) for effect in new):
                return [*self._state, *self._first.values()]

    def _sketch(self, slices: Flat) -> Outcome:
        found = []

        def look(values: Flat) -> None:
            (state, carried), outputs, _ = self._run(values)
            self.outputs = [owner_of(y).describe(y) for y in outputs]
            # Only the shapes are kept: a traced value must not outlive its trace.
            shapes = [SimpleNamespace(shape=x.shape) for x in state]
            found.append(
                Outcome(shapes, {e: SimpleNamespace(shape=x.shape) for e, x in carried.items()})
            )

        with sketching():
            backend.loops.sketch(look, [*self._state, *self._first.values(), *slices])
        return found[0]

    def _run(self, values: Flat) -> tuple[Outcome, Flat, dict[Effect, Tensor]]:
        count, end = len(self._state), len(self._state) + len(self._first)
        state, before = values[:count], dict(zip(self._first, values[count:end], strict=True))
        with masks_restored(self._user):
            outcome = recording.record(lambda: self._body(state, values[end:]), before, state)
        carried = {
            effect: value
            for effect, value in outcome.effects.items()
            if not isinstance(effect, Mask) or effect.subject < count
        }
        return Outcome(outcome.result[:count], carried), outcome.result[count:], before

    def step(self, values: Flat) -> Flat:
        outcome, outputs, before = self._run(values)
        if late := [effect for effect in outcome.effects if effect not in before]:
            raise ValueError(
                f"The body of a loop did something new when it was traced again: it {late[0]}. Its "
                "Python runs only a few times, so it must do the same each time."
            )
        carried = [effect.after_step(outcome, Outcome(values, before)) for effect in before]
        return [*outcome.result, *carried, *outputs]

    def endings(self, carry: Flat) -> Flat:
        """Give a bool for each carried effect that may end the loop."""
        pairs = zip(self._first, carry[len(self._state) :], strict=True)
        return [x for effect, value in pairs if (x := effect.ends_loop(value)) is not None]

    def finish(self, results: Flat) -> Flat:
        """Apply the effects in the last carry. Give its state, then any stacks that follow it."""
        count, end = len(self._state), len(self._state) + len(self._first)
        values = dict(zip(self._first, results[count:end], strict=True))
        return recording.apply(Outcome(results[:count] + results[end:], values))


def run_while(
    cond_fn: Callable[[Any], Any],
    body_fn: Callable[[Any], Any],
    init: Any,
    most: Size | None,
    label: str = "`body_fn`",
) -> Any:
    form = Form(init, "state", _STATE_RULE)
    heard, is_traced = visit("loop"), False

    def goes_on(state: Flat) -> bool | Tensor:
        with heard.part(""):
            return read_predicate(cond_fn(form.layout.pack(state)), "cond_fn(state)")

    def advance(state: Flat) -> Flat:
        with heard.part(label, is_traced):
            return form.matched(body_fn(form.layout.pack(state)), adapt=True)

    state, steps = form.tensors, 0
    if only_shapes_matter():
        goes_on(state)
        return form.layout.pack(_once(lambda: advance(state), form))
    is_tracing = backend.loops.is_tracing() or not isinstance(most, int | None)
    while not (type(most) is int and steps >= most):
        go = goes_on(state)
        if is_tracing or (not isinstance(go, bool) and backend.control.is_traced(go)):
            is_traced, left = True, None if most is None else most - steps
            return form.layout.pack(_traced_while(form, state, go, goes_on, advance, left, body_fn))
        if not go:
            break
        state, steps = advance(state), steps + 1
        form.adopt_dtypes()
    heard.chose(steps)
    return form.layout.pack(state)


def _once(function: Callable[[], Flat], form: Form) -> Flat:
    """Run a body once, as if in a loop, where only shapes and effects matter."""
    results = recording.apply(recording.record(function))
    form.adopt_dtypes()
    return results


def _traced_while(
    form: Form,
    state: Flat,
    go: bool | Tensor,
    goes_on: Callable[[Flat], bool | Tensor],
    advance: Callable[[Flat], Flat],
    most: Size | None,
    body_fn: Any,
) -> Flat:
    if not backend.loops.has_loops():
        return _unrolled_while(state, go, goes_on, advance, most)
    limit = None if most is None else ops.cast(backend.control.to_scalar(most), "int32")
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
        *carry, go = carrier.step([*carry, steps])
        for has_ended in carrier.endings(carry):
            go = ops.logical_and(go, ops.logical_not(has_ended))
        return [go, steps + 1, *carry]

    carrier, zero = _Carrier(form, state, body, body_fn), ops.zeros((), "int32")
    go = ops.convert_to_tensor(go, "bool")
    carry = [
        go if limit is None else ops.logical_and(go, zero < limit),
        zero,
        *carrier.plan([zero]),
    ]
    if (program := backend.loops.stage(step, carry)) is None:
        return carrier.finish(backend.loops.repeat(step, carry, most)[2:])
    return carrier.finish(
        replay.replayed_while(program, carry, most if type(most) is int else None)[2:]
    )


def _unrolled_while(
    state: Flat,
    go: bool | Tensor,
    goes_on: Callable[[Flat], bool | Tensor],
    advance: Callable[[Flat], Flat],
    most: Size | None,
) -> Flat:
    """Write the loop as a row of conditionals, where the framework has no loop to give."""
    if type(most) is not int:
        raise ValueError(
            "Here `smart_while` must be unrolled, as under `torch.jit.trace` or `vectorized_map` "
            "on torch, so it needs an int as `max_steps`. `kerasutils.export_model` needs none."
        )
    values = [ops.convert_to_tensor(go, "bool"), *state]
    for left in reversed(range(most)):

        def step(values: Flat = values, left: int = left) -> Flat:
            state = advance(values[1:])
            return [ops.convert_to_tensor(bool(left) and goes_on(state), "bool"), *state]

        stay = Branch("`init`", lambda values=values: values)  # type: ignore[misc]
        values = run_time_cond(values[0], Branch("`body_fn`", step), stay, None)
    return values[1:]


def run_scan(
    body_fn: Callable[[Any, Flat], Any], init: Any, xs: Flat, length: Size
) -> tuple[Any, Form, Flat]:
    """Scan along axis 0 of `xs`. Give the last state, the form of one output, and the stacks."""
    form, outputs = Form(init, "state", _STATE_RULE), list[Form]()
    count, heard, label = len(form.tensors), visit("loop"), ""

    def body(state: Flat, slices: Flat) -> Flat:
        with heard.part(label, is_traced=not is_plain):
            result = body_fn(form.layout.pack(state), slices)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"`body_fn` must return a pair, `(state, y)`. Received: {summarize(result)}. Write "
                "`return state, None` if there is nothing to stack."
            )
        state = form.matched(result[0], adapt=True)
        if is_plain and outputs:
            return state + outputs[0].matched(result[1])
        outputs[:] = [Form(result[1], "y", _OUTPUT_RULE)]
        return state + outputs[0].tensors

    is_fixed = type(length) is int
    is_plain = is_fixed and not (backend.loops.is_tracing() and backend.loops.has_loops())
    if only_shapes_matter() or (is_fixed and not length):
        outcome = recording.record(
            lambda: body(form.tensors, list(map(zero_slice, xs))), carried={}
        )
        # With no step to take, the body ran only to show the shapes of its outputs.
        state = recording.apply(outcome)[:count] if only_shapes_matter() else form.tensors
        recording.initialize_variables()
        stacks = [stack_for(y, length) for y in outcome.result[count:]]
    elif is_plain:
        state, rows = form.tensors, []
        for slices in zip(*map(backend.loops.unstack, xs), strict=True) if xs else [()] * length:
            results = body(state, list(slices))
            state = results[:count]
            form.adopt_dtypes()
            rows.append(results[count:])
        stacks = [backend.loops.stack(list(column)) for column in zip(*rows, strict=True)]
    else:
        results = _traced_scan(_Carrier(form, form.tensors, body, body_fn), xs, length)
        state, stacks = results[:count], results[count:]
    if is_plain:
        heard.chose(length)
    return form.layout.pack(state), outputs[0], stacks


def _traced_scan(carrier: _Carrier, xs: Flat, length: Size) -> Flat:
    if not backend.loops.has_loops():
        raise ValueError(
            "Here `smart_scan` must be unrolled, so its length must be fixed. "
            "`kerasutils.export_model` writes a real loop."
        )
    slices = list(map(zero_slice, xs))
    carry = carrier.plan(slices)
    program = backend.loops.stage(carrier.step, [*carry, *slices])
    if program is None or (program.suits_native_scan and type(length) is int):
        step = carrier.step if program is None else lambda x: program(x, program.captures)
        results = backend.loops.scan(step, carry, xs, length, carrier.outputs)
    else:
        results = replay.replayed_scan(program, carry, xs, length)
    return carrier.finish(results)
