"""Seeing the same elements in another shape."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

from kerasutils._core.arguments import as_axis, as_int, as_several, as_tensor, summarize
from kerasutils._core.sizes import (
    are_fixed,
    complete_split,
    product,
    read_split_sizes,
    sizes_of,
)
from kerasutils.backends import backend
from kerasutils.backends.types import Size, Tensor
from kerasutils.torchlike._conventions import read_dim
from kerasutils.torchlike._recording import recordable
from kerasutils.torchlike.portable import Torchlike
from kerasutils.utils import split_dim


def _read_shape(shape: Any) -> list[Size]:
    return read_split_sizes(shape) if len(as_several(shape)) else []


@recordable
def reshape(input: Any, shape: Sequence[Size]) -> Tensor:
    """Give the elements a new shape. One size may be -1, and sizes may come from `shape_list`.

    >>> torchlike.reshape(keras.Input((6,)), (-1, 2, 3)).shape
    (None, 2, 3)
    """
    x, shape = as_tensor(input, "input"), _read_shape(shape)
    try:
        shape = complete_split(product(sizes_of(x)), 0, shape)
    except ValueError:
        raise ValueError(f"Cannot reshape {summarize(x)} to {tuple(shape)}.") from None
    return backend.ops.reshape(x, shape)


@recordable
def permute(input: Any, dims: Sequence[int]) -> Tensor:
    """Put the dimensions in the order `dims`.

    >>> torchlike.permute(keras.Input((2, 3)), (0, 2, 1)).shape
    (None, 3, 2)
    """
    x = as_tensor(input, "input")
    order = [as_axis(dim, len(x.shape), "dims") for dim in as_several(dims)]
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(
            f"`dims` must name each dimension of {summarize(x)} once. Received: {dims}."
        )
    return backend.ops.transpose(x, order) if order else x


@recordable
def transpose(input: Any, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions.

    >>> torchlike.transpose(keras.Input((2, 3)), -1, -2).shape
    (None, 3, 2)
    """
    x = as_tensor(input, "input")
    a, b = read_dim(dim0, x, "dim0"), read_dim(dim1, x, "dim1")
    return permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(len(x.shape))])


@recordable
def unsqueeze(input: Any, dim: int) -> Tensor:
    """Insert a dimension of size 1.

    >>> torchlike.unsqueeze(keras.Input((3,)), 1).shape
    (None, 1, 3)
    """
    x = as_tensor(input, "input")
    return x[(*[slice(None)] * as_axis(dim, len(x.shape) + 1, "dim"), None)]


def squeeze(input: Any, dim: int | Sequence[int] | None = None) -> Tensor:
    """Remove those of the dimensions `dim`, or of all, that have size 1.

    >>> torchlike.squeeze(keras.Input((1, 3)), (1, 2)).shape
    (None, 3)

    The rank cannot depend on the data, so each of those dimensions must have a static size.
    """
    x = as_tensor(input, "input")
    sizes = sizes_of(x)
    axes = range(len(sizes)) if dim is None else [read_dim(each, x) for each in as_several(dim)]
    if unknown := [axis for axis in axes if sizes and type(sizes[axis]) is not int]:
        raise ValueError(
            f"`squeeze` cannot tell whether dimension {unknown[0]} of {summarize(x)} has size 1. "
            "Name only dimensions of static size in `dim`, or index that one with `[0]`."
        )
    return (
        x[tuple(0 if i in axes and n == 1 else slice(None) for i, n in enumerate(sizes))]
        if sizes
        else x
    )


def unflatten(input: Any, dim: int, sizes: Sequence[Size]) -> Tensor:
    """Split one dimension into several. One size may be -1.

    >>> torchlike.unflatten(keras.Input((6,)), 1, (2, -1)).shape
    (None, 2, 3)
    """
    x = as_tensor(input, "input")
    return split_dim(x, as_axis(dim, len(x.shape), "dim"), sizes)


def split(
    tensor: Any, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """Cut into pieces of one size, but for a smaller last one, or into pieces of the given sizes.

    >>> [piece.shape[0] for piece in torchlike.split(torchlike.ones(7), 3)]
    [3, 3, 1]

    With one size, the number of pieces depends on the size of `dim`, so that must be static.
    """
    x, name = as_tensor(tensor, "tensor"), "split_size_or_sections"
    axis = as_axis(dim, len(x.shape), "dim")
    total = sizes_of(x)[axis]
    if isinstance(split_size_or_sections, numbers.Integral):
        step = as_int(split_size_or_sections, name, minimum=1)
        if type(total) is not int:
            raise ValueError(
                f"`split` needs a static size on dimension {dim}, or a list of sizes. Received: "
                f"{summarize(x)}."
            )
        sizes = [min(step, total - start) for start in range(0, total, step)] or [0]
    else:
        sizes = [as_int(size, name, minimum=0) for size in as_several(split_size_or_sections)]
        if are_fixed(total) and total != sum(sizes):
            raise ValueError(
                f"The sizes {sizes} do not add up to dimension {dim} of {summarize(x)}."
            )
        x = x if type(total) is int else split_dim(x, axis, [sum(sizes)])
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(x[(*[slice(None)] * axis, slice(start, end))] for start, end in bounds)


@recordable
def broadcast_to(input: Any, size: Sequence[Size]) -> Tensor:
    """Repeat dimensions of size 1, as `x.expand` does. A size of -1 keeps that dimension.

    >>> torchlike.broadcast_to(keras.Input((1, 3)), (-1, 4, -1)).shape
    (None, 4, 3)
    """
    x = as_tensor(input, "input")
    sizes = [-1 if type(n) is int and n == -1 else _read_shape([n])[0] for n in size]
    own = [None] * (len(sizes) - len(x.shape)) + sizes_of(x)
    sizes = [a if type(b) is int and b == -1 else b for a, b in zip(own, sizes, strict=False)]
    if len(sizes) < len(own) or any(
        b is None or (are_fixed(a, b) and a not in (1, b)) for a, b in zip(own, sizes, strict=True)
    ):
        raise ValueError(f"Cannot broadcast {summarize(x)} to {tuple(size)}.")
    return backend.part(Torchlike).broadcast(x, sizes)
