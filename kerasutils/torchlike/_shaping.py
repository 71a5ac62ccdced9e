"""Reshaping, joining and cutting."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasutils._core.arguments import as_axis, as_int, as_several, as_tensor, summarize
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils._core.sizes import (
    are_fixed,
    complete_split,
    product,
    read_split_sizes,
    sizes_of,
)
from kerasutils.backends import backend
from kerasutils.backends.types import Size, Tensor
from kerasutils.torchlike._conventions import (
    cast,
    common_dtype,
    deliver,
    read_dim,
    real_dtype,
    recordable,
    refuse_untracked,
)
from kerasutils.torchlike.portable import Torchlike
from kerasutils.utils import crop_like, merge_dims, split_dim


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


def cat(tensors: Any, dim: int = 0, *, out: Any = None) -> Tensor:
    """Join tensors along a dimension that they have.

    >>> tuple(torchlike.cat([torchlike.ones(2, 3), torchlike.ones(2, 1)], dim=1).shape)
    (2, 4)
    """
    parts = _read_tensors(tensors)
    try:
        ranks = {x.ndim for x in parts}
    except AttributeError:  # A `tf.Variable` has only the slower `shape`.
        ranks = {len(x.shape) for x in parts}
    if len(ranks) > 1:
        # torch lets an empty vector join anything, as the start of a result that grows in a loop.
        dtype = common_dtype(*parts)
        parts = [cast(x, dtype) for x in parts if tuple(x.shape) != (0,)]
    result = ops.concatenate(parts, as_axis(dim, max(ranks), "dim"))
    return result if out is None else deliver(result, out)


def stack(tensors: Any, dim: int = 0, *, out: Any = None) -> Tensor:
    """Join tensors of one shape along a new dimension.

    >>> tuple(torchlike.stack([torchlike.ones(3)] * 2, dim=-1).shape)
    (3, 2)
    """
    parts = _read_tensors(tensors)
    result = ops.stack(parts, as_axis(dim, len(parts[0].shape) + 1, "dim"))
    return result if out is None else deliver(result, out)


def _read_tensors(tensors: Any) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"`tensors` must be a list or a tuple. Received: {summarize(tensors)}.")
    if not tensors:
        raise ValueError("`tensors` is empty. Pass at least one tensor.")
    parts = []
    for x in tensors:
        if isinstance(x, keras.KerasTensor):
            refuse_untracked(*tensors)
        parts.append(as_tensor(x, "tensors"))
    return parts


def chunk(input: Any, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut into at most `chunks` pieces of one size, but for a smaller last one.

    >>> [piece.shape[0] for piece in torchlike.chunk(torchlike.ones(7), 3)]
    [3, 3, 1]

    The number of pieces depends on the size of `dim`, so that size must be static.
    """
    x, chunks = as_tensor(input, "input"), as_int(chunks, "chunks", minimum=1)
    axis = as_axis(dim, len(x.shape), "dim")
    size = x.shape[axis]
    if size is None or backend.values.is_symbolic_size(size):
        raise ValueError(
            f"`chunk` needs a static size on dimension {dim}. Received: {summarize(x)}. Use "
            "`kerasutils.split_dim` for a size that is not known."
        )
    size = int(size)
    if size == 0:
        return (x,) * chunks
    step = -(-size // chunks)
    if step == size:
        return (x,)
    # Keras splits by a count many times faster than by positions.
    return tuple(ops.split(x, list(range(step, size, step)) if size % step else size // step, axis))


def flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim`, both included.

    >>> torchlike.flatten(keras.Input((3, 4)), 1).shape
    (None, 12)
    """
    x = as_tensor(input, "input")
    start, end = read_dim(start_dim, x, "start_dim"), read_dim(end_dim, x, "end_dim")
    return merge_dims(x, start, end) if len(x.shape) else ops.reshape(x, (1,))


def clone(input: Any) -> Tensor:
    """Return a copy, through which gradients flow.

    >>> tuple(torchlike.clone(torchlike.ones(2)).shape)
    (2,)
    """
    return ops.copy(as_tensor(input, "input"))


def narrow_row_set(x: Any, start: int, stop: int, new: Any) -> Tensor:
    """Return `x` with the rows from `start` up to `stop` replaced: torch's `x[start:stop] = new`.

    >>> rows = torchlike.narrow_row_set(torchlike.zeros(4), 1, 3, torchlike.ones(2))
    >>> ku.constant_value(rows).tolist()
    [0.0, 1.0, 1.0, 0.0]

    It is differentiable in `x` and `new`. Rows out of range raise, at run time if the number of
    rows is not known before.
    """
    refuse_untracked(x, new)
    x, new = as_tensor(x, "x"), as_tensor(new, "new")
    start, stop = as_int(start, "start"), as_int(stop, "stop")
    rows = x.shape[0] if len(x.shape) else 0
    if not (len(x.shape) and 0 <= start <= stop) or (backend.ops.is_fixed(rows) and stop > rows):
        raise ValueError(f"Rows {start} up to {stop} are out of range for {summarize(x)}.")
    wanted = (stop - start, *x.shape[1:])
    if len(new.shape) != len(wanted) or any(
        backend.ops.is_fixed(a) and backend.ops.is_fixed(b) and a != b
        for a, b in zip(new.shape, wanted, strict=True)
    ):
        raise ValueError(f"`new` must have shape {wanted}. Received: {summarize(new)}.")
    if is_keras_tensor(x, new):
        return NarrowRowSet(start=start, stop=stop)(x, new)
    # Unlike slices, these two fail at run time on a size that turns out wrong.
    head, new = backend.ops.crop_axis(x, 0, stop), split_dim(new, 0, wanted[:1])
    result = ops.concatenate([head[:start], cast(new, real_dtype(x)), x[stop:]])
    return result if backend.ops.is_fixed(rows) else crop_like(result, 0, x)


@register
class NarrowRowSet(Operation):
    def call(self, x: Tensor, new: Tensor) -> Tensor:
        return narrow_row_set(x, new=new, **self.options)

    def compute_output_spec(self, x: Tensor, new: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor(tuple(x.shape), real_dtype(x))
