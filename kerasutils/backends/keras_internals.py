"""Every use of Keras's private API. tests/backends/test_private_apis.py fails if one moves."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

# The active scopes have no public accessor.
from keras.src.backend.common.global_state import set_global_attribute

# Nor has the mask of a tensor: JAX arrays take no attributes, so Keras keeps a side table.
from keras.src.backend.common.masking import get_keras_mask as get_mask
from keras.src.backend.common.masking import set_keras_mask as set_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope as current_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope as in_shape_inference

__all__ = [
    "current_scope",
    "get_mask",
    "in_shape_inference",
    "no_scope",
    "set_mask",
    "stored_value",
]


@contextlib.contextmanager
def no_scope() -> Iterator[None]:
    """Step out of every `StatelessScope`, so that reads and writes reach the real variables."""
    scope = current_scope()
    set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        set_global_attribute("stateless_scope", scope)


def stored_value(variable: keras.Variable) -> Any:
    """Return what `variable` holds, or None if it is not initialised yet.

    The public `value` is autocast, which would round a float32 weight under mixed precision.
    """
    return variable._value
