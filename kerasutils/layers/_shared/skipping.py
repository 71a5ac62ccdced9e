"""Running one of two layers, so that training sees the same on every backend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from kerasutils._control.selectors import read_predicate
from kerasutils._control.unused import with_gradients
from kerasutils.backends import backend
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
        lambda: with_gradients(true.run(), _skipped_weights(false, true), needs_zeros),
        lambda: with_gradients(false.run(), _skipped_weights(true, false), needs_zeros),
    )


def _skipped_weights(skipped: LayerBranch, taken: LayerBranch) -> list[keras.Variable]:
    unused, used = (getattr(branch.layer, "trainable_weights", []) for branch in (skipped, taken))
    shared = set(map(id, used))
    return [w for w in unused if id(w) not in shared and keras.backend.is_float_dtype(w.dtype)]
