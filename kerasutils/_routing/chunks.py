"""Running each branch on its rows in chunks, whose size does not depend on the data.

The rows are sorted by branch and cut into chunks of one size, so that each chunk belongs to one
branch. A branch's last chunk is filled with copies of its own last row, whose results are never
read. Each branch loops over its chunks, and its gradient loops over them again. All branches share
one stack of chunks, so memory follows the rows, and the cost is the same however they are spread.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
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
from kerasutils._trace.effect import Draw
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, Step, is_float, stack_for
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Effect, Outcome, Size, Tensor


def with_static_sizes(index: Tensor, branches: list[RowBranch], rows: Rows) -> Rows:
    """Route where no size may follow the data: in chunks, or else on whole batches."""
    if not ops.is_tensor(count := count_of(rows)) or current_target().is_export:
        return _routed(index, branches, rows)
    # XLA refuses to index an empty tensor, so a batch that may be empty gets a row for nobody.
    length, pad = ops.maximum(count, 1), backend.ops.pad_axis
    padded = {key: pad(x, 0, length, 0) for key, x in rows.items()}
    results = _routed(pad(index, 0, length, len(branches)), branches, padded)
    return {key: y[:count] for key, y in results.items()}


def _routed(index: Tensor, branches: list[RowBranch], rows: Rows) -> Rows:
    needs_all = [branch.needs_all_its_rows(rows) for branch in branches]
    in_chunks = not (any(needs_all) or backend.part(Routing).needs_whole_batches())
    devices = backend.part(Routing).devices_for(index)
    size = _chunk_size(rows, len(branches), devices) if in_chunks else count_of(rows)
    example = list(zero_rows(rows, size).values())
    effects = list(dict.fromkeys(effect for branch in branches for effect in branch.effects))
    spec = common_spec(branches)
    works = [lambda rows, b=branch: with_masks(b(rows), spec) for branch in branches]

    def first_outputs(values: Flat) -> Flat:
        chunk = dict(zip(rows, values, strict=True))
        return recording.record(lambda: list(works[0](chunk).values()), carried={}).result

    like = dict(zip(spec, backend.loops.dry_run(first_outputs, example), strict=True))
    if in_chunks:

        def run(index: Tensor, rows: Rows, starts: dict[Effect, Tensor]) -> Outcome | None:
            return _in_chunks(index, works, rows, like, starts, size)

        if (outcome := _on_each_device(devices, run, index, rows, effects)) is not None:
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


def _on_each_device(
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


# With even routing, a branch gets this many chunks. More would waste less on filling the last one.
# But each product would be smaller and slower, and a GPU waits for the host before each chunk.
_CHUNKS_EACH = 2
_FEWEST_VECTORS = 16  # A product with fewer takes as long, since it waits for the weights.


def _chunk_size(rows: Rows, branches: int, devices: int) -> Size:
    count = count_of(rows) // devices if devices > 1 else count_of(rows)
    # An image or a sequence is many vectors already. An unknown size is taken to be large.
    vectors = max(
        math.prod(n if type(n) is int else _FEWEST_VECTORS for n in x.shape[1:-1])
        for x in rows.values()
    )
    unit = max(_FEWEST_VECTORS // max(vectors, 1), 1)
    # With room for a branch that gets a sixteenth more than its share, and rounded up.
    step, chunks = max(unit // 2, 1), _CHUNKS_EACH * branches
    size = (count + count // 16 + chunks * step - 1) // (chunks * step) * step
    return min(max(size, unit), count) if type(count) is int else size + step


class _Plan(NamedTuple):
    sources: Tensor  # The row that fills each place of each chunk.
    places: Tensor  # The place of each row.
    ends: Tensor  # Where each branch's chunks end, and those of the next one start.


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
    return _Plan(sources, places, chunk_ends)


def _in_chunks(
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
    kernels, count, states = backend.ops, count_of(rows), list(effects.values())

    def pure(work: Callable[[Rows], Rows]) -> Step:
        def step(values: Flat) -> Flat:
            before = dict(zip(effects, values, strict=False))
            chunk = dict(zip(rows, values[len(effects) :], strict=True))
            outcome = recording.record(lambda: list(work(chunk).values()), before)
            start = Outcome([], before)
            return [*(effect.after_step(outcome, start) for effect in before), *outcome.result]

        return step

    steps, example = list(map(pure, works)), [*states, *zero_rows(rows, size).values()]
    programs = [backend.loops.stage(step, example) for step in steps]
    if None in programs and not current_target().is_export:
        return None

    total = (count // size if type(count) is int else _CHUNKS_EACH * len(works)) + len(works)
    plan = _plan(index, len(works), total, size)
    xs = {
        _Operand(True): kernels.reshape(
            kernels.take(x, plan.sources), [total, size, *kernels.shape(x)[1:]]
        )
        for x in rows.values()
    }
    ys = {_Operand(True): stack_for(y, total) for y in like.values()}
    if None in programs:
        loops = [_Loop(step, list(xs), list(ys)) for step in steps]
        states, stacks, _ = _run_loops(loops, plan.ends, states, xs, ys, saves_states=False)
    else:
        captures = [{_Operand(False): x for x in p.captures} for p in programs if p]
        loops = [_Loop(p, [*xs, *own], list(ys)) for p, own in zip(programs, captures, strict=True)]
        inputs = functools.reduce(operator.or_, captures, xs)
        states, stacks = _with_gradient(loops, plan.ends, states, inputs, ys)
    flat = [kernels.reshape(y, [total * size, *kernels.shape(y)[2:]]) for y in stacks]
    results = [kernels.take(y, plan.places) for y in flat]
    return Outcome(results, dict(zip(effects, states, strict=True)))


@dataclasses.dataclass(eq=False)
class _Operand:
    """Names a stack with an entry for each chunk, or else what all chunks read or add to."""

    is_stacked: bool


class _Loop(NamedTuple):
    """One branch's loop over its chunks, or that of a derivative of the branch."""

    body: Any  # A step or a program. It takes and gives the effects' states, and then these.
    reads: list[_Operand]
    writes: list[_Operand]


_Operands = dict[_Operand, Tensor]


def _run_loops(
    loops: list[_Loop],
    ends: Tensor,
    states: Flat,
    inputs: _Operands,
    zeros: _Operands,
    saves_states: bool,
) -> tuple[Flat, Flat, Flat]:
    """Give the effects' last states, the outputs, and the states with which each chunk began."""
    take, put, totals = backend.ops.take, backend.ops.put, dict(zeros)
    total = next(x.shape[0] for key, x in inputs.items() if key.is_stacked)
    history = [stack_for(state, total) for state in states if saves_states]
    a, b = len(states), len(states) + len(history)

    def step(loop: _Loop, end: Tensor, carry: Flat) -> Flat:
        _, number, *carry = carry
        own = [take(inputs[key], number) if key.is_stacked else inputs[key] for key in loop.reads]
        results = loop.body(carry[:a] + own)
        saved = [put(stack, number, x) for stack, x in zip(carry[a:b], carry, strict=False)]
        outputs = [
            put(old, number, y) if key.is_stacked else old + y
            for key, old, y in zip(loop.writes, carry[b:], results[a:], strict=True)
        ]
        return [number + 1 < end, number + 1, *results[:a], *saved, *outputs]

    start = ops.convert_to_tensor(0, "int32")
    for i, loop in enumerate(loops):
        end, first = ends[i], [*states, *history, *(totals[key] for key in loop.writes)]
        last = backend.loops.repeat(
            functools.partial(step, loop, end), [start < end, start, *first]
        )[2:]
        start, states, history = end, last[:a], last[a:b]
        totals.update(zip(loop.writes, last[b:], strict=True))
    return states, list(totals.values()), history


def _with_gradient(
    loops: list[_Loop], ends: Tensor, states: Flat, inputs: _Operands, zeros: _Operands
) -> tuple[Flat, Flat]:
    """Run loops of programs. Their gradient is more such loops, so it has a gradient in turn."""
    count, input_keys, output_keys = len(states), list(inputs), list(zeros)

    def unpacked(values: Flat) -> tuple[Tensor, Flat, _Operands, _Operands]:
        rest = iter(values[1 + count :])
        operands = [dict(zip(keys, rest, strict=False)) for keys in (input_keys, output_keys)]
        return values[0], values[1 : 1 + count], operands[0], operands[1]

    def forward(values: Flat) -> tuple[Flat, Flat]:
        states, outputs, history = _run_loops(loops, *unpacked(values), saves_states=True)
        return states + outputs, history

    def backward(values: Flat, history: Flat, upstream: Flat, used: set[int]) -> Flat:
        ends, _, inputs, zeros = unpacked(values)
        partner = {
            key: _Operand(key.is_stacked) for key, x in (inputs | zeros).items() if is_float(x)
        }
        saved, reached, transposed = {_Operand(True): x for x in history}, set(), []

        def partners(keys: Iterable[_Operand]) -> list[_Operand]:
            return [partner[key] for key in keys if key in partner]

        # An unused output is left out, since its zero gradient times an infinite slope is NaN.
        live = {partners(zeros)[i] for i in used}
        for body, reads, writes in loops:
            body, own = body.restricted_to({i for i, y in enumerate(partners(writes)) if y in live})
            reached |= {partners(reads)[i] for i in own}
            transposed += [
                _Loop(body.pull_back, [*saved, *reads, *partners(writes)], partners(reads))
            ]
        known = inputs | saved | dict(zip(partners(zeros), upstream, strict=True))
        totals = {partner[key]: ops.zeros_like(x) for key, x in inputs.items() if key in partner}
        found = _with_gradient(transposed, ends, [], known, totals)[1] if reached else []
        gradients = dict(zip(totals, found, strict=False))
        return [gradients[key] if key in reached else None for key in partners(inputs | zeros)]

    values = [ends, *states, *inputs.values(), *zeros.values()]
    outputs = keras.tree.flatten(backend.loops.with_gradient(forward, backward, values, True))
    return outputs[:count], outputs[count:]
