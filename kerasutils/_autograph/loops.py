"""`while`, and what it shares with `for`.

Listeners hear of one loop, whose steps may run in Python at first and be traced from then on.
"""

from collections.abc import Callable
from typing import Any

from keras import ops

from kerasutils._autograph.blocks import LoopBody
from kerasutils._autograph.conditions import as_bool, both, negated, truth
from kerasutils._autograph.numbers import Number
from kerasutils._autograph.running import Refusal, current
from kerasutils._autograph.scope import Scope
from kerasutils._autograph.stores import bind
from kerasutils._autograph.syntax.sites import RESULT, Site
from kerasutils._autograph.values import UNUSED, Undefined, read
from kerasutils._control.loop import run_while
from kerasutils._trace.listening import UNHEARD, Visit, visit
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Tensor

LABEL = "the body of the loop"
Flag = Callable[[], Any] | None  # A function that reads it.


class Bound:
    """The `max_steps` of one run of a `while`, which applies once a tensor has had a say."""

    def __init__(self, max_steps: int | None) -> None:
        self.max_steps, self.is_by_tensor = max_steps, False

    def steps_left(self, steps: int) -> int | None:
        if self.max_steps is None or not self.is_by_tensor:
            return None
        return max(self.max_steps - steps, 0)


def deciding(bounds: tuple[Bound, ...], value_fn: Callable[[], Any]) -> Any:
    """Evaluate something that has a say in when some loops end."""
    for bound in bounds:
        if bound.max_steps is not None and not bound.is_by_tensor:
            break
    else:
        return value_fn()
    call = current()
    outer, call.deciding = call.deciding, call.deciding + bounds
    try:
        return value_fn()
    finally:
        call.deciding = outer


def while_loop(
    test: Callable[[], Any], bound: Bound, body: Callable, site: Site, ended: Flag, cut: Flag
) -> None:
    """`ended` is set by a `break` or a `return`, and `cut` is for us to set at the bound."""
    heard, steps = visit("loop"), 0

    def goes_on(*_: Any) -> bool | Tensor:
        with heard.part(""):
            return truth(both(negated(ended()), as_truth) if ended else test())

    def as_truth() -> Any:
        return as_bool(test())

    def heard_step() -> None:
        with heard.part(LABEL):
            body()

    is_unheard, is_unbounded = heard is UNHEARD, bound.max_steps is None
    is_plain, step = is_unheard and not ended, body if is_unheard else heard_step
    while (go := truth(test()) if is_plain else goes_on()) is True:
        if not is_unbounded and bound.steps_left(steps) == 0:
            break
        step()
        steps += 1
    if type(go) is bool:
        heard.chose(steps)
    else:
        scope = Scope([body, test, *filter(None, [ended])], site)
        loop = TracedWhile(lambda number: body(), goes_on, scope, heard)
        go = loop.run(go, most := bound.steps_left(steps), bound.max_steps)
        if most is None and site.must_return:
            for name, place in scope.names.items():
                if name.startswith("ag_") and name != RESULT:
                    place.set([True])
        go = most is not None and Number(go)
    if cut:
        bind(cut, go)


class TracedWhile:
    """`body` and `test` take the number of steps taken."""

    def __init__(self, body: Callable, test: Callable, scope: Scope, heard: Visit) -> None:
        self._answer: list[Tensor] = []

        def block(extra: Flat) -> None:
            self._answer[:] = [ops.convert_to_tensor(False)]  # In case the step raises.
            with heard.part(LABEL, is_traced=True):
                body(extra[0])
            self._answer[:] = [ops.convert_to_tensor(test(extra[0] + 1), "bool")]

        self.loop = LoopBody(block, scope, [ops.zeros((), "int32")])

    def run(self, go: Any, most: int | None, room: int | None) -> Tensor:
        """`go` is the answer to the first test. Give the answer to the last."""
        loop = self.loop

        def step(state: Flat) -> Flat:
            _, steps, *carried = state
            carried = loop.step(carried, [steps])
            return [self._answer.pop(), steps + 1, *carried]

        first = [ops.convert_to_tensor(go, "bool"), *loop.examples, *loop.first]
        room = current().room if room is None else room
        go, _, *state = run_while(lambda x: x[0], step, first, most, LABEL, UNHEARD, room)
        loop.finish(state)
        return go


def check_all_is_carried(loop: LoopBody, may_grow: bool) -> None:
    """Refuse a loop that would leave less usable than unrolling does."""
    for outline in loop.outlines:
        if type(outline) is Undefined and outline.reason and outline is not UNUSED:
            read(outline)
    if loop.scope.growing() and not may_grow:
        raise Refusal("A list grows.")
