"""Carrying the effects of a loop's body from one traced step to the next."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from kerasutils._control.state import Form
from kerasutils._trace import recording
from kerasutils._trace.effect import Effect, Mask, masks_of, masks_restored, sketching
from kerasutils.backends import backend, owner_of
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Outcome, Tensor


class Carrier:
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
                self._form.is_at_start = False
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
