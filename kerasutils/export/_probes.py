"""Choosing the inputs on which an artifact is compared with its model."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.coverage import Way, is_covered
from kerasutils.export._live import Answer, LiveModel, State


def _shuffled(x: np.ndarray, seed: int) -> np.ndarray:
    """Move the values of floats around and flip their signs. Integers may be indices."""
    rng = np.random.default_rng(seed)
    if x.dtype.kind == "i":
        return x
    return rng.permutation(x.ravel()).reshape(x.shape) * rng.choice([-1, 1], x.shape)


# This many sizes in a row meet every remainder of a stride or a window of up to that size.
_RUN, _BATCH_RUN = 16, 8
_MAX_ELEMENTS = 2**22  # No probe is grown past this, unless the example nearly is.
_VARIATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "negated": lambda x: -x,
    "made positive": np.abs,
    "made negative": lambda x: -np.abs(x),
    "times 100": lambda x: x * 100,
    "times 0.01": lambda x: x * 0.01,
    "set to zero": lambda x: x * 0,
    **{f"shuffled (seed {seed})": functools.partial(_shuffled, seed=seed) for seed in range(8)},
}


class Probe(NamedTuple):
    where: str  # Completes "The exported model fails ...".
    batch: Batch
    answer: Answer
    resized: dict[Axis, int]  # How its sizes differ from the example's.


class Prober:
    """Runs the live model on each probe once, however many writers are then tried."""

    def __init__(self, live: LiveModel, example: Batch, more_examples: Sequence[Batch]) -> None:
        self._live, self.example = live, example
        self.probes = [Probe("on the example", example, live.answer(example), {})]
        for position, batch in enumerate(more_examples):
            where = f"on `more_examples[{position}]`"
            self.probes.append(Probe(where, batch, live.answer(batch), {}))
        self._by_sizes: dict[tuple, Probe | None] = {}

    def add_sizes(self) -> None:
        """Probe every dynamic axis. Raises if the model fails at a size that must work."""
        axes = self.example.axes
        runs = [self._run_of_sizes(axis) for axis in axes]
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
            for size in self._far_sizes(axis):
                self._add({axis: size})

    def add_variations(self, wanted: Iterable[Way]) -> None:
        """Change the example's values, and keep each change that takes a new path."""
        by_size = sorted(self.probes, key=lambda probe: sum(x.size for x in probe.batch.arrays))
        for probe in (by_size[0], by_size[-1]):  # A quick answer may not tell of every branch.
            if probe.resized and set(wanted) - self.branches:
                probe.answer.branches.update(self._live.answer(probe.batch).branches)
        variations = self.variations()
        while not is_covered(wanted, self.branches) and (varied := next(variations, None)):
            if varied.answer.branches - self.branches:
                self.probes.append(varied)

    def variations(self) -> Iterator[Probe]:
        """Run the example with other values, and give each run that has a real answer."""
        for name, change in _VARIATIONS.items():
            arrays = [
                np.asarray(change(x)).astype(x.dtype) if x.dtype.kind in "fiV" else x
                for x in self.example.arrays
            ]
            batch = self.example._replace(arrays=arrays)
            try:
                answer = self._live.answer(batch)
            except Exception:  # The changed values may not be valid input.
                continue
            if self._is_sound(answer):
                yield Probe(f"on the example {name}", batch, answer, {})

    def run_in_sequence(self) -> None:
        """Answer the probes again, each from the state that the one before it left."""
        if any(probe.answer.state for probe in self.probes):
            state: State = {}
            self.probes += self.probes[:1]  # So that even one example shows whether state lasts.
            for position, probe in enumerate(self.probes):
                answer = self._live.answer(probe.batch, state)
                self.probes[position], state = probe._replace(answer=answer), answer.state

    @property
    def branches(self) -> set[Way]:
        return set().union(*(probe.answer.branches for probe in self.probes))

    def at(self, sizes: dict[Axis, int]) -> Probe | None:
        """Give the probe of these sizes, or None if the model has no answer there."""
        sizes = {axis: n for axis, n in sizes.items() if n != self.example.size(axis)}
        key = tuple(sizes.items())
        if sizes and key not in self._by_sizes:
            self._by_sizes[key] = self._make(sizes)
        return self._by_sizes.get(key)

    def _add(self, sizes: dict[Axis, int]) -> bool:
        probe = self.at(sizes)
        if probe is not None and all(probe is not other for other in self.probes):
            self.probes.append(probe)
        return probe is not None

    def _make(self, sizes: dict[Axis, int]) -> Probe | None:
        batch = self.example
        for axis, size in sizes.items():
            batch = batch.resized(axis, size)
        where = "when " + ", and ".join(
            f"{batch.describe(a)} has size {n}" for a, n in sizes.items()
        )
        try:
            answer = self._live.quick_answer(batch)
        except Exception as error:
            if all(axis.sizes for axis in sizes) and not self._live.works(batch):
                raise ValueError(
                    f"The model itself fails {where}, which `sizes` says must work: {error}"
                ) from error
            return None
        return Probe(where, batch, answer, sizes) if self._is_sound(answer) else None

    def _is_sound(self, answer: Answer) -> bool:
        """Whether it is a real answer. On invalid input, Keras may give NaN or nothing at all."""

        def is_void(y: np.ndarray) -> bool:
            return not y.size or bool((y != y).any())

        pairs = zip(answer.outputs, self.probes[0].answer.outputs, strict=False)
        return not any(is_void(y) and not is_void(usual) for y, usual in pairs)

    def _run_of_sizes(self, axis: Axis) -> Sequence[int]:
        size = self.example.size(axis)
        length = _BATCH_RUN if axis.name == "batch" else _RUN
        if axis.sizes:
            return self._allowed(axis, axis.sizes[:length]) or [size]
        start = 2 if axis.name == "batch" and self.example.can_shrink(axis) else size + 1
        return range(start, start + length)

    def _far_sizes(self, axis: Axis) -> list[int]:
        """Give sizes well below and well above the example's."""
        size = self.example.size(axis)
        if axis.sizes:
            declared = axis.sizes
            places = (0, len(declared) // 64, len(declared) // 8, len(declared) // 2, -1)
            return self._allowed(axis, [declared[place] for place in places])
        if axis.name == "batch":
            return self._allowed(axis, [1, 2 * size + 1, 33])
        multiple = size + 64 - size % 64
        above = [2 * size, 2 * size + 1, multiple, max(4 * size, 256) + 1]
        return self._allowed(axis, [1, max(size // 2, 1), *above])

    def _allowed(self, axis: Axis, sizes: Sequence[int]) -> list[int]:
        size, elements = self.example.size(axis), sum(x.size for x in self.example.arrays)
        smallest = 1 if self.example.can_shrink(axis) else size
        largest = max(size * _MAX_ELEMENTS // max(elements, 1), 2 * size + 1)
        return [n for n in sizes if smallest <= n <= largest]


def tracing_batches(live: LiveModel, example: Batch) -> Iterator[Batch]:
    """Give the inputs to trace with: the example, and then one at round sizes."""
    batch = example
    for axis in example.axes:
        if axis.sizes:
            sizes = (n for n in (batch.size(axis), *axis.sizes[:2]) if n > 1)
            batch = batch.resized(axis, next(sizes, 1))
        else:
            grown = live.larger(batch, axis)
            batch = grown if batch.size(axis) == 1 else batch  # Exporters take 1 for a fixed size.
    yield batch
    # torch follows the Python of one size. At an odd one, Keras's strided "same" padding takes a
    # shortcut that is wrong at even ones, and a short input may not fit a guarded branch.
    lengths = [axis for axis in batch.axes if axis.name != "batch" and not axis.sizes]
    if lengths := [axis for axis in lengths if batch.size(axis) % 64]:
        for axis in lengths:
            batch = batch.resized(axis, batch.size(axis) + -batch.size(axis) % 64)
        if sum(x.size for x in batch.arrays) <= _MAX_ELEMENTS and live.works(batch):
            yield batch
