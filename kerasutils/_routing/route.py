"""Giving each row to the branch that it chose, in the cheapest way that the framework allows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from kerasutils._control.loop import entangled
from kerasutils._core.arguments import path_text, summarize, to_numpy
from kerasutils._core.masks import spread
from kerasutils._core.sizes import product
from kerasutils._core.structures import Layout
from kerasutils._routing.fixed_sizes import selected, with_a_spare_row
from kerasutils._routing.pieces import for_no_rows, split_at_run_time, split_now, with_masks
from kerasutils._routing.rows import RowBranch, Rows, common_form, count_of, pack, unpack
from kerasutils._trace.effect import only_shapes_matter
from kerasutils._trace.listening import UNHEARD, visit
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor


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
