"""Keras's masks, each of which covers the leading axes of its tensor."""

from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.keras_internals import get_mask, set_mask
from kerasutils.backends.types import Size, Tensor


def keep_mask(new: Tensor, old: Tensor) -> Tensor:
    if (mask := get_mask(old)) is not None:
        set_mask(new, mask)
    return new


def with_trailing_axes(x: Tensor, rank: int) -> Tensor:
    """Add axes of size 1 at the end, so that `x` broadcasts along a tensor of this rank."""
    return x[(..., *[None] * (rank - len(x.shape)))] if rank > len(x.shape) else x


def all_true(sizes: list[Size]) -> Tensor:
    return ops.equal(backend.sizes.zeros(sizes, ops.zeros((), "int32")), 0)


def spread(mask: Tensor, sizes: list[Size]) -> Tensor:
    """Repeat a mask along further axes, until it has these sizes."""
    mask = ops.cast(mask, "bool")
    if len(mask.shape) >= len(sizes):
        return mask
    return ops.logical_and(with_trailing_axes(mask, len(sizes)), all_true(sizes))
