"""Choosing the sizes at which a model is traced, and those at which its artifact is checked."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kerasutils._compat.frames import Place
from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.errors import reason_of, shortened
from kerasutils._probing.size_forks import LARGEST, Fork, SizeForks, first_of
from kerasutils._trace.python_paths import PythonPath
from kerasutils.backends import backend
from kerasutils.backends.types import SizeTest
from kerasutils.export._live import LiveModel, Refusal, StateScope

# This many sizes in a row meet every remainder of a stride or a window of up to that size.
_RUN, _BATCH_RUN = 16, 8
_MAX_ELEMENTS = 2**22  # No probe is grown past this, unless the example nearly is.
_MAX_LENGTH = 4097  # Nor past this to meet a limit, since attention needs the square of it.
_MAX_PRODUCTS = 2**29
_MANY_ROWS = 200
_EDGES = (25, 41, 47, 55, 61, *range(30, 201, 10))


def with_fixed_batch(live: LiveModel, example: Batch) -> Batch:
    """Fix the batch axis of a model whose state has one row for each example."""
    batch_axes = [a for a in example.axes if live.state and a.name == "batch" and not a.sizes]
    fixed = [axis for axis in batch_axes if isinstance(live.larger(example, axis), Refusal)]
    return example._replace(axes=[axis for axis in example.axes if axis not in fixed])


def tracing_batch(live: LiveModel, example: Batch) -> Batch:
    """Give the inputs to trace with. Raises if a dynamic axis cannot change."""
    batch = example
    for axis in example.axes:
        size = batch.size(axis)
        if axis.sizes:
            batch = batch.resized(axis, next((n for n in (size, *axis.sizes[:2]) if n > 1), 1))
        elif isinstance(grown := live.larger(batch, axis), Refusal):
            raise ValueError(
                f"The model itself fails when {batch.describe(axis)} is {2 * size} and not {size}, "
                "so that axis cannot be dynamic. Make the model take any size there; declare the "
                "sizes that it takes in `sizes`; or, in `dynamic_axes`, give the axis the name of "
                f"those that it must match, or None to fix it. The error was: {grown.reason}"
            )
        elif size == 1:  # Exporters take 1 for a fixed size.
            batch = grown
    return batch


def rounded_batches(live: LiveModel, batch: Batch) -> Iterator[Batch]:
    """Give the batch at round sizes, if it has others, for a second trace.

    torch follows the Python of one size. At an odd one, Keras's strided "same" padding takes a
    shortcut that is wrong at even ones, and a short input may not fit a guarded branch.
    """
    lengths = [axis for axis in batch.axes if axis.name != "batch" and not axis.sizes]
    if lengths := [axis for axis in lengths if batch.size(axis) % 64]:
        for axis in lengths:
            batch = batch.resized(axis, batch.size(axis) + -batch.size(axis) % 64)
        if sum(x.size for x in batch.arrays) <= _MAX_ELEMENTS and live.works(batch):
            yield batch


class Sizes:
    """The sizes worth trying on an example, whose outputs hold `output_size` elements."""

    def __init__(self, example: Batch, output_size: int) -> None:
        self._example = example
        self.dropped: dict[Axis, set[int]] = {}  # Those that would be worth trying, but are not.
        self._elements = max(sum(x.size for x in example.arrays), output_size, 1)

    def near(self, axis: Axis) -> Sequence[int]:
        size = self._example.size(axis)
        length = _BATCH_RUN if axis.name == "batch" else _RUN
        if axis.sizes:
            return self._affordable(axis, axis.sizes[:length]) or [size]
        start = 2 if axis.name == "batch" and self._example.can_shrink(axis) else size + 1
        run = range(start, start + length)
        # Beside a length's longer run, a batch has room for its far sizes too.
        return list(dict.fromkeys([*run, *self.far(axis)])) if axis.name == "batch" else run

    def far(self, axis: Axis) -> list[int]:
        """Give sizes well below and well above the example's."""
        size = self._example.size(axis)
        if declared := axis.sizes:
            places = (0, len(declared) // 64, len(declared) // 8, len(declared) // 2, -1)
            return self._affordable(axis, [declared[place] for place in places])
        if axis.name == "batch":
            return self._affordable(axis, [1, 2 * size + 1, 33])
        multiple = size + 64 - size % 64
        above = [2 * size, 2 * size + 1, multiple, max(4 * size, 256) + 1]
        return self._affordable(axis, [1, max(size // 2, 1), *above])

    def on_edges(self, axis: Axis) -> list[int]:
        """Give lengths at which a fraction is whole, or a division by them is just off."""
        return self._affordable(axis, [n for n in _EDGES if n in (axis.sizes or _EDGES)])

    def fitted(self, sizes: Mapping[Axis, int], axis: Axis) -> dict[Axis, int] | None:
        """Make room for a size of `axis` with a smaller batch, or give None if there is none."""
        example, size = self._example, sizes[axis]
        batches = (a for a in example.axes if a.name == "batch" and example.can_shrink(a))
        least = {a: min(a.sizes[:1] or [1]) for a in batches}
        for chosen in (dict(sizes), least | dict(sizes)):
            growth = math.prod(n / example.size(a) for a, n in chosen.items())
            lengths = (n <= max(_MAX_LENGTH, 2 * example.size(a) + 1) for a, n in chosen.items())
            is_small = growth * self._elements <= max(_MAX_ELEMENTS, 3 * self._elements)
            if is_small and (all(lengths) or list(chosen) == [axis] == list(least)):
                return chosen
        self.dropped.setdefault(axis, set()).add(size)
        return None

    def too_large(self, place: str, axis: Axis, size: int) -> ValueError:
        return ValueError(
            f"{place} compares a dynamic size in Python, and an export keeps only one outcome. The "
            f"other comes when {self._example.describe(axis)} has size {size}, which is too large "
            "to try. Compare `dim_size` in `smart_cond`, or declare in `sizes` that the axis "
            "stays below that."
        )

    def many_rows(self, weights: int) -> Batch | None:
        """Give the example with hundreds of rows, if a model of so many weights runs that fast."""
        for axis in self._example.axes:
            if axis.name == "batch" and not axis.sizes:
                elements = min(2**14, _MAX_PRODUCTS // max(weights, 1))
                rows = min(elements * self._example.size(axis) // self._elements, 2048)
                if rows >= _MANY_ROWS:
                    return self._example.resized(axis, rows)
                self.dropped.setdefault(axis, set()).add(_MANY_ROWS)
        return None

    def _affordable(self, axis: Axis, sizes: Sequence[int]) -> list[int]:
        size = self._example.size(axis)
        smallest = 1 if self._example.can_shrink(axis) else size
        largest = max(size * _MAX_ELEMENTS // self._elements, 2 * size + 1)
        affordable = [n for n in sizes if smallest <= n <= largest]
        self.dropped.setdefault(axis, set()).update(set(sizes).difference(affordable))
        return affordable

    def past(self, test: SizeTest, traced: Batch) -> Iterator[dict[Axis, int]]:
        """Give the nearest sizes at which the model's Python goes another way than it was traced.

        Raises:
            ValueError: If the user's own comparison turns only at a size too large to try.
        """
        as_traced = {axis: traced.size(axis) for axis in traced.axes}
        for axis in traced.axes:
            if set(axis.members).isdisjoint(test.axes):
                continue
            for size in _turning_points(test, traced, axis):
                if size < as_traced[axis]:
                    yield as_traced | {axis: size}
                elif sizes := self.fitted({axis: size}, axis):
                    yield as_traced | sizes
                elif test.line:
                    raise self.too_large(test.line, axis, size)


class Forks:
    """The sizes at which the model's Python goes another way, of which a trace may keep just one.

    No exporter records every Python test of a size: `x.shape[1] == 9` is simply false.
    """

    def __init__(self, live: LiveModel, example: Batch, sizes: Sizes) -> None:
        self._live, self._example, self._sizes = live, example, sizes
        self.places: dict[frozenset, Place] = {}  # By sizes to try, the Python that turns at them.
        self.limits: dict[Axis, str] = {}  # Why the search stopped short on an axis.
        self._too_large: list[Fork] = []
        self._usual = live.python_path
        if example.axes and (live.python_path.may_fork or live.usual.branches):
            self._search(patient=False)

    @property
    def needs_trace(self) -> bool:
        """Whether only the Python of the export's own trace can tell if the rest is safe."""
        return bool(self._too_large or self.limits)

    def check(self, trace: PythonPath) -> None:
        """Raise if `trace` may have frozen a choice that turns where no probe goes."""
        sizes = list(map(self._example.size, self._example.axes))
        if self.limits and (test := trace.test_of_unknown(self._usual, sizes)):
            if all(a.sizes and a.sizes[-1] <= _MAX_LENGTH for a in self.limits):
                self._search(patient=True)
            if self.limits:
                raise ValueError(
                    f"{test.place.file}:{test.place.line} asks in Python whether a size is known, "
                    "or equals a number, so the export may be right at some sizes only. Read the "
                    f"size with `dim_size`, or declare `sizes` of at most {_MAX_LENGTH}. "
                    + min(self.limits.values())
                )
        for fork in self._too_large:
            if not fork.is_kept_by(trace):
                place = f"{fork.place.file}:{fork.place.line}"
                raise self._sizes.too_large(place, fork.axis, fork.sizes[fork.axis])

    def _search(self, patient: bool) -> None:
        live, example = self._live, self._example

        def call(inputs: list) -> None:
            with StateScope():
                live.model(example.pack(inputs), training=False)

        dtypes = [_dtype_of(x) for x in example.arrays]
        search = SizeForks(live.model, call, example, dtypes, patient)
        if search.error:
            reason = shortened(reason_of(search.error))
            line = f"The Python was not followed, since the model needs data to run ({reason})."
            forks, self.limits = [], dict.fromkeys(example.axes, line)
        else:
            forks, self.limits, self._usual = list(search.search()), search.limits, search.usual
        # Where the search stopped short, each size that an equality names is tried with data.
        for axis, (size, place) in itertools.product(self.limits, self._usual.operands.items()):
            if size in (axis.sizes or range(1, LARGEST)):
                forks.append(Fork(axis, {axis: size}, place, is_frozen=True, changes={}))
        for fork in forks:
            fitted = [self._sizes.fitted(sizes, fork.axis) for sizes in fork.beyond(example)]
            self.places |= {frozenset(sizes.items()): fork.place for sizes in fitted if sizes}
            self._too_large += [] if fitted[0] else [fork]


def _dtype_of(x: np.ndarray) -> str:
    return "string" if x.dtype.kind in "OSU" else backend.runtime.nearest_dtype(x.dtype.name)


def _turning_points(test: SizeTest, traced: Batch, axis: Axis) -> Iterator[int]:
    """Give the nearest allowed size on each side of the traced one at which `test` fails."""
    allowed = axis.sizes or range(1, LARGEST)

    def fails(size: int) -> bool:
        shapes = [list(x.shape) for x in traced.arrays]
        for i, a in axis.members:
            shapes[i][a] = size
        return not test.holds(list(map(tuple, shapes)))

    start = allowed.index(traced.size(axis))
    named = sorted({n + step for n in test.limits for step in (-1, 0, 1)})
    for side in (allowed[start::-1], allowed[start:]):
        # Near the start for a remainder, at each number for an equality, and far for a product.
        ends = {*range(_RUN + 1), *(side.index(n) for n in named if n in side)}
        ends |= {len(side) - 1, *(2**power for power in range(31))}
        if end := next((n for n in sorted(ends) if n < len(side) and fails(side[n])), None):
            yield first_of(side[: end + 1], fails)
