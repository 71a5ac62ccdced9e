"""Looking at TensorFlow's tensors, variables and specs."""

from typing import Any

import numpy as np
import tensorflow as tf

from kerasutils.backends.portable import values
from kerasutils.backends.tensorflow.internals import EagerTensor
from kerasutils.backends.types import Description, Tensor, Unknown

_SPARSE = (tf.SparseTensor, tf.SparseTensorSpec)
_RAGGED = (tf.RaggedTensor, tf.RaggedTensorSpec)
_DESCRIBED = (tf.Tensor, tf.Variable, tf.TensorSpec, *_SPARSE, *_RAGGED)


class Values(values.Values):
    def is_tensor(self, x: Any) -> bool:
        return tf.is_tensor(x) or isinstance(x, tf.experimental.ExtensionType)

    def is_variable(self, x: Any) -> bool:
        return isinstance(x, tf.Variable)

    def is_symbolic(self, x: Any) -> bool:
        if not self.is_tensor(x):
            return False
        return any(map(tf.is_symbolic_tensor, tf.nest.flatten(x, expand_composites=True)))

    def describe(self, x: Any) -> Description | None:
        if not isinstance(x, _DESCRIBED):
            return None
        shape = None if x.shape.rank is None else tuple(x.shape.as_list())
        return Description(shape, x.dtype.name, isinstance(x, _SPARSE), isinstance(x, _RAGGED))

    def value_of(self, x: Tensor) -> np.ndarray | Unknown:
        if isinstance(x, tf.Variable):
            return Unknown.variable(x.name.removesuffix(":0"))
        if tf.is_symbolic_tensor(x):
            from kerasutils.backends.tensorflow.folding import fold  # Keeps the import light.

            return fold(x)
        if isinstance(x, EagerTensor):
            return np.asarray(x.numpy())
        return Unknown(f"it is a `{type(x).__name__}`, which no single array holds")

    def to_numpy(self, x: Tensor) -> np.ndarray:
        return np.asarray(x.numpy())  # Without this step, a bfloat16 scalar cannot be read.

    def device_of(self, x: Tensor) -> str:
        if not hasattr(x, "device"):
            x = tf.nest.flatten(x, expand_composites=True)[0]
        device = tf.DeviceSpec.from_string(x.device)
        return f"{(device.device_type or 'cpu').lower()}:{device.device_index or 0}"
