from typing import Any

import keras
from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.types import Tensor


@keras.saving.register_keras_serializable(package="kerasutils")
class VariableReader(keras.Layer):
    """Brings a variable into a functional model, which compiles and saves only what layers own.

    Its input does nothing but connect it to the model.
    """

    def __init__(self, variable: keras.Variable, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.variable = variable
        self.supports_masking = True
        # With this off, `jit_compile="auto"` runs the model as a plain graph.
        self.supports_jit = backend.runtime.xla_can_read(variable)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.copy(self.variable.value)

    def compute_mask(self, inputs: Tensor, previous_mask: Any) -> None:
        return None

    def compute_output_spec(self, inputs: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor(tuple(self.variable.shape), self.variable.dtype)

    def get_config(self) -> dict[str, Any]:
        spec = {"shape": list(self.variable.shape), "dtype": self.variable.dtype}
        return {**super().get_config(), "variable": spec}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "VariableReader":
        variable = keras.Variable("zeros", trainable=False, **config["variable"])
        return cls(**{**config, "variable": variable})
