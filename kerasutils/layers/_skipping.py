"""Running one of two layers, so that training sees the same on every backend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor
from kerasutils.layers._masks import keep_mask
from kerasutils.utils import is_symbolic_tensor, smart_cond
from kerasutils.utils._branch_scope import exact_value
from kerasutils.utils._selectors import read_predicate


class Arm(NamedTuple):
    """One side of a choice: what to run, and the layer whose weights that uses."""

    layer: keras.Layer | None
    run: Callable[[], Any]


def either(pred: Any, true: Arm, false: Arm) -> Any:
    """Like `smart_cond`, but the weights of the arm that is skipped get a zero gradient."""
    pred = read_predicate(pred, "pred")
    if is_symbolic_tensor(pred) and backend.is_traced(pred):
        return smart_cond(pred, true.run, false.run)  # The framework's own gives zeros.
    return smart_cond(
        pred,
        lambda: _with_zero_gradients(true.run(), false.layer),
        lambda: _with_zero_gradients(false.run(), true.layer),
    )


def _with_zero_gradients(outputs: Any, skipped: keras.Layer | None) -> Any:
    """Give the weights of a layer that did not run a zero gradient, where they would get none.

    Optimizers treat the two differently: Adam goes on moving a weight whose gradient is zero.
    """
    if skipped is None or not backend.omits_unused_gradients():
        return outputs
    weights = [w for w in skipped.trainable_weights if keras.backend.is_float_dtype(w.dtype)]
    if not weights:
        return outputs
    # The sum of no elements is zero even when the weights hold NaN.
    nothing = [ops.cast(ops.reshape(exact_value(w), (-1,))[:0], "float32") for w in weights]
    zero = ops.sum(ops.concatenate(nothing))

    def tie(x: Tensor) -> Tensor:
        description = owner_of(x).describe(x)
        if description is None or description.sparse or "float" not in description.dtype:
            return x
        return keep_mask(x + ops.cast(zero, description.dtype), x)

    return keras.tree.map_structure(tie, outputs)
