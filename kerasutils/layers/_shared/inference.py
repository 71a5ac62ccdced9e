"""The symbolic outputs of wrapped layers."""

from collections.abc import Sequence
from typing import Any

import keras

from kerasutils._compat.keras_internals import (
    call_context_restored,
    get_mask,
    no_nodes_left,
    set_mask,
)
from kerasutils._control.cond import check_same_outputs
from kerasutils.backends import owner_of
from kerasutils.utils import get_tensor_spec


def infer(layer: keras.Layer | None, inputs: Any) -> Any:
    """Build `layer`, or None for the identity, on `KerasTensor`s, and give its outputs."""
    if layer is None:
        return inputs
    # The layer must not inherit a tensor `training`, which stock layers cannot branch on.
    with no_nodes_left(layer), call_context_restored(training=None):
        return layer(inputs)


def infer_all(layers: Sequence[keras.Layer | None], name: str, inputs: Any) -> Any:
    """Build layers that must agree in their outputs, and give those."""
    outputs = infer(layers[0], inputs)
    for i, layer in enumerate(layers[1:], start=1):
        outputs = common_spec({f"`{name}[0]`": outputs, f"`{name}[{i}]`": infer(layer, inputs)})
    return outputs


def common_spec(results: dict[str, Any]) -> Any:
    """Give the `KerasTensor`s that fit two branches' results, keyed by name, or raise."""
    check_same_outputs(results, _are_compatible)

    def merge(a: keras.KerasTensor, b: keras.KerasTensor) -> keras.KerasTensor | None:
        if a is None:
            return None
        shape = [x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)]
        return keras.KerasTensor(shape, a.dtype, sparse=a.sparse)

    return keras.tree.map_structure(merge, *results.values())


def _are_compatible(a: keras.KerasTensor, b: keras.KerasTensor) -> bool:
    a, b = get_tensor_spec([a, b])
    if a.dtype != b.dtype or len(a.shape) != len(b.shape):
        return False
    return all(x is None or y is None or x == y for x, y in zip(a.shape, b.shape, strict=True))


def fresh_specs(tensors: Any, keep_masks: bool = False) -> Any:
    """Copy `KerasTensor`s without their history, which belongs to another graph."""

    def copy(x: Any) -> Any:
        description = owner_of(x).describe(x)
        if description is None:
            return x
        spec = keras.KerasTensor(*description)
        if keep_masks:
            set_mask(spec, fresh_specs(get_mask(x)))
        return spec

    return keras.tree.map_structure(copy, tensors)
