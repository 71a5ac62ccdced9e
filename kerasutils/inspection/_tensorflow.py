"""Real values and their gradients, on TensorFlow."""

import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor
from kerasutils.inspection import portable


@functools.lru_cache(256)
def _compiled_methods(kind: type) -> dict[str, Callable]:
    members = {name: member for base in kind.__mro__[::-1] for name, member in vars(base).items()}
    return {
        name: member.python_function
        for name, member in members.items()
        if isinstance(member, tf.types.experimental.PolymorphicFunction)
    }


class Inspection(portable.Inspection):
    def python_methods(self, layer: keras.Layer) -> dict[str, Callable]:
        # `tf.config.run_functions_eagerly` would reach every thread.
        kind: type = type(layer)
        return {name: f.__get__(layer) for name, f in _compiled_methods(kind).items()}

    def stored_values(self, x: Tensor) -> np.ndarray | None:
        if isinstance(x, tf.RaggedTensor):
            x = x.flat_values
        elif isinstance(x, tf.SparseTensor | tf.IndexedSlices):
            x = x.values
        if tf.is_symbolic_tensor(x):
            return None
        if isinstance(x, tf.Tensor) and x.dtype in (tf.float32, tf.float64):
            return np.asarray(memoryview(x))  # `x.numpy()` would copy it.
        return owner_of(x).to_numpy(x)

    def gradients(
        self, loss: Callable[[list[Tensor]], Tensor], weights: list[keras.Variable], inputs: list
    ) -> list[Tensor | None]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = loss(inputs)
        sources = [weight.value for weight in weights] + inputs
        return [g if g is None else tf.convert_to_tensor(g) for g in tape.gradient(value, sources)]

    def tapped(self, x: Tensor, note: Callable[[Tensor], None], is_output: bool) -> Tensor:
        def backward(gradient: Tensor) -> Tensor:
            note(gradient)
            return gradient

        return tf.custom_gradient(lambda x: (x, backward))(x) if isinstance(x, tf.Tensor) else x
