"""Running each branch on its rows in chunks, whose size does not depend on the data.

The rows are sorted by branch and cut into chunks of one size, so that each chunk belongs to one
branch. A branch's last chunk is filled with copies of its own last row, whose results are never
read. Each branch loops over its chunks, and its gradient loops over them again. All branches share
one stack of chunks, so memory follows the rows, and the cost is the same however they are spread.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kerasutils._routing.portable import Routing
from kerasutils._routing.rows import (
    RowBranch,
    Rows,
    common_spec,
    count_of,
    selected,
    taken,
    unless_idle,
    with_masks,
    zero_rows,
)
from kerasutils._trace import recording
from kerasutils._trace.writes import Draw
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, Program, Step, floats, stack_for
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Effect, Outcome, Size, Tensor


def with_static_sizes(index: Tensor, branches: list[RowBranch], rows: Rows) -> Rows:
    """XLA refuses to index an empty tensor, so a batch that may be empty gets a row for nobody."""
    if type(count := count_of(rows)) is int or current_target().is_export:
        return _with_fixed_sizes(index, branches, rows)
    room, pad = ops.maximum(count, 1), backend.ops.pad_axis
    padded = {key: pad(x, 0, room, 0) for key, x in rows.items()}
    results = _with_fixed_sizes(pad(index, 0, room, len(branches)), branches, padded)
    return {key: y[:count] for key, y in results.items()}


def _with_fixed_sizes(index: Tensor, branches: list[RowBranch], rows: Rows) -> Rows:
    needs_all = [branch.needs_all_its_rows(rows) for branch in branches]
    in_chunks = backend.loops.has_loops() and not any(needs_all)
    devices = backend.part(Routing).devices_for(index)
    size = chunk_size(rows, len(branches), devices) if in_chunks else count_of(rows)
    example = zero_rows(rows, size)
    effects = list(dict.fromkeys(effect for branch in branches for effect in branch.effects))
    spec = common_spec(branches)

    def first_outputs(values: list[Tensor]) -> list[Tensor]:
        def run() -> list[Tensor]:
            return list(
                with_masks(branches[0](dict(zip(rows, values, strict=True))), spec).values()
            )

        return recording.record(run, carried={}).result

    like = dict(
        zip(spec, backend.loops.dry_run(first_outputs, list(example.values())), strict=True)
    )
    works = [lambda rows, b=branch: with_masks(b(rows), spec) for branch in branches]
    if in_chunks:

        def run(index: Tensor, rows: Rows, starts: dict[Effect, Tensor]) -> Outcome | None:
            return run_in_chunks(index, works, rows, like, starts, size)

        if (outcome := on_each_device(devices, run, index, rows, effects)) is not None:
            results = dict(zip(like, recording.apply(outcome), strict=True))
            is_routed = index < len(branches)
            return selected(is_routed, results, zero_rows(results, count_of(rows)))
    return _on_whole_batch(index, works, rows, zero_rows(like, count_of(rows)))


def _on_whole_batch(index: Tensor, works: list, rows: Rows, results: Rows) -> Rows:
    """Run each branch that has rows on a whole batch of copies of them."""

    def run(work: Callable[[Rows], Rows], is_own: Tensor, results: Rows) -> Rows:
        first = taken(rows, ops.reshape(ops.argmax(ops.cast(is_own, "int32")), (1,)))
        return selected(is_own, work(selected(is_own, rows, first)), results)

    counts = backend.part(Routing).counts(index, len(works))
    for number, work in enumerate(works):
        own_rows = functools.partial(run, work, ops.equal(index, number), results)
        results = unless_idle(counts[number], own_rows, results)
    return results


# Far from any gap between the seeds that people pick, so no device repeats another generator.
_SEED_GAP = 0x9E3779B1


def on_each_device(
    devices: int,
    route: Callable[[Tensor, Rows, dict[Effect, Tensor]], Any],
    index: Tensor,
    rows: Rows,
    effects: list[Effect],
) -> Outcome | None:
    """Give the joined outcome of `route(index, rows, the effects' first values)`."""
    nothing = Outcome([], {})
    starts = dict(zip(effects, nothing.carried(effects, nothing), strict=True))
    if devices == 1:
        return route(index, rows, starts)

    def here(index: Tensor, *values: Tensor) -> Flat:
        own_starts = {effect: x[0] for effect, x in zip(effects, values[len(rows) :], strict=True)}
        outcome = route(index, dict(zip(rows, values, strict=False)), own_starts)
        return [*(outcome.effects[effect][None] for effect in effects), *outcome.result]

    parted = [_for_each(devices, effect, start) for effect, start in starts.items()]
    found = backend.part(Routing).on_devices(devices, here, [index, *rows.values(), *parted], [])
    ends = {effect: _joined(effect, x) for effect, x in zip(effects, found, strict=False)}
    return Outcome(found[len(effects) :], ends)


def _for_each(devices: int, effect: Effect, start: Tensor) -> Tensor:
    if not isinstance(effect, Draw):
        return ops.stack([start] * devices)
    # A generator's state is a seed and a count of its draws. Each device gets a seed of its own.
    gaps = np.outer(np.arange(devices) * _SEED_GAP % 2**32, [1, 0])
    return start[None] + gaps.astype(start.dtype)


def _joined(effect: Effect, ends: Tensor) -> Tensor:
    if isinstance(effect, Draw):  # No device may make the same draws at the next call.
        return ops.stack([ends[0, 0], ops.max(ends[:, 1])])
    return functools.reduce(effect.combine, ops.unstack(ends))


# With even routing, a branch gets this many chunks. More would waste less on filling the last one,
# but make each matrix product smaller and slower.
_CHUNKS_EACH = 4
_FULL_SPEED_VECTORS = 192  # Below about this many, a larger chunk pays for its filling.
_FEWEST_VECTORS = 16  # A product with fewer takes as long, since it waits for the weights.


def chunk_size(rows: Rows, branches: int, devices: int) -> Size:
    count = count_of(rows) // devices if devices > 1 else count_of(rows)
    # An image or a sequence is many vectors already. An unknown size is taken to be large.
    vectors = max(
        math.prod(n if type(n) is int else _FEWEST_VECTORS for n in x.shape[1:-1])
        for x in rows.values()
    )
    unit = max(_FEWEST_VECTORS // max(vectors, 1), 1)
    size = (count // (_CHUNKS_EACH * branches * unit) + 1) * unit
    if type(count) is not int:
        return size
    if _FEWEST_VECTORS < size * vectors < _FULL_SPEED_VECTORS:
        # One chunk fewer, with room for a branch that gets a sixteenth more than its share.
        step = max(unit // 2, 1)
        size = math.ceil(count / branches * 17 / 16 / (_CHUNKS_EACH - 1) / step) * step
    return min(size, count)


class _Plan(NamedTuple):
    sources: Tensor  # The row that fills each place of each chunk.
    places: Tensor  # The place of each row.
    spans: list[tuple[Tensor, Tensor]]  # The first chunk of each branch, and that of the next.


def _plan(index: Tensor, branches: int, total: int, size: Size) -> _Plan:
    take = backend.ops.take
    width = ops.cast(backend.ops.to_scalar(size), "int32")
    order, back = backend.part(Routing).sorting(index, branches)
    counts = backend.part(Routing).counts(index, branches)
    chunks = (counts + (width - 1)) // width
    row_ends, chunk_ends = ops.cumsum(counts), ops.cumsum(chunks)
    chunk_starts = chunk_ends - chunks
    # How far each branch's rows move, from their sorted positions to their places.
    shifts = chunk_starts * width - (row_ends - counts)

    numbers = ops.arange(total, dtype="int32")
    has_ended = ops.cast(numbers[:, None] >= chunk_ends[None], "int32")
    owners = ops.minimum(ops.sum(has_ended, 1), branches - 1)
    positions = (numbers * width - take(shifts, owners))[:, None] + backend.ops.range(size)
    positions = ops.maximum(ops.minimum(positions, take(row_ends, owners)[:, None] - 1), 0)
    sources = take(order, backend.ops.reshape(positions, [total * size]))

    places = back + take(shifts, ops.minimum(index, branches - 1))
    places = ops.where(index < branches, places, 0)
    return _Plan(sources, places, [(chunk_starts[i], chunk_ends[i]) for i in range(branches)])


def run_in_chunks(
    index: Tensor,
    works: Sequence[Callable[[Rows], Rows]],
    rows: Rows,
    like: Rows,
    effects: dict[Effect, Tensor],
    size: Size,
) -> Outcome | None:
    """Give the results, each like a row of `like`, or None if a branch cannot be run twice.

    `effects` holds the value with which each starts. Their last values are given, not applied.
    """
    sizes, count, states = backend.ops, count_of(rows), list(effects.values())

    def pure(work: Callable[[Rows], Rows]) -> Step:
        def step(values: Flat) -> Flat:
            before = dict(zip(effects, values, strict=False))
            chunk = dict(zip(rows, values[len(effects) :], strict=True))
            outcome = recording.record(lambda: list(work(chunk).values()), before)
            start = Outcome([], before)
            return [*(effect.after_step(outcome, start) for effect in before), *outcome.result]

        return step

    steps, example = list(map(pure, works)), [*states, *zero_rows(rows, size).values()]
    programs: list[Any] = [backend.loops.stage(step, example) for step in steps]
    if None in programs and not current_target().is_export:
        return None

    whole = count // size if type(count) is int else _CHUNKS_EACH * len(works)
    total = whole + len(works)
    plan = _plan(index, len(works), total, size)
    xs = [
        sizes.reshape(backend.ops.take(x, plan.sources), [total, size, *sizes.of(x)[1:]])
        for x in rows.values()
    ]
    ys = [stack_for(y, total) for y in like.values()]
    if None in programs:
        states, ys, _ = _forward(steps, plan.spans, states, xs, ys, keeps_states=False)
    else:
        states, ys = _replayed(programs, plan.spans, states, xs, ys)
    ys = [
        backend.ops.take(sizes.reshape(y, [total * size, *sizes.of(y)[2:]]), plan.places)
        for y in ys
    ]
    return Outcome(ys, dict(zip(effects, states, strict=True)))


def _over(span: tuple[Tensor, Tensor], step: Callable[[Tensor, Flat], Flat], carry: Flat) -> Flat:
    start, end = span

    def advance(values: Flat) -> Flat:
        return [values[1] + 1 < end, values[1] + 1, *step(values[1], values[2:])]

    return backend.loops.repeat(advance, [start < end, start, *carry])[2:]


def _forward(
    steps: Sequence[Step], spans: list, states: Flat, xs: Flat, ys: Flat, keeps_states: bool
) -> tuple[Flat, Flat, Flat]:
    """Give the effects' last states, the outputs, and the states with which each chunk began."""
    count = len(states)
    history = [stack_for(state, xs[0].shape[0]) for state in states if keeps_states]
    carry = [*states, *ys, *history]
    for step, span in zip(steps, spans, strict=True):

        def run(number: Tensor, carry: Flat, step: Step = step) -> Flat:
            results = step([*carry[:count], *(backend.ops.take(x, number) for x in xs)])
            pairs = zip(carry[count:], results[count:] + carry[:count], strict=False)
            return [*results[:count], *(backend.ops.put(stack, number, x) for stack, x in pairs)]

        carry = _over(span, run, carry)
    return carry[:count], carry[count : count + len(ys)], carry[count + len(ys) :]


def _replayed(
    programs: list[Program], spans: list, states: Flat, xs: Flat, ys: Flat
) -> tuple[Flat, Flat]:
    loops = backend.loops
    groups = [*map(list, spans), states, xs, ys, *(program.captures for program in programs)]

    def regrouped(inputs: Flat) -> tuple[list, Flat, Flat, Flat, list[Flat]]:
        values = iter(inputs)
        found = [list(itertools.islice(values, len(group))) for group in groups]
        states, xs, ys, *captures = found[len(spans) :]
        return found[: len(spans)], states, xs, ys, captures

    def forward(inputs: Flat) -> tuple[Flat, Flat]:
        spans, states, xs, ys, captures = regrouped(inputs)
        steps = [lambda x, p=p, c=c: p(x, c) for p, c in zip(programs, captures, strict=True)]
        states, ys, history = _forward(steps, spans, states, xs, ys, keeps_states=True)
        return states + ys, history

    def backward(inputs: Flat, history: Flat, upstream: Flat) -> Flat:
        spans, _, xs, ys, captures = regrouped(inputs)
        by_input = list(map(ops.zeros_like, floats(xs)))
        by_capture: Flat = []
        count = len(by_input)
        for program, span, own in zip(programs, spans, captures, strict=True):

            def run(number: Tensor, totals: Flat, program: Any = program, own: Flat = own) -> Flat:
                arguments = [backend.ops.take(x, number) for x in history + xs]
                found = program.pull_back(
                    arguments, own, [backend.ops.take(y, number) for y in upstream]
                )
                stacks = [backend.ops.put(totals[i], number, found[i]) for i in range(count)]
                return stacks + [a + b for a, b in zip(totals[count:], found[count:], strict=True)]

            totals = _over(span, run, [*by_input, *map(ops.zeros_like, floats(own))])
            by_input, by_capture = totals[:count], by_capture + totals[count:]
        return [*by_input, *map(ops.zeros_like, floats(ys)), *by_capture]

    outputs = loops.with_gradient(forward, backward, [x for group in groups for x in group])
    return outputs[: len(states)], outputs[len(states) :]
