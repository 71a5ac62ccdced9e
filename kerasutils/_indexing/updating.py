"""Making the tensor that an indexed update gives."""

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._control.state import kind_of
from kerasutils._core.arguments import as_dtype, as_tensor, dtype_of, summarize
from kerasutils._core.masks import keep_mask, with_trailing_axes
from kerasutils._indexing.entries import (
    OUT_OF_RANGE,
    failure,
    is_array,
    is_mask,
    read_entries,
)
from kerasutils._indexing.selection import Selection, as_positions, check_fits, check_mask
from kerasutils._trace.checks import Failure, has_failed, spoiled
from kerasutils.backends import backend, owner_of
from kerasutils.backends.portable.loops import is_float
from kerasutils.backends.trace import current_target, current_trace
from kerasutils.backends.types import Tensor

Combine = Callable[[Tensor, Tensor], Tensor]  # From the old values and the given ones, the new.

_COMBINATIONS: dict[str, Combine] = {
    "add": operator.add,
    "multiply": operator.mul,
    "min": lambda old, new: _with_nan(backend.ops.minimum(old, new), old, new),
    "max": lambda old, new: _with_nan(backend.ops.maximum(old, new), old, new),
}


def updated(x: Any, index: Any, values: Any, mode: str | Combine, is_plain: bool = False) -> Tensor:
    """Give `x` with `values` written at `index`.

    `mode` names a method of `at`. A function combines once with each element however often the
    index names it, as `x[index] += values` does. For `is_plain`, see `entries.by_slice`.
    """
    x = as_tensor(x, "x")
    dtype = dtype_of(x)
    values = _read_values(values, x, mode)
    entries = read_entries(index, len(backend.ops.shape(x)))
    if in_shape_inference():  # Sizes are stand-ins there, which an index need not fit.
        return keep_mask(ops.copy(x), x)
    if dtype == "bool":  # Few kernels take bools.
        return keep_mask(_update(as_dtype(x, "int32"), entries, values, mode, is_plain) > 0, x)
    if (result := _updated_quickly(x, entries, values, mode)) is not None:
        return result
    return keep_mask(_update(x, entries, values, mode, is_plain), x)


def _with_nan(extreme: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return extreme + _nans(a, b) if "float" in dtype_of(a) else extreme


def _nans(a: Tensor, b: Tensor) -> Tensor:
    """Give NaN where either is, and else 0. TensorFlow's and ONNX's maxima can drop a NaN."""
    zeros = backend.ops.cast(is_nan := ops.isnan(a) | ops.isnan(b), dtype_of(a))
    return backend.ops.where(~is_nan, zeros, math.nan)


def _updated_quickly(x: Tensor, entries: list, values: Tensor, mode: Any) -> Tensor | None:
    """Make the commonest updates, of one block or of some rows, with little planning."""
    if callable(mode) or not (shape := backend.ops.plain_shape(x)):
        return None
    block: list[int | range] = []
    for entry, size in zip(entries, shape, strict=False):
        if type(entry) is slice and _is_plain(entry):
            block.append(range(size)[entry])
        elif type(entry) is not np.ndarray or entry.dtype.kind == "b":
            return None
        elif entry.ndim == len(entries) == 1 and mode == "set":
            return _with_rows(x, shape, entry, values)
        elif not entry.ndim and -size <= int(entry) < size:
            block.append(int(entry) % size)
        else:
            return None
    block += map(range, shape[len(entries) :])
    selected, given = [len(x) for x in block if type(x) is range], list(values.shape)
    if (
        len(entries) > len(shape)
        or not all(selected)
        or given != selected[len(selected) - len(given) :]
    ):
        return None
    return backend.ops.assign_eagerly(x, block, values, _COMBINATIONS.get(mode))


def _is_plain(part: slice) -> bool:
    return part.step == 1 and {type(part.start), type(part.stop)} <= {int, type(None)}


def _with_rows(x: Tensor, shape: tuple, rows: np.ndarray, values: Tensor) -> Tensor | None:
    distinct = set(rows.tolist())
    if not distinct or backend.ops.plain_shape(values) != (len(rows), *shape[1:]):
        return None
    if len(distinct) < len(rows) or min(distinct) < 0 or max(distinct) >= shape[0]:
        return None
    return backend.ops.scatter(x, [backend.ops.constant(rows.astype("int32"), x)], values, "set")


def _read_values(values: Any, x: Tensor, mode: str | Combine) -> Tensor:
    dtype = dtype_of(x)
    if owner_of(values).is_symbolic_size(values):
        values = backend.ops.to_scalar(values)
    if type(values) is float and "float" in dtype:  # The commonest, which needs no checks.
        return backend.ops.constant(np.array(values).astype(dtype), x)
    if isinstance(values, numbers.Number | list | tuple) and _is_on_host(values):
        values = np.asarray(values)
        if values.dtype.kind in "iu" and "int" in dtype and (values != values.astype(dtype)).any():
            raise ValueError(f"`values` holds a number that {dtype} cannot. Cast the tensor first.")
    if not isinstance(values, np.ndarray):
        values = as_tensor(values, "values")
    if mode != "set" and kind_of(dtype_of(values)) > kind_of(dtype):
        raise TypeError(
            f"The tensor is of {dtype}, which cannot hold the result of an update with "
            f"{summarize(values)}. Cast one of them first."
        )
    if isinstance(values, np.ndarray):
        values = backend.ops.constant(values.astype(dtype), x)
    return as_dtype(as_dtype(values, dtype), "int32" if dtype == "bool" else dtype)


def _is_on_host(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return all(map(_is_on_host, x))
    return isinstance(x, numbers.Number | np.ndarray | np.generic)


def _update(x: Tensor, entries: list, values: Tensor, mode: Any, is_plain: bool) -> Tensor:
    combine = mode if callable(mode) else _COMBINATIONS.get(mode)
    sizes, mask = backend.ops.shape(x), entries[0] if len(entries) == 1 else None
    if is_mask(mask) and len(mask.shape) + len(values.shape) <= len(sizes):  # type: ignore[union-attr]
        check_mask(mask, sizes)
        check_fits(backend.ops.shape(values), sizes, values)
        mask = backend.ops.constant(mask, x) if isinstance(mask, np.ndarray) else mask
        if callable(mode):  # It may be a new function at each call.
            return _under_mask(x, mask, values, combine)
        return backend.ops.fused(_under_mask, (x, mask, values), combine)

    selection = Selection(x, entries, values, is_plain)
    shape = selection.sizes + selection.rest
    failed = None
    if selection.faults:
        is_wrong = functools.reduce(operator.or_, map(backend.checks.any, selection.faults))
        failed = has_failed(is_wrong, OUT_OF_RANGE)
    if any(type(size) is int and not size for size in [*shape, *sizes]):
        if selection.faults and not any(type(size) is int and not size for size in shape):
            failure(OUT_OF_RANGE)
        return spoiled([ops.copy(x)], failed)[0]
    failed = None if _is_held() else failed
    (values,) = spoiled([backend.ops.broadcast(selection.values, shape)], failed)
    if not selection.positions:
        return combine(x, values) if combine else ops.copy(values)
    is_block = not any(is_array(entry) and len(entry.shape) for entry in entries) and all(
        entry.step == 1 for entry in entries if isinstance(entry, slice)
    )
    result = _scattered(x, selection, values, mode, combine, is_block and not selection.counts)
    # Spoiling the whole tensor would copy it, so that is left out where the check will raise.
    return result if backend.checks.can_raise() else spoiled([result], failed)[0]


def _under_mask(x: Tensor, mask: Tensor, values: Tensor, combine: Combine | None) -> Tensor:
    sizes = backend.ops.shape(x)
    mask = with_trailing_axes(mask, len(sizes))
    values = backend.ops.broadcast(values, sizes) if combine or len(values.shape) else values
    return _where([mask], values, x, combine)


def _is_held() -> bool:
    """Whether the loop or the branch around here will spoil its own results on a failure."""
    region = current_trace().region
    if region is None or not region.may_not_run:
        return False
    return (
        region.program == backend.checks.current_program() and Failure(OUT_OF_RANGE) in region.held
    )


def _where(counts: list[Tensor], values: Tensor, old: Tensor, combine: Combine | None) -> Tensor:
    if not counts:
        return as_dtype(combine(old, values), dtype_of(old)) if combine else values
    is_selected = functools.reduce(operator.and_, counts)
    if combine:  # An element that is not selected must put no NaN into the gradient.
        harmless = backend.ops.select(is_selected, old, ops.stop_gradient(old))
        values = backend.ops.select(is_selected, values, ops.stop_gradient(values))
        values = as_dtype(combine(harmless, values), dtype_of(old))
    return backend.ops.select(is_selected, values, old)


def _scattered(
    x: Tensor, selection: Selection, values: Tensor, mode: Any, combine: Any, is_block: bool
) -> Tensor:
    kernels, counts = backend.ops, selection.counts
    positions = [kernels.broadcast(as_positions(p), selection.sizes) for p in selection.positions]
    if selection.may_repeat and mode in _COMBINATIONS:
        if counts:
            idle = {"add": 0, "multiply": 1}.get(mode)
            old = kernels.gather(x, positions) if idle is None else ops.full((), idle, x.dtype)
            values = _where(counts, values, old, None)
        is_differentiable = is_float(x) and not current_target().is_export
        if mode == "multiply" and is_differentiable and backend.loops.records_gradients():
            return _multiplied(x, positions, values)
        result = kernels.scatter(x, positions, values, mode)
        if mode in ("min", "max") and "float" in dtype_of(x):
            nans = _nans(kernels.gather(x, positions), values)
            result = kernels.scatter(result, positions, nans, "add")
        return result
    if counts or combine:
        values = _where(counts, values, kernels.gather(x, positions), combine)
    if selection.may_repeat:
        return _last_one_wins(x, positions, values)
    if is_block and (written := kernels.write_block(x, selection.positions, values)) is not None:
        return written
    return kernels.scatter(x, positions, values, "set")


def _multiplied(x: Tensor, positions: list[Tensor], values: Tensor) -> Tensor:
    """Attach derivatives to a product with repeats. The frameworks lack them, or fail at zeros."""
    kernels, fixed = backend.ops, ops.stop_gradient(values)
    zeros = kernels.zeros(kernels.shape(x), x)

    def totals(values: Tensor) -> Tensor:
        return kernels.scatter(zeros, positions, values, "add")

    is_zero, is_usual = fixed == 0, (fixed != 0) & (fixed - fixed == 0)
    product = kernels.scatter(zeros + 1, positions, kernels.where(~is_zero, fixed, 1), "multiply")
    # Each of these is 1 in value, and the factor's relative change in its gradient.
    ratios = kernels.where(is_usual, values, 1) / kernels.where(is_usual, fixed, 1)
    # Newton's identities give the product of up to three zeros from the sums of their powers.
    count, y = totals(kernels.cast(is_zero, dtype_of(x))), kernels.where(is_zero, values, 0)
    a, b, c = totals(y), totals(y * y), totals(y * y * y)
    by_zeros = zeros
    for n, term in enumerate([zeros + 1, a, (a * a - b) / 2, (a * a * a - 3 * a * b + 2 * c) / 6]):
        by_zeros = kernels.select(count == n, term, by_zeros)
    return x * product * ops.exp(totals(ops.log(ratios))) * by_zeros


def _last_one_wins(x: Tensor, positions: list[Tensor], values: Tensor) -> Tensor:
    """Set as NumPy does. The frameworks keep any one of the repeats, or give each a gradient."""
    kernels, sizes = backend.ops, backend.ops.shape(positions[0])
    turns = backend.ops.reshape(backend.ops.range(math.prod(sizes)), sizes)
    table = backend.ops.zeros(backend.ops.shape(x)[: len(positions)], turns)
    last = kernels.gather(kernels.scatter(table, positions, turns, "max"), positions)
    is_last = with_trailing_axes(ops.equal(last, turns), len(values.shape))
    zeros = backend.ops.zeros(backend.ops.shape(values), values)
    cleared = kernels.scatter(x, positions, zeros, "clear")
    return kernels.scatter(cleared, positions, _where([is_last], values, zeros, None), "add")
