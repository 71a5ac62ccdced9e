"""Constants beside the tensors of `tf.data`, which are TensorFlow's whichever backend is active."""

from collections.abc import Iterable
from typing import Any

from kerasutils._core.arguments import as_tensor, to_numpy
from kerasutils.backends import backend, backend_for
from kerasutils.backends.types import Tensor


def as_tensor_beside(x: Any, name: str, others: Iterable[Any]) -> Tensor:
    """Like `as_tensor`, but give a tensor of the framework that computes with `others`."""
    x = as_tensor(x, name)
    for framework in map(backend_for, others):
        if framework is not backend and framework is not backend_for(x):
            return framework.axes.constant(to_numpy(x))
    return x
