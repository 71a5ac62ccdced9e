"""What Keras notes on a tensor. tests/compat/test_tensor_notes.py fails if a name moves."""

import functools
from typing import Any, NamedTuple

import keras

from kerasutils._compat.upstream import private_names_of

_VERSIONS = ">=3.12,<3.17"
_ARITHMETIC = (
    *("Absolute", "Add", "FloorDivide", "GetItem", "Maximum", "Minimum", "Mod", "Multiply"),
    *("Negative", "Power", "Square", "Stack", "Subtract"),
)


class Step(NamedTuple):
    operation: keras.Operation
    kind: str | None  # The name of its class, if that is a cast or one of `_ARITHMETIC`.
    arguments: tuple[Any, ...]


@functools.cache
def _kinds() -> dict[type, str]:
    # The functions of `keras.ops` are public, but the classes that they record are not.
    with private_names_of("keras", _VERSIONS):
        from keras.src.ops import core, numpy

        kinds = {getattr(numpy, name): name for name in _ARITHMETIC}
        return kinds | {numpy.Abs: "Absolute", core.Cast: "Cast"}


def step_of(x: keras.KerasTensor) -> Step | None:
    """Give the call that made `x`, if there was one. Nothing public reads a functional graph."""
    if (history := getattr(x, "_keras_history", None)) is None:
        return None
    with private_names_of("keras", _VERSIONS):
        operation = history.operation
        arguments = operation._inbound_nodes[history.node_index].arguments
        return Step(operation, _kinds().get(type(operation)), arguments.args)


def has_own_mask(x: Any) -> bool:
    """Whether a tensor that takes attributes has a mask. `get_mask` costs as much as a small op."""
    return getattr(x, "_keras_mask", None) is not None
