"""Steps of a functional model that may have tensors and run-time sizes anywhere in their options.

The options are saved as plain JSON, in which a dict with one of the keys below stands for
something else. Nothing in it is looked up by Keras, so a crafted file can name no object.
"""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np

from kerasutils._core.arguments import summarize, to_numpy
from kerasutils._core.operations import Operation, is_keras_tensor
from kerasutils._shapes.expressions import Expression, evaluate, expressions_of, position_of
from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor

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

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SizedOperation":
        # Keras would put a custom object in the place of a string such as "mean".
        return cls(**config)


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
