"""Giving a gradient to weights that were not used. Optimizers treat None and zero differently."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from kerasutils._compat.frames import layer_methods
from kerasutils._core.masks import keep_mask
from kerasutils._trace.writes import exact_value
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor


def _zero_with_own_value_as_gradient(value: Tensor) -> tuple[Tensor, Callable]:
    return ops.zeros(1, "float32"), lambda *args, upstream=None: value


def with_gradients(outputs: Any, unused: Sequence[Any], needs_zeros: bool) -> Any:
    """Tie weights or tensors to `outputs`, with gradients that leave them as they are."""
    # A float8 layer's scales are replaced by their gradients, so zero would wipe them.
    nothing = [
        ops.custom_gradient(_zero_with_own_value_as_gradient)(exact_value(x))
        for x in unused
        if getattr(x, "overwrite_with_gradient", False)
    ]
    if needs_zeros:  # The sum of no elements is zero even when the weights hold NaN.
        values = (exact_value(x) if isinstance(x, keras.Variable) else x for x in unused)
        nothing += [ops.cast(ops.reshape(x, (-1,))[:0], "float32") for x in values]
    if not nothing:
        return outputs
    zero = ops.sum(ops.concatenate(nothing))

    def tie(x: Tensor) -> Tensor:
        description = owner_of(x).describe(x)
        if description is None or description.sparse or "float" not in description.dtype:
            return x
        return keep_mask(x + ops.cast(zero, description.dtype), x)

    return keras.tree.map_structure(tie, outputs)


def with_every_gradient(outputs: Any) -> Any:
    """Tie the running layer's weights to `outputs`, where other processes wait for each gradient.

    Which of them the code that did not run would have read is not known.
    """
    if backend.control.waits_for_every_gradient():
        for layer, _ in layer_methods():
            return with_gradients(outputs, layer.trainable_weights, needs_zeros=True)
    return outputs
