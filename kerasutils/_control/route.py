"""Giving each row to the branch that it chose, in the cheapest way that the framework allows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from kerasutils._control import chunks
from kerasutils._control.cond import Branch, run_time_cond
from kerasutils._control.devices import on_each_device
from kerasutils._control.replay import floats
from kerasutils._control.rows import (
    Key,
    RowBranch,
    Rows,
    common_form,
    count_of,
    pack,
    unpack,
    zero_rows,
)
from kerasutils._control.unused import with_gradients
from kerasutils._core.arguments import path_text, summarize, to_numpy
from kerasutils._core.masks import all_true, spread, with_trailing_axes
from kerasutils._core.sizes import product
from kerasutils._core.structures import Layout
from kerasutils._trace import recording
from kerasutils._trace.effect import only_shapes_matter
from kerasutils._trace.listening import UNHEARD, visit
from kerasutils.backends import backend
from kerasutils.backends.target import current_target
from kerasutils.backends.types import Description, Effect, Outcome, Size, Tensor


def route_leading_axes(
    index: Tensor, functions: dict[str, Callable[[Any], Any] | None], inputs: Any
) -> Any:
    """Route by an int32 index, whose shape is that of the leading axes of `inputs`.

    `functions` are keyed by what errors call them. If none of them is None, a row whose index is
    `len(functions)` gets zeros, at no cost.
    """
    sizes, layout, rows = backend.sizes, Layout(inputs), unpack(inputs, "inputs")
    if not rows:
        raise ValueError("`inputs` holds no tensor, so there are no rows to route.")
    leading = sizes.of(index)
    count = product(leading)
    for key, x in rows.items():
        x = spread(x, leading) if key.is_mask else x
        own = sizes.of(x)
        if len(own) < len(leading) or any(
            sizes.is_fixed(a) and sizes.is_fixed(b) and a != b
            for a, b in zip(own, leading, strict=False)
        ):
            raise ValueError(
                f"The shape of `index` must be the leading axes of every input. Received: "
                f"{summarize(index)} for `index`, and {summarize(x)} for "
                f"`inputs{path_text(key.path)}`. Close over a tensor that all rows share."
            )
        rows[key] = sizes.reshape(x, [count, *own[len(leading) :]])
    heard = visit("route")
    branches = [RowBranch(label, function, layout, heard) for label, function in functions.items()]
    index = sizes.reshape(index, [count])
    if heard is not UNHEARD and not _is_traced(index):
        heard.chose(tuple(_counts(index, len(branches))[: len(branches)]))
    layout, rows = _route(index, branches, rows)
    return pack(
        layout, {key: sizes.reshape(y, [*leading, *sizes.of(y)[1:]]) for key, y in rows.items()}
    )


def _route(index: Tensor, branches: list[RowBranch], rows: Rows) -> tuple[Layout, Rows]:
    working = [branch for branch in branches if branch.function is not None]
    passing = [branch for branch in branches if branch.function is None]
    for branch in passing:
        branch(rows)
    if not working:
        return branches[0].layout, rows
    is_passed = None
    if passing:  # These rows are left out too, and put in their places at the end.
        numbers = [working.index(b) if b in working else len(working) for b in branches]
        index = backend.routing.take(ops.convert_to_tensor(numbers, "int32"), index)
        is_passed = ops.equal(index, len(working))

    if only_shapes_matter():
        results = _for_shapes(working, rows)
    elif not _is_traced(index):
        results = _split_now(index, _counts(index, len(working) + 1), working, rows)
    elif type(count := count_of(rows)) is int and not count:
        results = _for_no_rows(working, rows)
    elif backend.routing.has_run_time_sizes():
        results = _split_at_run_time(index, working, rows, passing)
    else:
        results = _with_a_spare_row(index, working, rows)
    form = common_form([*working, *passing])
    if is_passed is not None:
        results = _selected(is_passed, _with_masks(rows, form), _with_masks(results, form))
    return working[0].layout, results


def _counts(index: Tensor, length: int) -> list[int]:
    return np.bincount(to_numpy(index), minlength=length).tolist()


def _is_traced(index: Tensor) -> bool:
    return backend.loops.is_tracing() or backend.control.is_traced(index)


def _with_masks(rows: Rows, form: dict[Key, Any]) -> Rows:
    """Add a mask that hides nothing wherever only other branches give one."""

    def mask(key: Key) -> Tensor:
        return all_true(backend.sizes.of(rows[Key(key.path)])[: len(form[key].shape) + 1])

    return {key: rows[key] if key in rows else mask(key) for key in form}


def _selected(is_chosen: Tensor, chosen: Rows, others: Rows) -> Rows:
    return {
        key: backend.control.select(with_trailing_axes(is_chosen, len(x.shape)), x, others[key])
        for key, x in chosen.items()
    }


def _taken(rows: Rows, positions: Tensor) -> Rows:
    return {key: backend.routing.take(x, positions) for key, x in rows.items()}


def _for_shapes(branches: list[RowBranch], rows: Rows) -> Rows:
    results = [branch(dict(rows)) for branch in branches]
    return _with_masks(results[0], common_form(branches))


def _pieces(rows: Rows, order: Tensor, counts: Any) -> list[Rows]:
    columns = [backend.routing.split(x, counts) for x in _taken(rows, order).values()]
    return [dict(zip(rows, piece, strict=True)) for piece in zip(*columns, strict=True)]


def _joined(results: Sequence[Rows], left_out: Size, back: Tensor) -> Rows:
    """Undo `_pieces`, with zeros for the rows that were left out."""
    results = [*results, zero_rows(results[0], left_out)]
    joined = {key: backend.loops.concatenate([part[key] for part in results]) for key in results[0]}
    return _taken(joined, back)


def _split_now(index: Tensor, counts: list[int], branches: list[RowBranch], rows: Rows) -> Rows:
    order, back = backend.routing.sorting(index, len(branches))
    results = [
        branch(piece, is_real=True) if count else branch.idle(piece)
        for branch, count, piece in zip(
            branches, counts, _pieces(rows, order, counts), strict=False
        )
    ]
    form = common_form(branches)
    joined = _joined([_with_masks(result, form) for result in results], counts[-1], back)
    idle = [branch for branch, count in zip(branches, counts, strict=False) if not count]
    return _with_zero_gradients(joined, idle, rows)


def _for_no_rows(branches: list[RowBranch], rows: Rows) -> Rows:
    results = [branch.idle(rows) for branch in branches]
    results[0] = _with_masks(results[0], common_form(branches))
    return _with_zero_gradients(results[0], branches, rows)


def _with_zero_gradients(results: Rows, idle: list[RowBranch], rows: Rows) -> Rows:
    if not (idle and backend.control.omits_unused_gradients()):
        return results
    sources = [x for branch in idle for group in branch.sources() for x in group]
    tied = with_gradients(
        list(results.values()), [*sources, *floats(rows.values())], needs_zeros=True
    )
    return dict(zip(results, tied, strict=True))


def _unless_idle(count: Tensor, work: Any, idle: Rows) -> Rows:
    def flat(rows: Rows) -> list[Tensor]:
        return [rows[key] for key in idle]

    true = Branch("the branch", lambda: flat(work()))
    false = Branch("no rows", lambda: flat(idle))
    return dict(zip(idle, run_time_cond(count > 0, true, false, None), strict=True))


def _split_at_run_time(
    index: Tensor, branches: list[RowBranch], rows: Rows, passing: list[RowBranch]
) -> Rows:
    counts = backend.routing.counts(index, len(branches) + 1)
    order, back = backend.routing.sorting(index, len(branches))
    pieces = _pieces(rows, order, counts)
    for branch, piece in zip(branches, pieces, strict=False):
        branch.sketch(piece)
    form = common_form([*branches, *passing])

    def empty(row: Description) -> Tensor:
        return ops.zeros([0, *(size or 0 for size in row.shape or ())], row.dtype)

    def work(branch: RowBranch, piece: Rows) -> Rows:
        return _with_masks(branch(piece), form)

    passed = _with_masks(rows, form) if passing else {}
    idle = {key: empty(row) for key, row in form.items()}
    results = [
        _unless_idle(counts[i], functools.partial(work, branch, pieces[i]), idle)
        for i, branch in enumerate(branches)
    ]
    for key, row in form.items():
        if row.shape and None in row.shape:  # An idle branch takes such a size from one that ran.
            seen = [backend.sizes.of(r[key])[1:] for r in [*results, passed] if r]
            sizes = [
                n or ops.max(ops.stack(axis)) for n, *axis in zip(row.shape, *seen, strict=True)
            ]
            for i, result in enumerate(results):
                result[key] = backend.sizes.reshape(result[key], [counts[i], *sizes])
    return _joined(results, counts[-1], back)


def _with_a_spare_row(index: Tensor, branches: list[RowBranch], rows: Rows) -> Rows:
    """XLA refuses to index an empty tensor, so a batch that may be empty gets a row for nobody."""
    if type(count := count_of(rows)) is int or current_target().is_export:
        return _with_fixed_sizes(index, branches, rows)
    room, pad = ops.maximum(count, 1), backend.sizes.pad_axis
    padded = {key: pad(x, 0, room, 0) for key, x in rows.items()}
    results = _with_fixed_sizes(pad(index, 0, room, len(branches)), branches, padded)
    return {key: y[:count] for key, y in results.items()}


def _with_fixed_sizes(index: Tensor, branches: list[RowBranch], rows: Rows) -> Rows:
    needs_all = [branch.needs_all_its_rows(rows) for branch in branches]
    in_chunks = backend.loops.has_loops() and not any(needs_all)
    devices = backend.routing.devices_for(index)
    size = chunks.chunk_size(rows, len(branches), devices) if in_chunks else count_of(rows)
    example = zero_rows(rows, size)
    effects = list(dict.fromkeys(effect for branch in branches for effect in branch.effects))
    form = common_form(branches)

    def first_outputs(values: list[Tensor]) -> list[Tensor]:
        def run() -> list[Tensor]:
            return list(
                _with_masks(branches[0](dict(zip(rows, values, strict=True))), form).values()
            )

        return recording.record(run, carried={}).result

    like = dict(
        zip(form, backend.loops.dry_run(first_outputs, list(example.values())), strict=True)
    )
    works = [lambda rows, b=branch: _with_masks(b(rows), form) for branch in branches]
    if in_chunks:

        def run(index: Tensor, rows: Rows, starts: dict[Effect, Tensor]) -> Outcome | None:
            return chunks.run_in_chunks(index, works, rows, like, starts, size)

        if (outcome := on_each_device(devices, run, index, rows, effects)) is not None:
            results = dict(zip(like, recording.apply(outcome), strict=True))
            is_routed = index < len(branches)
            return _selected(is_routed, results, zero_rows(results, count_of(rows)))
    return _on_whole_batch(index, works, rows, zero_rows(like, count_of(rows)))


def _on_whole_batch(index: Tensor, works: list, rows: Rows, results: Rows) -> Rows:
    """Run each branch that has rows on a whole batch of copies of them."""

    def run(work: Callable[[Rows], Rows], is_own: Tensor, results: Rows) -> Rows:
        first = _taken(rows, ops.reshape(ops.argmax(ops.cast(is_own, "int32")), (1,)))
        return _selected(is_own, work(_selected(is_own, rows, first)), results)

    counts = backend.routing.counts(index, len(works))
    for number, work in enumerate(works):
        own_rows = functools.partial(run, work, ops.equal(index, number), results)
        results = _unless_idle(counts[number], own_rows, results)
    return results
