"""A size in a functional model, as arithmetic on the sizes of other tensors.

Run as ops, `2 * dim_size(x, 1) + 1` would give a tensor, which JAX and the exporters refuse as a
size. So the step that needs the size keeps the arithmetic, and does it on plain sizes.

An expression is an int, `["size", position, axis]` for an axis of one of the step's inputs, or
`[name, left, right]` with a name from `ARITHMETIC`. This is part of the saved format.

A step's options are saved as plain JSON, in which a dict with a key such as `__size__` stands for
something else. Nothing in it is looked up by Keras, so a crafted file can name no object.
"""

import contextlib
import functools
import inspect
import itertools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import step_of
from kerasutils._core.arguments import summarize, to_numpy
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils._core.sizes import sizes_of
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Size, Tensor

Expression = Any

_MAX_STEPS = 200  # A size that is used twice is written out twice, so this could grow quickly.
_MAX_POWER = 4


ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "FloorDivide": operator.floordiv,
    "Mod": operator.mod,
    "Minimum": lambda a, b: backend.ops.min_size(a, b),
    "Maximum": lambda a, b: -backend.ops.min_size(-a, -b),
}


@register
class DimSize(Operation):
    def call(self, x: Tensor) -> Tensor:
        size = sizes_of(ops.convert_to_tensor(x))[self.options["axis"]]
        return ops.cast(backend.ops.to_scalar(size), "int32")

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


_INPUT, _SIZE, _ARRAY = "__input__", "__size__", "__array__"
_TUPLE, _SLICE, _ELLIPSIS = "__tuple__", "__slice__", "__ellipsis__"


class SizedOperation(Operation):
    """Subclasses have `run` and `infer`, which take the options with their tensors and sizes."""

    # A `KerasTensor` that is one of these options is a tensor, even if it follows from sizes. A
    # config that leaves them out means the step's inputs, in this order.
    input_options: ClassVar[tuple[str, ...]] = ("x",)

    @classmethod
    def record(cls, **options: Any) -> Any:
        inputs: list[Tensor] = []
        saved: dict[str, Any] = {
            key: {_INPUT: position_of(value, inputs)}
            if key in cls.input_options and is_keras_tensor(value)
            else encode(value, inputs)
            for key, value in options.items()
        }
        return cls(**saved)(*inputs)

    def run(self, **options: Any) -> Any:
        raise NotImplementedError

    def infer(self, **options: Any) -> Any:
        """Give the output's spec. A size that is not known is None or a `KerasTensor`."""
        raise NotImplementedError

    def call(self, *inputs: Tensor) -> Any:
        return self.run(**self._read_options(inputs))

    def compute_output_spec(self, *inputs: Tensor) -> Any:
        return self.infer(**self._read_options(inputs))

    def _read_options(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        options = decode(self.options, inputs.__getitem__, lambda size: evaluate(size, inputs))
        return dict(zip(self.input_options, inputs, strict=False)) | options


def encode(value: Any, inputs: list[Tensor]) -> Any:
    """Give `value` as JSON, and add the symbolic tensors that it needs to `inputs`."""

    def each(items: Any) -> list[Any]:
        return [encode(item, inputs) for item in items]

    owner = owner_of(value)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple) or hasattr(value, "as_list"):
        return {_TUPLE: each(value)}
    if isinstance(value, dict) and all(type(k) is str and k[:2] != "__" for k in value):
        return dict(zip(value, each(value.values()), strict=True))
    if isinstance(value, slice):
        return {_SLICE: each((value.start, value.stop, value.step))}
    if value is Ellipsis:
        return {_ELLIPSIS: None}
    if is_keras_tensor(value) and (found := expressions_of(value, inputs)):
        sizes = [{_SIZE: expression} for expression in found]
        return {_TUPLE: sizes} if value.shape else sizes[0]
    if owner.is_symbolic(value):
        return {_INPUT: position_of(value, inputs)}
    if owner.is_variable(value):
        raise TypeError(
            f"A functional model trains and saves only the variables of its layers. Received: "
            f"a variable, {summarize(value)}. Use it inside a layer's `call`."
        )
    if owner.is_tensor(value) and (array := to_numpy(value)).dtype.kind not in "cOSU":
        return {_ARRAY: [array.ravel().tolist(), list(array.shape), array.dtype.name]}
    if not (owner.is_tensor(value) or inspect.isroutine(value)):
        with contextlib.suppress(TypeError, ValueError):  # It is no dtype either.
            return keras.backend.standardize_dtype(value)
    raise TypeError(
        "A step of a functional model can save tensors, sizes, real numbers, strings, dtypes "
        f"and slices, in lists, tuples and dicts. Received: {summarize(value)}."
    )


def decode(
    saved: Any, tensor_at: Callable[[int], Any], size_of: Callable[[Expression], Any]
) -> Any:
    def each(items: Any) -> list[Any]:
        return [decode(item, tensor_at, size_of) for item in items]

    if isinstance(saved, list | tuple):
        return each(saved)
    if not isinstance(saved, dict):
        return saved
    if _INPUT in saved:
        return tensor_at(saved[_INPUT])
    if _SIZE in saved:
        return size_of(saved[_SIZE])
    if _TUPLE in saved:
        return tuple(each(saved[_TUPLE]))
    if _SLICE in saved:
        return slice(*each(saved[_SLICE]))
    if _ELLIPSIS in saved:
        return Ellipsis
    if _ARRAY in saved:
        values, shape, dtype = saved[_ARRAY]
        return np.array(values, keras.backend.standardize_dtype(dtype)).reshape(shape)
    return dict(zip(saved, each(saved.values()), strict=True))
