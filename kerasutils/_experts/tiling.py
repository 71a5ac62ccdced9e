"""Work on rows that are sorted into groups, where each group has weights of its own.

A task says what to compute from one piece: some rows of one group, and that group's weights. A walk
cuts the pieces, and adds what the task gives into whole tensors. Reading a piece and adding one
are each other's gradient, so the gradient of a task is another task.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from kerasutils._experts.portable import Grouped
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Size, Tensor


class Axis(enum.Enum):
    """What the first axis of a tensor counts."""

    ROWS = "the sorted rows"
    TOKENS = "the tokens, each of which is behind several rows"
    GROUPS = "the groups"


class Groups(NamedTuple):
    """Which rows belong together, as int32 tensors. Rows past the last end belong to no group."""

    sizes: Tensor  # (groups,)
    ends: Tensor  # The running sum of `sizes`.
    tokens: Tensor | None = None  # (rows,): the token behind each row.
    rows: Tensor | None = None  # (tokens, rows of each): the reverse.


class Output(NamedTuple):
    axis: Axis
    sizes: list[Size]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Task:
    """Equal tasks do the same, so a compiler may keep what it has made of one."""

    dtype: str  # Of every piece.

    @property
    def reads(self) -> tuple[Axis, ...]:
        raise NotImplementedError

    @property
    def writes(self) -> tuple[Axis, ...]:
        raise NotImplementedError

    @property
    def keeps(self) -> int:
        """How many further outputs, along the rows, only spare the gradient some work."""
        return 0

    def outputs(self, groups: Groups, inputs: Flat) -> list[Output]:
        """Describe what is written, and then what is kept."""
        raise NotImplementedError

    def compute(self, pieces: Flat) -> Flat:
        """Give a piece of each output. Pieces may come stacked, along a new first axis."""
        raise NotImplementedError

    def differentiable(self, pieces: Flat) -> Flat:
        """Give a piece of each written output, without relying on anything kept."""
        return self.compute(pieces)[: len(self.writes)]

    def slopes(self, pieces: Flat, kept: Flat, upstream: Flat, wanted: tuple[int, ...]) -> Flat:
        """Give the gradients of the `wanted` pieces."""
        found = backend.part(Grouped).pull_back(self.differentiable, pieces, upstream)[1]
        return [found[i] for i in wanted]


@dataclasses.dataclass(frozen=True)
class Gradient(Task):
    """Reads the inputs of a task, what it kept, and the gradient of what it wrote."""

    task: Task
    wanted: tuple[int, ...]

    @property
    def reads(self) -> tuple[Axis, ...]:
        return (*self.task.reads, *[Axis.ROWS] * self.task.keeps, *self.task.writes)

    @property
    def writes(self) -> tuple[Axis, ...]:
        return tuple(self.task.reads[i] for i in self.wanted)

    def outputs(self, groups: Groups, inputs: Flat) -> list[Output]:
        return [
            Output(
                self.reads[i],
                backend.ops.of(inputs[i]),
                backend.part(Grouped).dtype_of(inputs[i]),
            )
            for i in self.wanted
        ]

    def compute(self, pieces: Flat) -> Flat:
        return self.task.slopes(*self._parts(pieces), self.wanted)

    def differentiable(self, pieces: Flat) -> Flat:
        return Task.slopes(self.task, *self._parts(pieces), self.wanted)

    def _parts(self, pieces: Flat) -> tuple[Flat, Flat, Flat]:
        first, last = len(self.task.reads), len(self.task.reads) + self.task.keeps
        return pieces[:first], pieces[first:last], pieces[last:]


def gradients_of(
    task: Task, groups: Groups, known: Flat, upstream: Flat, is_wanted: list[bool]
) -> list[Tensor | None]:
    """Give the gradient of each input, or None. `known` is the inputs, then what was kept."""
    wanted = tuple(i for i, wants in enumerate(is_wanted) if wants)
    gradient = Gradient(task.dtype, task, wanted)
    found = iter(backend.part(Grouped).run(gradient, groups, [*known, *upstream]))
    return [next(found) if wants else None for wants in is_wanted]


def row_count(task: Task, groups: Groups, inputs: Flat) -> Size:
    along = groups.tokens if groups.tokens is not None else inputs[task.reads.index(Axis.ROWS)]
    return backend.ops.of(along)[0]


# More tiles waste less on padding, but each costs a copy of its group's weights.
_TILES_EACH = 3  # In a stack.
_TILES_IN_A_MEAN_GROUP = (2, 8)  # In a loop: the large ones, and the small.
_UNIT = 8  # A product with fewer rows takes as long, since it waits for the weights.


def all_at_once(task: Task, groups: Groups, inputs: Flat, keeps: bool) -> Flat:
    """Stack the tiles, for batched products. With no loop, this suits a GPU and every runtime."""
    sizes, take, grouped = backend.ops, backend.ops.take, backend.part(Grouped)
    rows, count = row_count(task, groups, inputs), sizes.of(groups.sizes)[0]
    # Each group may leave one tile part empty, so the other tiles must have room for all the rows.
    size = rows // ((_TILES_EACH - 1) * count) + 1
    total, width = _shorter(rows, _TILES_EACH * count), _scalar(size)
    tiles = (groups.sizes + (width - 1)) // width
    tile_ends = ops.cumsum(tiles)
    # How far a group's rows move, from their sorted positions to their places in the tiles.
    shifts = (tile_ends - tiles) * width - (groups.ends - groups.sizes)

    def owners(numbers: Tensor, ends: Tensor) -> Tensor:
        return ops.sum(ops.cast(numbers[:, None] >= ends[:-1][None], "int32"), 1)

    numbers = sizes.range(total)
    group = owners(numbers, tile_ends)
    positions = (numbers * width - take(shifts, group))[:, None] + sizes.range(size)[None]
    is_own = positions < take(groups.ends, group)[:, None]
    positions = ops.where(is_own, positions, 0)
    is_own = ops.expand_dims(is_own, 2)  # LiteRT cannot index with None beside two open sizes.
    pieces = _read(task, groups, inputs, group, positions, is_own)

    numbers = sizes.range(rows)
    is_grouped = numbers < groups.ends[-1:]
    places = ops.where(is_grouped, numbers + take(shifts, owners(numbers, groups.ends)), 0)

    def whole(output: Output, y: Tensor) -> Tensor:
        if output.axis is Axis.GROUPS:
            y = _only(is_own[:, :1], grouped.cast(y, _summed_in(task)))
            return grouped.add_at(grouped.zeros(output.sizes, _summed_in(task), y), group, y)
        stacked, each, features = sizes.of(y)
        y = sizes.reshape(y, [stacked * each, features])
        if output.axis is Axis.ROWS:
            return _only(is_grouped[:, None], take(y, places))
        y = take(y, take(places, groups.rows))
        y = _only(take(ops.cast(is_grouped, "int32"), groups.rows)[:, :, None] > 0, y)
        return grouped.sum(grouped.cast(y, _summed_in(task)), 1)

    outputs = wanted_outputs(task, groups, inputs, keeps)
    pairs = zip(outputs, task.compute(pieces), strict=False)
    return [grouped.cast(whole(output, y), output.dtype) for output, y in pairs]


def in_tiles(task: Task, groups: Groups, inputs: Flat, keeps: bool) -> Flat:
    """Loop over large tiles, then over smaller ones for the rest. This suits XLA on a CPU."""
    outputs = wanted_outputs(task, groups, inputs, keeps)
    totals, left = _zeros(task, outputs, inputs), groups.sizes
    tile_sizes = _tile_sizes(task, groups, inputs)
    for size, smaller in zip(tile_sizes, [*tile_sizes[1:], None], strict=True):
        width = ops.maximum(_scalar(size), 1)
        # A group takes a tile that it does not fill, unless smaller ones would cost less.
        slack = width - 1 if smaller is None else ops.minimum(_scalar(smaller), width - 1)
        tiles = (left + slack) // width
        tile_ends = ops.cumsum(tiles)
        origins = groups.ends - left - (tile_ends - tiles) * width

        def add_tile(
            number: Tensor, group: Tensor, totals: Flat, size: Size, origins: Tensor
        ) -> Flat:
            take = backend.ops.take
            rows = take(origins, group) + number * _scalar(size) + backend.ops.range(size)
            is_own = rows < take(groups.ends, group)
            rows = ops.where(is_own, rows, 0)
            return _add(task, groups, inputs, outputs, totals, group, rows, is_own[:, None])

        totals = _over(tile_ends, functools.partial(add_tile, size=size, origins=origins), totals)
        left = ops.maximum(left - tiles * width, 0)
    return _finished(outputs, totals)


def group_by_group(task: Task, groups: Groups, inputs: Flat, keeps: bool) -> Flat:
    """Loop over the groups that have rows, where a size may depend on data."""
    outputs = wanted_outputs(task, groups, inputs, keeps)

    def add_group(_: Tensor, group: Tensor, totals: Flat) -> Flat:
        size, end = (backend.ops.take(x, group) for x in (groups.sizes, groups.ends))
        rows = end - size + backend.ops.range(size)
        return _add(task, groups, inputs, outputs, totals, group, rows, None)

    ends = ops.cumsum(ops.minimum(groups.sizes, 1))
    return _finished(outputs, _over(ends, add_group, _zeros(task, outputs, inputs)))


def wanted_outputs(task: Task, groups: Groups, inputs: Flat, keeps: bool) -> list[Output]:
    return task.outputs(groups, inputs)[: None if keeps else len(task.writes)]


def _tile_sizes(task: Task, groups: Groups, inputs: Flat) -> list[Size]:
    rows, count = row_count(task, groups, inputs), backend.ops.of(groups.sizes)[0]
    # A token chooses a group once at most, so one token needs tiles of one row.
    longest = rows if groups.rows is None else backend.ops.of(groups.rows)[0]
    steps = [count * share * _UNIT for share in _TILES_IN_A_MEAN_GROUP]
    found = [_shorter((rows + step - 1) // step * _UNIT, longest) for step in steps]
    return list(dict.fromkeys(found)) if type(found[0]) is int else found


def _over(ends: Tensor, step: Callable[[Tensor, Tensor, Flat], Flat], totals: Flat) -> Flat:
    """Call `step(number, group, totals)` for each piece. `ends` counts those up to each group's."""

    def advance(values: Flat) -> Flat:
        _, number, *totals = values
        group = ops.sum(ops.cast(number >= ends, "int32"))
        return [number + 1 < last, number + 1, *step(number, group, totals)]

    first, last = ops.convert_to_tensor(0, "int32"), ends[-1]
    return backend.loops.repeat(advance, [first < last, first, *totals])[2:]


def _positions(groups: Groups, group: Tensor, rows: Tensor) -> dict[Axis, Tensor]:
    tokens = None if groups.tokens is None else backend.ops.take(groups.tokens, rows)
    return {Axis.GROUPS: group, Axis.ROWS: rows, Axis.TOKENS: tokens}


def _read(
    task: Task, groups: Groups, inputs: Flat, group: Tensor, rows: Tensor, is_own: Tensor | None
) -> Flat:
    positions, pieces = _positions(groups, group, rows), []
    for axis, x in zip(task.reads, inputs, strict=True):
        piece = backend.part(Grouped).cast(
            backend.part(Grouped).take(x, positions[axis]), task.dtype
        )
        pieces.append(piece if axis is Axis.GROUPS else _only(is_own, piece))
    return pieces


def _add(
    task: Task,
    groups: Groups,
    inputs: Flat,
    outputs: list[Output],
    totals: Flat,
    group: Tensor,
    rows: Tensor,
    is_own: Tensor | None,
) -> Flat:
    """Run the task on one piece, and give `totals` with its results added."""
    positions = _positions(groups, group, rows)
    results = task.compute(_read(task, groups, inputs, group, rows, is_own))
    return [
        backend.part(Grouped).add_at(
            total, positions[axis], y if axis is Axis.GROUPS else _only(is_own, y)
        )
        for (axis, *_), total, y in zip(outputs, totals, results, strict=False)
    ]


def _only(is_own: Tensor | None, x: Tensor) -> Tensor:
    return x if is_own is None else backend.ops.select(is_own, x, backend.ops.zeros([], x))


def _shorter(a: Size, b: Size) -> Size:
    # Under torch's older tracer a size is a tensor, which its loops do not expect.
    return ops.minimum(a, b) if ops.is_tensor(a) else backend.ops.smaller(a, b)


def _scalar(size: Size) -> Tensor:
    return ops.cast(backend.ops.to_scalar(size), "int32")


def _summed_in(task: Task) -> str:
    return "float64" if task.dtype == "float64" else "float32"


def _zeros(task: Task, outputs: list[Output], inputs: Flat) -> Flat:
    return [backend.part(Grouped).zeros(y.sizes, _summed_in(task), inputs[0]) for y in outputs]


def _finished(outputs: list[Output], totals: Flat) -> Flat:
    return [backend.part(Grouped).cast(x, y.dtype) for x, y in zip(totals, outputs, strict=True)]
