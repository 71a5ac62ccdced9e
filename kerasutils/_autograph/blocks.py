"""Tracing blocks as a run-time conditional or loop.

What a block changes, and to what, is known only once it has run. So it is first sketched, and then
traced as a function of flat tensors.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from kerasutils._autograph.numbers import is_size
from kerasutils._autograph.places import Name
from kerasutils._autograph.running import current
from kerasutils._autograph.scope import Scope, Values
from kerasutils._autograph.syntax.sites import Site
from kerasutils._autograph.values import UNUSED, Slot, filled, form_of, read, slot_for, slots_of
from kerasutils._control.cond import Branch, run_time_cond
from kerasutils._core.masks import keep_mask
from kerasutils._trace import recording
from kerasutils._trace.effect import only_shapes_matter, sketching
from kerasutils._trace.listening import UNHEARD, Visit
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Tensor

Blanks = dict[int, Tensor]  # Zeros, by the position of their slot.


def _held_back(function: Callable[[], Values], keeps_effects: bool = False) -> Values:
    found: list[Values] = []
    outcome = recording.record(lambda: found.append(function()), carried={})
    if keeps_effects:
        recording.apply(outcome)
    return found[0]


def _sketch(scope: Scope, run: Callable[[Flat], Values], examples: Flat) -> Values:
    """Give the outlines of what `run` leaves."""
    found: Values = []

    def look(tensors: Flat) -> None:
        tensors = list(map(keep_mask, tensors, examples))
        found.extend(scope.outlined(_held_back(lambda: run(tensors))))

    with sketching():
        backend.loops.sketch(look, examples)
    recording.initialize_variables()
    return found


def _paired(outlines: Values, found: Values) -> list[tuple[Slot, Any]]:
    return [pair for each in zip(outlines, found, strict=True) for pair in slots_of(*each)]


def _blanks(outlines: Values, lacking: Values, donor: Callable[[Flat], Values], xs: Flat) -> Blanks:
    """Make zeros for what `lacking` has no tensor for. `donor(xs)` shows any unknown sizes."""
    pairs = enumerate(_paired(outlines, lacking))
    slots = {position: slot for position, (slot, x) in pairs if slot.lacks(x)}
    unknown = [p for p, slot in slots.items() if not all(type(n) is int for n in slot.shape)]
    blanks = {p: ops.zeros(tuple(s.shape), s.dtype) for p, s in slots.items() if p not in unknown}

    def wanted(tensors: Flat) -> Flat:
        given = _paired(outlines, _held_back(lambda: donor(tensors)))
        return [slots[position].tensor(given[position][1]) for position in unknown]

    if unknown:
        with sketching():
            blanks |= zip(unknown, backend.loops.blanks(wanted, xs), strict=True)
    return blanks


def _flat(outlines: Values, found: Values, blanks: Blanks) -> Flat:
    pairs = enumerate(_paired(outlines, found))
    return [blanks[p] if p in blanks else slot.tensor(x) for p, (slot, x) in pairs]


def _filled(outlines: Values, tensors: Flat) -> Values:
    remaining = iter(tensors)
    return [filled(outline, remaining) for outline in outlines]


def run_if(
    pred: Tensor,
    blocks: Sequence[Callable[[], Any]],
    scope: Scope,
    labels: Sequence[str] = ("", ""),
    heard: Visit = UNHEARD,
) -> None:
    """Run the first block or the second, and leave the places of `scope` with what it gives."""
    runs: list[Callable[[], Values]] = [functools.partial(Scope.run, scope, b) for b in blocks]
    is_once = only_shapes_matter()  # Or the time would double at each level of nesting.
    scope.is_settled = False
    while not scope.is_settled:
        scope.is_settled, results, outlines, errors = True, [], [], []
        for run in runs:
            if is_once:
                results.append(_held_back(run, keeps_effects=True))
                outlines.append(scope.outlined(results[-1]))
            else:
                outlines.append(_sketch(scope, lambda _, run=run: run(), []))  # type: ignore[misc]
            errors.append(scope.raised)
    if is_once:
        runs = [functools.partial(list, found) for found in results]
    merged = scope.merged(outlines[0], outlines[1], "condition")

    def branch(own: int) -> Branch:
        blanks = _blanks(merged, outlines[own], lambda _: runs[1 - own](), [])
        return Branch(labels[own], lambda: _flat(merged, runs[own](), blanks), heard, not own)

    tensors = run_time_cond(pred, branch(0), branch(1), None)
    if all(errors):  # No path goes on.
        current().raised = errors[0]
        raise errors[0]  # type: ignore[misc]
    scope.set(_filled(merged, tensors))


def either(
    pred: Tensor,
    true_fn: Callable[[], Any],
    false_fn: Callable[[], Any],
    labels: Sequence[str] = ("", ""),
    heard: Visit = UNHEARD,
) -> Any:
    """Choose a value at run time."""
    result = Name("", types.CellType(UNUSED))
    blocks = [lambda: result.set([true_fn()]), lambda: result.set([false_fn()])]
    run_if(pred, blocks, Scope([true_fn, false_fn], Site(), [result]), labels, heard)
    return read(result.get()[0])


@dataclasses.dataclass  # So that the search for tensors with masks finds its scope.
class LoopBody:
    """A block as a function from flat tensors to flat tensors.

    Args:
        block: Takes tensors like `examples`, such as a counter or rows.
    """

    block: Callable[[Flat], Any]
    scope: Scope
    examples: Flat

    def __post_init__(self) -> None:
        self.scope.is_settled = False
        while not self.scope.is_settled:
            self.scope.is_settled, start = True, self.scope.get()
            # A size that the loop rebinds will be a tensor, and some ops take only that form of it.
            self.outlines: Values = [
                slot_for(x) if is_size(x) and not isinstance(x, int) else x
                for x in self.scope.outlined(start)
            ]
            self.first = _flat(self.outlines, start, {})
            while self._widen():  # A value that has become a tensor may change others.
                pass

    def _run(self, tensors: Flat) -> Values:
        start, extra = _filled(self.outlines, tensors), tensors[len(self.first) :]
        return self.scope.run(lambda: self.block(extra), start)

    def _widen(self) -> bool:
        """Carry whatever else a step changes, and say if there was any."""
        arguments = [*self.first, *self.examples]
        after = _sketch(self.scope, self._run, arguments)
        if not self.scope.is_settled:
            return False
        merged = self.scope.merged(self.outlines, after, "loop")
        start = _filled(self.outlines, self.first)
        first = _flat(merged, start, _blanks(merged, start, self._run, arguments))
        is_wider = list(map(form_of, merged)) != list(map(form_of, self.outlines))
        self.outlines, self.first = merged, first
        return is_wider

    def step(self, state: Flat, extra: Flat) -> Flat:
        pairs = zip(_paired(self.outlines, self._run([*state, *extra])), state, strict=True)
        return [
            old if x is UNUSED else ops.zeros_like(old) if slot.lacks(x) else slot.tensor(x)
            for (slot, x), old in pairs
        ]

    def finish(self, state: Flat) -> None:
        self.scope.set(_filled(self.outlines, state))
