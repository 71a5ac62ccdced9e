"""Letting a function that is written for real tensors be a saved step of a functional model."""

import functools
from collections.abc import Callable
from typing import Any, cast

import keras

from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils.backends.types import Function
from kerasutils.torchlike._conventions import read_dtype, refuse_untracked

_functions: dict[str, Callable[..., Any]] = {}


def recordable(function: Function) -> Function:
    """The function's name is then a part of the saved format."""
    _functions[function.__name__] = function

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not is_keras_tensor(*args, *kwargs.values()):
            return function(*args, **kwargs)
        refuse_untracked(*args, *kwargs.values())
        if kwargs.get("dtype") is not None:
            kwargs["dtype"] = read_dtype(kwargs["dtype"])
        return TorchlikeCall(function=function.__name__)(*args, **kwargs)

    return cast(Function, run)


@register
class TorchlikeCall(Operation):
    def call(self, *args: Any, **kwargs: Any) -> Any:
        return _functions[self.options["function"]](*args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # On JAX, Keras would trace the numbers of a tuple such as `dims`. So it gets only tensors.
        leaves = keras.tree.flatten((args, kwargs))

        def on_tensors(*tensors: Any) -> Any:
            remaining = iter(tensors)
            filled = [next(remaining) if is_keras_tensor(x) else x for x in leaves]
            positional, named = keras.tree.pack_sequence_as((args, kwargs), filled)
            return self.call(*positional, **named)

        operation = keras.Operation(name=self.name)
        operation.call = on_tensors
        try:
            return operation.compute_output_spec(*filter(is_keras_tensor, leaves))
        except (RuntimeError, TypeError, ValueError) as error:
            # Keras rewords it as a fault of this class.
            raise error.__context__ or error from None
