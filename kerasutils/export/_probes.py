"""The inputs on which an artifact is compared with its model, and the model's answers to them."""

import enum
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.comparing import is_exact
from kerasutils._probing.coverage import BranchId, untaken
from kerasutils._probing.errors import shortened
from kerasutils.backends.types import SizeTest
from kerasutils.export import _values
from kerasutils.export._live import Answer, LiveModel, Refusal, State
from kerasutils.export._sizes import Forks, Sizes
from kerasutils.export._values import Guard, Values

_CALLS, _MAX_CALLS = 6, 40  # How many calls in a row a model with state gets.
_DRAWS = 16  # How many large batches a model with integer outputs gets.
_LARGEST_HALF = 40  # Its cube still fits in float16.
_MAX_STATE = 2**20  # A probe of sizes keeps no more elements of state than this.


class Kind(enum.IntEnum):
    """Where a probe's values come from. The later kinds are further from any real input."""

    REAL = enum.auto()  # The caller's own, at any size.
    VARIED = enum.auto()
    TIED = enum.auto()
    FAR_OUT = enum.auto()
    HUGE = enum.auto()  # From here on, the artifact may fail where the model answers.
    NONFINITE = enum.auto()  # Or a mask that leaves nothing, which makes such values.
    EMPTY = enum.auto()


class Probe(NamedTuple):
    where: str  # Completes "The exported model fails ...".
    batch: Batch
    answer: Answer
    kind: Kind = Kind.REAL
    resized: Any = MappingProxyType({})  # From each axis that differs from the example's, its size.
    start: State | None = None  # What the probe before it left, if it follows on from that one.
    guard: Guard | None = None  # The check that would keep such input out of the artifact.
    forced: BranchId | None = None


class Refused(NamedTuple):
    """An input that the model itself does not take."""

    where: str
    batch: Batch
    refusal: Refusal
    resized: Any = MappingProxyType({})
    guard: Guard | None = None


class Prober:
    """Runs the live model on each probe once, however many writers are then tried."""

    def __init__(
        self, live: LiveModel, example: Batch, more_examples: Sequence[Batch], values: Any
    ) -> None:
        self.live, self.example, self.values = live, example, Values(example, values)
        self.probes = [Probe("on the example", example, live.usual)]
        for position, batch in enumerate(more_examples):
            self.probes.append(Probe(f"on `more_examples[{position}]`", batch, live.answer(batch)))
        self._given = [example, *more_examples]
        self.refused: list[Refused] = []
        self.sequence: list[Probe] = []
        self._sizes = Sizes(example, sum(y.size for y in live.usual.outputs))
        self.forks = Forks(live, example, self._sizes)
        self._by_sizes: dict[frozenset, Probe | None] = {}
        self._for_branches = self.values.varied(example, _values.FOR_BRANCHES)
        self._left_out: list[str] = []
        self._has_usual_probes = False

    def add_all(
        self, tests: Iterable[SizeTest], traced: Batch, branches: Collection[BranchId]
    ) -> None:
        """Add the probes for one trace, which met these tests of sizes and these branches."""
        if not self._has_usual_probes:
            self._has_usual_probes = True
            self.add_sizes()
            # A runtime that skips an empty call may leave the other sizes of the call before.
            grown = [probe.batch for probe in self.probes if len(probe.resized) > 1]
            self.probes += self._emptied(grown[0]) if grown else []
            self._add_values()
        for fork in self.forks.places:
            self._add(dict(sorted(fork)))
        for test in tests:
            for sizes in self._sizes.past(test, traced):
                self._add(sizes)
        # Change the example's values, and keep each change that takes a new path.
        while untaken(branches, self.branches) and (varied := next(self._for_branches, None)):
            if (new := self._made_up(*varied)) and new.answer.branches - self.branches:
                self.probes.append(new)
        self._add_sequence(branches)

    @functools.cached_property
    def empty(self) -> list[Probe]:
        return self._emptied(self.example)

    def _emptied(self, example: Batch) -> list[Probe]:
        """Cut each dynamic axis to nothing."""
        probes = []
        for axis in example.axes:
            batch = example.resized(axis, 0)
            guard = Guard(f"when {batch.describe(axis)} has size 0", nonempty=axis.members)
            if probe := self._made_up(guard.when, batch, Kind.EMPTY, guard):
                probes.append(probe._replace(answer=probe.answer._replace(state=None)))
        return probes

    def hopeless_axes(self) -> list[Guard]:
        """Give a guard for each axis that the model has no answer for when it is empty."""
        lost = [p for p in self.empty if any((y != y).any() for y in p.answer.outputs)]
        guards = [probe.guard for probe in lost] + [each.guard for each in self.refused]
        return [guard for guard in guards if guard and guard.nonempty]

    def add_sizes(self) -> None:
        """Probe every dynamic axis. Raises if the model fails at a size that must work."""
        axes = self.example.axes
        runs = list(map(self._sizes.near, axes))
        # All axes move at once, each from another point of its run, to keep the probes few.
        for step in range(max(map(len, runs), default=0)):
            sizes = {
                a: run[(step + 3 * i) % len(run)]
                for i, (a, run) in enumerate(zip(axes, runs, strict=True))
            }
            if not self._add(sizes):
                for axis, size in sizes.items():
                    self._add({axis: size})
        for axis, run in zip(axes, runs, strict=True):
            rounds = self.live.python_path.rounds and axis.name != "batch"
            for size in self._sizes.far(axis) + (self._sizes.on_edges(axis) if rounds else []):
                if size not in run:
                    self._add({axis: size})

    def _add_values(self) -> None:
        values, model = self.values, self.live.model
        varied = list(values.varied(self.example, _values.ALWAYS))
        paddings = {x for layer in flatten_layers(model) for x in _paddings_of(layer)}
        varied += values.varied(self.example, _values.with_blank_rows(sorted(paddings)))
        # A small fault changes a route or an `argmax` in only a few rows of very many.
        large = self._sizes.many_rows(sum(math.prod(w.shape) for w in model.weights))
        if large and not self._made_up("on the example in many rows", large):
            large = None  # It may loop over its rows, and so be stopped on each of these probes.
        draws = _DRAWS if any(map(is_exact, self.live.usual.outputs)) else 1
        varied += values.varied(large, _values.in_many_rows(draws)) if large else ()
        self.probes += filter(None, itertools.starmap(self._made_up, varied))
        dtypes = {layer.compute_dtype for layer in flatten_layers(model)}
        dtypes |= {x.dtype.name for x in self.example.arrays}
        limit = _LARGEST_HALF if "float16" in dtypes else math.inf
        for kind, table in ((Kind.TIED, _values.TIED), (Kind.FAR_OUT, _values.FAR_OUT)):
            drawn = values.drawn(large or self.example, table, limit)
            self.probes += filter(None, (self._made_up(*each, kind) for each in drawn))
        for base in filter(None, (self.example, large)):
            self._add_guarded(values.nonfinite(base), Kind.NONFINITE)
        self._add_guarded(values.zero_rows(self.example), Kind.NONFINITE)
        tensors = [probe.answer.largest for probe in self.probes if probe.kind is Kind.FAR_OUT]
        if tensors and max(tensors) > 2 * min(tensors):  # As for a duration. They would not fit.
            self._left_out.append("Floats beyond 1e6, since they make more work.")
        elif limit == math.inf:
            # A runtime picks the order of a sum by its length.
            uneven = functools.reduce(_uneven, self.example.axes, base := large or self.example)
            self._add_guarded(values.huge(uneven if self.live.works(uneven) else base), Kind.HUGE)

    def _add_guarded(self, batches: Iterable[tuple[Guard, Batch]], kind: Kind) -> None:
        for guard, batch in batches:
            # No guard may refuse what the caller's own examples hold.
            own = None if any(map(guard.refuses, self._given)) else guard
            self.probes += filter(None, [self._made_up(guard.when, batch, kind, own)])

    def _add_sequence(self, wanted: Collection[BranchId]) -> None:
        """Call a model with state several times in a row, and longer if a branch is left."""
        if self.sequence or not self.live.state:
            return
        steps = [p for p in self.probes if p.kind <= Kind.VARIED and not p.resized]
        steps = [p for p in steps if not self.is_void(p.answer)]
        steps += [probe for probe in self.probes if probe.resized][:1]
        state: State = {}
        for number, step in enumerate(itertools.islice(itertools.cycle(steps), _MAX_CALLS), 1):
            if number > max(_CALLS, len(steps) + 1) and not untaken(wanted, self.branches):
                break
            where = f"in call {number} of a sequence, {step.where}"
            answer = self.live.try_next(step.batch, state)
            if isinstance(answer, Refusal):  # A cache may be full.
                self.refused.append(Refused(where, step.batch, answer._replace(is_by_check=False)))
                break
            kind = step.kind if number == 1 else Kind.VARIED
            self.sequence.append(Probe(where, step.batch, answer, kind, start=state or None))
            state = answer.state or {}

    @property
    def branches(self) -> set[BranchId]:
        return self.branches_of([*self.probes, *self.sequence])

    def branches_of(self, probes: Iterable[Probe]) -> set[BranchId]:
        """Give the branches that these probes test. One that ends in NaN says little of its own."""
        telling = (p for p in probes if p.kind <= Kind.FAR_OUT and not self.is_void(p.answer))
        return set().union(*(probe.answer.branches for probe in telling))

    def is_void(self, answer: Answer) -> bool:
        """Whether an output is empty or holds NaN, unlike on the example."""
        voids = (
            [not y.size or (y != y).any() for y in a.outputs] for a in (answer, self.live.usual)
        )
        return any(is_now and not is_usually for is_now, is_usually in zip(*voids, strict=False))

    def forced(self, branch: BranchId) -> list[Probe] | Refusal:
        """Give the probes again with the model made to take `branch`, or else why it cannot be."""
        by_size = sorted(
            (p for p in self.probes if p.resized), key=lambda p: max(p.resized.values())
        )
        usual = [p for p in self.probes if not p.resized and p.kind < Kind.EMPTY] + by_size[-1:]
        probes: list[Probe] = []
        refusal = Refusal("the model does not take it, or gives NaN")
        # A test of a size may be what protects the branch, so then the other sizes get their turn.
        for number, probe in enumerate(usual + by_size[:-1]):
            if number >= len(usual) and self.branches_of(probes):
                break
            answer = self.live.try_forced(probe.batch, branch)
            if isinstance(answer, Refusal):
                refusal = answer
            elif branch in answer.branches and (probe.guard or not self.is_void(answer)):
                where = f"{probe.where}, if it is made to take {branch}"
                kind, answer = max(probe.kind, Kind.VARIED), self._lightened(answer)
                probes.append(
                    Probe(where, probe.batch, answer, kind, guard=probe.guard, forced=branch)
                )
        return probes if self.branches_of(probes) else refusal

    def at(self, sizes: dict[Axis, int]) -> Probe | None:
        """Give the probe of these sizes, or None if the model refuses them."""
        sizes = {axis: n for axis, n in sizes.items() if n != self.example.size(axis)}
        if not sizes:
            return self.probes[0]
        if (key := frozenset(sizes.items())) not in self._by_sizes:
            self._by_sizes[key] = self._make(sizes)
        return self._by_sizes[key]

    def left_out(self) -> list[str]:
        """Name every probe that was not made, or that the model refuses."""
        lines, dropped = [], []
        for axis in self.example.axes:
            where = f"when {self.example.describe(axis)} has size"
            if found := [each for each in self.refused if list(each.resized) == [axis]]:
                sizes = as_runs({each.resized[axis] for each in found})
                lines.append(refusal_text(f"{where} {sizes}", found[0].refusal))
            tried = {probe.batch.size(axis) for probe in self.probes}
            if untried := self._sizes.dropped.get(axis, set()) - tried:
                dropped.append(
                    f"The model was not tried {where} {as_runs(untried)}. That is too large for "
                    "this example, or would cut what its integers may index."
                )
        named = {next(iter(x.resized.items())) for x in self.refused if len(x.resized) == 1}
        by_reason: dict[Refusal, dict[str, None]] = {}
        for each in self.refused:
            if not each.guard and named.isdisjoint(each.resized.items()):
                by_reason.setdefault(each.refusal, {})[each.where] = None
        lines += (refusal_text(" or ".join(wheres), why) for why, wheres in by_reason.items())
        return [*lines, *dropped, *dict.fromkeys([*self.forks.limits.values(), *self._left_out])]

    def _made_up(
        self, where: str, batch: Batch, kind: Kind = Kind.VARIED, guard: Guard | None = None
    ) -> Probe | None:
        if isinstance(answer := self.live.try_made_up(batch), Answer):
            return Probe(where, batch, self._lightened(answer), kind, guard=guard)
        self.refused.append(Refused(where, batch, answer, guard=guard))
        return None

    def _add(self, sizes: dict[Axis, int]) -> bool:
        probe = self.at(sizes)
        if probe is not None and all(probe is not other for other in self.probes):
            self.probes.append(probe)
        return probe is not None

    def _make(self, sizes: dict[Axis, int]) -> Probe | None:
        batch = self.example.at(sizes)
        parts = (f"{batch.describe(axis)} has size {size}" for axis, size in sizes.items())
        where = f"when {', and '.join(parts)}"
        if isinstance(answer := self.live.try_answer(batch), Answer):
            return Probe(where, batch, self._lightened(answer), resized=sizes)
        if all(axis.sizes for axis in sizes):
            raise ValueError(
                f"The model itself fails {where}, which `sizes` says must work: {answer.reason}"
            )
        self.refused.append(Refused(where, batch, answer, sizes))
        return None

    def _lightened(self, answer: Answer) -> Answer:
        if sum(math.prod(v.shape) for v, _ in (answer.state or {}).values()) <= _MAX_STATE:
            return answer
        self._left_out.append("The state is large, and was compared only in a sequence of calls.")
        return answer._replace(state=None)


def _uneven(batch: Batch, axis: Axis) -> Batch:
    return (
        batch if axis.name == "batch" or axis.sizes else batch.resized(axis, batch.size(axis) + 5)
    )


def _paddings_of(layer: object) -> list[float]:
    if isinstance(layer, keras.layers.Masking):
        return np.ravel(layer.mask_value)[:1].tolist()
    return [0] if getattr(layer, "mask_zero", False) else []


def as_runs(sizes: Collection[int]) -> str:
    starts = [n for n in sorted(sizes) if n - 1 not in sizes]
    ends = [n for n in sorted(sizes) if n + 1 not in sizes]
    runs = zip(starts, ends, strict=True)
    return ", ".join(str(start) if start == end else f"{start} to {end}" for start, end in runs)


def refusal_text(where: str, refusal: Refusal) -> str:
    return f"The model itself fails {where} ({shortened(refusal.reason)})."
