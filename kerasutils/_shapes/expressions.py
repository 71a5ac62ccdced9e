"""A size in a functional model, as arithmetic on the sizes of other tensors.

Run as ops, `2 * dim_size(x, 1) + 1` would give a tensor, which JAX and the exporters refuse as a
size. So the step that needs the size keeps the arithmetic, and does it on plain sizes.

An expression is an int, `["size", position, axis]` for an axis of one of the step's inputs, or
`[name, left, right]` with a name from `ARITHMETIC`. This is part of the saved format.
"""

import functools
import itertools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from kerasutils._compat.tensor_internals import step_of
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils._core.sizes import sizes_of
from kerasutils.backends import backend
from kerasutils.backends.types import Size, Tensor

Expression = Any

_MAX_STEPS = 200  # A size that is used twice is written out twice, so this could grow quickly.
_MAX_POWER = 4


def _minimum(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else backend.sizes.smaller(a, b)


ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "FloorDivide": operator.floordiv,
    "Mod": operator.mod,
    "Minimum": _minimum,
    "Maximum": lambda a, b: -_minimum(-a, -b),
}


@register
class DimSize(Operation):
    def call(self, x: Tensor) -> Tensor:
        size = sizes_of(ops.convert_to_tensor(x))[self.options["axis"]]
        return ops.cast(backend.control.to_scalar(size), "int32")

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor((), "int32")


def usable_sizes(x: Tensor) -> list[Size]:
    """Like `sizes_of`, with a scalar `KerasTensor` in place of each None."""
    return [DimSize(axis=i)(x) if n is None else n for i, n in enumerate(sizes_of(x))]


def evaluate(expression: Expression, tensors: Sequence[Tensor]) -> Size:
    """Give the size, or None if it needs one that a `KerasTensor` does not know."""
    if type(expression) is int:
        return expression
    name, left, right = expression
    if name == "size":
        return sizes_of(tensors[left])[right]
    left, right = evaluate(left, tensors), evaluate(right, tensors)
    return None if left is None or right is None else ARITHMETIC[name](left, right)


class _NoExpression(Exception):
    """The tensor does not follow from sizes by integer arithmetic."""


def expressions_of(x: keras.KerasTensor, inputs: list[Tensor]) -> list[Expression] | None:
    """Give an expression for each element of a scalar or vector, if it has one.

    The tensors whose sizes they read are added to `inputs`.
    """
    if len(x.shape) > 1 or None in x.shape:
        return None
    steps, extended = itertools.count(), list(inputs)

    def read(x: Any, index: int) -> Expression:
        if isinstance(x, numbers.Integral) and not isinstance(x, bool):
            return int(x)
        is_size = is_keras_tensor(x) and len(x.shape) < 2 and x.dtype in ("int32", "int64")
        if not is_size or next(steps) > _MAX_STEPS or (step := step_of(x)) is None:
            raise _NoExpression
        index = 0 if x.shape == (1,) else index
        match step.kind, step.arguments:
            case None, [source] if type(step.operation) is DimSize:
                return ["size", position_of(source, extended), step.operation.options["axis"]]
            case kind, [left, right] if kind in ARITHMETIC:
                return [kind, read(left, index), read(right, index)]
            case "Cast", [size]:
                return read(size, index)
            case "Negative", [size]:
                return ["Subtract", 0, read(size, index)]
            case "Absolute", [size]:
                return ["Maximum", read(size, index), ["Subtract", 0, read(size, index)]]
            case "Square", [size]:
                return ["Multiply", read(size, index), read(size, index)]
            case "Power", [size, int(power)] if 0 < power <= _MAX_POWER:
                factors = [read(size, index) for _ in range(power)]
                return functools.reduce(lambda a, b: ["Multiply", a, b], factors)
            case "Stack", [sizes]:
                return read(sizes[index], 0)
            case "GetItem", [sizes, int(key)]:
                return read(sizes, key)
        raise _NoExpression

    try:
        expressions = [read(x, index) for index in range(x.shape[0] if x.shape else 1)]
    except _NoExpression:
        return None
    inputs[:] = extended
    return expressions


def position_of(x: Tensor, inputs: list[Tensor]) -> int:
    """Give the position of `x` among `inputs`, to which it is added if it is new."""
    if not any(x is other for other in inputs):
        inputs.append(x)
    return next(position for position, other in enumerate(inputs) if x is other)
