"""Running one of two layers, so that training sees the same on every backend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasutils._control.scope import exact_value
from kerasutils._control.selectors import read_predicate
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor
from kerasutils.layers._shared.masks import keep_mask
from kerasutils.utils import is_symbolic_tensor, smart_cond


class LayerBranch(NamedTuple):
    """A branch that knows which layer's weights it uses."""

    layer: keras.Layer | None
    run: Callable[[], Any]


def either(pred: Any, true: LayerBranch, false: LayerBranch) -> Any:
    """Like `smart_cond`, but the weights of the branch that is skipped get a zero gradient."""
    pred = read_predicate(pred, "pred")
    # Optimizers treat no gradient and a zero one differently: Adam goes on moving the weight.
    is_traced = is_symbolic_tensor(pred) and backend.control.is_traced(pred)
    needs_zeros = not is_traced and backend.control.omits_unused_gradients()
    return smart_cond(
        pred,
        lambda: _with_gradients(true.run(), _skipped_weights(false, true), needs_zeros),
        lambda: _with_gradients(false.run(), _skipped_weights(true, false), needs_zeros),
    )


def _skipped_weights(skipped: LayerBranch, taken: LayerBranch) -> list[keras.Variable]:
    unused, used = (getattr(branch.layer, "trainable_weights", []) for branch in (skipped, taken))
    shared = set(map(id, used))
    return [w for w in unused if id(w) not in shared and keras.backend.is_float_dtype(w.dtype)]


def _zero_with_own_value_as_gradient(value: Tensor) -> tuple[Tensor, Callable]:
    return ops.zeros(1, "float32"), lambda *args, upstream=None: value


def _with_gradients(outputs: Any, weights: list[keras.Variable], needs_zeros: bool) -> Any:
    """Tie weights that were not used to `outputs`, with gradients that leave them as they are."""
    # A float8 layer's scales are replaced by their gradients, so zero would wipe them.
    nothing = [
        ops.custom_gradient(_zero_with_own_value_as_gradient)(exact_value(w))
        for w in weights
        if w.overwrite_with_gradient
    ]
    if needs_zeros:  # The sum of no elements is zero even when the weights hold NaN.
        nothing += [ops.cast(ops.reshape(exact_value(w), (-1,))[:0], "float32") for w in weights]
    if not nothing:
        return outputs
    zero = ops.sum(ops.concatenate(nothing))

    def tie(x: Tensor) -> Tensor:
        description = owner_of(x).describe(x)
        if description is None or description.sparse or "float" not in description.dtype:
            return x
        return keep_mask(x + ops.cast(zero, description.dtype), x)

    return keras.tree.map_structure(tie, outputs)
