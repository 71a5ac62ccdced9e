"""TensorFlow's tensors, variables and specs, and its devices."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasutils._compat.frames import frames, module_of
from kerasutils.backends.portable import runtime
from kerasutils.backends.tensorflow.internals import EagerTensor, xla_context
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Description, Tensor, Unknown

_SPARSE = (tf.SparseTensor, tf.SparseTensorSpec)
_RAGGED = (tf.RaggedTensor, tf.RaggedTensorSpec)
_DESCRIBED = (tf.Tensor, tf.Variable, tf.TensorSpec, *_SPARSE, *_RAGGED)


class Values(runtime.Values):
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

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)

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

    def make_spec(self, description: Description, name: str | None) -> tf.TypeSpec:
        shape, dtype, sparse, ragged = description
        if sparse:
            return tf.SparseTensorSpec(shape, dtype)
        if ragged:
            inner = enumerate(shape or ())
            rank = max((axis for axis, size in inner if size is None), default=1)
            return tf.RaggedTensorSpec(shape, dtype, ragged_rank=max(rank, 1))
        return tf.TensorSpec(shape, dtype, name)

    def native_spec(self, x: Any, dynamic_batch: bool, name: str | None) -> tf.TypeSpec | None:
        """Keep what a `Description` cannot hold: ragged ranks, names and extension types."""
        if type(x) is EagerTensor or isinstance(x, tf.Tensor | tf.Variable):
            return tf.TensorSpec(_shape(x, dynamic_batch), x.dtype, name)
        if isinstance(x, tf.TypeSpec):
            spec = x
        elif isinstance(x, _COMPOSITE):
            spec = tf.type_spec_from_value(x)
        else:
            return None
        if isinstance(spec, tf.TensorSpec):
            name = spec.name if name is None else name
            return tf.TensorSpec(_shape(spec, dynamic_batch), spec.dtype, name)
        if isinstance(spec, tf.SparseTensorSpec):
            return tf.SparseTensorSpec(_shape(spec, dynamic_batch), spec.dtype)
        if isinstance(spec, tf.RaggedTensorSpec):
            layout = (spec.ragged_rank, spec.row_splits_dtype, spec.flat_values_spec)
            return tf.RaggedTensorSpec(_shape(spec, dynamic_batch), spec.dtype, *layout)
        return spec


_COMPOSITE = (tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices, tf.experimental.ExtensionType)


def _shape(x: Any, dynamic_batch: bool) -> Any:
    shape = x.shape
    if not (dynamic_batch and shape.rank):
        return shape
    sizes = shape.as_list()
    sizes[0] = None
    return sizes
