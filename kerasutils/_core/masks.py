"""Keras's masks, each of which covers the leading axes of its tensor."""

import contextlib
from collections.abc import Callable

from keras import ops

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._core.arguments import summarize
from kerasutils._core.operations import is_keras_tensor
from kerasutils._core.sizes import sizes_of
from kerasutils.backends import backend, backend_for, framework_of
from kerasutils.backends.trace import Slot
from kerasutils.backends.types import Size, Tensor

_may_drop_masks = Slot(False)


def keep_mask(new: Tensor, old: Tensor) -> Tensor:
    if (mask := get_mask(old)) is not None:
        set_mask(new, mask)
    return new


def with_trailing_axes(x: Tensor, rank: int) -> Tensor:
    """Add axes of size 1 at the end, so that `x` broadcasts along a tensor of this rank."""
    count = rank - len(x.shape)
    return framework_of(x).ops.append_axes(x, count) if count > 0 else x


def all_true(sizes: list[Size]) -> Tensor:
    return ops.equal(backend.ops.zeros(sizes, ops.zeros((), "int32")), 0)


def spread(mask: Tensor, sizes: list[Size]) -> Tensor:
    """Repeat a mask along further axes, until it has these sizes."""
    mask = ops.cast(mask, "bool")
    if len(mask.shape) >= len(sizes):
        return mask
    return ops.logical_and(with_trailing_axes(mask, len(sizes)), all_true(sizes))


def carry_mask(y: Tensor, x: Tensor, change: Callable[[Tensor], Tensor | None]) -> Tensor:
    """Give `y`, a reshaped `x`, the mask that `change` makes. With None, refuse to lose it."""
    if (mask := get_mask(x)) is None or y is x:
        return y
    if (new := change(mask)) is None:
        if not _may_drop_masks.get():
            raise ValueError(
                f"The mask of {summarize(x)} would be lost, since its first {len(mask.shape)} "
                f"axes, which it covers, are not the leading axes of the result, {summarize(y)}. "
                "Take it off first with `kerasutils.with_mask(x, None)`, and pass it yourself to "
                "what needs it."
            )
    elif len(new.shape) == 1 < len(mask.shape) and len(y.shape) > 2:
        # Keras's layers for sequences fail on a mask that covers only the batch.
        if is_keras_tensor(y):
            new = new[:, None] & ops.any(ops.ones_like(y, "bool"), tuple(range(2, len(y.shape))))
        else:
            new = backend_for(y).ops.repeat(new, {1: sizes_of(y)[1]})
    set_mask(y, new)
    return y


def masks_as_saved(options: dict) -> contextlib.AbstractContextManager:
    """Let a reshape drop a mask if its saved model was trained so, without `keeps_mask`."""
    return contextlib.nullcontext() if options.get("keeps_mask") else _may_drop_masks.holding(True)
