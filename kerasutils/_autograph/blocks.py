"""Running blocks of Python that bind names as a run-time conditional or loop.

Which names change, and to what, is known only once a block has run. So it is first sketched, and
then traced as a function of flat tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from kerasutils._autograph.side_effects import under_condition
from kerasutils._autograph.values import Merged, Undefined, leaves_of, merge, outlined, read
from kerasutils._control.cond import Branch, run_time_cond
from kerasutils._control.state import read_tensor
from kerasutils._core.masks import keep_mask
from kerasutils._trace import recording
from kerasutils._trace.effect import only_shapes_matter, sketching
from kerasutils._trace.listening import UNHEARD, visit
from kerasutils.backends import backend
from kerasutils.backends.frames import caller_place
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Tensor

Values = Sequence[Any]  # One for each name.
Blanks = list[dict[tuple, Tensor]]  # For each name, zeros by their path.


class Names(NamedTuple):
    """The names that a statement may bind, and the user's functions that its blocks became."""

    names: Sequence[str]
    get: Callable[[], Values]
    set: Callable[[Values], None]
    functions: list[Callable]

    def run(self, block: Callable[[], Any], values: Values, place: str) -> Values:
        """Run `block` from `values`, and give what it leaves. The names keep what they had."""
        before = self.get()
        self.set(values)
        try:
            with under_condition(place, self.functions, self.names):
                block()
            return self.get()
        finally:
            self.set(before)


def _held_back(function: Callable[[], Values], keeps_effects: bool = False) -> Values:
    found: list[Values] = []
    outcome = recording.record(lambda: found.append(function()), carried={})
    if keeps_effects:
        recording.apply(outcome)
    return found[0]


def _sketch(function: Callable[[Flat], tuple[Values, Values]], examples: Flat) -> list[Any]:
    """`function` gives the values before and after a block. Give the outlines of the latter."""
    found: list[Any] = []

    def look(tensors: Flat) -> None:
        tensors = list(map(keep_mask, tensors, examples))
        before, after = _held_back(lambda: function(tensors))
        found.extend(map(outlined, after, before))

    with sketching():
        backend.loops.sketch(look, examples)
    recording.initialize_variables()
    return found


def _blanks(
    merged: list[Merged], lacking: Values, donor: Callable[[Flat], Values], examples: Flat
) -> Blanks:
    """Make zeros for what `lacking` has no tensor for, like those that `donor` gives."""
    paths = [each.lacks(value) for each, value in zip(merged, lacking, strict=False)]
    if not any(paths):
        return [{} for _ in paths]

    def wanted(tensors: Flat) -> Flat:
        pairs = zip(_held_back(lambda: donor(tensors)), paths, strict=False)
        return [read_tensor(leaves_of(value)[p], "a value") for value, own in pairs for p in own]

    with sketching():
        zeros = iter(backend.loops.blanks(wanted, examples))
    return [{path: next(zeros) for path in own} for own in paths]


def _flat(merged: list[Merged], values: Values, blanks: Blanks | None = None) -> Flat:
    triples = zip(merged, values, blanks or [{}] * len(merged), strict=False)
    return [x for each, value, zeros in triples for x in each.tensors(value, zeros)]


def _filled(merged: list[Merged], tensors: Flat) -> list[Any]:
    remaining = iter(tensors)
    return [each.filled(remaining) for each in merged]


def run_if(
    pred: Tensor,
    blocks: Sequence[Callable[[], Any]],
    labels: Sequence[str],
    scope: Names,
    kept: int,
) -> None:
    """Run one of two blocks. Later code reads only the first `kept` names. "" labels no branch."""
    place, before = caller_place(), scope.get()
    runs: list[Callable[[], Values]] = [
        functools.partial(scope.run, b, before, place) for b in blocks
    ]
    if only_shapes_matter():  # Once is enough, or the time would double at each level of nesting.
        seen = [_held_back(run, keeps_effects=True) for run in runs]
        runs = [functools.partial(list, values) for values in seen]
    else:
        seen = [_sketch(lambda _, run=run: (before, run()), []) for run in runs]  # type: ignore[misc]
    where = f"the condition at {place}"
    by_name = zip(scope.names[:kept], *seen, strict=False)
    merged = [merge(name, a, b, where) for name, a, b in by_name]

    seen_by = visit("cond") if any(labels) else UNHEARD

    def branch(own: int) -> Branch:
        blanks = _blanks(merged, seen[own], lambda _: runs[1 - own](), [])
        return Branch(labels[own], lambda: _flat(merged, runs[own](), blanks), seen_by, not own)

    scope.set([*_filled(merged, run_time_cond(pred, branch(0), branch(1), None)), *before[kept:]])


class LoopBody:
    """A block as a function from flat tensors to flat tensors."""

    def __init__(
        self, block: Callable[[Flat], Any], scope: Names, examples: Flat, is_strict: bool
    ) -> None:
        """`block` takes tensors like `examples`, such as a counter or slices.

        A name that cannot be carried raises when it is read, or at once if `is_strict`.
        """
        self._block, self._scope, self._place = block, scope, caller_place()
        self._merged = [Merged(value, {}) for value in scope.get()]
        self.first: Flat = []
        while self._widen(examples):  # A number that has become a tensor may change others.
            pass
        for each in self._merged if is_strict else ():
            read(each.outline)

    def _run(self, tensors: Flat) -> tuple[Values, Values]:
        before, extra = _filled(self._merged, tensors), tensors[len(self.first) :]
        return before, self._scope.run(lambda: self._block(extra), before, self._place)

    def _widen(self, examples: Flat) -> bool:
        """Carry whatever else a step changes, and say if there was any."""
        values, arguments = _filled(self._merged, self.first), [*self.first, *examples]

        def from_outlines(tensors: Flat) -> tuple[Values, Values]:
            return [each.outline for each in self._merged], self._run(tensors)[1]

        triples = zip(self._scope.names, values, _sketch(from_outlines, arguments), strict=True)
        merged = [merge(*each, f"the loop at {self._place}") for each in triples]
        blanks = _blanks(merged, values, lambda tensors: self._run(tensors)[1], arguments)
        is_wider = list(map(_form, merged)) != list(map(_form, self._merged))
        self._merged, self.first = merged, _flat(merged, values, blanks)
        return is_wider

    def step(self, state: Flat, extra: Flat) -> Flat:
        after = self._run([*state, *extra])[1]
        remaining = iter(state)
        own = [{path: next(remaining) for path in each.slots} for each in self._merged]
        kept = [
            {p: ops.zeros_like(xs[p]) for p in each.lacks(x)}
            for each, x, xs in zip(self._merged, after, own, strict=True)
        ]
        return _flat(self._merged, after, kept)

    def finish(self, state: Flat) -> None:
        self._scope.set(_filled(self._merged, state))


def _form(merged: Merged) -> Any:
    if type(merged.outline) is Undefined:
        return None
    return {path: slot.dtype for path, slot in merged.slots.items()}
