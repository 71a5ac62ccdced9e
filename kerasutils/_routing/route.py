"""Giving each row to the branch that it chose, in the cheapest way that the framework allows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._control.cond import out_of_range, with_gradients
from kerasutils._control.loop import interdependent
from kerasutils._control.state import read_tensor
from kerasutils._core.arguments import dtype_of, path_text, summarize, to_numpy
from kerasutils._core.masks import spread
from kerasutils._core.sizes import product
from kerasutils._routing.chunks import with_static_sizes
from kerasutils._routing.portable import Routing
from kerasutils._routing.rows import (
    RowBranch,
    Rows,
    common_spec,
    count_of,
    pack,
    selected,
    unless_idle,
    unpack,
    with_masks,
    zero_rows,
)
from kerasutils._trace import recording
from kerasutils._trace.checks import has_failed
from kerasutils._trace.effect import Region, only_shapes_matter
from kerasutils._trace.listening import NO_VISIT, visit
from kerasutils.backends import backend, owner_of
from kerasutils.backends.portable.loops import floats
from kerasutils.backends.types import Description, Outcome, Size, Tensor, Unknown


def check_row_index(index: Any) -> None:
    description = owner_of(index).describe(index)
    if description is None or not description.dtype.startswith(("bool", "int", "uint")):
        raise TypeError(
            f"`index` must be an integer or bool tensor, with an entry for each row. Received: "
            f"{summarize(index)}. Use a comparison or `keras.ops.argmax`."
        )


def read_row_index(index: Any, branches: int) -> tuple[Tensor | np.ndarray, Tensor | None]:
    """Give an index for each row as int32, in range, and whether it has failed to be so.

    An eager call gets an array, and never waits for the device again.
    """
    if isinstance(index, list | tuple | int):
        index = np.array(index, "int32" if index in ([], ()) else None)
    check_row_index(index)
    known = owner_of(index).value_of(index)
    if (is_tracing := _is_tracing()) or isinstance(known, Unknown):
        index = read_tensor(index, "index")
        if not is_traced(index):  # A variable, or a tensor under `torch.compile`.
            known = to_numpy(index)
    if not isinstance(known, Unknown) and not in_shape_inference():
        is_sure = known.dtype == bool and branches > 1
        for value in () if is_sure else known[(known < 0) | (known >= branches)][:1]:
            raise ValueError(out_of_range(f"`index` holds {int(value)}, which is", branches))
        return ops.cast(index, "int32") if is_tracing else known.astype(np.int32), None
    if dtype_of(index) == "bool" and branches > 1:
        return ops.cast(index, "int32"), None
    if not dtype_of(index).endswith(("32", "64")):
        index = ops.cast(index, "int32")
    is_wrong = (index < 0) | (index >= branches)
    failed = has_failed(is_wrong, out_of_range("`index` holds a number that is", branches))
    return ops.cast(index, "int32") * ops.cast(~is_wrong, "int32"), failed


def _is_tracing() -> bool:
    return backend.loops.is_tracing() or in_shape_inference()


def is_traced(index: Tensor) -> bool:
    return _is_tracing() or backend.control.is_traced(index)


def route_leading_axes(
    index: Tensor | np.ndarray, functions: dict[str, Callable[[Any], Any] | None], inputs: Any
) -> Any:
    """Route by an int32 index, whose shape is that of the leading axes of `inputs`.

    `functions` are keyed by what errors call them. If none of them is None, a row whose index is
    `len(functions)` gets zeros, at no cost.
    """
    (layout, rows), heard = unpack(inputs, "inputs"), visit("route")
    if not rows:
        raise ValueError("`inputs` holds no tensor, so there are no rows to route.")
    if heard is not NO_VISIT:
        index = heard.steer(ops.convert_to_tensor(index), [*functions, ""])
    if not isinstance(index, np.ndarray) and not is_traced(index):
        index = to_numpy(index)
    is_eager = isinstance(index, np.ndarray)
    leading = list(index.shape) if is_eager else backend.ops.shape(index)
    if not (is_flat := is_eager and len(leading) == 1):
        rows = {key: spread(x, leading) if key.is_mask else x for key, x in rows.items()}
    _check_leading_axes(index, leading, rows)
    if not is_flat:
        rows = _with_leading_axes(rows, len(leading), flat := [product(leading)])
    branches = [RowBranch(label, function, layout, heard) for label, function in functions.items()]
    if is_eager:
        counts = np.bincount(index := index.ravel(), minlength=len(branches) + 1).tolist()
        heard.chose(tuple(counts[:-1]))
        rows = _eagerly(index, counts, branches, rows)
    else:
        rows = _traced(backend.ops.reshape(index, flat), branches, rows)
    layout = next((branch.layout for branch in branches if branch.function is not None), layout)
    return pack(layout, rows if is_flat else _with_leading_axes(rows, 1, leading))


def _check_leading_axes(index: Tensor, leading: list[Size], rows: Rows) -> None:
    is_fixed = backend.ops.is_fixed
    for key, x in rows.items():
        sizes = backend.ops.shape(x)
        pairs = zip(sizes, leading, strict=False)
        if len(sizes) < len(leading) or any(
            is_fixed(a) and is_fixed(b) and a != b for a, b in pairs
        ):
            raise ValueError(
                f"The shape of `index` must be the leading axes of every input. Received: "
                f"{summarize(index)} for `index`, and {summarize(x)} for "
                f"`inputs{path_text(key.path)}`. Close over a tensor that all rows share."
            )


def _with_leading_axes(rows: Rows, rank: int, sizes: list[Size]) -> Rows:
    """Put `sizes` in place of the first `rank` axes."""
    reshape, sizes_of = backend.ops.reshape, backend.ops.shape
    return {key: reshape(x, [*sizes, *sizes_of(x)[rank:]]) for key, x in rows.items()}


def _eagerly(index: np.ndarray, counts: list[int], branches: list[RowBranch], rows: Rows) -> Rows:
    # NumPy sorts bytes in one pass.
    order = index.astype(np.uint8 if len(branches) < 256 else np.int32).argsort(kind="stable")
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    parts = _partition(rows, order, counts if counts[-1] else counts[:-1])
    region, results, idle = Region(may_not_run=False, routed_as=branches[0].label), [], []
    with recording.RecordingScope(region):
        for branch, count, part in zip(branches, counts, parts, strict=False):
            region.routed_as, is_idle = branch.label, not count and branch.function is not None
            results.append(branch.idle(part) if is_idle else branch.run(part, count))
            idle += [branch] * is_idle
    first, *others = [{key: (y.shape[1:], y.dtype) for key, y in r.items()} for r in results]
    if any(other != first for other in others):  # A fault, or a mask that only some give.
        for branch, result in zip(branches, results, strict=True):
            branch.noted(result)
        spec = common_spec(branches)
        results = [with_masks(result, spec) for result in results]
    results += [zero_rows(results[0], counts[-1])] if counts[-1] else []
    stitched = _stitch(results, back)
    outputs = recording.apply(Outcome(list(stitched.values()), region.held))
    return _with_zero_gradients(dict(zip(stitched, outputs, strict=True)), idle, rows)


def _traced(index: Tensor, branches: list[RowBranch], rows: Rows) -> Rows:
    working = [branch for branch in branches if branch.function is not None]
    passing = [branch for branch in branches if branch.function is None]
    if not working:
        return rows
    for branch in passing:
        branch(rows)
    if passing:  # These rows are left out too, and put in their places at the end.
        numbers = [working.index(b) if b in working else len(working) for b in branches]
        index = backend.ops.take(ops.convert_to_tensor(numbers, "int32"), index)

    if only_shapes_matter():
        results = _abstractly(index, working, rows)
    elif type(count := count_of(rows)) is int and not count:
        idle = [branch.idle(rows) for branch in working]
        results = _with_zero_gradients(with_masks(idle[0], common_spec(working)), working, rows)
    elif backend.runtime.has_run_time_sizes() and not backend.part(Routing).needs_whole_batches():
        results = _with_dynamic_sizes(index, working, rows, passing)
    else:
        results = with_static_sizes(index, working, rows)
    spec = common_spec([*working, *passing])
    if not passing:
        return results
    is_passed = ops.equal(index, len(working))
    return selected(is_passed, with_masks(rows, spec), with_masks(results, spec))


def _abstractly(index: Tensor, branches: list[RowBranch], rows: Rows) -> Rows:
    """Give results of the right shapes, each row of which follows from its own index and inputs."""
    results = [branch(dict(rows)) for branch in branches]
    tied = interdependent([y for result in results for y in result.values()])
    first = with_masks(dict(zip(results[0], tied, strict=False)), common_spec(branches))
    return selected(ops.equal(index, 0), first, first)


def _with_dynamic_sizes(
    index: Tensor, branches: list[RowBranch], rows: Rows, passing: list[RowBranch]
) -> Rows:
    counts = backend.part(Routing).counts(index, len(branches) + 1)
    order, back = backend.part(Routing).sorting(index, len(branches))
    parts = _partition(rows, order, counts)
    for branch, part in zip(branches, parts, strict=False):
        branch.abstract_eval(part, backend.loops.abstract_eval)
    spec = common_spec([*branches, *passing])

    def empty(row: Description) -> Tensor:
        return ops.zeros([0, *(size or 0 for size in row.shape or ())], row.dtype)

    def work(branch: RowBranch, part: Rows) -> Rows:
        return with_masks(branch(part), spec)

    passed = with_masks(rows, spec) if passing else {}
    idle = {key: empty(row) for key, row in spec.items()}
    results = [
        unless_idle(counts[i], functools.partial(work, branch, parts[i]), idle)
        for i, branch in enumerate(branches)
    ]
    for key, row in spec.items():
        if row.shape and None in row.shape:  # An idle branch takes such a size from one that ran.
            seen = [backend.ops.shape(r[key])[1:] for r in [*results, passed] if r]
            sizes = [
                n or ops.max(ops.stack(axis)) for n, *axis in zip(row.shape, *seen, strict=True)
            ]
            for i, result in enumerate(results):
                result[key] = backend.ops.reshape(result[key], [counts[i], *sizes])
    return _stitch([*results, zero_rows(results[0], counts[-1])], back)


def _partition(rows: Rows, order: Any, counts: Any) -> list[Rows]:
    columns = [backend.part(Routing).partition(x, order, counts) for x in rows.values()]
    return [dict(zip(rows, part, strict=True)) for part in zip(*columns, strict=True)]


def _stitch(results: list[Rows], back: Any) -> Rows:
    stitch = backend.part(Routing).stitch
    return {key: stitch([part[key] for part in results], back) for key in results[0]}


def _with_zero_gradients(results: Rows, idle: list[RowBranch], rows: Rows) -> Rows:
    if not (idle and backend.control.omits_unused_gradients()):
        return results
    sources = [x for branch in idle for group in branch.sources() for x in group]
    tied = with_gradients(
        list(results.values()), [*sources, *floats(rows.values())], needs_zeros=True
    )
    return dict(zip(results, tied, strict=True))
