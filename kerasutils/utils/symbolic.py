"""Telling tensors that have a value from those that do not have one yet."""

from typing import Any

import keras

from kerasutils._compat.upstream import plain_python
from kerasutils.backends import owner_of

__all__ = ["are_all_symbolic_tensors", "is_symbolic_tensor"]


@plain_python
def is_symbolic_tensor(x: Any) -> bool:
    """Return whether `x` is a tensor that has no value yet.

    >>> ku.is_symbolic_tensor(keras.Input((4,)))
    True
    >>> ku.is_symbolic_tensor(keras.ops.ones((4,)))
    False

    True for a `KerasTensor`, a TensorFlow graph tensor (sparse and ragged too), a JAX tracer, and
    a torch tensor that is meta, fake or being traced. False for a variable, even in a graph.

    Args:
        x: Anything.
    """
    return owner_of(x).is_symbolic(x)


@plain_python
def are_all_symbolic_tensors(tensors: Any) -> bool:
    """Return whether every leaf of a nested structure is a symbolic tensor.

    >>> ku.are_all_symbolic_tensors({"a": keras.Input((4,)), "b": [keras.Input((2,))]})
    True

    As with `all`, an empty structure gives True. None is a leaf, and is not symbolic.

    Args:
        tensors: A tensor, or any nesting of lists, tuples and dicts.
    """
    return all(map(is_symbolic_tensor, keras.tree.flatten(tensors)))
