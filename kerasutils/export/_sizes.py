"""Choosing the sizes at which a model is traced, and those at which its artifact is checked."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.size_forks import Fork
from kerasutils.backends.types import SizeTest
from kerasutils.export._live import LiveModel, Refusal

# This many sizes in a row meet every remainder of a stride or a window of up to that size.
_RUN, _BATCH_RUN = 16, 8
_MAX_ELEMENTS = 2**22  # No probe is grown past this, unless the example nearly is.
_MAX_LENGTH = 4097  # Nor past this to meet a limit, since attention needs the square of it.
_MAX_PRODUCTS = 2**29
_MANY_ROWS = 200
_LARGEST = 2**31 - 1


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

    def at_fork(self, fork: Fork) -> Iterator[dict[Axis, int]]:
        """Give sizes at which the model's Python goes another way than on the example.

        Raises:
            ValueError: If a trace freezes that choice, and it turns at a size too large to try.
        """
        fitted = [self._fitted(sizes, fork.axis) for sizes in fork.beyond(self._example)]
        if fitted[0] is None and fork.is_frozen:
            place = f"{fork.place.file}:{fork.place.line}"
            raise self._too_large(place, fork.axis, fork.sizes[fork.axis])
        return filter(None, fitted)

    def _fitted(self, sizes: Mapping[Axis, int], axis: Axis) -> dict[Axis, int] | None:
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

    def _too_large(self, place: str, axis: Axis, size: int) -> ValueError:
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
                elif sizes := self._fitted({axis: size}, axis):
                    yield as_traced | sizes
                elif test.line:
                    raise self._too_large(test.line, axis, size)


def _turning_points(test: SizeTest, traced: Batch, axis: Axis) -> Iterator[int]:
    """Give the nearest allowed size on each side of the traced one at which `test` fails."""
    allowed = axis.sizes or range(1, _LARGEST)

    def fails(position: int) -> bool:
        shapes = [list(x.shape) for x in traced.arrays]
        for i, a in axis.members:
            shapes[i][a] = allowed[position]
        return not test.holds(list(map(tuple, shapes)))

    start = allowed.index(traced.size(axis))
    # Near the start for a remainder, at each number for an equality, and far away for a product.
    named = {n + step for n in test.limits for step in (-1, 0, 1)}
    steps = {*range(1, _RUN + 1), *(2**power for power in range(31))}
    candidates = {allowed.index(n) for n in named if n in allowed} | {0, len(allowed) - 1}
    candidates |= {start + sign * step for sign, step in itertools.product((-1, 1), steps)}
    below = sorted((p for p in candidates if 0 <= p < start), reverse=True)
    above = sorted(p for p in candidates if start < p < len(allowed))
    for side in (below, above):
        for held, position in itertools.pairwise([start, *side]):
            if fails(position):
                yield allowed[_bisect(fails, held, position)]
                break


def _bisect(fails: Callable[[int], bool], good: int, bad: int) -> int:
    while abs(bad - good) > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if fails(middle) else (middle, bad)
    return bad
