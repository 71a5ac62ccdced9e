"""Reading and changing shapes whose sizes may not be known yet.

A tensor's Keras mask changes along with the axes that it covers.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import (
    as_axis,
    as_int,
    as_several,
    as_tensor,
    as_tensor_beside,
    dtype_of,
    summarize,
)
from kerasutils._core.masks import carry_mask, masks_as_saved
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils._core.sizes import (
    complete_split,
    crop_size,
    is_shape,
    known_sizes,
    product,
    read_pad_value,
    read_split_sizes,
    sizes_of,
)
from kerasutils._routing.independence.watching import watched
from kerasutils._shapes.expressions import DimSize, SizedOperation
from kerasutils.backends import backend_for
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Size, Tensor

__all__ = ["crop_like", "dim_size", "merge_dims", "pad_to_multiple", "shape_list", "split_dim"]


@plain_python
def shape_list(x: Tensor, expected_rank: int | Sequence[int] | None = None) -> list[Size]:
    """Return the sizes of `x`: ints where they are known, and run-time sizes elsewhere.

    >>> batch, length, width = ku.shape_list(keras.ops.ones((2, 5, 8)), expected_rank=3)
    >>> length
    5

    A run-time size is a scalar tensor, or a symbol in a JAX or torch export. Compute with it and
    pass it to `reshape`, but do not compare it: use `dim_size` in a predicate.

    Args:
        x: An array, tensor or variable.
        expected_rank: The rank that `x` must have, or a list of the ranks that it may have.
    """
    if is_keras_tensor(x):
        raise TypeError(
            "`x` is a `KerasTensor`, whose unknown sizes no list can hold. Use `x.shape`, "
            "`dim_size`, `split_dim` or `merge_dims`, or call `shape_list` in a layer's `call`."
        )
    x = _measurable(x, "x")
    if expected_rank is not None:
        many = expected_rank if isinstance(expected_rank, Sequence) else [expected_rank]
        ranks = [as_int(rank, "expected_rank", minimum=0) for rank in many]
        if len(ranks) == 1 and not isinstance(x, np.ndarray):
            x = backend_for(x).ops.with_rank(x, ranks[0])
        if len(sizes_of(x)) not in ranks:
            wanted = " or ".join(map(str, ranks))
            raise ValueError(f"`x` must have rank {wanted}. Received: {summarize(x)}.")
    return watched(sizes_of(x))


def _measurable(x: Any, name: str) -> Tensor:
    """Leave an array on the host, since only its sizes are read."""
    return x if isinstance(x, np.ndarray) else as_tensor(x, name)


@plain_python
def dim_size(x: Tensor, axis: int) -> Any:
    """Return the size of one axis, in a form that is safe in a predicate.

    >>> x = keras.ops.ones((2, 6))
    >>> ku.smart_cond(ku.dim_size(x, 1) > 4, lambda: "long", lambda: "short")
    'long'

    Args:
        x: An array, tensor, variable or `KerasTensor`.
        axis: The axis; negative ones count from the end.

    Returns:
        An int if the size is fixed, and otherwise a run-time size. It can be passed to `reshape`,
        `tile` or `arange`; between the layers of a functional model, call those through `apply_op`.
        Comparing it gives a tensor, so both branches survive an export.
    """
    x = _measurable(x, "x")
    sizes = sizes_of(x)
    axis = as_axis(axis, len(sizes))
    if type(sizes[axis]) is int:
        return watched(sizes[axis])
    return (
        DimSize(axis=axis)(x)
        if is_keras_tensor(x)
        else backend_for(x).control.comparable(sizes[axis])
    )


@plain_python
def split_dim(x: Tensor, axis: int, sizes: Sequence[Size]) -> Tensor:
    """Split one axis into several.

    >>> ku.split_dim(keras.Input((None, 12)), -1, (3, -1)).shape
    (None, None, 3, 4)

    Args:
        x: An array, tensor, variable or `KerasTensor`.
        axis: The axis; negative ones count from the end.
        sizes: The new sizes, whose product is the old one. One may be -1, for whatever is left.
            They may come from `dim_size` or `shape_list`.
    """
    x = as_tensor(x, "x")
    old = sizes_of(x)
    axis = as_axis(axis, len(old))
    sizes = read_split_sizes(sizes)
    if is_keras_tensor(x, *sizes):
        y = SplitDim.record(x=x, axis=axis, sizes=sizes)
    else:
        y = backend_for(x).ops.split_axis(x, axis, complete_split(old[axis], axis, sizes))
    return carry_mask(
        y, x, lambda mask: split_dim(mask, axis, sizes) if axis < len(mask.shape) else mask
    )


@plain_python
def merge_dims(x: Tensor, start: int, end: int) -> Tensor:
    """Merge the axes from `start` to `end`, both included, into one.

    >>> ku.merge_dims(keras.Input((None, 3, 4)), -2, -1).shape
    (None, None, 12)

    Args:
        x: An array, tensor, variable or `KerasTensor`.
        start: The first axis; negative ones count from the end.
        end: The last axis.
    """
    x = as_tensor(x, "x")
    sizes = sizes_of(x)
    first, last = as_axis(start, len(sizes), "start"), as_axis(end, len(sizes), "end")
    if first > last:
        raise ValueError(
            f"`start` must not come after `end`. Received: start={start} and end={end}, for "
            f"{summarize(x)}."
        )
    if is_keras_tensor(x):
        y = MergeDims(start=first, end=last, keeps_mask=True)(x)
    else:
        sizes[first : last + 1] = [product(sizes[first : last + 1])]
        y = backend_for(x).ops.reshape(x, sizes)

    def merged(mask: Tensor) -> Tensor | None:
        if first >= len(mask.shape):
            return mask
        return merge_dims(mask, first, last) if last < len(mask.shape) else None

    return carry_mask(y, x, merged)


@plain_python
def pad_to_multiple(
    x: Tensor, axis: int | Sequence[int], multiple: int | Sequence[int], value: Any = 0
) -> Tensor:
    """Pad the end of one or more axes, until the size of each is a multiple of `multiple`.

    >>> ku.pad_to_multiple(keras.Input((5, 9, 3)), (1, 2), 4).shape
    (None, 8, 12, 3)

    If `x` has a mask, the padding is masked out.

    Args:
        x: An array, tensor, variable or `KerasTensor`.
        axis: An axis or several; negative ones count from the end.
        multiple: A positive int, or one for each axis.
        value: The number to pad with.
    """
    x = as_tensor(x, "x")
    axes = _read_axes(axis, x)
    multiples = [as_int(n, "multiple", minimum=1) for n in as_several(multiple)]
    if isinstance(multiple, numbers.Integral):
        multiples *= len(axes)
    if len(multiples) != len(axes):
        raise ValueError(
            f"`multiple` must be one int, or one for each of the {len(axes)} axes. Received: "
            f"{multiple}."
        )
    value = read_pad_value(value, x)
    for each, step in zip(axes, multiples, strict=True):
        x = _pad_axis(x, as_axis(each, len(x.shape)), step, value)
    return x


def _read_axes(axis: Any, x: Tensor) -> list[int]:
    axes, rank = [as_int(each, "axis") for each in as_several(axis)], len(sizes_of(x))
    if len({as_axis(each, rank) for each in axes}) < len(axes):
        raise ValueError(f"`axis` names an axis twice. Received: {axis}, for {summarize(x)}.")
    return axes


def _pad_axis(x: Tensor, axis: int, multiple: int, value: Any) -> Tensor:
    kernels, size = backend_for(x).ops, sizes_of(x)[axis]
    if is_keras_tensor(x):
        y = PadToMultiple(axis=axis, multiple=multiple, value=value)(x)
    elif multiple == 1 or (type(size) is int and size % multiple == 0):
        return x
    else:
        padded = kernels.divide(size + multiple - 1, multiple) * multiple
        if dtype_of(x) == "bool" and current_target().is_export:  # Some runtimes pad no bools.
            y = kernels.pad_axis(ops.cast(x, "int32"), axis, padded, int(bool(value))) > 0
        else:
            y = kernels.pad_axis(x, axis, padded, value)
    return carry_mask(
        y, x, lambda mask: _pad_axis(mask, axis, multiple, 0) if axis < len(mask.shape) else mask
    )


@plain_python
def crop_like(x: Tensor, axis: int | Sequence[int], reference: Tensor | Sequence[Size]) -> Tensor:
    """Cut the end off one or more axes of `x`, so that each is as long as in `reference`.

    >>> x = keras.Input((5, 2))
    >>> ku.crop_like(ku.pad_to_multiple(x, 1, 4), 1, x).shape
    (None, 5, 2)

    Args:
        x: An array, tensor, variable or `KerasTensor`.
        axis: An axis or several. A negative one counts from the end of each tensor.
        reference: A tensor that is no longer than `x` on those axes, or its shape. Only its sizes
            are read.
    """
    if not is_shape(reference):
        reference = _measurable(reference, "reference")
        reference = reference if is_keras_tensor(reference) else sizes_of(reference)
    x = as_tensor_beside(x, "x", reference if is_shape(reference) else ())
    for each in _read_axes(axis, x):
        x = _crop_axis(x, each, reference)
    return x


def _crop_axis(x: Tensor, axis: int, reference: Tensor) -> Tensor:
    own_axis, size = crop_size(x, axis, reference)
    if size is None and not is_keras_tensor(reference):
        raise ValueError(
            f"The shape {tuple(reference)} does not say how long axis {axis} is. Pass the tensor "
            "itself, or sizes from `dim_size` or `shape_list`."
        )
    if is_keras_tensor(x, reference, size):
        y = CropLike.record(x=x, axis=axis, reference=reference)
    else:
        y = backend_for(x).ops.crop_axis(x, own_axis, size)

    def cropped(mask: Tensor) -> Tensor:
        return _crop_axis(mask, own_axis, y) if own_axis < len(mask.shape) else mask

    return carry_mask(y, x, cropped)


def _with_sizes(x: keras.KerasTensor, start: int, end: int, sizes: list[Size]) -> keras.KerasTensor:
    return keras.KerasTensor((*x.shape[:start], *sizes, *x.shape[end + 1 :]), x.dtype)


@register
class SplitDim(SizedOperation):
    def run(self, **options: Any) -> Tensor:
        return split_dim(**options)

    def infer(self, **options: Any) -> keras.KerasTensor:
        x, axis = options["x"], options["axis"]
        sizes = complete_split(x.shape[axis], axis, known_sizes(options["sizes"]))
        return _with_sizes(x, axis, axis, sizes)


@register
class MergeDims(Operation):
    def call(self, x: Tensor) -> Tensor:
        with masks_as_saved(self.options):
            return merge_dims(x, self.options["start"], self.options["end"])

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        start, end = self.options["start"], self.options["end"]
        return _with_sizes(x, start, end, [product(list(x.shape[start : end + 1]))])


@register
class PadToMultiple(Operation):
    def call(self, x: Tensor) -> Tensor:
        return pad_to_multiple(x, **self.options)

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        axis, multiple = self.options["axis"], self.options["multiple"]
        size = x.shape[axis]
        return _with_sizes(x, axis, axis, [None if size is None else size + -size % multiple])


@register
class CropLike(SizedOperation):
    input_options = ("x", "reference")

    def run(self, **options: Any) -> Tensor:
        return crop_like(**options)

    def infer(self, **options: Any) -> keras.KerasTensor:
        axis, size = crop_size(**options)
        return _with_sizes(options["x"], axis, axis, known_sizes([size]))
