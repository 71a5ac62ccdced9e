"""Repeating each item as often as its count says, into a result of a fixed size.

Selecting by a mask is the case of counts that are 0 or 1. The running total of the counts says
where each item's copies end. Mark those places, and the running total of the marks says which item
belongs at each place. So time and memory are linear in the input and the output.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._core.arguments import as_tensor_beside, dtype_of, summarize
from kerasutils._core.masks import with_trailing_axes
from kerasutils._core.operations import is_keras_tensor, register
from kerasutils._core.sizes import are_fixed, known_sizes, read_pad_value, sizes_of
from kerasutils._shapes.arranging import covering
from kerasutils._shapes.expressions import SizedOperation
from kerasutils._trace.checks import check
from kerasutils.backends import backend_for, owner_of
from kerasutils.backends.portable.ops import Ops
from kerasutils.backends.types import Size, Tensor

# Counts are capped here, so that their int32 total passes any size before it can wrap around.
_MAX_SIZE = 2**30


def repeated(
    leaves: list[Tensor], counts: Tensor, size: Size | None, fills: list[Any]
) -> tuple[list[Tensor], Tensor]:
    """Give each of `leaves` repeated along the last axis of `counts`, and the mask of real places.

    `counts` holds bools or integers. A `size` of None is the length of that axis.
    """
    if isinstance(size, int) and size >= _MAX_SIZE:
        raise ValueError(f"`size` must be below 2**30. Received: {size}.")
    rank = len(counts.shape)
    for x in leaves:
        _check_covers(counts, x)
    fills = [read_pad_value(fill, x, "fill_value") for fill, x in zip(fills, leaves, strict=True)]
    # A mask that reaches inside the items, such as that of whole sequences, moves with them.
    inner = {
        i: m for i, m in enumerate(map(get_mask, leaves)) if len(getattr(m, "shape", ())) > rank
    }
    moved, fills = [*leaves, *inner.values()], [*fills, *[False] * len(inner)]
    if is_keras_tensor(*leaves, counts, size):
        *values, valid = RepeatEach.record(x=moved, counts=counts, size=size, fills=fills)
    else:
        *values, valid = _repeated(moved, counts, size, fills)
    masks = dict(zip(inner, values[len(leaves) :], strict=True))
    for i in range(len(leaves)):
        set_mask(values[i], masks.get(i, valid))
    return values[: len(leaves)], valid


def _check_covers(counts: Tensor, x: Tensor) -> None:
    own, sizes = sizes_of(counts), sizes_of(x)
    pairs = zip(own, sizes, strict=False)
    if not 0 < len(own) <= len(sizes) or any(are_fixed(a, b) and a != b for a, b in pairs):
        raise ValueError(
            f"`{'mask' if dtype_of(counts) == 'bool' else 'counts'}` must have one entry for each "
            f"item, and so the leading sizes of `x`. Received: {summarize(counts)} for "
            f"{summarize(x)}. If all examples share `x`, repeat it first, with `broadcast_to`."
        )


def _repeated(leaves: list[Tensor], counts: Tensor, size: Size, fills: list[Any]) -> list[Tensor]:
    leaves = [as_tensor_beside(x, "x", [counts, *leaves]) for x in leaves]
    counts = as_tensor_beside(counts, "counts", leaves)
    kernels, lengths = backend_for(counts).ops, sizes_of(counts)
    is_mask, may_overflow = dtype_of(counts) == "bool", size is not None
    size = lengths[-1] if size is None else size
    for mask in map(get_mask, [counts, *leaves]):
        if mask is not None and len(mask.shape) <= len(lengths):
            is_shown = with_trailing_axes(covering(mask, counts), len(lengths))
            counts = counts & is_shown if is_mask else kernels.where(is_shown, counts, 0)

    if (results := kernels.repeat_eagerly(leaves, counts, size, fills)) is not None:
        return results
    if type(size) is int and not any(owner_of(fill).is_tensor(fill) for fill in fills):
        results, fits = kernels.fused(_unchecked, (leaves, counts), size, tuple(fills))
    else:
        results, fits = _unchecked(leaves, counts, size, fills)
    if not is_mask:
        results = check(results, counts < 0, "A count of `repeat_each` is negative.")
    if may_overflow:
        name = "compress" if is_mask else "repeat_each"
        places = f"`size={size}`" if type(size) is int else "`size`"
        message = (
            f"`{name}` has more items than {places} has places for. Pass a larger `size`, or keep "
            "only the best items, with `keras.ops.top_k`."
        )
        results = check(results, ~fits, message)
    return results


def _unchecked(
    leaves: list[Tensor], counts: Tensor, size: Size, fills: Sequence[Any]
) -> tuple[list[Tensor], Tensor]:
    """Give the results and `valid` as one list, and whether each item has found its places."""
    kernels, lengths = backend_for(counts).ops, sizes_of(counts)
    if dtype_of(counts) != "bool" and np.iinfo(dtype_of(counts)).max > _MAX_SIZE:
        counts = kernels.where(counts < _MAX_SIZE, counts, _MAX_SIZE)
    ends = kernels.cumsum(kernels.cast(counts, "int32"))
    fits = (ends >= 0) & (ends <= _int32(kernels, size))
    table = kernels.zeros([*lengths[:-1], size + 1], ends)
    # For each axis but the last, every element's position along it.
    rank = len(lengths)
    rows = [with_trailing_axes(kernels.range(n), rank - i) for i, n in enumerate(lengths[:-1])]
    places = [*(kernels.broadcast(x, lengths) for x in rows), kernels.where(fits, ends, 0)]
    marks = kernels.scatter(table, places, kernels.cast(fits, "int32"), "add")

    sources = kernels.cumsum(kernels.crop_axis(marks, rank - 1, size))
    valid = sources < _int32(kernels, lengths[-1])
    rows = [kernels.broadcast(x, [*lengths[:-1], size]) for x in rows]
    positions = [*rows, kernels.where(valid, sources, 0)]
    results = [
        _gathered(kernels, x, lengths, positions, valid, fill)
        for x, fill in zip(leaves, fills, strict=True)
    ]
    return [*results, valid], fits


def _int32(kernels: Ops, size: Size) -> Any:
    return size if isinstance(size, int) else kernels.cast(kernels.to_scalar(size), "int32")


def _gathered(
    kernels: Ops, x: Tensor, lengths: list[Size], positions: list[Tensor], valid: Tensor, fill: Any
) -> Tensor:
    if dtype_of(x) == "bool":  # Few runtimes select between bools.
        return (
            _gathered(kernels, kernels.cast(x, "int32"), lengths, positions, valid, int(bool(fill)))
            > 0
        )
    for axis, (own, length) in enumerate(zip(sizes_of(x), lengths, strict=False)):
        if not are_fixed(own, length):
            x = kernels.split_axis(x, axis, [length])  # Fails at run time if the two differ.
    if not (are_fixed(lengths[-1]) and lengths[-1]):  # An empty place reads item 0.
        x = kernels.pad_axis(x, len(lengths) - 1, lengths[-1] + 1, 0)
    found = kernels.gather(x, positions)
    valid = with_trailing_axes(valid, len(found.shape))
    if owner_of(fill).is_tensor(fill):
        return kernels.select(valid, found, kernels.cast(fill, dtype_of(x)))
    return kernels.where(valid, found, fill)


@register
class RepeatEach(SizedOperation):
    """Gives the repeated tensors, and then `valid`."""

    input_options = ("counts",)

    def run(self, **options: Any) -> list[Tensor]:
        values, valid = repeated(*(options[name] for name in ("x", "counts", "size", "fills")))
        return [*values, valid]

    def infer(self, **options: Any) -> list[keras.KerasTensor]:
        *rows, length = options["counts"].shape
        shape = [*rows, *known_sizes([length if options["size"] is None else options["size"]])]
        values = [
            keras.KerasTensor([*shape, *x.shape[len(shape) :]], dtype_of(x)) for x in options["x"]
        ]
        return [*values, keras.KerasTensor(shape, "bool")]
