"""Work on rows that are sorted into groups, where each group has weights of its own.

A tile is some rows of one group, with that group's weights. A `TileOp` says what to compute from
one. A schedule cuts the tiles, and adds what the op gives into whole tensors. A tile of a fixed
size that its group does not fill is padded with zeros, whose results are dropped. Reading a tile
and adding one are each other's transpose, so the gradient of a `TileOp` is another `TileOp`.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import ops

from kerasutils._core.arguments import dtype_of
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, Step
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
class TileOp:
    """Equal ops do the same, so a compiler may keep what it has made of one."""

    dtype: str  # Of every tile.
    reads: tuple[Axis, ...]
    writes: tuple[Axis, ...]
    residuals: int  # How many further outputs, along the rows, only spare the gradient some work.

    def outputs(self, groups: Groups, inputs: Flat) -> list[Output]:
        """Describe what is written, and then the residuals."""
        raise NotImplementedError

    def compute(self, tiles: Flat) -> Flat:
        """Give a tile of each output. Tiles may come stacked, along a new first axis."""
        raise NotImplementedError

    def differentiable(self, tiles: Flat) -> Flat:
        """Give a tile of each written output, without relying on any residual."""
        return self.compute(tiles)[: len(self.writes)]

    def vjp(self, tiles: Flat, residuals: Flat, upstream: Flat, wanted: tuple[int, ...]) -> Flat:
        """Give the gradients of the `wanted` tiles."""
        found = backend.part(Grouped).vjp(self.differentiable, tiles, upstream)[1]
        return [found[i] for i in wanted]

    def gradient(self, wanted: tuple[int, ...]) -> "Gradient":
        reads = (*self.reads, *[Axis.ROWS] * self.residuals, *self.writes)
        return Gradient(self.dtype, reads, tuple(self.reads[i] for i in wanted), 0, self, wanted)


@dataclasses.dataclass(frozen=True)
class Gradient(TileOp):
    """Reads the inputs of an op, its residuals, and the gradient of what it wrote."""

    op: TileOp
    wanted: tuple[int, ...]

    def outputs(self, groups: Groups, inputs: Flat) -> list[Output]:
        of = backend.ops.shape
        return [Output(self.reads[i], of(inputs[i]), dtype_of(inputs[i])) for i in self.wanted]

    def compute(self, tiles: Flat) -> Flat:
        return self.op.vjp(*self._parts(tiles), self.wanted)

    def differentiable(self, tiles: Flat) -> Flat:
        return TileOp.vjp(self.op, *self._parts(tiles), self.wanted)

    def _parts(self, tiles: Flat) -> tuple[Flat, Flat, Flat]:
        first, last = len(self.op.reads), len(self.op.reads) + self.op.residuals
        return tiles[:first], tiles[first:last], tiles[last:]


class Grouped:
    """What a grouped product needs from a framework."""

    def is_on_cpu(self, x: Tensor) -> bool:
        """Whether a CPU computes with `x`. Any other device must not be made to wait for it."""
        return True

    def takes_any_sizes(self, x: Tensor) -> bool:
        """Whether ops on `x` run one by one on a CPU, with nothing to compile for a new size."""
        return False

    def split(self, x: Tensor, sizes: list[int]) -> Flat:
        raise NotImplementedError

    def run(self, op: TileOp, groups: Groups, inputs: Flat) -> Flat | None:
        """Give what `op` writes, with gradients, or None where only plain ops can be used."""
        return None

    def vjp(self, function: Step, inputs: Flat, upstream: Flat) -> tuple[Flat, Flat]:
        """Give the outputs of `function`, and from their gradients those of `inputs`."""
        return backend.loops.vjp(function, inputs, upstream)

    def product(self, a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False) -> Tensor:
        """Multiply matrices or stacks of them, of which the flipped ones are transposed first."""
        a, b = (ops.swapaxes(x, -1, -2) if flip else x for x, flip in ((a, flip_a), (b, flip_b)))
        return a @ b

    def add_at(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        """Give `total` with `values` added at one position of axis 0, or at a vector of them."""
        raise NotImplementedError

    def add_in_place(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        """Like `add_at`, where sizes follow data, so that no compiler spares the copy."""
        return self.add_at(total, positions, values)


def total_along(x: Tensor, axis: int) -> Tensor:
    """Sum over one axis, and keep the dtype, which Keras's op would narrow or widen."""
    return backend.ops.reduce(x, (axis,), "sum")


# Gives what an op writes, and then its residuals if the last argument is true.
Schedule = Callable[[TileOp, Groups, Flat, bool], Flat]


def run(op: TileOp, groups: Groups, inputs: Flat) -> Flat:
    """Give what `op` writes, by the schedule that suits this place, with gradients."""
    outputs = backend.part(Grouped).run(op, groups, inputs)
    # The framework's own gradient of a copy in half precision would add up in half precision.
    return outputs or batched(op, groups, inputs, False, casts_first=False)


def with_gradient(schedule: Schedule, op: TileOp, groups: Groups, inputs: Flat) -> Flat:
    """Run `schedule`, which the framework need not be able to differentiate."""
    plan = [x for x in groups if x is not None]
    count, written = len(plan), len(op.writes)

    def forward(values: Flat) -> tuple[Flat, Flat]:
        # A compiler drops the residuals if no gradient reads them.
        outputs = schedule(op, Groups(*values[:count]), values[count:], True)
        return outputs[:written], outputs[written:]

    def backward(values: Flat, residuals: Flat, upstream: Flat) -> Flat:
        gradient = op.gradient(tuple(range(len(op.reads))))
        known = [*values[count:], *map(ops.stop_gradient, residuals), *upstream]
        return with_gradient(schedule, gradient, Groups(*values[:count]), known)

    return keras.tree.flatten(backend.loops.with_gradient(forward, backward, [*plan, *inputs]))


def row_count(op: TileOp, groups: Groups, inputs: Flat) -> Size:
    along = groups.tokens if groups.tokens is not None else inputs[op.reads.index(Axis.ROWS)]
    return backend.ops.shape(along)[0]


# More tiles waste less on padding, but each costs a copy of its group's weights.
_TILES_EACH = 3  # In a stack.
_TILES_IN_A_MEAN_GROUP = (2, 8)  # In a loop: the large ones, and the small.
_UNIT = 8  # A product with fewer rows takes as long, since it waits for the weights.


def batched(
    op: TileOp, groups: Groups, inputs: Flat, saves: bool, casts_first: bool = True
) -> Flat:
    """Stack the tiles, for batched products. With no loop, this suits a GPU and every runtime."""
    kernels, take, grouped = backend.ops, backend.ops.take, backend.part(Grouped)
    rows, count = row_count(op, groups, inputs), kernels.shape(groups.sizes)[0]
    # Each group may leave one tile part empty, so the other tiles must have room for all the rows.
    size = rows // ((_TILES_EACH - 1) * count) + 1
    total, width = kernels.min_size(rows, _TILES_EACH * count), _scalar(size)
    tiles = (groups.sizes + (width - 1)) // width
    tile_ends = ops.cumsum(tiles)
    # How far a group's rows move, from their sorted positions to their places in the tiles.
    shifts = (tile_ends - tiles) * width - (groups.ends - groups.sizes)

    def owners(numbers: Tensor, ends: Tensor) -> Tensor:
        return ops.sum(ops.cast(numbers[:, None] >= ends[:-1][None], "int32"), 1)

    numbers = kernels.range(total)
    group = owners(numbers, tile_ends)
    positions = (numbers * width - take(shifts, group))[:, None] + kernels.range(size)[None]
    is_own = positions < take(groups.ends, group)[:, None]
    positions = ops.where(is_own, positions, 0)
    is_own = ops.expand_dims(is_own, 2)  # LiteRT cannot index with None beside two open sizes.
    outputs = wanted_outputs(op, groups, inputs, saves)
    # Cast before they are copied into tiles, unless so few rows read only some of the weights.
    if casts_first and not (type(total) is int and total < count):
        inputs = [backend.ops.cast(x, op.dtype) for x in inputs]
    stacks = _read(op, groups, inputs, group, positions, is_own)

    numbers = kernels.range(rows)
    is_grouped = numbers < groups.ends[-1:]
    places = ops.where(is_grouped, numbers + take(shifts, owners(numbers, groups.ends)), 0)

    def whole(output: Output, y: Tensor) -> Tensor:
        if output.axis is Axis.GROUPS:
            y = _only(is_own[:, :1], backend.ops.cast(y, _summed_in(op)))
            return grouped.add_at(kernels.zeros(output.sizes, y), group, y)
        stacked, each, features = kernels.shape(y)
        y = kernels.reshape(y, [stacked * each, features])
        if output.axis is Axis.ROWS:
            return _only(is_grouped[:, None], take(y, places))
        y = take(y, take(places, groups.rows))
        y = _only(take(ops.cast(is_grouped, "int32"), groups.rows)[:, :, None] > 0, y)
        return total_along(backend.ops.cast(y, _summed_in(op)), 1)

    pairs = zip(outputs, op.compute(stacks), strict=False)
    return [backend.ops.cast(whole(output, y), output.dtype) for output, y in pairs]


def looped(op: TileOp, groups: Groups, inputs: Flat, saves: bool) -> Flat:
    """Loop over large tiles, then over smaller ones for the rest. This suits XLA on a CPU."""
    outputs = wanted_outputs(op, groups, inputs, saves)
    totals, left = _zeros(op, outputs, inputs), groups.sizes
    tile_sizes = _tile_sizes(op, groups, inputs)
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
            return _add(op, groups, inputs, outputs, totals, group, rows, is_own[:, None])

        totals = _over(tile_ends, functools.partial(add_tile, size=size, origins=origins), totals)
        left = ops.maximum(left - tiles * width, 0)
    return _finished(outputs, totals)


def group_by_group(op: TileOp, groups: Groups, inputs: Flat, saves: bool) -> Flat:
    """Loop over the groups that have rows, where a size may depend on data."""
    outputs = wanted_outputs(op, groups, inputs, saves)

    def add_group(_: Tensor, group: Tensor, totals: Flat) -> Flat:
        size, end = (backend.ops.take(x, group) for x in (groups.sizes, groups.ends))
        rows = end - size + backend.ops.range(size)
        return _add(op, groups, inputs, outputs, totals, group, rows, None)

    ends = ops.cumsum(ops.minimum(groups.sizes, 1))
    return _finished(outputs, _over(ends, add_group, _zeros(op, outputs, inputs)))


def wanted_outputs(op: TileOp, groups: Groups, inputs: Flat, saves: bool) -> list[Output]:
    return op.outputs(groups, inputs)[: None if saves else len(op.writes)]


def _tile_sizes(op: TileOp, groups: Groups, inputs: Flat) -> list[Size]:
    rows, count = row_count(op, groups, inputs), backend.ops.shape(groups.sizes)[0]
    # A token chooses a group once at most, so one token needs tiles of one row.
    longest = rows if groups.rows is None else backend.ops.shape(groups.rows)[0]
    steps = [count * share * _UNIT for share in _TILES_IN_A_MEAN_GROUP]
    found = [backend.ops.min_size((rows + step - 1) // step * _UNIT, longest) for step in steps]
    return list(dict.fromkeys(found)) if type(found[0]) is int else found


def _over(ends: Tensor, step: Callable[[Tensor, Tensor, Flat], Flat], totals: Flat) -> Flat:
    """Call `step(number, group, totals)` for each tile. `ends` counts those up to each group's."""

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
    op: TileOp, groups: Groups, inputs: Flat, group: Tensor, rows: Tensor, is_own: Tensor | None
) -> Flat:
    positions, tiles = _positions(groups, group, rows), []
    for axis, x in zip(op.reads, inputs, strict=True):
        # Where sizes follow data, a slice shares its memory with `x`.
        is_slice = axis is Axis.GROUPS and is_own is None
        tile = backend.ops.pick(x, 0, group) if is_slice else backend.ops.take(x, positions[axis])
        tile = backend.ops.cast(tile, op.dtype)
        tiles.append(tile if axis is Axis.GROUPS else _only(is_own, tile))
    return tiles


def _add(
    op: TileOp,
    groups: Groups,
    inputs: Flat,
    outputs: list[Output],
    totals: Flat,
    group: Tensor,
    rows: Tensor,
    is_own: Tensor | None,
) -> Flat:
    """Run the op on one tile, and give `totals` with its results added."""
    positions = _positions(groups, group, rows)
    results = op.compute(_read(op, groups, inputs, group, rows, is_own))
    grouped = backend.part(Grouped)
    add_at = grouped.add_in_place if is_own is None else grouped.add_at
    return [
        add_at(total, positions[axis], y if axis is Axis.GROUPS else _only(is_own, y))
        for (axis, *_), total, y in zip(outputs, totals, results, strict=False)
    ]


def _only(is_own: Tensor | None, x: Tensor) -> Tensor:
    return x if is_own is None else backend.ops.select(is_own, x, backend.ops.zeros([], x))


def _scalar(size: Size) -> Tensor:
    return ops.cast(backend.ops.to_scalar(size), "int32")


def _summed_in(op: TileOp) -> str:
    return "float64" if op.dtype == "float64" else "float32"


def _zeros(op: TileOp, outputs: list[Output], inputs: Flat) -> Flat:
    zero = backend.ops.cast(backend.ops.zeros([], inputs[0]), _summed_in(op))
    return [backend.ops.zeros(y.sizes, zero) for y in outputs]


def _finished(outputs: list[Output], totals: Flat) -> Flat:
    return [backend.ops.cast(x, y.dtype) for x, y in zip(totals, outputs, strict=True)]
