"""Arithmetic and checks on sizes: ints, run-time sizes, or a `KerasTensor`'s None."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from kerasutils._compat.keras_internals import step_of
from kerasutils._core.arguments import as_axis, as_int, as_tensor, dtype_of, summarize, to_numpy
from kerasutils._core.operations import is_keras_tensor
from kerasutils.backends import backend, backend_for, owner_of
from kerasutils.backends.types import Size, Tensor, Unknown


def sizes_of(x: Tensor) -> list[Size]:
    """The sizes of a backend tensor, or those of a `KerasTensor` with None where unknown."""
    description = owner_of(x).describe(x)
    if description is None or description.ragged or (description.sparse and not _is_computed(x)):
        raise TypeError(f"The shape helpers take dense tensors. Received: {summarize(x)}.")
    if description.shape is None:
        raise ValueError(
            "The rank of the tensor is unknown. Declare it in the function's input signature, or "
            "with `tf.ensure_shape`."
        )
    is_plain = isinstance(x, keras.KerasTensor | np.ndarray)
    return list(x.shape) if is_plain else backend_for(x).ops.shape(x)


def _is_computed(x: Tensor) -> bool:
    """Whether `x` is a `KerasTensor` that an op gave. Keras 3.12 calls even `2 * x` sparse."""
    step = step_of(x) if is_keras_tensor(x) else None
    return step is not None and not isinstance(step.operation, keras.layers.InputLayer)


def are_fixed(*sizes: Size) -> bool:
    return sum(map(backend.ops.is_fixed, sizes)) == len(sizes)


def product(sizes: list[Size]) -> Size:
    fixed = math.prod(size for size in sizes if type(size) is int)
    others = [size for size in sizes if type(size) is not int]
    if not others or fixed == 0:
        return fixed
    if any(size is None for size in others):
        return None
    return math.prod(others[1:] + [fixed] * (fixed != 1), start=others[0])


def known_sizes(sizes: Iterable[Size]) -> list[Size]:
    """Write None for each size that is a `KerasTensor`, as its shape would."""
    return [None if is_keras_tensor(size) else size for size in sizes]


def read_size(size: Any, name: str, minimum: int = 0) -> Size:
    """Give an int for a size that has a value now, and a run-time size as it is."""
    owner = owner_of(size)
    if owner.is_symbolic_size(size) or owner.is_symbolic(size):
        return size
    if owner.is_tensor(size) and not len(size.shape):
        value = owner.value_of(size)
        size = size if isinstance(value, Unknown) else value.item()
    return as_int(size, name, minimum)


def settled(x: Tensor) -> Any:
    """Give a scalar integer tensor in the form that is likeliest to serve as a size."""
    framework = backend_for(x)
    # Under `jit`, arithmetic on a known size gives a tracer, which JAX refuses as a size.
    if (folded := framework.control.fold(x)) is not x:
        return to_numpy(folded)[()]
    return x if dtype_of(x) == "int32" else framework.ops.cast(x, "int32")


def as_size(size: Any, name: str, minimum: int = 0) -> Size:
    """Like `read_size`, but refuse a tensor that is no integer scalar, and fold one that is."""
    owner = owner_of(size)
    if type(size) is not int and owner.is_symbolic(size):
        if size.shape != () or "int" not in dtype_of(size):
            raise TypeError(f"`{name}` must be one integer. Received: {summarize(size)}.")
        if is_keras_tensor(size):
            return size
        size = settled(size)
        if owner_of(size).is_symbolic(size) and not backend_for(size).ops.takes_traced_sizes:
            raise ValueError(
                f"`{name}` depends on data, which the shapes of compiled code cannot. Pass an int, "
                "or a size such as `dim_size(x, 1)`."
            )
    return read_size(size, name, minimum)


def is_rest(size: Size) -> bool:
    return type(size) is int and size == -1


def read_sizes(sizes: Any, name: str) -> list[Size]:
    """Read a sequence of sizes, among which -1 may stand."""
    if not (
        isinstance(sizes, list | tuple) or is_shape(sizes) or getattr(sizes, "ndim", None) == 1
    ):
        raise TypeError(f"`{name}` must be a list or tuple of ints. Received: {summarize(sizes)}.")
    count = sizes.shape[0] if hasattr(sizes, "shape") else len(sizes)
    return [as_size(sizes[i], name, minimum=-1) for i in range(count)]


def read_split_sizes(sizes: Any) -> list[Size]:
    read = read_sizes(sizes, "sizes")
    if not read or sum(map(is_rest, read)) > 1:
        raise ValueError(
            f"`sizes` must hold at least one size, and at most one -1. Received: {read}."
        )
    return read


def complete_split(total: Size, axis: int, sizes: list[Size]) -> list[Size]:
    """Work out the size given as -1, and check that all fit if that can be told now."""
    given = product([size for size in sizes if not is_rest(size)])
    has_rest = any(map(is_rest, sizes))
    if has_rest and type(given) is int and given == 0:
        raise ValueError(f"The -1 in `sizes` could be anything, since another is 0: {sizes}.")
    if are_fixed(total, given):
        if total % given if has_rest else total != given:
            raise ValueError(
                f"Cannot split axis {axis}, of size {total}, into {tuple(sizes)}. Choose sizes "
                f"whose product is {total}, or call `pad_to_multiple` first."
            )
    elif total is None or given is None:
        return [None if is_rest(size) else size for size in sizes]
    divide = backend_for(given if type(total) is int else total).ops.divide
    return [divide(total, given) if is_rest(size) else size for size in sizes]


def read_pad_value(value: Any, x: Tensor, name: str = "value") -> Any:
    """Give a Python number, or else a scalar tensor, whose gradient must survive."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool | int | float):
        return _fitted(value, dtype_of(x), name)
    description = owner_of(value).describe(value)
    if description is None or description.shape != () or is_keras_tensor(x, value):
        raise TypeError(f"`{name}` must be a number. Received: {summarize(value)}.")
    return as_tensor(value, name)


def _fitted(value: float, dtype: str, name: str) -> float:
    """Give a number that every backend converts to `dtype` alike."""
    if "int" in dtype and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise ValueError(f"`{name}` is {value}, which {dtype} cannot hold. Cast `x` first.")
    if "float" not in dtype and "complex" not in dtype:
        return bool(value) if dtype == "bool" else int(value)
    if dtype in ("float16", "float32") and abs(value) > float(np.finfo(dtype).max):
        return math.copysign(math.inf, value)
    return math.nan if math.isnan(value) else value  # One object, which can be the key of a cache.


def is_shape(value: Any) -> bool:
    """Whether `value` is what `x.shape` or `shape_list(x)` gives, and so no tensor."""

    def is_size(size: Any) -> bool:
        if size is None or isinstance(size, numbers.Integral):
            return not isinstance(size, bool)
        if (description := owner_of(size).describe(size)) is None:
            return owner_of(size).is_symbolic_size(size)
        return description.shape == () and "int" in description.dtype

    if isinstance(value, list | tuple):
        return all(map(is_size, value))
    return hasattr(value, "as_list")  # TensorFlow's `x.shape` is no tuple.


def crop_size(x: Tensor, axis: int, reference: Any) -> tuple[int, Size]:
    """Give the axis of `x` from the front, and its size in `reference`, a tensor or a shape."""
    sizes = sizes_of(x)
    own_axis = as_axis(axis, len(sizes))
    wanted = list(reference) if is_shape(reference) else sizes_of(reference)
    size = wanted[as_axis(axis, len(wanted))]
    if size is not None:
        size = as_size(size, "reference")
    if are_fixed(size, sizes[own_axis]) and size > sizes[own_axis]:
        raise ValueError(
            f"Cannot crop axis {axis} from size {sizes[own_axis]} to the reference's size {size}, "
            "which is larger. Pad `x`, or swap the two tensors."
        )
    return own_axis, size
