"""Keeping Keras's recurrent layers off cuDNN where that would fail."""

import contextlib
from collections.abc import Iterator

import keras

from kerasutils._compat.keras_internals import flatten_layers


@contextlib.contextmanager
def without_cudnn(layer: keras.Layer) -> Iterator[None]:
    """Have the recurrent layers inside `layer` use their plain kernels, which compute the same."""
    users = [(x, x.use_cudnn) for x in flatten_layers(layer) if getattr(x, "use_cudnn", False)]
    try:
        for user, _ in users:
            user.use_cudnn = False
        yield
    finally:
        for user, setting in users:
            user.use_cudnn = setting
