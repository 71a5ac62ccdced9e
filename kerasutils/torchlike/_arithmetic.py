"""Arithmetic by element, and products."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasutils._core.arguments import as_float, as_tensor, summarize
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.torchlike._conventions import (
    HALVES,
    NUMBERS,
    cast,
    common_dtype,
    deliver,
    is_half_by_scalar,
    kind_of,
    operands,
    real_dtype,
    refuse_untracked,
)
from kerasutils.torchlike.portable import Torchlike


def add(input: Any, other: Any, *, alpha: float = 1, out: Any = None) -> Tensor:
    """Return `input + alpha * other`.

    >>> float(torchlike.add(torchlike.ones(()), 2, alpha=10))
    21.0
    """
    a, b = operands(input, other)
    if alpha != 1:
        b = _scaled(b, alpha, a)
    result = ops.add(a, b) if kind_of(a) or kind_of(b) else ops.logical_or(a, b)
    return result if out is None else deliver(result, out)


def sub(input: Any, other: Any, *, alpha: float = 1, out: Any = None) -> Tensor:
    """Return `input - alpha * other`.

    >>> float(torchlike.sub(torchlike.ones(()), 2, alpha=10))
    -19.0
    """
    a, b = operands(input, other)
    if not (kind_of(a) or kind_of(b)):
        raise TypeError("`sub` cannot take two bools. Use `keras.ops.logical_xor`.")
    result = ops.subtract(a, b if alpha == 1 else _scaled(b, alpha, a))
    return result if out is None else deliver(result, out)


def _scaled(x: Any, alpha: Any, partner: Any) -> Any:
    if isinstance(alpha, float) and kind_of(x) < 2 and kind_of(partner) < 2:
        raise TypeError(f"With integer tensors, `alpha` must be an int. Received: {alpha}.")
    if not (kind_of(x) or kind_of(partner)):
        return mul(x, bool(alpha))
    if type(x) in NUMBERS:
        return x * alpha
    # Cast first, since `alpha * other` may overflow the dtype of `other`.
    return mul(x if type(partner) in NUMBERS else cast(x, common_dtype(x, partner)), alpha)


def _is_float32(x: Any) -> bool:
    return type(x) not in NUMBERS and real_dtype(x) == "float32"


def mul(input: Any, other: Any, *, out: Any = None) -> Tensor:
    """Return `input * other`.

    >>> float(torchlike.mul(torchlike.ones(()), 2))
    2.0
    """
    a, b = operands(input, other, keep_scalar=True)
    if _is_float32(a):
        result = ops.multiply(a, b)
    elif is_half_by_scalar(a, b):
        result = cast(mul(cast(a, "float32"), b), real_dtype(a))
    else:
        result = ops.multiply(a, b) if kind_of(a) or kind_of(b) else ops.logical_and(a, b)
    return result if out is None else deliver(result, out)


def div(input: Any, other: Any, *, rounding_mode: str | None = None, out: Any = None) -> Tensor:
    """Return `input / other`, rounded towards zero by "trunc" or downwards by "floor".

    >>> int(torchlike.div(torchlike.full((), -7), 2, rounding_mode="trunc"))
    -3
    """
    a, b = operands(input, other, keep_scalar=True)
    if rounding_mode is None and _is_float32(a):
        result = ops.divide(a, b)
    elif is_half_by_scalar(a, b):
        result = cast(div(cast(a, "float32"), b, rounding_mode=rounding_mode), real_dtype(a))
    elif rounding_mode is None:
        result = ops.divide(as_float(a), as_float(b))
    elif rounding_mode == "floor":
        is_float = kind_of(a) == 2 or kind_of(b) == 2
        result = _stepwise(ops.floor_divide, a, b) if is_float else ops.floor_divide(a, b)
    elif rounding_mode != "trunc":
        raise ValueError(
            f'`rounding_mode` must be None, "trunc" or "floor". Received: {rounding_mode!r}.'
        )
    elif kind_of(a) == 2 or kind_of(b) == 2:
        result = _stepwise(lambda a, b: ops.trunc(ops.divide(a, b)), a, b)
    else:  # Through floats, large integers would lose digits.
        floor = ops.floor_divide(a, b)
        rounded_away = ops.logical_and(floor < 0, ops.not_equal(ops.multiply(floor, b), a))
        result = floor + ops.cast(rounded_away, floor.dtype)
    return result if out is None else deliver(result, out)


def _stepwise(function: Callable, a: Any, b: Any) -> Tensor:
    """Apply `function` with a gradient of zero, where a backend would have none, or raise."""
    result = function(*(x if type(x) in NUMBERS else ops.stop_gradient(x) for x in (a, b)))
    return ops.where(ops.ones((), "bool"), result, ops.add(a, b))


def pow(input: Any, exponent: Any, *, out: Any = None) -> Tensor:
    """Return `input ** exponent`.

    >>> float(torchlike.pow(torchlike.full((), 3.0), 2))
    9.0
    """
    a, b = operands(input, exponent)
    if type(b) is int and b < 0 and kind_of(a) < 2:
        raise ValueError(f"An integer tensor cannot be raised to {b}. Cast it to a float first.")
    if type(a) not in NUMBERS and kind_of(a) == 2 and (type(b) not in NUMBERS or b == 0):
        # For an exponent of 0 the gradient `b * a ** (b - 1)` is 0 * inf at a base of 0.
        a = ops.where(ops.equal(b, 0), ops.stop_gradient(a), a)
    result = ops.power(a, b)
    return result if out is None else deliver(result, out)


def _of_floats(function: Callable, input: Any, out: Any) -> Tensor:
    result = function(as_float(as_tensor(input, "input")))
    return result if out is None else deliver(result, out)


def sqrt(input: Any, *, out: Any = None) -> Tensor:
    """Return the square root of each element.

    >>> round(float(torchlike.sqrt(torchlike.full((), 4))), 3)
    2.0
    """
    return _of_floats(ops.sqrt, input, out)


def rsqrt(input: Any, *, out: Any = None) -> Tensor:
    """Return one over the square root of each element.

    >>> round(float(torchlike.rsqrt(torchlike.full((), 4))), 3)
    0.5
    """
    return _of_floats(ops.rsqrt, input, out)


def exp(input: Any, *, out: Any = None) -> Tensor:
    """Return e to the power of each element.

    >>> round(float(torchlike.exp(torchlike.full((), 1))), 3)
    2.718
    """
    return _of_floats(ops.exp, input, out)


def log(input: Any, *, out: Any = None) -> Tensor:
    """Return the natural logarithm of each element.

    >>> round(float(torchlike.log(torchlike.full((), 2))), 3)
    0.693
    """
    return _of_floats(ops.log, input, out)


def tanh(input: Any, *, out: Any = None) -> Tensor:
    """Return the hyperbolic tangent of each element.

    >>> round(float(torchlike.tanh(torchlike.full((), 1))), 3)
    0.762
    """
    return _of_floats(ops.tanh, input, out)


def sigmoid(input: Any, *, out: Any = None) -> Tensor:
    """Return `1 / (1 + exp(-input))`.

    >>> round(float(torchlike.sigmoid(torchlike.full((), 0))), 3)
    0.5
    """
    return _of_floats(ops.sigmoid, input, out)


def abs(input: Any, *, out: Any = None) -> Tensor:
    """Return the absolute value of each element.

    >>> float(torchlike.abs(torchlike.full((), -2.0)))
    2.0
    """
    x = as_tensor(input, "input")
    result = ops.absolute(x) if kind_of(x) else x
    return result if out is None else deliver(result, out)


def clamp(input: Any, min: Any = None, max: Any = None, *, out: Any = None) -> Tensor:
    """Limit each element to the range from `min` to `max`. Where `min` is above `max`, give `max`.

    >>> float(torchlike.clamp(torchlike.zeros(()), min=5, max=2))
    2.0
    """
    result = as_tensor(input, "input")
    if min is None and max is None:
        raise ValueError("At least one of `min` and `max` must be given.")
    if type(min) in NUMBERS and type(max) in NUMBERS and min < max and kind_of(result) == 2:
        result = ops.clip(result, min, max)
    else:
        refuse_untracked(input, min, max)
        for bound, is_beyond in ((min, ops.less), (max, ops.greater)):
            if bound is not None:
                result, bound = operands(result, bound)
                may_be_nan = bound != bound if type(bound) in NUMBERS else kind_of(bound) == 2
                if type(bound) in NUMBERS:
                    bound = ops.full((), bound, result.dtype)
                takes_bound = is_beyond(result, bound)
                if may_be_nan:
                    takes_bound = ops.logical_or(takes_bound, ops.isnan(bound))
                # Unlike `maximum`, this keeps the whole gradient of an element at the bound.
                result = ops.where(takes_bound, bound, result)
    return result if out is None else deliver(result, out)


def matmul(input: Any, other: Any, *, out: Any = None) -> Tensor:
    """Return the matrix product, with torch's rules for vectors and batches.

    >>> tuple(torchlike.matmul(torchlike.ones(5, 2, 3), torchlike.ones(3)).shape)
    (5, 2)
    """
    if type(input) is not type(other):
        refuse_untracked(input, other)
    a, b = as_tensor(input, "input"), as_tensor(other, "other")
    if a.dtype != b.dtype:
        dtype = common_dtype(a, b)
        a, b = cast(a, dtype), cast(b, dtype)
    result = _integer_matmul(a, b) if "int" in real_dtype(a) else ops.matmul(a, b)
    return result if out is None else deliver(result, out)


def _integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Stay in integers, where `ops.matmul` goes through floats on TensorFlow and widens int8."""
    if is_keras_tensor(a, b):
        return IntegerMatmul()(a, b)
    dtype, is_row, is_column = real_dtype(a), len(a.shape) == 1, len(b.shape) == 1
    # TensorFlow's `@` takes no vectors, and not every narrow type. Narrowing wraps as torch does.
    wide = dtype if "64" in dtype else "int32"
    a, b = cast(a[None] if is_row else a, wide), cast(b[:, None] if is_column else b, wide)
    result = backend.part(Torchlike).multiply_integer_matrices(a, b)
    result = result[..., 0, :] if is_row else result
    return cast(result[..., 0] if is_column else result, dtype)


@register
class IntegerMatmul(Operation):
    def call(self, a: Tensor, b: Tensor) -> Tensor:
        return matmul(a, b)

    def compute_output_spec(self, a: Tensor, b: Tensor) -> keras.KerasTensor:
        shape = ops.matmul(*(keras.KerasTensor(tuple(x.shape)) for x in (a, b))).shape
        return keras.KerasTensor(shape, real_dtype(a))


def dot(input: Any, tensor: Any, *, out: Any = None) -> Tensor:
    """Return the dot product over the last axis: torch's for vectors, and row by row for more.

    >>> ku.constant_value(torchlike.dot(torchlike.ones(2, 3), torchlike.ones(2, 3))).tolist()
    [3.0, 3.0]
    """
    refuse_untracked(input, tensor)
    a, b = as_tensor(input, "input"), as_tensor(tensor, "tensor")
    sizes = [x.shape[-1] for x in (a, b) if len(x.shape)]
    if len(sizes) < 2 or (all(map(backend.ops.is_fixed, sizes)) and sizes[0] != sizes[1]):
        raise ValueError(
            f"`dot` needs two tensors whose last axes have one size. Received: {summarize(a)} and "
            f"{summarize(b)}."
        )
    dtype = common_dtype(a, b) if a.dtype != b.dtype else real_dtype(a)
    if dtype in HALVES:  # A product may overflow where the sum does not.
        a, b = cast(a, "float32"), cast(b, "float32")
    result = cast(ops.sum(mul(a, b), -1), dtype)
    return result if out is None else deliver(result, out)
