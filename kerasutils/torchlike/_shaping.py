"""Joining, cutting and reshaping."""

from typing import Any

import keras
from keras import ops

from kerasutils._core.arguments import as_axis, as_int, as_tensor, summarize
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.torchlike._conventions import (
    cast,
    common_dtype,
    deliver,
    read_dim,
    real_dtype,
    refuse_untracked,
)
from kerasutils.utils import crop_like, merge_dims, split_dim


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
