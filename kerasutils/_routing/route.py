"""Giving each row to the branch that it chose, in the cheapest way that the framework allows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from kerasutils._control.cond import with_gradients
from kerasutils._control.loop import entangled
from kerasutils._core.arguments import path_text, summarize, to_numpy
from kerasutils._core.masks import spread
from kerasutils._core.sizes import product
from kerasutils._core.structures import Layout
from kerasutils._routing.chunks import with_a_spare_row
from kerasutils._routing.portable import Routing
from kerasutils._routing.rows import (
    RowBranch,
    Rows,
    common_form,
    count_of,
    pack,
    selected,
    taken,
    unless_idle,
    unpack,
    with_masks,
    zero_rows,
)
from kerasutils._trace.effect import only_shapes_matter
from kerasutils._trace.listening import UNHEARD, visit
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import floats
from kerasutils.backends.types import Description, Size, Tensor


def route_leading_axes(
    index: Tensor, functions: dict[str, Callable[[Any], Any] | None], inputs: Any
) -> Any:
    """Route by an int32 index, whose shape is that of the leading axes of `inputs`.

    `functions` are keyed by what errors call them. If none of them is None, a row whose index is
    `len(functions)` gets zeros, at no cost.
    """
    sizes, layout, rows = backend.ops, Layout(inputs), unpack(inputs, "inputs")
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
        index = backend.ops.take(ops.convert_to_tensor(numbers, "int32"), index)
        is_passed = ops.equal(index, len(working))

    if only_shapes_matter():
        results = _for_shapes(index, working, rows)
    elif not _is_traced(index):
        results = split_now(index, _counts(index, len(working) + 1), working, rows)
    elif type(count := count_of(rows)) is int and not count:
        results = for_no_rows(working, rows)
    elif backend.runtime.has_run_time_sizes():
        results = split_at_run_time(index, working, rows, passing)
    else:
        results = with_a_spare_row(index, working, rows)
    form = common_form([*working, *passing])
    if is_passed is not None:
        results = selected(is_passed, with_masks(rows, form), with_masks(results, form))
    return working[0].layout, results


def _counts(index: Tensor, length: int) -> list[int]:
    return np.bincount(to_numpy(index), minlength=length).tolist()


def _is_traced(index: Tensor) -> bool:
    return backend.loops.is_tracing() or backend.control.is_traced(index)


def _for_shapes(index: Tensor, branches: list[RowBranch], rows: Rows) -> Rows:
    results = [branch(dict(rows)) for branch in branches]
    tied = entangled([*(y for result in results for y in result.values()), index])
    return with_masks(dict(zip(results[0], tied, strict=False)), common_form(branches))


def split_now(index: Tensor, counts: list[int], branches: list[RowBranch], rows: Rows) -> Rows:
    order, back = backend.part(Routing).sorting(index, len(branches))
    results = [
        branch(piece, is_real=True) if count else branch.idle(piece)
        for branch, count, piece in zip(
            branches, counts, _pieces(rows, order, counts), strict=False
        )
    ]
    form = common_form(branches)
    joined = _joined([with_masks(result, form) for result in results], counts[-1], back)
    idle = [branch for branch, count in zip(branches, counts, strict=False) if not count]
    return _with_zero_gradients(joined, idle, rows)


def for_no_rows(branches: list[RowBranch], rows: Rows) -> Rows:
    results = [branch.idle(rows) for branch in branches]
    results[0] = with_masks(results[0], common_form(branches))
    return _with_zero_gradients(results[0], branches, rows)


def split_at_run_time(
    index: Tensor, branches: list[RowBranch], rows: Rows, passing: list[RowBranch]
) -> Rows:
    counts = backend.part(Routing).counts(index, len(branches) + 1)
    order, back = backend.part(Routing).sorting(index, len(branches))
    pieces = _pieces(rows, order, counts)
    for branch, piece in zip(branches, pieces, strict=False):
        branch.sketch(piece)
    form = common_form([*branches, *passing])

    def empty(row: Description) -> Tensor:
        return ops.zeros([0, *(size or 0 for size in row.shape or ())], row.dtype)

    def work(branch: RowBranch, piece: Rows) -> Rows:
        return with_masks(branch(piece), form)

    passed = with_masks(rows, form) if passing else {}
    idle = {key: empty(row) for key, row in form.items()}
    results = [
        unless_idle(counts[i], functools.partial(work, branch, pieces[i]), idle)
        for i, branch in enumerate(branches)
    ]
    for key, row in form.items():
        if row.shape and None in row.shape:  # An idle branch takes such a size from one that ran.
            seen = [backend.ops.of(r[key])[1:] for r in [*results, passed] if r]
            sizes = [
                n or ops.max(ops.stack(axis)) for n, *axis in zip(row.shape, *seen, strict=True)
            ]
            for i, result in enumerate(results):
                result[key] = backend.ops.reshape(result[key], [counts[i], *sizes])
    return _joined(results, counts[-1], back)


def _pieces(rows: Rows, order: Tensor, counts: Any) -> list[Rows]:
    columns = [backend.part(Routing).pieces(x, order, counts) for x in rows.values()]
    return [dict(zip(rows, piece, strict=True)) for piece in zip(*columns, strict=True)]


def _joined(results: Sequence[Rows], left_out: Size, back: Tensor) -> Rows:
    """Undo `_pieces`, with zeros for the rows that were left out."""
    results = [*results, zero_rows(results[0], left_out)]
    joined = {key: backend.ops.concatenate([part[key] for part in results]) for key in results[0]}
    return taken(joined, back)


def _with_zero_gradients(results: Rows, idle: list[RowBranch], rows: Rows) -> Rows:
    if not (idle and backend.control.omits_unused_gradients()):
        return results
    sources = [x for branch in idle for group in branch.sources() for x in group]
    tied = with_gradients(
        list(results.values()), [*sources, *floats(rows.values())], needs_zeros=True
    )
    return dict(zip(results, tied, strict=True))
