"""Reductions over `dim`."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasutils._core.arguments import as_axis, as_tensor, summarize, widened
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor
from kerasutils.torchlike._conventions import (
    HALVES,
    cast,
    deliver,
    kind_of,
    operands,
    read_dim,
    read_dtype,
    real_dtype,
    recordable,
    refuse_untracked,
)
from kerasutils.torchlike.portable import Torchlike


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def sum(
    input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, out: Any = None
) -> Tensor:
    """Sum over `dim`: an int, several, or None for all. Bools and integers are summed as int64.

    >>> tuple(torchlike.sum(torchlike.ones(2, 3), dim=1, keepdim=True).shape)
    (2, 1)
    """
    result = _accumulate(ops.sum, _sum_int64, input, dim, keepdim, dtype, out)
    return result if out is None else deliver(result, out)


def prod(
    input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, out: Any = None
) -> Tensor:
    """Multiply over `dim`, or over all elements. Bools and integers are multiplied as int64.

    >>> float(torchlike.prod(torchlike.full((3,), 2.0)))
    8.0
    """
    result = _accumulate(ops.prod, _prod_int64, input, dim, keepdim, dtype, out)
    return result if out is None else deliver(result, out)


def mean(
    input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, out: Any = None
) -> Tensor:
    """Average floats over `dim`: an int, several, or None for all.

    >>> tuple(torchlike.mean(torchlike.ones(2, 3, 4), dim=(0, -1)).shape)
    (3,)
    """
    x = _floats(input, dtype, "mean")
    if dtype is None and out is not None:
        x = cast(x, _dtype_for(out, x))
    result = ops.mean(x, _axes(dim, x, keepdim), keepdim)
    return result if out is None else deliver(result, out)


@recordable
def cumsum(input: Any, dim: int, *, dtype: Any = None) -> Tensor:
    """Return the running sums along `dim`. Bools and integers are summed as int64.

    >>> ku.constant_value(torchlike.cumsum(torchlike.ones(3), 0)).tolist()
    [1.0, 2.0, 3.0]
    """
    x = as_tensor(input, "input")
    axis, dtype = read_dim(dim, x), _dtype_for(None, x) if dtype is None else read_dtype(dtype)
    x = cast(x, dtype)
    return cast(backend.part(Torchlike).running_sum(widened(x), axis), dtype) if len(x.shape) else x


def softmax(input: Any, dim: int, dtype: Any = None, *, out: Any = None) -> Tensor:
    """Return the softmax over `dim`, after casting to `dtype` if that is given.

    >>> ku.constant_value(torchlike.softmax(torchlike.ones(2), dim=0)).tolist()
    [0.5, 0.5]
    """
    x = _floats(input, dtype, "softmax")
    axis = read_dim(dim, x)
    # Keras warns of an axis of size 1, which is an ordinary batch or length here.
    is_single = not len(x.shape) or (type(x.shape[axis]) is int and x.shape[axis] == 1)
    result = ops.exp(x - x) if is_single else ops.softmax(x, axis)
    return result if out is None else deliver(result, out)


def min(
    input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None, out: Any = None
) -> Any:
    """Return the smallest element; with `dim`, a named pair of `values` and `indices`.

    >>> int(torchlike.min(keras.ops.array([3, 1, 1]), dim=0).indices)
    1

    With a tensor as `other`, or in place of `dim`, return the smaller of each two elements.
    """
    return _extreme(input, dim, keepdim, other, out, largest=False)


def max(
    input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None, out: Any = None
) -> Any:
    """Return the largest element; with `dim`, a named pair of `values` and `indices`.

    >>> values, indices = torchlike.max(keras.ops.array([3, 7, 7]), dim=0)
    >>> int(values), int(indices)
    (7, 1)

    With a tensor as `other`, or in place of `dim`, return the larger of each two elements.
    """
    return _extreme(input, dim, keepdim, other, out, largest=True)


def _axes(dim: Any, x: Tensor, keepdim: bool) -> int | tuple[int, ...] | None:
    if type(dim) is int and (rank := len(x.shape)):
        return as_axis(dim, rank, "dim")
    if dim is None and not keepdim:
        return None
    if dim is not None and not isinstance(dim, list | tuple):
        axis = read_dim(dim, x)
        return axis if len(x.shape) else None
    axes = [read_dim(each, x) for each in dim or ()]
    if len(set(axes)) < len(axes):
        raise ValueError(f"`dim` names a dimension twice. Received: {dim}.")
    # To torch, no dimension means all. On torch, Keras 3.12 ignores `keepdims` without axes, and
    # its `prod` removes them one by one: so name them all, last first.
    return tuple(sorted(axes or range(len(x.shape)), reverse=True)) if len(x.shape) else None


def _accumulate(
    reduce: Callable,
    reduce_int64: Callable,
    input: Any,
    dim: Any,
    keepdim: bool,
    dtype: Any,
    out: Any,
) -> Tensor:
    x = as_tensor(input, "input")
    if dtype is None and out is None and kind_of(x) == 2:
        return reduce(x, _axes(dim, x, keepdim), keepdim)
    dtype = _dtype_for(out, x) if dtype is None else read_dtype(dtype)
    reduce = reduce_int64 if dtype == "int64" else reduce
    return cast(reduce(cast(x, dtype), _axes(dim, x, keepdim), keepdim), dtype)


def _dtype_for(out: Any, x: Tensor) -> str:
    """Give the dtype to reduce `x` in: that of `out`, if there is one that can hold the result."""
    if isinstance(out, keras.Variable) and kind_of(out) >= kind_of(x):
        # Under mixed precision, a float32 variable gives half precision as its dtype.
        return "float32" if out.dtype in HALVES else out.dtype
    return real_dtype(x) if kind_of(x) == 2 else read_dtype(int)


def _sum_int64(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    if is_keras_tensor(x):
        return SumInt64(axis=axis, keepdims=bool(keepdims))(x)
    return backend.part(Torchlike).sum_integers(x, axis, bool(keepdims))


@register
class SumInt64(Operation):
    def call(self, x: Tensor) -> Tensor:
        return sum(x, self.options["axis"], self.options["keepdims"])

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(ops.sum(x, **self.options).shape, read_dtype(int))


def _prod_int64(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    if is_keras_tensor(x):
        return ProdInt64(axis=axis, keepdims=bool(keepdims))(x)
    return ops.prod(x, axis, keepdims, "int64")


@register
class ProdInt64(SumInt64):
    def call(self, x: Tensor) -> Tensor:
        return prod(x, self.options["axis"], self.options["keepdims"])


def _floats(input: Any, dtype: Any, function: str) -> Tensor:
    x = as_tensor(input, "input")
    x = x if dtype is None else cast(x, read_dtype(dtype))
    if kind_of(x) < 2:
        raise TypeError(
            f'`{function}` takes floats. Received: {summarize(x)}. Pass `dtype="float32"`.'
        )
    return x


def _extreme(input: Any, dim: Any, keepdim: bool, other: Any, out: Any, largest: bool) -> Any:
    x = as_tensor(input, "input")
    is_bool = not kind_of(x)
    if dim is not None and other is not None:
        raise TypeError("Give `dim` or `other`, not both.")
    if dim is not None and not isinstance(dim, numbers.Integral) and owner_of(dim).is_tensor(dim):
        dim, other = None, dim
    if dim is not None:
        if out is not None:
            raise TypeError("`out` is one variable, so it cannot take both values and indices.")
        return _locate(x, read_dim(dim, x), keepdim, largest)
    if keepdim:
        raise TypeError("`keepdim` needs a `dim`.")
    if other is not None:
        refuse_untracked(input, other)
        a, b = operands(x, other)
        if is_bool and not kind_of(b):
            result = (ops.logical_or if largest else ops.logical_and)(a, b)
        else:
            result = (ops.maximum if largest else ops.minimum)(a, b)
    else:
        _refuse_empty(x, x.shape)
        result = (ops.max if largest else ops.min)(x)
    return result if out is None else deliver(result, out)


def _locate(x: Tensor, axis: int, keepdim: bool, largest: bool) -> Extremes:
    if not len(x.shape):
        return _locate(ops.reshape(x, (1,)), 0, False, largest)
    _refuse_empty(x, (x.shape[axis],))
    if is_keras_tensor(x):
        return Extremes(*LocateExtreme(axis=axis, keepdim=bool(keepdim), largest=largest)(x))
    values, indices = backend.part(Torchlike).locate_extreme(x, axis, bool(keepdim), largest)
    return Extremes(values, cast(indices, read_dtype(int)))


@register
class LocateExtreme(Operation):
    def call(self, x: Tensor) -> list[Tensor]:
        return list(_locate(as_tensor(x, "input"), **self.options))

    def compute_output_spec(self, x: keras.KerasTensor) -> list[keras.KerasTensor]:
        axis = self.options["axis"]
        shape = (*x.shape[:axis], *[1] * self.options["keepdim"], *x.shape[axis + 1 :])
        return [keras.KerasTensor(shape, dtype) for dtype in (x.dtype, read_dtype(int))]


def _refuse_empty(x: Tensor, sizes: tuple) -> None:
    for size in sizes:
        if type(size) is int and size == 0:
            raise ValueError(
                f"There is no smallest or largest of no elements. Received: {summarize(x)}."
            )
