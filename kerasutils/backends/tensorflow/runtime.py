"""TensorFlow's devices, specs and tracing state."""

import contextlib
from typing import Any

import tensorflow as tf

from kerasutils.backends.portable import runtime
from kerasutils.backends.tensorflow import internals, type_specs
from kerasutils.backends.types import Description, Function


class Runtime(runtime.Runtime):
    def is_gpu_available(self) -> bool:
        return bool(tf.config.get_visible_devices("GPU"))

    native_spec = staticmethod(type_specs.native_spec)

    def make_spec(self, description: Description, name: str | None) -> Any:
        return type_specs.make_spec(description, name)

    def outside_trace(self) -> contextlib.AbstractContextManager:
        return tf.init_scope()

    def plain_python(self, function: Function) -> Function:
        return internals.skip_autograph(function)
