"""What inspecting a run needs from Keras's private API.

tests/compat/test_inspection_internals.py tests each name.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from kerasutils._compat.upstream import private_names_of

with private_names_of("keras", ">=3.12,<3.17"):
    from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute
    from keras.src.layers.layer import CallContext
    from keras.src.trainers.data_adapters import data_adapter_utils


@contextlib.contextmanager
def as_inner_calls() -> Iterator[None]:
    """Have no call count as the outermost, which would clear the losses of the model's last one."""
    outer = get_global_attribute("current_call_ctx")
    set_global_attribute("current_call_ctx", CallContext(entry_layer=None))
    try:
        yield
    finally:
        set_global_attribute("current_call_ctx", outer)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Give the weights of `layer` without its sublayers', which every public list includes."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Give the layers that `layer` owns directly. Only models list theirs in public."""
    return list(layer._layers)


def keep_logits(new: Any, old: Any) -> Any:
    """Pass on the logits that a softmax leaves on its output, and that a cross-entropy prefers."""
    if hasattr(old, "_keras_logits"):
        new._keras_logits = old._keras_logits
    return new


def global_seed_variables() -> list[keras.Variable]:
    """Give the state of the generator that unseeded draws use, if one has been made."""
    generator = get_global_attribute("global_seed_generator")
    return [] if generator is None else [generator.state]


def unstacked_batches_type() -> type | None:
    """Give the list type that marks batches as not stacked for `steps_per_execution` on JAX.

    Before Keras 3.16 there is none, since no batches are stacked.
    """
    return getattr(data_adapter_utils, "PartialBatchList", None)
