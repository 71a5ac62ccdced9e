"""Tracing blocks as a run-time conditional or loop.

What a block changes, and to what, is known only once it has run. So it is first run for shapes
alone, with all that it does taken back, and then traced as a function of flat tensors.
"""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from keras import ops

from kerasutils._autograph.rewrite.statements import Site
from kerasutils._autograph.rewrite.syntax import RESULT
from kerasutils._autograph.runtime import context, lists, numbers, values
from kerasutils._autograph.runtime.context import ConversionError, current
from kerasutils._autograph.runtime.side_effects import Snapshot
from kerasutils._autograph.runtime.values import UNBOUND, UNUSED, Leaf, TracedItems, read
from kerasutils._control.cond import Branch, run_time_cond
from kerasutils._core.contents import Change, contents_of, undo
from kerasutils._core.heap import cells_of
from kerasutils._core.masks import keep_mask
from kerasutils._trace import recording
from kerasutils._trace.effect import abstract_evaluation, only_shapes_matter
from kerasutils._trace.listening import NO_VISIT, Visit
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.trace import Purpose, current_trace
from kerasutils.backends.types import Tensor

Result = TypeVar("Result")


class Place:
    """Where a block can leave values: a dict or an object of the call's own, or a subclass's."""

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.target = name, target

    def __str__(self) -> str:
        return {RESULT: "The return value", "": "The value"}.get(self.name, f"`{self.name}`")

    def settle(self) -> bool:
        """Take in what a block has just done, and say if `get` still gives what it gave before."""
        return True

    def get(self) -> list[Any]:
        return [contents_of(self.target)]

    def set(self, new: list[Any]) -> None:
        undo(Change(self.name, self.target, read(new[0])))


class Name(Place):
    is_checked = True  # Whether each read is. If not, the name must not be left unusable.

    def get(self) -> list[Any]:
        return contents_of(self.target) or [UNBOUND]

    def set(self, new: list[Any]) -> None:
        self.target.cell_contents = new[0] if self.is_checked or new[0] is UNBOUND else read(new[0])


class Items(Place):
    """A list. If its length changes, all from `split` on is kept as a count and the last items."""

    def __init__(self, name: str, target: list[Any], before: list[Any]) -> None:
        super().__init__(name, target)
        self.before = before
        self.split: int | None = None

    def settle(self) -> bool:
        pairs = enumerate(zip(self.before, self.target, strict=False))
        moved = [i for i, (a, b) in pairs if a is not b and TracedItems in (type(a), type(b))]
        if not moved and len(self.before) == len(self.target):
            return True
        split = min(*moved[:1], len(self.before), len(self.target))
        if self.split is not None and self.split <= split:
            return True
        self.split = split
        return False

    def appended_since(self, old: list[Any]) -> list[Any]:
        """Give the items that a step has added to `old`, if a loop does no more than add some."""
        pairs = zip(old[self.split :], self.target[self.split :], strict=False)
        is_kept = len(old) > len(self.before) == self.split and all(a is b for a, b in pairs)
        return self.target[len(old) :] if is_kept else []

    def get(self) -> list[Any]:
        if self.split is None:
            return [list(self.target)]
        rest = self.target[self.split :]
        tail = [lists.from_end(rest, place + 1) for place in range(lists.TAIL)]
        return [self.target[: self.split], numbers.as_number(lists.length_of(rest)), *tail]

    def set(self, new: list[Any]) -> None:
        items = list(read(new[0]))
        if self.split is not None:
            count, *tail = new[1:]
            if type(count) is numbers.Number:  # Python could hold no longer list either.
                count = count.within(numbers.clipped(count.range, (0, numbers.SIZES[1])))
            is_known = type(count) is int and count <= len(tail)
            items += map(read, tail[:count][::-1]) if is_known else [TracedItems(count, tail)]
            current().has_traced_lists |= not is_known
        self.target[:] = items


class _OuterName(Name):
    is_checked = False


def _place_for(change: Change) -> Place:
    if isinstance(change.target, list):
        return Items(*change)
    return (_OuterName if isinstance(change.target, types.CellType) else Place)(*change[:2])


Values = list[Any]  # Those of all the places, in a row.
EXPRESSION = Site(labels=("the value before `if`", "the value after `else`"))


class _Forbidden(Exception):
    """A block has changed an object that cannot be carried."""


@dataclasses.dataclass  # So that the search for tensors with masks finds its blocks.
class BlockState:
    """The places that some blocks change. At first these are the names of their site.

    A run may find more, such as a list that it appends to. `is_settled` is then false, and all
    values from before are of no use.
    """

    blocks: list[Callable]
    site: Site
    extra: Iterable[Name] = ()
    given: Any = None  # What the blocks get as an argument.

    def __post_init__(self) -> None:
        sharing = self.blocks if self.site.names else ()
        cells = {name: cell for block in sharing for name, cell in cells_of(block).items()}
        own = [Name(name, cells[name]) for name in self.site.names if name in cells]
        self.names = {place.name: place for place in (*self.extra, *own)}
        self.places: list[Place] = list(self.names.values())
        self.snapshot = Snapshot([*self.blocks, self.given], [x.target for x in self.places])
        self.is_settled = True
        self.raised: BaseException | None = None  # By the last run, if it did not get to its end.
        current().is_traced = True
        if only_shapes_matter():
            self._recall_places()

    def _recall_places(self) -> None:
        """Start with what earlier runs found, or each level of nesting would double the time."""
        for old in current().learned.get((id(self.site), Place), ()):
            if id(old.target) in self.snapshot.seen and self.snapshot.is_own(old.target):
                place = _place_for(Change(old.name, old.target, contents_of(old.target)))
                if isinstance(place, Items) and old.split == len(old.before):
                    place.split = len(place.before)
                self.places.append(place)

    def get(self) -> Values:
        """Give the values now, with `UNUSED` for each name that nothing will read."""
        site = self.site
        has_jumped = self.names[site.flag].get()[0] if site.flag in self.names else None
        may_be_cut = site.has_else and current().max_steps is not None  # As if by a `break`.
        needed = site.live if has_jumped is not True else frozenset()
        if may_be_cut or (site.flag and has_jumped is not False):
            needed |= site.live_after_jumps
        unused = [self.names.get(name) for name in site.names if name not in needed]
        parts = [[UNUSED] if place in unused else place.get() for place in self.places]
        self._owners = [place for place, part in zip(self.places, parts, strict=True) for _ in part]
        return [value for part in parts for value in part]

    def set(self, new: Values) -> None:
        for place in self.places:
            pairs = zip(self._owners, new, strict=True)
            place.set([value for owner, value in pairs if owner is place])

    def spec_of(self, found: Values) -> Values:
        return [values.spec_of(x, self.snapshot.seen) for x in found]

    def merged(self, left: Values, right: Values, kind: str, *of_loop: bool) -> Values:
        changed = {id(place.target) for place in self.places}
        meeting = values.Meeting(f"{kind} at {self.snapshot.place}", changed, *of_loop)
        return [
            meeting._replace(broadcasts_zero=place.name != RESULT).merged(a, b, str(place))
            for place, a, b in zip(self._owners, left, right, strict=True)
        ]

    def growing(self) -> list[Items]:
        return [x for x in self.places if isinstance(x, Items) and x.split is not None]

    def run(self, block: Callable[[], Any], start: Values | None = None) -> Values:
        """Run `block`, from `start` or else the present values, and give what it leaves."""
        try:
            return self._run(block, start)
        except _Forbidden as forbidden:
            refusal = forbidden.args[0]
        self.snapshot.is_strict = True  # Once more, to find the line.
        try:
            self._run(block, start)
        except Exception as error:
            refusal = error if isinstance(error, ConversionError) else refusal
        refusal.can_retry = self.snapshot.is_restored
        raise refusal

    def _run(self, block: Callable[[], Any], start: Values | None) -> Values:
        call, saved = current(), [(name, name.get()) for name in self.names.values()]
        outer, call.snapshot, self.raised = call.snapshot, self.snapshot, None
        self.snapshot.runs += 1
        changes = escaped = None
        try:
            if start is not None:
                self.set(start)
            try:
                with self.snapshot.watching_calls():
                    block()
            except BaseException as error:
                if error is not call.raised:
                    raise
                call.raised, self.raised = None, error
                context.fail_with(error, True)
            for change in (changes := self.snapshot.changes()):
                self._take_in(change)
            found = self.get()
            return [UNUSED] * len(found) if self.raised else found
        except Exception as error:
            vars(escaped := error)[context.ESCAPED] = True
            raise
        finally:
            call.snapshot = outer
            self.snapshot.restore(self.snapshot.changes() if changes is None else changes)
            if escaped and not self.snapshot.is_restored:
                escaped.can_retry = False  # type: ignore[attr-defined]
            for name, old in saved:
                name.set(old)

    def _take_in(self, change: Change) -> None:
        if self.snapshot.is_only_cached(change):
            return
        if not self.snapshot.can_carry(change):
            raise _Forbidden(self.snapshot.refusal_of(change))
        place = next((x for x in self.places if x.target is change.target), None)
        if place is None:
            self.places.append(place := _place_for(change))
            self.is_settled = False
            if self.site is not EXPRESSION:
                current().learned[id(self.site), Place] = self.places[len(self.names) :]
        self.is_settled &= place.settle()


Padding = dict[int, Tensor]  # Zeros, by the position of their leaf.


def _held_back(function: Callable[[], Values], keeps_effects: bool = False) -> Values:
    found: list[Values] = []
    outcome = recording.record(lambda: found.append(function()), carried={})
    if keeps_effects:
        recording.apply(outcome)
    return found[0]


def _abstract_eval(scope: BlockState, run: Callable[[Flat], Values], examples: Flat) -> Values:
    """Give the specs of what `run` leaves."""
    found: Values = []

    def look(tensors: Flat) -> None:
        tensors = list(map(keep_mask, tensors, examples))
        found[:] = scope.spec_of(_held_back(lambda: run(tensors)))  # TensorFlow may trace twice.

    with abstract_evaluation():
        backend.loops.abstract_eval(look, examples)
    recording.initialize_variables()
    return found


def _paired(specs: Values, found: Values) -> list[tuple[Leaf, Any]]:
    return [pair for each in zip(specs, found, strict=True) for pair in values.leaves_of(*each)]


def _padding(specs: Values, lacking: Values, donor: Callable[[Flat], Values], xs: Flat) -> Padding:
    """Make zeros for what `lacking` has no tensor for. `donor(xs)` shows any unknown sizes."""
    padding, unknown = Padding(), dict[int, Leaf]()
    for position, (leaf, x) in enumerate(_paired(specs, lacking)):
        if not leaf.lacks(x):
            continue
        like = (y for y in xs if only_shapes_matter() and tuple(y.shape) == tuple(leaf.shape))
        if leaf.storage is None:
            padding[position] = leaf.tensor(0)
        elif all(type(n) is int for n in leaf.shape):
            zeros = np.zeros if leaf.is_array else ops.zeros
            padding[position] = leaf.tensor(zeros(tuple(leaf.shape), leaf.dtype))
        elif not leaf.is_array and (y := next(like, None)) is not None:
            padding[position] = ops.zeros_like(y, leaf.dtype)
        else:
            unknown[position] = leaf

    def wanted(tensors: Flat) -> Flat:
        given = _paired(specs, _held_back(lambda: donor(tensors)))
        return [leaf.tensor(given[position][1]) for position, leaf in unknown.items()]

    if unknown:
        with abstract_evaluation():
            padding |= zip(unknown, backend.loops.zeros_like_results(wanted, xs), strict=True)
    return padding


def _flat(specs: Values, found: Values, padding: Padding) -> Flat:
    pairs = enumerate(_paired(specs, found))
    return [padding[p] if p in padding else leaf.tensor(x) for p, (leaf, x) in pairs]


def _filled(specs: Values, tensors: Flat) -> Values:
    remaining = iter(tensors)
    return [values.filled(spec, remaining) for spec in specs]


def run_if(
    pred: Tensor, blocks: Sequence[Callable], scope: BlockState, events: Visit = NO_VISIT
) -> None:
    """Run the first block or the second, and leave the places of `scope` with what it gives."""
    labels = ("", "") if events is NO_VISIT else scope.site.labels
    runs: list[Callable[[], Values]] = [functools.partial(BlockState.run, scope, b) for b in blocks]
    # For shapes alone, each block runs once, or each level of nesting would double the time.
    is_once = current_trace().purpose is Purpose.SHAPES or only_shapes_matter()
    scope.is_settled = False
    while not scope.is_settled:
        scope.is_settled, results, specs, errors = True, [], [], []
        for run in runs:
            if is_once:
                results.append(_held_back(run, keeps_effects=True))
                specs.append(scope.spec_of(results[-1]))
            else:
                specs.append(_abstract_eval(scope, lambda _, run=run: run(), []))  # type: ignore[misc]
            errors.append(scope.raised)
    if is_once:
        runs = [functools.partial(list, found) for found in results]
    merged = scope.merged(specs[0], specs[1], "the condition")

    def branch(own: int) -> Branch:
        padding = _padding(merged, specs[own], lambda _: runs[1 - own](), [])
        return Branch(labels[own], lambda: _flat(merged, runs[own](), padding), events, not own)

    tensors = run_time_cond(pred, branch(0), branch(1), None)
    if all(errors):  # No path goes on.
        current().raised = errors[0]
        raise errors[0]  # type: ignore[misc]
    scope.set(_filled(merged, tensors))


def run_switch(
    index: Tensor, blocks: Sequence[Callable], scope: Callable[[slice], BlockState], first: int = 0
) -> None:
    """Run the block at `index`, by a balanced tree. `scope` gives that of a slice of the blocks."""
    if len(blocks) == 1:
        return blocks[0]()
    middle = len(blocks) // 2
    left = functools.partial(run_switch, index, blocks[:middle], scope, first)
    right = functools.partial(run_switch, index, blocks[middle:], scope, first + middle)
    return run_if(index < first + middle, (left, right), scope(slice(first, first + len(blocks))))


def choose_traced(pred: Tensor, *functions: Callable, events: Visit = NO_VISIT) -> Any:
    """Choose a value at run time."""
    result = Name("", types.CellType(UNUSED))
    blocks = [lambda function=function: result.set([function()]) for function in functions]
    run_if(pred, blocks, BlockState(list(functions), EXPRESSION, [result]), events)
    return read(result.get()[0])


def peek(question: Callable[[], bool], scope: BlockState) -> bool:
    """Give the answer of code that is run for shapes alone, with its changes taken back."""
    answers: list[bool] = []
    _abstract_eval(scope, lambda _: scope.run(lambda: answers.append(question())), [])
    return any(answers)


def is_tracing_loops() -> bool:
    return backend.loops.is_tracing() and backend.loops.has_loops()


class _TooNarrow(Exception):
    """A step has given more than the loop carries. The argument has the specs of what it gave."""


@dataclasses.dataclass  # So that the search for tensors with masks finds its scope.
class LoopBody:
    """A block as a function from flat tensors to flat tensors.

    What it must carry is a fixed point: a value that has become a tensor may change others. Each
    trace of a step checks the specs so far, and `run` starts again with wider ones if it must.

    Args:
        block: Takes tensors like `examples`, such as a counter or rows.
        is_by_sizes: Whether sizes alone decide the number of steps.
    """

    block: Callable[[Flat], Any]
    scope: BlockState
    examples: Flat
    is_by_sizes: bool = False

    def run(self, loop: Callable[[], Result]) -> Result:
        """Call `loop`, which runs `step` from `first` on, until the specs are wide enough."""
        self._reset()
        learned, key = current().learned, (id(self.scope.site), *(str(x.shape) for x in self.first))
        if only_shapes_matter() and key in learned:
            # With the specs of the last time, an inner loop is traced once for each outer trace.
            with contextlib.suppress(Exception):  # Whatever is wrong will show again below.
                self._adopt(self._merged(learned[key]))
                if not any(map(values.is_conflict, self.specs)):
                    return loop()
            self._reset()
        # Where a step really runs, it cannot be taken back.
        may_restart = only_shapes_matter() or is_tracing_loops()
        while self._widen(_abstract_eval(self.scope, self._run, [*self.first, *self.examples])):
            if may_restart:
                break
        while True:
            try:
                result = loop()
            except _TooNarrow as error:
                self._widen(*error.args)
            else:
                learned[key] = list(map(values.leaves_only, self.specs))
                return result

    def _reset(self) -> None:
        self.scope.is_settled, start = True, self.scope.get()
        # A size that the loop rebinds will be a tensor, and some ops take only that form of it.
        specs = self.scope.spec_of(start)
        self.specs: Values = [values.leaf_for(x) if numbers.is_open_size(x) else x for x in specs]
        self._after = self.specs  # Those of what the last step gave.
        self.first = _flat(self.specs, start, {})

    def _run(self, tensors: Flat) -> Values:
        start, extra = _filled(self.specs, tensors), tensors[len(self.first) :]
        return self.scope.run(lambda: self.block(extra), start)

    def _widen(self, after: Values) -> bool:
        """Carry whatever else a step changes, and say if there was any."""
        if not self.scope.is_settled:
            self._reset()
            return True
        is_wider = not self._fits(merged := self._merged(after))
        self._adopt(merged)
        return is_wider

    def _merged(self, other: Values) -> Values:
        return self.scope.merged(self.specs, other, "the loop", True, self.is_by_sizes)

    def _fits(self, merged: Values) -> bool:
        return list(map(values.form_of, merged)) == list(map(values.form_of, self.specs))

    def _adopt(self, specs: Values) -> None:
        start, arguments = _filled(self.specs, self.first), [*self.first, *self.examples]
        self.first = _flat(specs, start, _padding(specs, start, self._run, arguments))
        self.specs = specs

    def step(self, state: Flat, extra: Flat) -> Flat:
        after = self.scope.spec_of(found := self._run([*state, *extra]))
        if not (self.scope.is_settled and self._fits(merged := self._merged(after))):
            raise _TooNarrow(after)
        pairs = zip(_paired(self.specs, found), state, strict=True)
        self.specs, self._after = merged, after  # `merged` knows more of which tensors are one.
        return [
            old if x is UNUSED else ops.zeros_like(old) if leaf.lacks(x) else leaf.tensor(x)
            for (leaf, x), old in pairs
        ]

    def finish(self, state: Flat, has_stepped: bool) -> None:
        """After a step, what started as a number is no longer one if every step gives a tensor."""
        pairs = zip(_filled(self.specs, state), self._after, strict=True)
        is_tensor = lambda spec: has_stepped and type(spec) is Leaf and spec.storage  # noqa: E731
        self.scope.set([x.tensor if values.is_mixed(x) and is_tensor(y) else x for x, y in pairs])
