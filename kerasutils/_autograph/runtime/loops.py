"""`while`, and what it shares with `for`.

Listeners hear of one loop, whose steps may run in Python at first and be traced from then on.
"""

import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from keras import ops

from kerasutils._autograph.rewrite.nodes import RESULT, BlockInfo
from kerasutils._autograph.runtime import aliases, lists
from kerasutils._autograph.runtime.blocks import BlockState, LoopBody
from kerasutils._autograph.runtime.boundary import iterated
from kerasutils._autograph.runtime.conditions import (
    as_bool,
    logical_and,
    logical_not,
    run_unless,
    truth,
)
from kerasutils._autograph.runtime.context import ConversionError, current
from kerasutils._autograph.runtime.indexing import bind
from kerasutils._autograph.runtime.iterables import LoopItems, loop_items
from kerasutils._autograph.runtime.numbers import Number
from kerasutils._autograph.runtime.values import UNUSED, Undefined, read
from kerasutils._compat.frames import caller_place
from kerasutils._control.loop import run_scan, run_while
from kerasutils._trace.listening import UNHEARD, Visit, open_listeners, visit
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, zero_slice
from kerasutils.backends.types import StandIn, Tensor

LABEL = "the body of the loop"
Flag = Callable[[], Any] | None  # A function that reads it.


class StepLimit:
    """The `max_steps` of one run of a `while`, which applies once a tensor has had a say."""

    def __init__(self, max_steps: int | None) -> None:
        self.max_steps, self.is_by_tensor = max_steps, False

    def steps_left(self, steps: int) -> int | None:
        if self.max_steps is None or not self.is_by_tensor:
            return None
        return max(self.max_steps - steps, 0)


def deciding(bounds: tuple[StepLimit, ...], value_fn: Callable[[], Any]) -> Any:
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
    test: Callable[[], Any],
    bound: StepLimit,
    body: Callable,
    site: BlockInfo,
    ended: Flag,
    cut: Flag,
) -> None:
    """`ended` is set by a `break` or a `return`, and `cut` is for us to set at the bound."""
    events, steps = visit("loop"), 0

    def goes_on(*_: Any) -> bool | Tensor:
        with events.part(""):
            return truth(logical_and(logical_not(ended()), as_truth) if ended else test())

    def as_truth() -> Any:
        return as_bool(test())

    def reported_step() -> None:
        with events.part(LABEL):
            body()

    is_unreported, is_unbounded = events is UNHEARD, bound.max_steps is None
    is_plain, step = is_unreported and not ended, body if is_unreported else reported_step
    while (go := truth(test()) if is_plain else goes_on()) is True:
        if not is_unbounded and bound.steps_left(steps) == 0:
            break
        step()
        steps += 1
    if type(go) is bool:
        events.chose(steps)
    else:
        scope = BlockState([body, test, *filter(None, [ended])], site)
        loop = TracedWhile(lambda number: body(), goes_on, scope, events)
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

    def __init__(self, body: Callable, test: Callable, scope: BlockState, events: Visit) -> None:
        self._answer: list[Tensor] = []

        def block(extra: Flat) -> None:
            self._answer[:] = [ops.convert_to_tensor(False)]  # In case the step raises.
            with events.part(LABEL, is_traced=True):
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
    for spec in loop.specs:
        if type(spec) is Undefined and spec.reason and spec is not UNUSED:
            read(spec)
    if loop.scope.growing() and not may_grow:
        raise ConversionError("A list grows.")


_MAX_UNROLLED = 100  # Of an iterator with no length, which may have no end.
_FEW = 8  # So many steps cost less to unroll than to sketch.


def for_loop(
    iterable: Any, max_steps: int | None, body: Callable, site: BlockInfo, ended: Flag, cut: Flag
) -> None:
    """`ended` is set by a `break` or a `return`, and `cut` is for us to set at the bound."""
    loop, call = _For(body, site, ended), current()
    if type(iterable) is range and not (call.is_traced or open_listeners):
        loop.unrolled(iterable)
    elif (steps := loop_items(iterable)) is None:
        loop.unrolled(iterated(iterable), has_own_steps=True)
    else:
        most = max_steps if steps.is_by_tensor else None
        outer, call.iterated = call.iterated, (*call.iterated, lambda: steps.unread(loop.number))
        try:
            loop.over(steps, most, max_steps)
        finally:
            call.iterated = outer
        if cut and most is not None:
            is_cut = steps.length > most
            bind(cut, is_cut if type(is_cut) is bool else Number(is_cut))


class _For:
    def __init__(self, body: Callable, site: BlockInfo, ended: Flag) -> None:
        self._body, self._site, self._ended = body, site, ended
        self._events = visit("loop")
        self.number: Any = 0  # Of the step that is running.

    def _scope(self) -> BlockState:
        return BlockState([self._body, *filter(None, [self._ended])], self._site)

    def _has_ended(self) -> Any:
        return self._ended is not None and truth(self._ended())

    def over(self, steps: LoopItems, most: int | None, room: int | None) -> None:
        if steps.is_by_value:
            self._counted(steps).run(steps.length > 0, steps.most if most is None else most, room)
        elif not isinstance(steps.length, int):
            self._scanned(steps, is_strict=False)
        else:
            self._fixed(steps if most is None else steps.replaced(length=min(steps.length, most)))

    def unrolled(self, items: Iterable[Any], has_own_steps: bool = False, start: int = 0) -> None:
        """With `has_own_steps`, listeners tell apart what happens in each step, as for layers."""
        has_ended, traced, events, taken = self._has_ended(), 0, self._events, start
        for item in items if has_ended is not True else ():
            self.number, taken = taken, taken + 1
            if has_ended is False and events is UNHEARD:
                self._body(ag_item__=item)
            elif has_ended is False:
                self._reported_step(item, taken, has_own_steps, is_traced=False)
            else:
                _check_unrolling(items, traced := traced + 1)
                step = functools.partial(self._reported_step, item, taken, has_own_steps, True)
                run_unless(has_ended, self._ended, step, self._scope())  # type: ignore[arg-type]
            if self._ended and (has_ended := truth(self._ended())) is True:
                break
        if not traced:
            events.chose(taken)

    def _reported_step(self, item: Any, count: int, has_own_steps: bool, is_traced: bool) -> None:
        label = f"step {count} of the loop"
        if self._ended and not has_own_steps:  # An export says which steps no input has reached.
            self._events.part(label, is_traced)
        with self._events.part(label if has_own_steps else LABEL, is_traced):
            self._body(ag_item__=item)

    def _fixed(self, steps: LoopItems) -> None:
        """Run a known number of steps, as a real loop where Python's `for` would do the same."""
        # Where shapes are inferred from made-up sizes, unrolling costs much and shows nothing more.
        is_stand_in = not backend.ops.is_fixed(int(steps.length)) and steps.length > _FEW
        may_be_loop = (steps.xs or not self._site.is_item_read) and backend.loops.is_tracing()
        if steps.length < 2 or not (may_be_loop or is_stand_in):
            self.unrolled(steps)
            return
        # The first step is plain Python, so it may bind new names, and change shapes and dtypes.
        self._reported_step(steps.item(0, [x[0] for x in steps.xs]), 1, False, is_traced=False)
        rest = steps.replaced(
            length=(StandIn if is_stand_in else int)(steps.length - 1),
            xs=[x[1:] for x in steps.xs],
            item=lambda number, rows: steps.item(number + 1, rows),
        )
        has_ended = self._has_ended()
        is_worth_it = has_ended is not True and (rest.xs or is_stand_in or has_ended is not False)
        if not (is_worth_it and self._as_real_loop(rest, is_stand_in)):
            self.unrolled(rest, start=1)

    def _as_real_loop(self, steps: LoopItems, is_stand_in: bool) -> bool:
        """Say False if the steps need Python's own numbers or objects, which unrolling gives."""
        call, numbers_given = current(), current().numbers_given
        try:
            if steps.xs or is_stand_in:
                self._scanned(steps, is_strict=True, start=1)
            else:
                loop = self._counted(steps, start=1)
                check_all_is_carried(loop.loop, may_grow=False)
                loop.run(ops.logical_not(self._has_ended()), steps.length, None)
        except Exception as error:
            # A function that wants an int, and got a tensor, raises whatever error it likes.
            if isinstance(error, ConversionError) or call.numbers_given > numbers_given:
                return False
            raise
        return True

    def _counted(self, steps: LoopItems, start: int = 0) -> TracedWhile:
        def step(number: Any) -> None:
            self.number = number + start if start else number
            self._body(ag_item__=steps.item(number, []))

        def test(number: Any) -> Any:
            is_left, has_ended = number < steps.length, self._has_ended()
            return is_left if has_ended is False else is_left & ops.logical_not(has_ended)

        return TracedWhile(step, test, self._scope(), self._events)

    def _scanned(self, steps: LoopItems, is_strict: bool, start: int = 0) -> None:
        scope, added = self._scope(), dict[int, Any]()

        def step(extra: Flat) -> None:
            self.number = extra[0] + start if start else extra[0]
            with self._events.part(LABEL, is_traced=True):
                self._body(ag_item__=steps.item(extra[0], extra[1:]))

        def block(extra: Flat) -> None:
            before = [list(place.target) for place in scope.growing()]
            added.clear()
            if (has_ended := self._has_ended()) is False:
                step(extra)
            elif has_ended is not True:
                run_unless(has_ended, self._ended, lambda: step(extra), self._scope())  # type: ignore[arg-type]
            for position, (place, old) in enumerate(zip(scope.growing(), before, strict=False)):
                new = place.appended_since(old)
                if (rows := lists.rows_of(new)) is not None:
                    added[position] = rows, lists.holds_numbers(new)

        def advance(state: Flat, rows: Flat) -> tuple[Flat, Flat]:
            carried = loop.step(state[1:], [state[0], *rows])
            return [state[0] + 1, *carried], [rows for rows, _ in added.values()]

        zero = ops.zeros((), "int32")
        loop = LoopBody(block, scope, [zero, *map(zero_slice, steps.xs)])
        is_stand_in = type(steps.length) is StandIn
        if is_strict:
            check_all_is_carried(loop, may_grow=is_stand_in)
        state, _, stacks = run_scan(advance, [zero, *loop.first], steps.xs, steps.length, UNHEARD)
        loop.finish(state[1:])
        for (position, (_, holds_numbers)), stack in zip(added.items(), stacks, strict=True):
            items = scope.growing()[position].target
            length, each, *sizes = backend.ops.of(stack)
            rows = backend.ops.reshape(stack, [length * each, *sizes])
            if is_stand_in and not holds_numbers:
                items[-1:] = [rows[0]] * (length * each)
            else:
                items[-1] = lists.TracedItems(length * each, items[-1].tail, rows, holds_numbers)


def _check_unrolling(items: Iterable[Any], traced: int) -> None:
    """Check a step that only a tensor can skip. Its item is taken from `items` either way."""
    if traced > _MAX_UNROLLED and not isinstance(items, Sized):
        raise ConversionError(
            f"The `for` at {caller_place()} may have no end, since only a tensor can break it. "
            "Write a `while`, or loop over a `range` or a list."
        )
    if traced == 1 and isinstance(items, Iterator):
        inner: list[Any] = [items]
        for x in inner:  # Look inside `enumerate`, `zip` and their like.
            held = gc.get_referents(x) if type(x) in (enumerate, zip, map, filter, tuple) else ()
            kinds = Iterator if type(x) is tuple else (Iterator, tuple)
            inner += [y for y in held if isinstance(y, kinds)]
        iterators = {id(x) for x in inner if isinstance(x, Iterator)}
        for name, x in aliases.holders():
            if id(x) in iterators:
                raise ConversionError(
                    f"The `for` at {caller_place()} takes from the iterator `{name}`, which is "
                    "used again, but a tensor decides how far it gets. Loop over a list."
                )
