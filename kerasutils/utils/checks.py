"""Checks on values and sizes that hold eagerly, compiled, saved and exported."""

from typing import Any

import keras
import numpy as np

from kerasutils._core.arguments import as_tensor, summarize
from kerasutils._core.masks import keep_mask
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils._core.structures import map_flat
from kerasutils._trace.checks import has_failed, spoiled
from kerasutils.backends import owner_of
from kerasutils.backends.marks import plain_python

__all__ = ["error_if"]


@plain_python
def error_if(x: Any, pred: Any, message: str) -> Any:
    """Return `x`, and fail with `message` if any element of `pred` is true.

    >>> variance = keras.ops.array([4.0, -9.0])
    >>> ku.error_if(variance, variance < 0, "A variance is negative.")
    Traceback (most recent call last):
    ValueError: A variance is negative.

    Go on with what it returns, since a compiler drops a check that no result depends on. The check
    fires only on a path that is really taken, and its gradient is the identity's.

    An eager call raises a ValueError, and compiled or exported code its runtime's own error. Where
    the runtime cannot raise, as under XLA on TensorFlow, `x` comes back spoiled: floats are NaN,
    integers are the value of their dtype that is furthest from zero, and bools are False.

    Args:
        x: Tensors or `KerasTensor`s, in any nesting. They keep their masks.
        pred: A bool, or a bool array or tensor of any shape. One that is known to be false while
            tracing adds nothing to the program.
        message: What the error says.
    """
    if not isinstance(message, str):
        raise TypeError(f"`message` must be a string. Received: {summarize(message)}.")
    if pred is False:
        return x
    pred = _read_pred(pred)
    if is_keras_tensor(pred):
        return map_flat(lambda leaves: _recorded(leaves, pred, message), x)
    if (failed := has_failed(pred, message)) is None:
        return x
    return map_flat(lambda leaves: spoiled([as_tensor(leaf, "x") for leaf in leaves], failed), x)


def _read_pred(pred: Any) -> Any:
    owner = owner_of(pred)
    if isinstance(pred, bool) or owner.is_symbolic_size(pred):
        return pred
    if isinstance(pred, list | tuple):
        pred = np.array(pred, None if pred else bool)
    description = owner.describe(pred)
    if description is None or description.dtype != "bool" or description.sparse:
        raise TypeError(
            f"`pred` must be a bool, or a dense tensor of bools. Received: {summarize(pred)}. Say "
            "what you mean with a comparison, such as `x < 0`."
        )
    return as_tensor(pred, "pred") if owner.is_variable(pred) else pred


def _recorded(leaves: list[Any], pred: keras.KerasTensor, message: str) -> list[Any]:
    if not leaves or not all(map(is_keras_tensor, leaves)):
        raise TypeError(
            "`pred` is a `KerasTensor`, so `x` must be made of those too, for the check to be a "
            f"step of the model. Received: {list(map(summarize, leaves))}."
        )
    return list(map(keep_mask, ErrorIf(message=message)(leaves, pred), leaves))


@register
class ErrorIf(Operation):
    def call(self, tensors: list[Any], pred: Any) -> list[Any]:
        return error_if(list(tensors), pred, self.options["message"])

    def compute_output_spec(self, tensors: list[Any], pred: Any) -> list[Any]:
        return [keras.KerasTensor(x.shape, x.dtype, sparse=x.sparse) for x in tensors]
