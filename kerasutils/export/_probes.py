"""The inputs on which an artifact is compared with its model, and the model's answers to them."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import keras

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.comparing import is_exact
from kerasutils._probing.coverage import Way, is_covered
from kerasutils._probing.python_paths import following
from kerasutils.backends.types import SizeTest
from kerasutils.export._live import Answer, LiveModel, Refusal, State
from kerasutils.export._report import as_runs
from kerasutils.export._sizes import Sizes
from kerasutils.export._values import ALWAYS, FOR_BRANCHES, FOR_MASKS, Values, in_many_rows

_CALLS, _MAX_CALLS = 6, 40  # How many calls in a row a model with state gets.
_DRAWS = 16  # How many large batches a model with integer outputs gets.
_MAX_STATE = 2**20  # A probe of sizes keeps no more elements of state than this.


class Probe(NamedTuple):
    where: str  # Completes "The exported model fails ...".
    batch: Batch
    answer: Answer
    resized: Any = MappingProxyType({})  # From each axis that differs from the example's, its size.
    is_made_up: bool = False  # Whether the model may never get such input.
    start: State | None = None  # What the probe before it left, if it follows on from that one.


class Refused(NamedTuple):
    where: str
    batch: Batch
    refusal: Refusal
    resized: Any = MappingProxyType({})


class Prober:
    """Runs the live model on each probe once, however many writers are then tried."""

    def __init__(
        self, live: LiveModel, example: Batch, more_examples: Sequence[Batch], values: Any
    ) -> None:
        self.live, self.example, self.values = live, example, Values(example, values)
        with following() as self._python:
            self.probes = [Probe("on the example", example, live.answer(example))]
        for position, batch in enumerate(more_examples):
            self.probes.append(Probe(f"on `more_examples[{position}]`", batch, live.answer(batch)))
        self.refused: list[Refused] = []
        self.sequence: list[Probe] = []
        self._sizes = Sizes(example, sum(y.size for y in self.probes[0].answer.outputs))
        self._by_sizes: dict[frozenset, Probe | None] = {}
        self._for_branches = self.values.varied(example, FOR_BRANCHES)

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
        for axis in axes:
            for size in self._sizes.far(axis) + self._sizes.named(axis, self._python):
                self._add({axis: size})

    def add_values(self) -> None:
        varied = list(self.values.varied(self.example, ALWAYS))
        if any(map(_masks_zeros, flatten_layers(self.live.model))):
            varied += self.values.varied(self.example, FOR_MASKS)
        # A small fault changes a route or an `argmax` in only a few rows of very many.
        large = self._sizes.many_rows(sum(math.prod(w.shape) for w in self.live.model.weights))
        draws = _DRAWS if any(map(is_exact, self.probes[0].answer.outputs)) else 1
        varied += self.values.varied(large, in_many_rows(draws)) if large else ()
        self.probes += filter(None, itertools.starmap(self._made_up, varied))

    def add_sizes_past(self, tests: Iterable[SizeTest], traced: Batch) -> None:
        for test in tests:
            for sizes in self._sizes.past(test, traced):
                self._add(sizes)

    def add_branches(self, wanted: Collection[Way]) -> None:
        """Change the example's values, and keep each change that takes a new path."""
        by_size = sorted(self.probes, key=lambda probe: sum(x.size for x in probe.batch.arrays))
        for probe in (by_size[0], by_size[-1]):  # A quick answer may not tell of every branch.
            if probe.resized and set(wanted) - self.branches:
                probe.answer.branches.update(self.live.answer(probe.batch).branches)
        while not is_covered(wanted, self.branches) and (varied := next(self._for_branches, None)):
            if (new := self._made_up(*varied)) and new.answer.branches - self.branches:
                self.probes.append(new)

    def add_sequence(self, wanted: Collection[Way]) -> None:
        """Call a model with state several times in a row, and longer if a branch is left."""
        if self.sequence or not self.live.state:
            return
        steps = [p for p in self.probes if not (p.resized or is_void(p.answer, self.probes[0]))]
        steps += [probe for probe in self.probes if probe.resized][:1]
        state: State = {}
        for number, step in enumerate(itertools.islice(itertools.cycle(steps), _MAX_CALLS), 1):
            if number > max(_CALLS, len(steps) + 1) and set(wanted) <= self.branches:
                break
            where = f"in call {number} of a sequence, {step.where}"
            answer = self.live.try_answer(step.batch, state)
            if isinstance(answer, Refusal):  # A cache may be full.
                self.refused.append(Refused(where, step.batch, answer._replace(is_by_check=False)))
                break
            is_made_up = step.is_made_up or number > 1
            self.sequence.append(Probe(where, step.batch, answer, {}, is_made_up, state or None))
            state = answer.state or {}

    @property
    def branches(self) -> set[Way]:
        return set().union(*(probe.answer.branches for probe in (*self.probes, *self.sequence)))

    def at(self, sizes: dict[Axis, int]) -> Probe | None:
        """Give the probe of these sizes, or None if the model refuses them."""
        sizes = {axis: n for axis, n in sizes.items() if n != self.example.size(axis)}
        if not sizes:
            return self.probes[0]
        if (key := frozenset(sizes.items())) not in self._by_sizes:
            self._by_sizes[key] = self._make(sizes)
        return self._by_sizes[key]

    def left_out(self) -> list[str]:
        """Name all that the model refuses, with the sizes of each axis in one line."""
        lines = []
        for axis in self.example.axes:
            if found := [each for each in self.refused if list(each.resized) == [axis]]:
                sizes = as_runs({each.resized[axis] for each in found})
                where = f"when {self.example.describe(axis)} has size {sizes}"
                lines.append(refusal_text(where, found[0].refusal))
        named = {next(iter(x.resized.items())) for x in self.refused if len(x.resized) == 1}
        others = (each for each in self.refused if named.isdisjoint(each.resized.items()))
        return lines + [refusal_text(each.where, each.refusal) for each in others]

    def _made_up(self, where: str, batch: Batch) -> Probe | None:
        if isinstance(answer := self.live.try_made_up(batch), Answer):
            return Probe(where, batch, answer, is_made_up=True)
        self.refused.append(Refused(where, batch, answer))
        return None

    def _add(self, sizes: dict[Axis, int]) -> bool:
        probe = self.at(sizes)
        if probe is not None and all(probe is not other for other in self.probes):
            self.probes.append(probe)
        return probe is not None

    def _make(self, sizes: dict[Axis, int]) -> Probe | None:
        batch = self.example
        for axis, size in sizes.items():
            batch = batch.resized(axis, size)
        parts = (f"{batch.describe(axis)} has size {size}" for axis, size in sizes.items())
        where = f"when {', and '.join(parts)}"
        answer = self.live.try_new_sizes(batch)
        if isinstance(answer, Answer):
            if sum(math.prod(v.shape) for v, _ in (answer.state or {}).values()) > _MAX_STATE:
                answer = answer._replace(state=None)
            return Probe(where, batch, answer, sizes)
        if all(axis.sizes for axis in sizes):
            raise ValueError(
                f"The model itself fails {where}, which `sizes` says must work: {answer.reason}"
            )
        self.refused.append(Refused(where, batch, answer, sizes))
        return None


def _masks_zeros(layer: object) -> bool:
    return bool(getattr(layer, "mask_zero", False)) or isinstance(layer, keras.layers.Masking)


def is_void(answer: Answer, usual: Probe) -> bool:
    """Whether an output is empty or holds NaN, unlike on the example."""
    voids = ([not y.size or (y != y).any() for y in a.outputs] for a in (answer, usual.answer))
    return any(is_now and not is_usually for is_now, is_usually in zip(*voids, strict=False))


def refusal_text(where: str, refusal: Refusal) -> str:
    reason = refusal.reason if len(refusal.reason) < 200 else f"{refusal.reason[:200]} ..."
    return f"The model itself fails {where} ({reason})."
