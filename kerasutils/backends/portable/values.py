"""Looking at a value. This part answers for NumPy's and Keras's own types."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils.backends.types import Description, StandIn, Tensor, Unknown

_KERAS_TENSOR = Unknown("it is a `KerasTensor`, which stands for data that has not arrived yet")


class Values:
    """Reached through `owner_of(x)`, so it does not depend on which backend is active."""

    def is_tensor(self, x: Any) -> bool:
        """Whether `x` is an array, tensor or variable, with or without a value."""
        return isinstance(
            x, np.ndarray | np.generic | keras.KerasTensor | keras.Variable
        ) or ops.is_tensor(x)

    def is_variable(self, x: Any) -> bool:
        return isinstance(x, keras.Variable)

    def is_symbolic(self, x: Any) -> bool:
        """Whether `x` is a tensor that has no value yet."""
        return isinstance(x, keras.KerasTensor)

    def is_symbolic_size(self, x: Any) -> bool:
        """Whether `x` is a stand-in for a size that is kept open, or an expression of one."""
        return type(x) is StandIn

    def describe(self, x: Any) -> Description | None:
        """Describe a tensor or a spec; give None for anything else."""
        if isinstance(x, keras.InputSpec):
            shape = x.shape
            if shape is None and x.ndim is not None:
                sizes = {axis % x.ndim: size for axis, size in x.axes.items()}
                shape = tuple(sizes.get(axis) for axis in range(x.ndim))
            dtype = x.dtype or keras.config.floatx()
        elif isinstance(x, np.ndarray | np.generic):
            shape, dtype = x.shape, "string" if x.dtype.kind in "OSU" else x.dtype.name
        elif self.is_tensor(x):
            shape, dtype = tuple(x.shape), keras.backend.standardize_dtype(x.dtype)
        else:
            return None
        return Description(shape, dtype, getattr(x, "sparse", False), getattr(x, "ragged", False))

    def value_of(self, x: Tensor) -> np.ndarray | Unknown:
        """Give the value of `x` if it is known now. The array may share memory with `x`."""
        if isinstance(x, keras.KerasTensor):
            return _KERAS_TENSOR
        if isinstance(x, keras.Variable):
            return Unknown.variable(x.name)
        return self.to_numpy(x)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        """Read a dense tensor or variable that has a value."""
        return np.asarray(x)

    def device_of(self, x: Tensor) -> str:
        """Name the device that holds `x`, as `keras.device` would."""
        return "cpu:0"
