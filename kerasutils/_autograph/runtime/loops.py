"""`while` and `for`: plain Python while that can decide them, and then a traced loop.

Listeners hear of one loop, whose steps may run in Python at first and be traced from then on.
"""

import functools
import gc
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from keras import ops

from kerasutils._autograph.rewrite.nodes import RESULT, BlockInfo
from kerasutils._autograph.runtime import aliases, lists
from kerasutils._autograph.runtime.blocks import BlockState, LoopBody, peek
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
from kerasutils._autograph.runtime.side_effects import Snapshot
from kerasutils._autograph.runtime.values import Broadcast, Node, is_conflict
from kerasutils._compat.frames import caller_place
from kerasutils._control.loop import run_scan, run_while, uses_checkpoints
from kerasutils._core import heap
from kerasutils._trace.effect import only_shapes_matter
from kerasutils._trace.listening import NO_VISIT, Visit, open_listeners, visit
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, zero_slice
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import StandIn, Tensor

LABEL = "the body of the loop"
Flag = Callable[[], Any] | None  # A function that reads it.


class StepLimit:
    """The `max_steps` of one run of a `while`, which applies once a tensor has had a say."""

    def __init__(self, max_steps: int | None) -> None:
        self.max_steps, self.is_by_tensor = max_steps, False
        self.is_wanted = max_steps is not None or current().checkpoints is not None

    def steps_left(self, steps: int) -> int | None:
        if self.max_steps is None or not self.is_by_tensor:
            return None
        return max(self.max_steps - steps, 0)


def deciding(bounds: tuple[StepLimit, ...], value_fn: Callable[[], Any]) -> Any:
    """Evaluate something that has a say in when some loops end."""
    for bound in bounds:
        if bound.is_wanted and not bound.is_by_tensor:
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

    def step() -> bool | Tensor:
        nonlocal steps
        with events.part(LABEL):
            body()
        steps += 1
        return goes_on()

    def is_next(go: Any) -> bool:
        return go is True and bound.steps_left(steps) != 0

    def scope() -> BlockState:
        return BlockState([body, test, *filter(None, [ended])], site)

    def traced(go: Any, is_optional: bool) -> None:
        loop = _TracedWhile(lambda number: body(), goes_on, state := scope(), events)
        go = loop.run(
            go, lambda: bound.steps_left(steps), is_optional, may_grow=backend.loops.is_tracing()
        )
        if (is_endless := bound.steps_left(steps) is None) and site.must_return:
            for name, place in state.names.items():
                if name.startswith("ag_") and name != RESULT:
                    place.set([True])
        if cut:
            bind(cut, not is_endless and Number(go))

    go = events.steer(goes_on(), ("", LABEL))
    if go is True and current().is_traced and bound.max_steps != 0:
        turns_traced = _turns_traced(site, lambda: body() or type(goes_on()) is not bool, scope)
        if turns_traced and _attempt(lambda: traced(True, is_optional=True)):
            return
    if not bound.is_wanted and events is NO_VISIT and not ended:  # The commonest eager loop.
        while go is True:
            body()
            steps, go = steps + 1, truth(test())
    checkpoints = current().checkpoints
    while is_next(go):
        if checkpoints and steps >= (1 if bound.is_by_tensor else checkpoints):
            if _has_checkpointed_loops() and _attempt(lambda: traced(True, is_optional=True)):
                return
            go, checkpoints = _replayable(step, is_next, [body, test], site), None
        else:
            go = step()
    if type(go) is not bool:
        current().learned[id(site), _turns_traced] = steps == 1
        traced(go, is_optional=False)
        return
    events.chose(steps)
    if cut:
        bind(cut, go)


def _has_checkpointed_loops() -> bool:
    """Whether `checkpoints` is now to be met by tracing a loop, even one that Python could run."""
    checkpoints = current().checkpoints
    is_wanted = uses_checkpoints(checkpoints) or (checkpoints and backend.loops.is_tracing())
    return bool(is_wanted) and backend.loops.has_loops()


def _replayable(
    step: Callable[[], Any], is_next: Callable[[Any], bool], blocks: list, site: BlockInfo
) -> Any:
    """Take steps that torch's gradient may run again, while `is_next` accepts their answers.

    The state stays in the names, which `run_while` puts back for that. It cannot do so for other
    objects, so after a first step that changes one, the rest is left to the caller.
    """
    if not uses_checkpoints(checkpoints := current().checkpoints) or backend.loops.has_loops():
        return step()
    cells = [cell for name, cell in heap.cells_of(blocks[0]).items() if name in site.names]
    snapshot, answer = Snapshot(blocks, cells, caller_place()), step()
    if snapshot.changes():
        return answer

    def advance(_: Tensor) -> Tensor:
        """Give a checksum, which shows if a step does not do the same again."""
        nonlocal answer
        answer = step()
        held = heap.tensors_among(heap.walk((("", x) for x in cells), heap.held_as_values))
        return sum((ops.mean(ops.cast(ops.stop_gradient(x), "float32")) for _, x in held), zero)

    zero = ops.zeros((), "float32")
    run_while(
        lambda _: is_next(answer), advance, zero, None, LABEL, NO_VISIT, checkpoints=checkpoints
    )
    for change in snapshot.changes():
        raise ConversionError(
            f"The loop at {caller_place()} changes `{change.name}` in some of its steps. With "
            "`checkpoints`, the gradient runs steps again, so they may only bind names."
        )
    return answer


def _turns_traced(
    site: BlockInfo, first_step: Callable[[], bool], scope: Callable[[], BlockState]
) -> bool:
    """Whether a loop that Python would begin is better traced from its first step on.

    Otherwise its body is traced twice, which doubles the size of an export, and the time for each
    level of nesting. `first_step` runs that step, and says if a tensor then decides the loop.
    """
    call, has_loops = current(), backend.loops.is_tracing() and backend.loops.has_loops()
    if not (has_loops or only_shapes_matter()):
        return False
    if call.snapshot is not None and (id(site), _turns_traced) in call.learned:
        return call.learned[id(site), _turns_traced]
    return has_loops and current_target().is_export and _attempt(lambda: peek(first_step, scope()))


def _attempt(
    run: Callable[[], bool | None], is_certain: Callable[[Exception], bool] = lambda _: False
) -> bool:
    """Say False if `run` fails. Plain Python steps come next, and meet any real error again."""
    try:
        return run() is not False
    except Exception as error:
        if is_certain(error) or not getattr(error, "can_retry", True):
            raise
        return False


class _TracedWhile:
    """`body` and `test` take the number of steps taken."""

    def __init__(self, body: Callable, test: Callable, scope: BlockState, events: Visit) -> None:
        self._answer: list[Tensor] = []

        def block(extra: Flat) -> None:
            self._answer[:] = [ops.convert_to_tensor(False)]  # In case the step raises.
            with events.part(LABEL, is_traced=True):
                body(extra[0])
            self._answer[:] = [ops.convert_to_tensor(test(extra[0] + 1), "bool")]

        self._loop = LoopBody(block, scope, [ops.zeros((), "int32")])

    def run(
        self,
        go: Any,
        max_steps: Callable[[], int | None],
        is_optional: bool = False,
        may_grow: bool = False,
    ) -> Tensor:
        """`go` is the answer to the first test. Give the answer to the last."""
        loop, call = self._loop, current()

        def step(state: Flat) -> Flat:
            _, steps, *carried = state
            carried = loop.step(carried, [steps])
            return [self._answer.pop(), steps + 1, *carried]

        def run() -> Flat:
            if is_optional:
                _check_all_is_carried(loop, may_grow)
            first = [ops.convert_to_tensor(go, "bool"), *loop.examples, *loop.first]
            options = LABEL, NO_VISIT, call.max_steps, call.checkpoints
            return run_while(lambda x: x[0], step, first, max_steps(), *options)

        go, _, *state = loop.run(run)
        loop.finish(state)
        return go


def _check_all_is_carried(loop: LoopBody, may_grow: bool) -> None:
    """Refuse a loop that would leave less usable than Python's own steps do."""
    is_less = (is_conflict(x) or (type(x) is Node and x.kind is Broadcast) for x in loop.specs)
    if any(is_less) or (loop.scope.growing() and not may_grow):
        raise ConversionError("The loop changes a value that it cannot carry.")


_MAX_UNROLLED = 100  # Of an iterator with no length, which may have no end.
_FEW = 8  # So many steps cost less to unroll than to trace as a loop.


def for_loop(
    iterable: Any, max_steps: int | None, body: Callable, site: BlockInfo, ended: Flag, cut: Flag
) -> None:
    """`ended` is set by a `break` or a `return`, and `cut` is for us to set at the bound."""
    loop, call = _For(body, site, ended), current()
    if type(iterable) is range and not (call.is_traced or open_listeners or call.checkpoints):
        loop.unrolled(iterable)
    elif (steps := loop_items(iterable)) is None:
        loop.unrolled(iterated(iterable), has_own_steps=True)
    else:
        max_steps = max_steps if steps.is_by_tensor else None
        outer, call.iterated = call.iterated, (*call.iterated, lambda: steps.unread(loop.number))
        try:
            loop.over(steps, max_steps)
        finally:
            call.iterated = outer
        if cut and max_steps is not None:
            is_cut = steps.length > max_steps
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

    def over(self, steps: LoopItems, max_steps: int | None) -> None:
        if steps.is_by_value:
            go = self._events.steer(steps.length > 0, ("", LABEL))
            self._counted(steps).run(go, lambda: steps.longest if max_steps is None else max_steps)
        elif not isinstance(steps.length, int):
            self._scanned(steps, is_optional=False)
        elif max_steps is None:
            self._fixed(steps)
        else:
            self._fixed(steps.replaced(length=min(steps.length, max_steps)))

    def unrolled(self, items: Iterable[Any], has_own_steps: bool = False, start: int = 0) -> None:
        """With `has_own_steps`, listeners tell apart what happens in each step, as for layers."""
        has_ended, traced, events, taken = self._has_ended(), 0, self._events, start
        for item in items if has_ended is not True else ():
            self.number, taken = taken, taken + 1
            if has_ended is False and events is NO_VISIT:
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
        is_long = steps.length > (current().checkpoints or math.inf) and not is_stand_in
        if is_long and not _has_checkpointed_loops():
            self._in_python(steps)
            return
        is_export = current_target().is_export and backend.loops.has_loops()
        is_wanted: Any = steps.xs or not self._site.is_item_read
        is_wanted = is_wanted or (is_export and self._ended and steps.length > _FEW)
        may_be_loop = is_stand_in or is_long or (is_wanted and backend.loops.is_tracing())
        if steps.length < 2 or not may_be_loop:
            self.unrolled(steps)
            return

        def first_step() -> bool:
            self._body(ag_item__=steps.item(0, []))
            return type(self._has_ended()) is not bool

        is_whole = is_export and bool(steps.xs)
        if self._ended and not steps.xs:
            is_whole = _turns_traced(self._site, first_step, self._scope)
        if is_whole and _attempt(lambda: self._as_real_loop(steps, 0)):
            return
        # The first step is plain Python, so it may bind new names, and change shapes and dtypes.
        self._reported_step(steps.item(0, [x[0] for x in steps.xs]), 1, False, is_traced=False)
        rest = steps.replaced(
            length=(StandIn if is_stand_in else int)(steps.length - 1),
            xs=[x[1:] for x in steps.xs],
            item=lambda number, rows: steps.item(number + 1, rows),
        )
        has_ended = self._has_ended()
        call, numbers_given = current(), current().numbers_given
        call.learned[id(self._site), _turns_traced] = type(has_ended) is not bool

        def is_certain(error: Exception) -> bool:
            # A function that wants an int, and got a tensor, raises whatever error it likes.
            return not isinstance(error, ConversionError) and call.numbers_given == numbers_given

        is_worth_it = has_ended is not True
        is_worth_it &= bool(rest.xs) or is_stand_in or is_long or has_ended is not False
        if not (is_worth_it and _attempt(lambda: self._as_real_loop(rest, 1), is_certain)):
            self.unrolled(rest, start=1)

    def _in_python(self, steps: LoopItems) -> None:
        """Unroll a loop that is longer than `checkpoints`, where there is no loop to trace."""
        body, ended, taken = self._body, self._ended, 0

        def step() -> Any:
            nonlocal taken
            self.number, taken = taken, taken + 1
            body(ag_item__=steps.item(taken - 1, [x[taken - 1] for x in steps.xs]))
            return ended is not None and truth(ended())

        def is_next(has_ended: Any) -> bool:
            return has_ended is False and taken < steps.length

        if uses_checkpoints(current().checkpoints):
            _replayable(step, is_next, [body], self._site)
        self.unrolled(itertools.islice(steps, taken, None) if taken else steps, start=taken)

    def _as_real_loop(self, steps: LoopItems, start: int) -> None:
        """Fail if the steps need Python's own numbers or objects, which unrolling gives."""
        if steps.xs or type(steps.length) is StandIn:
            self._scanned(steps, is_optional=True, start=start)
        else:
            go = ops.logical_not(self._has_ended())
            self._counted(steps, start).run(go, lambda: steps.length, is_optional=True)

    def _counted(self, steps: LoopItems, start: int = 0) -> _TracedWhile:
        def step(number: Any) -> None:
            self.number = number + start if start else number
            self._body(ag_item__=steps.item(number, []))

        def test(number: Any) -> Any:
            is_left, has_ended = number < steps.length, self._has_ended()
            return is_left if has_ended is False else is_left & ops.logical_not(has_ended)

        return _TracedWhile(step, test, self._scope(), self._events)

    def _scanned(self, steps: LoopItems, is_optional: bool, start: int = 0) -> None:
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

        def run() -> tuple:
            if is_optional:
                _check_all_is_carried(loop, may_grow=is_stand_in)
            return run_scan(
                advance,
                [zero, *loop.first],
                steps.xs,
                steps.length,
                NO_VISIT,
                current().checkpoints,
            )

        zero, is_stand_in = ops.zeros((), "int32"), type(steps.length) is StandIn
        loop = LoopBody(block, scope, [zero, *map(zero_slice, steps.xs)], is_by_sizes=True)
        state, _, stacks = loop.run(run)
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
