"""Calling `keras.ops` between the layers of a functional model, with sizes not known yet."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import summarize
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils._core.sizes import settled
from kerasutils._shapes.apply_op import output_spec, traced_spec, with_plain_sizes
from kerasutils._shapes.expressions import decode, encode, evaluate, usable_sizes
from kerasutils.backends import backend, backend_for, owner_of
from kerasutils.backends.types import Tensor
from kerasutils.utils.pipelines import for_tf_data

__all__ = ["apply_op"]


@plain_python
def apply_op(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of `keras.ops`, with `KerasTensor`s in any argument, sizes included.

    >>> skip = keras.Input((None, None, 3))
    >>> size = (ku.dim_size(skip, 1), ku.dim_size(skip, 2))
    >>> ku.apply_op(keras.ops.image.resize, keras.layers.MaxPooling2D()(skip), size=size).shape
    (None, None, None, 3)

    Sizes may be computed, as in `2 * n + 1`. Compute with integers, `n // 2` and not `n * 0.5`, or
    JAX cannot export the model. Sizes that are known stay known in the output. On real tensors
    this is a plain call, except that -1 in `slice` means the rest of an axis on torch too.

    Args:
        op: A function of `keras.ops`, or one that `register_keras_serializable` has registered.
        *args: Its arguments: tensors, sizes, numbers, strings and slices, in any nesting.
        **kwargs: Its keyword arguments.
    """
    if not callable(op):
        raise TypeError(f"`op` must be a function of `keras.ops`. Received: {summarize(op)}.")
    args, kwargs = with_plain_sizes(op, args, kwargs)
    leaves = _leaves((args, kwargs))
    is_in_tf_data = any(backend_for(x) is not backend for x in leaves)
    if not (is_in_tf_data or is_keras_tensor(*leaves)):
        return op(*args, **kwargs)
    if op is ops.shape:  # Keras would give None for an unknown size.
        return tuple(usable_sizes(*args, *kwargs.values()))
    inputs: list[Tensor] = []
    step = ApplyOp(op=_name_of(op), args=encode(list(args), inputs), kwargs=encode(kwargs, inputs))
    return for_tf_data(_AsLayer(step))(inputs) if is_in_tf_data else step(*inputs)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    elif isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return [value]
    return [x for item in value for x in _leaves(item)]


@functools.cache
def _keras_ops() -> dict[str, Callable[..., Any]]:
    """Give all that a config may name besides the registered functions."""
    modules = {"keras.ops": ops} | {
        f"keras.ops.{name}": module for name, module in inspect.getmembers(ops, inspect.ismodule)
    }
    return {
        f"{path}.{name}": function
        for path, module in modules.items()
        if module.__name__ == path
        for name, function in inspect.getmembers(module, inspect.isfunction)
    }


def _name_of(op: Callable[..., Any]) -> str:
    # Of several names for one op, its own is the likeliest to be in every version of Keras.
    if names := [name for name, function in _keras_ops().items() if function is op]:
        return min(names, key=lambda name: not name.endswith(f".{op.__name__}"))
    name = keras.saving.get_registered_name(op) if inspect.isfunction(op) else None
    if name is None or keras.saving.get_registered_object(name) is not op:
        raise TypeError(
            "`op` must be a function of `keras.ops`, so that the model can be saved. Received: "
            f"{summarize(op)}. Decorate it with `keras.saving.register_keras_serializable()`, or "
            "call it inside a layer."
        )
    return name


@register
class ApplyOp(Operation):
    def __init__(self, op: str, args: list, kwargs: dict, name: str | None = None) -> None:
        super().__init__(name=name, op=op, args=args, kwargs=kwargs)
        self._op = _keras_ops().get(op) or keras.saving.get_registered_object(op)
        if not inspect.isfunction(self._op):
            raise ValueError(
                f"The model calls {op!r}, which is neither a function of `keras.ops` nor a "
                "registered one. If it is yours, import the module that registers it."
            )
        self._call = [args, kwargs]

    def call(self, *inputs: Tensor) -> Any:
        args, kwargs = decode(
            self._call, lambda i: _settled(inputs[i]), lambda size: evaluate(size, inputs)
        )
        return self._op(*args, **kwargs)

    def compute_output_spec(self, *inputs: keras.KerasTensor) -> Any:
        # Keras reads a step's inputs from the file itself, and would let a function through.
        if odd := [x for x in inputs if not is_keras_tensor(x)]:
            raise ValueError(f"`ApplyOp` takes only tensors. Received: {summarize(odd[0])}.")
        if self.options["op"] in _keras_ops():
            return output_spec(self._op, self._call, inputs)
        return traced_spec(self.call, *inputs)


def _settled(x: Tensor) -> Any:
    """Let an int32 scalar serve as a size, if it follows from sizes by other ops than ours."""
    description = owner_of(x).describe(x)
    is_scalar = description is not None and description[:2] == ((), "int32")
    return settled(x) if is_scalar else x


class _AsLayer(keras.Layer):
    """`keras.ops` runs in `tf.data` only on TensorFlow, so there the step goes through Python."""

    def __init__(self, step: ApplyOp) -> None:
        super().__init__(autocast=False, name=step.name)
        self.step = step

    def call(self, inputs: Sequence[Tensor]) -> Any:
        return self.step.call(*inputs)

    def compute_output_spec(self, inputs: Sequence[keras.KerasTensor]) -> Any:
        return self.step.compute_output_spec(*inputs)
