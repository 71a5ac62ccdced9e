"""Routing where no size may depend on the data: in chunks, or else on whole batches."""

import functools
from collections.abc import Callable

from keras import ops

from kerasutils._core.masks import with_trailing_axes
from kerasutils._routing import chunks
from kerasutils._routing.devices import on_each_device
from kerasutils._routing.pieces import taken, unless_idle, with_masks
from kerasutils._routing.portable import Routing
from kerasutils._routing.rows import RowBranch, Rows, common_form, count_of, zero_rows
from kerasutils._trace import recording
from kerasutils.backends import backend
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Effect, Outcome, Tensor


def with_a_spare_row(index: Tensor, branches: list[RowBranch], rows: Rows) -> Rows:
    """XLA refuses to index an empty tensor, so a batch that may be empty gets a row for nobody."""
    if type(count := count_of(rows)) is int or current_target().is_export:
        return _with_fixed_sizes(index, branches, rows)
    room, pad = ops.maximum(count, 1), backend.ops.pad_axis
    padded = {key: pad(x, 0, room, 0) for key, x in rows.items()}
    results = _with_fixed_sizes(pad(index, 0, room, len(branches)), branches, padded)
    return {key: y[:count] for key, y in results.items()}


def selected(is_chosen: Tensor, chosen: Rows, others: Rows) -> Rows:
    return {
        key: backend.ops.select(with_trailing_axes(is_chosen, len(x.shape)), x, others[key])
        for key, x in chosen.items()
    }


def _with_fixed_sizes(index: Tensor, branches: list[RowBranch], rows: Rows) -> Rows:
    needs_all = [branch.needs_all_its_rows(rows) for branch in branches]
    in_chunks = backend.loops.has_loops() and not any(needs_all)
    devices = backend.part(Routing).devices_for(index)
    size = chunks.chunk_size(rows, len(branches), devices) if in_chunks else count_of(rows)
    example = zero_rows(rows, size)
    effects = list(dict.fromkeys(effect for branch in branches for effect in branch.effects))
    form = common_form(branches)

    def first_outputs(values: list[Tensor]) -> list[Tensor]:
        def run() -> list[Tensor]:
            return list(
                with_masks(branches[0](dict(zip(rows, values, strict=True))), form).values()
            )

        return recording.record(run, carried={}).result

    like = dict(
        zip(form, backend.loops.dry_run(first_outputs, list(example.values())), strict=True)
    )
    works = [lambda rows, b=branch: with_masks(b(rows), form) for branch in branches]
    if in_chunks:

        def run(index: Tensor, rows: Rows, starts: dict[Effect, Tensor]) -> Outcome | None:
            return chunks.run_in_chunks(index, works, rows, like, starts, size)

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
