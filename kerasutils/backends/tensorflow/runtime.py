"""TensorFlow's devices, specs and tracing state."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from kerasutils._compat.frames import frames, module_of
from kerasutils.backends.portable import runtime
from kerasutils.backends.target import current_target
from kerasutils.backends.tensorflow import type_specs
from kerasutils.backends.tensorflow.internals import xla_context
from kerasutils.backends.types import Description, Tensor


class Runtime(runtime.Runtime):
    def is_gpu_available(self) -> bool:
        return bool(tf.config.get_visible_devices("GPU"))

    def xla_can_read(self, variable: keras.Variable) -> bool:
        # TensorFlow keeps int32 variables on the host, out of reach of a program on the GPU.
        return variable.dtype != "int32" or not self.is_gpu_available()

    def draw_uniform(self, generator: keras.random.SeedGenerator) -> Tensor:
        # XLA and the kernels draw the same bits from a seed, but make different floats of them.
        # These steps give the kernels' float in both. XLA takes only a 32-bit seed.
        seed = tf.cast(generator.next() % (2**31 - 2), tf.int32)
        bits = tf.random.stateless_uniform((), seed, None, None, tf.int32, alg="philox")
        return tf.cast(bits % 2**23, tf.float32) / 2**23

    native_spec = staticmethod(type_specs.native_spec)

    def make_spec(self, description: Description, name: str | None) -> Any:
        return type_specs.make_spec(description, name)

    def outside_trace(self) -> contextlib.AbstractContextManager:
        return tf.init_scope()

    def name_scope(self, name: str | None) -> contextlib.AbstractContextManager:
        return tf.name_scope(name) if name else contextlib.nullcontext()

    def has_run_time_sizes(self) -> bool:
        return xla_context() is None and current_target().has_run_time_sizes

    def is_for_converter(self) -> bool:
        if tf.executing_eagerly():
            return False
        is_for_keras = (module_of(frame).startswith("keras.src.export.") for frame in frames())
        return current_target().is_export or any(is_for_keras)
