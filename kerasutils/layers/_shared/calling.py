"""Calling a wrapped layer: with its phase and its mask, or as one of two branches."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._compat.upstream import ignoring_warnings
from kerasutils._control.cond import read_predicate, with_gradients
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.utils import is_symbolic_tensor, smart_cond


def call_in_phase(layer: keras.Layer, inputs: Any, training: bool | None) -> Any:
    # An explicit `training=None` would override a layer's own default, such as `RandomFlip`'s True.
    return layer(inputs) if training is None else layer(inputs, training=training)


def on_default_device(structure: Any) -> Any:
    """Move tensors, with their masks, to where Keras's ops would. Python's operators do not."""

    def move(x: Any) -> Any:
        moved = backend.runtime.to_default_device(x)
        if moved is not x:
            set_mask(moved, on_default_device(get_mask(x)))
        return moved

    return keras.tree.map_structure(move, structure)


def with_masks(inputs: Any, mask: Any) -> Any:
    """Attach a `mask=` argument to the inputs, where every wrapped layer looks for it."""
    masks = keras.tree.flatten(mask)
    if all(m is None for m in masks):
        return inputs
    leaves = keras.tree.flatten(inputs)
    if len(masks) != len(leaves):
        raise ValueError(
            f"`mask` must have one entry for each input: there are {len(leaves)} inputs and "
            f"{len(masks)} masks. Write None for an input that has none."
        )
    for position, (x, m) in enumerate(zip(leaves, masks, strict=True)):
        if m is not None and get_mask(x) is not m:
            leaves[position] = ops.copy(x)  # The caller's tensor must not gain a mask.
            set_mask(leaves[position], m)
    return keras.tree.pack_sequence_as(inputs, leaves)


def takes_mask(layer: keras.Layer) -> bool:
    # A model's `call` always has a `mask` argument, so ask the layers inside it.
    if isinstance(layer, keras.Sequential | keras.Function):
        inner = (x for x in layer.layers if not isinstance(x, keras.layers.InputLayer))
        return all(map(takes_mask, inner))
    return layer.supports_masking or _has_mask_argument(layer)


def _has_mask_argument(layer: keras.Layer) -> bool:
    return "mask" in inspect.signature(layer.call).parameters


def call_with_mask(layer: keras.Layer, x: Tensor, mask: Tensor | None, training: Any) -> Any:
    """Attach `mask` to `x` itself and call `layer`. The caller must mask the output."""
    if mask is None:
        return call_in_phase(layer, x, training)
    set_mask(x, mask)
    if layer.supports_masking or not _has_mask_argument(layer):
        return call_in_phase(layer, x, training)
    # Keras warns of a layer that uses a mask but does not pass it on, which is no loss here.
    with ignoring_warnings(f"Layer '{re.escape(layer.name)}' .* with a mask attached"):
        return call_in_phase(layer, x, training)


def passes_mask_on(layer: keras.Layer | None, inputs: Any, mask: Any) -> bool:
    """Whether `layer`, or None for the identity, gives its outputs the very mask of its inputs."""
    if layer is None:
        return True
    if all(m is None for m in keras.tree.flatten(mask)):
        return False
    return layer.supports_masking and layer.compute_mask(inputs, mask) is mask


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
