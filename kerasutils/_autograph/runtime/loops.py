"""`while` and `for`: plain Python while that can decide them, and then a traced loop.

Listeners hear of one loop, whose steps may run in Python at first and be traced from then on.
"""

import gc
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any, NamedTuple

from keras import ops

from kerasutils._autograph.rewrite.statements import Site
from kerasutils._autograph.rewrite.syntax import RESULT
from kerasutils._autograph.runtime import blocks, conditions, items, lists, values
from kerasutils._autograph.runtime.blocks import BlockState, LoopBody
from kerasutils._autograph.runtime.conditions import truth
from kerasutils._autograph.runtime.context import ConversionError, Setting, current
from kerasutils._autograph.runtime.iterables import LoopItems, loop_items
from kerasutils._autograph.runtime.numbers import Number
from kerasutils._autograph.runtime.side_effects import Snapshot
from kerasutils._compat.frames import caller_place
from kerasutils._compat.keras_internals import get_mask
from kerasutils._control.loop import interdependent, run_scan, run_while, uses_checkpoints
from kerasutils._core import heap
from kerasutils._trace import recording
from kerasutils._trace.effect import only_shapes_matter
from kerasutils._trace.listening import NO_VISIT, open_listeners, visit
from kerasutils.backends import backend, owner_of
from kerasutils.backends.portable.loops import Flat, zero_slice
from kerasutils.backends.trace import current_target, current_trace
from kerasutils.backends.types import Outcome, StandIn, Tensor, Unknown

_LABEL = "the body of the loop"
_MAX_UNROLLED = 100  # Of an iterator with no length, which may have no end.
_FEW = 8  # So many steps cost less to unroll than to trace as a loop.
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


def deciding(limits: tuple[StepLimit, ...], value_fn: Callable[[], Any]) -> Any:
    """Evaluate something that has a say in when some loops end."""
    for limit in limits:
        if limit.is_wanted and not limit.is_by_tensor:
            with Setting(deciding=current().deciding + limits):
                return value_fn()
    return value_fn()


def while_loop(test: Callable, limit: StepLimit, cut: Flag, *loop: Any) -> None:
    """`cut` is for us to set at the limit. `loop` are the arguments of `_Loop`."""
    with Setting(is_in_loop=True):
        _set(cut, _While(*loop, test).run(limit))


def for_loop(iterable: Any, max_steps: int | None, cut: Flag, *loop: Any) -> None:
    run, call = _For(*loop), current()
    if type(iterable) is range and not (call.is_traced or open_listeners or call.checkpoints):
        return run.unrolled(iterable)
    steps = loop_items(iterable)
    unread = tuple(lambda x=x: x(run.number) for x in steps.unread) if steps else ()
    checkpoints = None if call.is_in_loop else call.checkpoints
    with Setting(is_in_loop=True, iterated=call.iterated + unread):
        if steps is None:
            return run.over_objects(values.iterated(iterable), checkpoints)
        run.over(steps, max_steps := max_steps if steps.is_by_tensor else None)
    return _set(cut, max_steps is not None and steps.length > max_steps)


def _set(flag: Flag, value: bool | Tensor) -> None:
    if flag:
        items.bind(flag, value if type(value) is bool else Number(value))


def _has_checkpointed_loops() -> bool:
    """Whether `checkpoints` is now to be met by tracing a loop, even one that Python could run."""
    checkpoints = current().checkpoints
    is_wanted = uses_checkpoints(checkpoints) or (checkpoints and backend.loops.is_tracing())
    return bool(is_wanted) and backend.loops.has_loops()


def _attempt(run: Callable[[], Any], is_certain: Callable = lambda error: False) -> bool:
    """Say False if `run` fails. Plain Python steps come next, and meet any real error again."""
    try:
        return run() is not False
    except Exception as error:
        if is_certain(error) or not getattr(error, "can_retry", True):
            raise
        return False


class _Loop:
    """One run of a loop. `ended` is set by a `break` or a `return`. `others` are its test."""

    _given: Any = None  # The items that traced steps will get, which a snapshot must reach too.

    def __init__(self, body: Callable, site: Site, ended: Flag, *others: Callable) -> None:
        self._body, self._site, self._ended, self._others = body, site, ended, others
        self._events = visit("loop")

    def _blocks(self) -> list[Callable]:
        return [self._body, *self._others, *filter(None, [self._ended])]

    def _scope(self, given: Any = None) -> BlockState:
        return BlockState(self._blocks(), self._site, given=(self._given, given))

    def _has_ended(self) -> Any:
        return self._ended is not None and truth(self._ended())

    def _turns_traced(self, first_step: Callable[[], bool]) -> bool:
        """Whether a loop that Python would begin is better traced from its first step on.

        Otherwise its body is traced twice, which doubles the size of an export, and of each inner
        loop. `first_step` runs that step, and says if a tensor then decides the loop.
        """
        call, has_loops = current(), blocks.is_tracing_loops()
        if not (has_loops or only_shapes_matter()):
            return False
        if call.snapshot is not None and (id(self._site), "turns traced") in call.learned:
            return call.learned[id(self._site), "turns traced"]
        is_large = current_target().is_export or (self._site.holds_while and call.snapshot is None)
        return has_loops and is_large and _attempt(lambda: blocks.peek(first_step, self._scope()))

    def _cells(self) -> list[types.CellType]:
        return [x for name, x in heap.cells_of(self._body).items() if name in self._site.names]

    def _replayable(self, step: Callable[[], Any], is_next: Callable[[Any], bool]) -> Any:
        """Take steps that torch's gradient may run again, while `is_next` accepts their answers.

        The state stays in the names, which `run_while` puts back for that. It cannot do so for
        other objects, so after a first step that changes one, the rest is left to the caller.
        """
        if not uses_checkpoints(checkpoints := current().checkpoints) or backend.loops.has_loops():
            return step()
        snapshot, answer = Snapshot(self._blocks(), self._cells()), step()
        if snapshot.changes():
            return answer

        def advance(nothing: list) -> list:
            nonlocal answer
            answer = step()
            return nothing

        run_while(lambda _: is_next(answer), advance, [], None, _LABEL, NO_VISIT, None, checkpoints)
        for change in snapshot.changes():
            raise ConversionError(
                f"The loop at {caller_place()} changes `{change.name}` in some of its steps. With "
                "`checkpoints`, the gradient runs steps again, so they may only bind names."
            )
        return answer

    def _traced_while(self, go: Any, step: Callable, max_steps: Callable, is_optional: bool) -> Any:
        """Trace the rest of the loop, from the answer to its first test. Give that to its last.

        `step` takes the number of steps taken, and says whether to go on. A loop `is_optional` if
        Python could run it instead.
        """
        call, answer = current(), list[Any]()

        def block(extra: Flat) -> None:
            answer[:] = [False]  # In case the step raises.
            answer[:] = [step(*extra)]

        def advance(state: Flat) -> Flat:
            answer[:], (steps, *carried) = state[:1], state[1:]
            carried = _remembered_step(loop, carried, [steps])
            return [ops.convert_to_tensor(answer.pop(), "bool"), steps + 1, *carried]

        def run() -> Flat:
            if is_optional:
                _check_all_is_carried(loop, bool(self._others) and backend.loops.is_tracing())
            first = [ops.convert_to_tensor(go, "bool"), *loop.examples, *loop.first]
            options = _LABEL, NO_VISIT, call.max_steps, call.checkpoints
            return run_while(lambda x: x[0], advance, first, max_steps(), *options)

        loop = LoopBody(block, self._scope(), [ops.zeros((), "int32")])
        last, _, *state = loop.run(run)
        loop.finish(state, has_stepped=go is True and max_steps() != 0)
        return last


def _check_all_is_carried(loop: LoopBody, may_grow: bool) -> None:
    """Refuse a loop that would leave less usable than Python's own steps do."""
    for spec in loop.specs:
        is_zero = values.is_mixed(spec) and len(values.as_mixed(spec)["tensor"].shape)
        if values.is_conflict(spec) or is_zero or (loop.scope.growing() and not may_grow):
            raise ConversionError(getattr(spec, "reason", "A list grows, or a 0 becomes a tensor."))


def _remembered_step(loop: LoopBody, state: Flat, extra: Flat) -> Flat:
    """Trace a step. Where only shapes matter, do so just once for inputs that look alike.

    Each loop around this one runs its body for shapes, which would be quadratic in their depth.
    """
    region = current_trace().region
    if not only_shapes_matter() or (region is not None and region.routed_as):
        return loop.step(state, extra)

    def inputs() -> tuple:
        snapshot = loop.scope.snapshot
        reached = [*state, *loop.specs, *(x for _, x in snapshot.seen.values())]
        for _, _, held in snapshot.contents:
            reached.append(tuple(held.items() if isinstance(held, dict) else held))
        return id(loop.scope.site), *map(_look_of, reached)

    if (known := current().learned.get(inputs())) is not None:
        values_now = interdependent([ops.zeros(shape, dtype) for shape, dtype in known[0].values()])
        return recording.apply(Outcome(state, dict(zip(known[0], values_now, strict=True))))
    outcome = recording.record(lambda: loop.step(state, extra), carried={})
    effects = {effect: (tuple(x.shape), x.dtype) for effect, x in outcome.effects.items()}
    if all(type(size) is int for shape, _ in effects.values() for size in shape):
        current().learned[inputs()] = effects, loop  # The loop keeps the ids in use.
    return recording.apply(outcome)


def _look_of(x: Any) -> Any:
    """Give all that tracing can tell of `x`, but for the contents that a snapshot lists."""
    if type(x) in (*heap.PLAIN, bytes):
        return type(x), x
    if type(x) in (values.Leaf, values.Node, values.Undefined, Number, values.Array):
        return values.form_of(values.leaf_for(x) or x)
    if isinstance(x, tuple | StepLimit | values.Mixed):
        return tuple(map(_look_of, x if isinstance(x, tuple) else vars(x).values()))
    if owner_of(x).is_symbolic(x):
        known = None if isinstance(value := owner_of(x).value_of(x), Unknown) else value.tobytes()
        return str(x.shape), x.dtype, get_mask(x) is None, known
    if isinstance(x, types.FunctionType):
        return id(x.__code__)
    return type(x) if isinstance(x, list | dict | types.CellType | values.TracedItems) else id(x)


class _While(_Loop):
    def run(self, limit: StepLimit) -> Any:
        """Say whether `limit` has cut the loop short."""
        body, (test,), events, steps, is_cut = self._body, self._others, self._events, 0, False

        def goes_on() -> bool | Tensor:
            with events.part(""):
                is_left = conditions.logical_not(self._ended and self._ended())
                return truth(conditions.logical_and(is_left, lambda: conditions.as_bool(test())))

        def step(traced_number: Any = None) -> bool | Tensor:
            nonlocal steps
            with events.part(_LABEL, is_traced=traced_number is not None):
                body()
            steps += traced_number is None
            return goes_on()

        def is_next(go: Any) -> bool:
            return go is True and limit.steps_left(steps) != 0

        def traced(go: Any) -> None:
            nonlocal is_cut
            go = self._traced_while(go, step, lambda: limit.steps_left(steps), go is True)
            is_cut = limit.steps_left(steps) is not None and go
            if limit.steps_left(steps) is None and self._site.must_return:
                for name, cell in heap.cells_of(body).items():
                    if name in self._site.names and name.startswith("ag_") and name != RESULT:
                        cell.cell_contents = True  # Only a `return` can have ended it.

        go = events.steer(goes_on(), ("", _LABEL))
        if go is True and current().is_traced and limit.max_steps != 0:
            turns_traced = self._turns_traced(lambda: body() or type(goes_on()) is not bool)
            if turns_traced and _attempt(partial(traced, True)):
                return is_cut
        if not limit.is_wanted and events is NO_VISIT and not self._ended:  # The commonest loop.
            while go is True:
                body()
                steps, go = steps + 1, truth(test())
        checkpoints = current().checkpoints
        while is_next(go):
            if not checkpoints or steps < (1 if limit.is_by_tensor else checkpoints):
                go = step()
            elif _has_checkpointed_loops() and _attempt(partial(traced, True)):
                return is_cut
            else:
                go, checkpoints = self._replayable(step, is_next), None
        if type(go) is bool:
            events.chose(steps)
            return go
        current().learned[id(self._site), "turns traced"] = steps == 1
        traced(go)
        return is_cut


class _For(_Loop):
    number: Any = 0  # Of the step that is running.

    def over(self, steps: LoopItems, max_steps: int | None) -> None:
        if steps.is_by_value:
            go = self._events.steer(steps.length > 0, ("", _LABEL))
            self._counted(steps, go, steps.longest if max_steps is None else max_steps)
        elif not isinstance(steps.length, int):
            self._scanned(steps)
        else:
            length = steps.length if max_steps is None else min(steps.length, max_steps)
            self._fixed(steps.replaced(length=length))

    def over_objects(self, objects: Iterable[Any], checkpoints: int | None) -> None:
        """Unroll a loop over a list or its like, unless that would keep more than `checkpoints`."""
        is_wanted = checkpoints and (uses_checkpoints(checkpoints) or _has_checkpointed_loops())
        if not is_wanted or open_listeners or current_target().is_export:
            return self.unrolled(objects, has_own_steps=True)
        inner = _iterators_in(objects := iter(objects))
        lengths = (operator.length_hint(x) for x in inner if type(x) not in (enumerate, zip))
        if min(lengths, default=0) <= checkpoints:  # type: ignore[operator]
            return self.unrolled(objects)
        snapshot, before = Snapshot(self._blocks(), self._cells()), values.held(self._cells())
        self.unrolled(itertools.islice(objects, 1))
        state = filter(ops.is_tensor, values.held(self._cells()))
        has_state = not {*map(id, state)} <= {*map(id, before)}
        if not has_state or snapshot.changes() or self._has_ended() is True:
            return self.unrolled(objects)  # A loop that appends keeps each state anyway.
        self._given = rest = list(objects)
        if not _has_checkpointed_loops():
            return self._in_python(LoopItems(len(rest), [], lambda i, _: rest[i]))
        try:
            return self._as_real_loop(LoopItems(len(rest), [], lambda i, _: _AnyOf(rest, i)), 1)
        except ConversionError as error:
            raise ConversionError(
                f"The `for` at {caller_place()} has more items than `checkpoints`, so it must be "
                f"a run-time loop. {error} Or leave this loop to a helper with `autograph.skip`."
            ) from None

    def _step(self, item: Any, label: str = _LABEL, is_traced: bool = False) -> None:
        if type(item) is _AnyOf:
            steps = [partial(self._step, x, label, is_traced) for x in item.items]
            return blocks.run_switch(item.index, steps, self._scope)
        with self._events.part(label, is_traced):
            return self._body(ag_item__=item)

    def unrolled(self, objects: Iterable, has_own_steps: bool = False, start: int = 0) -> None:
        """With `has_own_steps`, listeners tell apart what happens in each step, as for layers."""
        has_ended, traced, taken = self._has_ended(), 0, start
        for item in objects if has_ended is not True else ():
            self.number, taken = taken, taken + 1
            if has_ended is False and self._events is NO_VISIT:
                self._body(ag_item__=item)
            elif has_ended is False:
                self._numbered_step(item, taken, has_own_steps, False)
            else:
                _check_unrolling(objects, traced := traced + 1)
                step = partial(self._numbered_step, item, taken, has_own_steps, True)
                conditions.run_unless(has_ended, self._ended, step, self._scope(item))
            if self._ended and (has_ended := truth(self._ended())) is True:
                break
        if not traced:
            self._events.chose(taken)

    def _numbered_step(self, item: Any, count: int, has_own_steps: bool, is_traced: bool) -> None:
        label = f"step {count} of the loop"
        if self._ended and not has_own_steps:  # An export says which steps no input has reached.
            self._events.part(label, is_traced)
        self._step(item, label if has_own_steps else _LABEL, is_traced)

    def _fixed(self, steps: LoopItems) -> None:
        """Run a known number of steps, as a real loop where Python's `for` would do the same."""
        call, ended, length = current(), self._ended, steps.length
        # Where shapes are inferred from made-up sizes, unrolling costs much and shows nothing more.
        is_stand_in = not backend.ops.is_fixed(int(length)) and length > _FEW
        is_long = length > (call.checkpoints or math.inf) and not is_stand_in
        if is_long and not _has_checkpointed_loops():
            return self._in_python(steps)
        is_export = current_target().is_export and backend.loops.has_loops()
        may_end_early = is_export and ended and length > _FEW
        is_wanted = steps.xs or not self._site.is_item_read or may_end_early
        if length < 2 or not (is_stand_in or is_long or (is_wanted and backend.loops.is_tracing())):
            return self.unrolled(steps)

        def first_step() -> bool:
            self._body(ag_item__=steps[0])
            return type(self._has_ended()) is not bool

        is_whole = is_export if steps.xs else ended and self._turns_traced(first_step)
        if is_whole and _attempt(lambda: self._as_real_loop(steps, 0)):
            return None
        # The first step is plain Python, so it may bind new names, and change shapes and dtypes.
        self._numbered_step(steps[0], 1, False, False)
        rest = steps.replaced(
            length=(StandIn if is_stand_in else int)(length - 1),
            xs=[x[1:] for x in steps.xs],
            item=lambda number, rows: steps.item(number + 1, rows),
        )
        has_ended, numbers_given = self._has_ended(), call.numbers_given
        call.learned[id(self._site), "turns traced"] = type(has_ended) is not bool

        def is_certain(error: Exception) -> bool:
            # A function that wants an int, and got a tensor, raises whatever error it likes.
            return not isinstance(error, ConversionError) and call.numbers_given == numbers_given

        is_worth_it = has_ended is not False or rest.xs or is_stand_in or is_long
        as_loop = partial(self._as_real_loop, rest, 1)
        if has_ended is not True and is_worth_it and _attempt(as_loop, is_certain):
            return None
        return self.unrolled(rest, start=1)

    def _in_python(self, steps: LoopItems) -> None:
        """Unroll a loop that is longer than `checkpoints`, where there is no loop to trace."""
        # A replay puts back only the names that `step` closes over.
        body, ended, taken = self._body, self._ended, 0

        def step() -> Any:
            nonlocal taken
            self.number, taken = taken, taken + 1
            body(ag_item__=steps[taken - 1])
            return ended is not None and truth(ended())

        if uses_checkpoints(current().checkpoints):
            self._replayable(step, lambda has_ended: has_ended is False and taken < steps.length)
        self.unrolled(itertools.islice(steps, taken, None) if taken else steps, start=taken)

    def _as_real_loop(self, steps: LoopItems, start: int) -> None:
        """Trace from the step `start` on. Fail if the steps need what only unrolling gives."""
        if steps.xs or type(steps.length) is StandIn:
            self._scanned(steps, start)
        else:
            go = True if (has_ended := self._has_ended()) is False else ops.logical_not(has_ended)
            self._counted(steps, go, steps.length, start)

    def _traced_step(self, steps: LoopItems, start: Any, number: Tensor, *rows: Tensor) -> None:
        self.number = number + start if start else number
        self._step(steps.item(number, list(rows)), is_traced=True)

    def _counted(self, steps: LoopItems, go: Any, max_steps: Any, start: int | None = None) -> None:
        def step(number: Tensor) -> Any:
            self._traced_step(steps, start, number)
            is_left, has_ended = number + 1 < steps.length, self._has_ended()
            return is_left if has_ended is False else is_left & ops.logical_not(has_ended)

        self._traced_while(go, step, lambda: max_steps, is_optional=start is not None)

    def _scanned(self, steps: LoopItems, start: int | None = None) -> None:
        scope, added, is_optional = self._scope(), dict[int, Any](), start is not None

        def block(extra: Flat) -> None:
            before = [list(place.target) for place in scope.growing()]
            added.clear()
            step = partial(self._traced_step, steps, start, *extra)
            if (has_ended := self._has_ended()) is False:
                step()
            elif has_ended is not True:
                conditions.run_unless(has_ended, self._ended, step, self._scope())
            for position, (place, old) in enumerate(zip(scope.growing(), before, strict=False)):
                if (rows := lists.rows_of(new := place.appended_since(old))) is not None:
                    added[position] = rows, lists.holds_numbers(new)

        def advance(state: Flat, rows: Flat) -> tuple[Flat, Flat]:
            carried = loop.step(state[1:], [state[0], *rows])
            return [state[0] + 1, *carried], [rows for rows, _ in added.values()]

        def run() -> tuple:
            if is_optional:
                _check_all_is_carried(loop, may_grow=is_stand_in)
            first = [zero, *loop.first]
            return run_scan(advance, first, steps.xs, steps.length, NO_VISIT, current().checkpoints)

        zero, is_stand_in = ops.zeros((), "int32"), type(steps.length) is StandIn
        loop = LoopBody(block, scope, [zero, *map(zero_slice, steps.xs)], is_by_sizes=True)
        state, _, stacks = loop.run(run)
        loop.finish(state[1:], has_stepped=is_optional)
        for (position, (_, holds_numbers)), stack in zip(added.items(), stacks, strict=True):
            target = scope.growing()[position].target
            length, each, *sizes = backend.ops.shape(stack)
            rows = backend.ops.reshape(stack, [length * each, *sizes])
            if is_stand_in and not holds_numbers:
                target[-1:] = [rows[0]] * (length * each)
            else:
                target[-1] = values.TracedItems(length * each, target[-1].tail, rows, holds_numbers)


class _AnyOf(NamedTuple):
    """The item of a list at a traced index."""

    items: list[Any]
    index: Any


def _iterators_in(iterator: Any) -> list[Any]:
    """Give an iterator, and those inside it if it is an `enumerate`, a `zip` or their like."""
    found = [iterator]
    for x in found:
        held = gc.get_referents(x) if type(x) in (enumerate, zip, map, filter, tuple) else ()
        kinds = Iterator if type(x) is tuple else Iterator | tuple
        found += [y for y in held if isinstance(y, kinds)]
    return [x for x in found if isinstance(x, Iterator)]


def _check_unrolling(objects: Iterable[Any], traced: int) -> None:
    """Check a step that only a tensor can skip. Its item is taken from `objects` either way."""
    if traced > _MAX_UNROLLED and not isinstance(objects, Sized):
        raise ConversionError(
            f"The `for` at {caller_place()} may have no end, since only a tensor can break it. "
            "Write a `while`, or loop over a `range` or a list."
        )
    if traced > 1 or not isinstance(objects, Iterator):
        return
    iterators = set(map(id, _iterators_in(objects)))
    for name, x in items.holders():
        if id(x) in iterators:
            raise ConversionError(
                f"The `for` at {caller_place()} takes from the iterator `{name}`, which is used "
                "again, but a tensor decides how far it gets. Loop over a list."
            )
