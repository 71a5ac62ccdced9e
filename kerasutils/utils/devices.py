"""Where tensors live, in the names that `keras.device` takes."""

from typing import Any

import keras

from kerasutils._core.arguments import summarize
from kerasutils.backends import backend, owner_of

__all__ = ["default_device", "device_of", "is_gpu_available"]


def is_gpu_available() -> bool:
    """Return whether the active backend can use a GPU.

    >>> ku.is_gpu_available() in (True, False)
    True
    """
    return backend.runtime.is_gpu_available()


def default_device() -> str:
    """Return the device that new tensors are put on, such as "gpu:0" or "cpu:0".

    >>> with keras.device(ku.default_device()):
    ...     x = keras.ops.ones((2,))
    >>> ku.device_of(x) == ku.default_device()
    True
    """
    with backend.runtime.outside_trace():
        return backend.values.device_of(keras.ops.zeros(()))


def device_of(x: Any) -> str | None:
    """Return the device that holds `x`, such as "gpu:0" or "cpu:0".

    >>> ku.device_of(np.ones(2))
    'cpu:0'

    Args:
        x: An array, tensor or variable.

    Returns:
        The device's name; the first one's, if `x` is spread over several. None for a symbolic
        tensor, which is nowhere yet.
    """
    if isinstance(x, keras.Variable):
        x = x.value
    owner = owner_of(x)
    if not owner.is_tensor(x):
        raise TypeError(f"`x` must be an array, a tensor or a variable. Received: {summarize(x)}.")
    return None if owner.is_symbolic(x) else owner.device_of(x)
