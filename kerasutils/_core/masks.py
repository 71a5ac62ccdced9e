"""Keras's masks, each of which covers the leading axes of its tensor."""

import warnings
from collections.abc import Callable

from keras import ops

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._core.arguments import summarize
from kerasutils._core.operations import is_keras_tensor
from kerasutils._core.sizes import sizes_of
from kerasutils.backends import backend, backend_for
from kerasutils.backends.types import Size, Tensor


def keep_mask(new: Tensor, old: Tensor) -> Tensor:
    if (mask := get_mask(old)) is not None:
        set_mask(new, mask)
    return new


def with_trailing_axes(x: Tensor, rank: int) -> Tensor:
    """Add axes of size 1 at the end, so that `x` broadcasts along a tensor of this rank."""
    return x[(..., *[None] * (rank - len(x.shape)))] if rank > len(x.shape) else x


def all_true(sizes: list[Size]) -> Tensor:
    return ops.equal(backend.ops.zeros(sizes, ops.zeros((), "int32")), 0)


def spread(mask: Tensor, sizes: list[Size]) -> Tensor:
    """Repeat a mask along further axes, until it has these sizes."""
    mask = ops.cast(mask, "bool")
    if len(mask.shape) >= len(sizes):
        return mask
    return ops.logical_and(with_trailing_axes(mask, len(sizes)), all_true(sizes))


def carry_mask(y: Tensor, x: Tensor, change: Callable[[Tensor], Tensor | None]) -> Tensor:
    """Give `y`, a reshaped `x`, the mask that `change` makes. With None, warn that it is lost."""
    if (mask := get_mask(x)) is None or y is x:
        return y
    if (new := change(mask)) is None:
        warnings.warn(
            f"The mask of {summarize(x)} is dropped, since its first {len(mask.shape)} axes, which "
            f"the mask covers, are not the leading axes of the result, {summarize(y)}. Reshape the "
            "mask yourself, and pass it to the layers that need it.",
            stacklevel=3,
        )
    elif len(new.shape) == 1 < len(mask.shape) and len(y.shape) > 2:
        # Keras's layers for sequences fail on a mask that covers only the batch.
        if is_keras_tensor(y):
            new = new[:, None] & ops.any(ops.ones_like(y, "bool"), tuple(range(2, len(y.shape))))
        else:
            new = backend_for(y).ops.repeat(new, {1: sizes_of(y)[1]})
    set_mask(y, new)
    return y
