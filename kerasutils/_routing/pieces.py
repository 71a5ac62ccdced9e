"""Routing in which each branch gets exactly its own rows, eagerly or where sizes follow data."""

import functools
from collections.abc import Sequence
from typing import Any

from keras import ops

from kerasutils._control.cond import Branch, run_time_cond, with_gradients
from kerasutils._core.masks import all_true
from kerasutils._routing.portable import Routing
from kerasutils._routing.rows import Key, RowBranch, Rows, common_form, zero_rows
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import floats
from kerasutils.backends.types import Description, Size, Tensor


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


def with_masks(rows: Rows, form: dict[Key, Any]) -> Rows:
    """Add a mask that hides nothing wherever only other branches give one."""

    def mask(key: Key) -> Tensor:
        return all_true(backend.ops.of(rows[Key(key.path)])[: len(form[key].shape) + 1])

    return {key: rows[key] if key in rows else mask(key) for key in form}


def taken(rows: Rows, positions: Tensor) -> Rows:
    return {key: backend.ops.take(x, positions) for key, x in rows.items()}


def unless_idle(count: Tensor, work: Any, idle: Rows) -> Rows:
    def flat(rows: Rows) -> list[Tensor]:
        return [rows[key] for key in idle]

    true = Branch("the branch", lambda: flat(work()))
    false = Branch("no rows", lambda: flat(idle))
    return dict(zip(idle, run_time_cond(count > 0, true, false, None), strict=True))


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
