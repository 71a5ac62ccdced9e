"""TensorFlow."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasutils.backends import saved_model
from kerasutils.backends.portable import Backend, Function, unknown_variable
from kerasutils.backends.tensorflow import cond, internals, replicas, specs
from kerasutils.backends.types import (
    Conditional,
    Description,
    ExportJob,
    Outcome,
    Size,
    Tensor,
    Unknown,
)

_EagerTensor = internals.EagerTensor


class TensorFlowBackend(Backend):
    def is_tensor(self, x: Any) -> bool:
        return tf.is_tensor(x) or isinstance(x, tf.experimental.ExtensionType)

    def is_symbolic(self, x: Any) -> bool:
        if not self.is_tensor(x):
            return False
        return any(map(tf.is_symbolic_tensor, tf.nest.flatten(x, expand_composites=True)))

    def describe(self, x: Any) -> Description | None:
        return specs.describe(x)

    def value_of(self, x: Tensor) -> np.ndarray | Unknown:
        if isinstance(x, tf.Variable):
            return unknown_variable(x.name.removesuffix(":0"))
        if tf.is_symbolic_tensor(x):
            from kerasutils.backends.tensorflow.folding import fold  # Keeps the import light.

            return fold(x)
        if isinstance(x, _EagerTensor):
            return np.asarray(x.numpy())
        return Unknown(f"it is a `{type(x).__name__}`, which no single array holds")

    def device_of(self, x: Tensor) -> str:
        if not hasattr(x, "device"):
            x = tf.nest.flatten(x, expand_composites=True)[0]
        device = tf.DeviceSpec.from_string(x.device)
        return f"{(device.device_type or 'cpu').lower()}:{device.device_index or 0}"

    tensor_spec = staticmethod(specs.tensor_spec)

    def make_spec(self, description: Description, name: str | None) -> Any:
        return specs.make_spec(description, name)

    def is_gpu_available(self) -> bool:
        return bool(tf.config.get_visible_devices("GPU"))

    def sizes(self, x: Tensor) -> list[Size]:
        return x.shape.as_list() if type(x) is _EagerTensor else super().sizes(x)

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        return tf.ensure_shape(x, [None] * rank) if x.shape.rank is None else x

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return tf.reshape(x, sizes)

    def split_axis(self, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
        if len(sizes) > 1:
            return super().split_axis(x, axis, sizes)
        # The graph optimizer drops a reshape that keeps the rank, and its check with it.
        return tf.squeeze(super().split_axis(x, axis, [*sizes, 1]), axis + 1)

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        widths = [[0, 0] for _ in x.shape]
        widths[axis][1] = size - self.sizes(x)[axis]
        return tf.pad(x, widths, constant_values=tf.cast(value, x.dtype))

    def crop_axis(self, x: Tensor, axis: int, size: Size) -> Tensor:
        sizes = [-1 if old is None else old for old in x.shape]
        sizes[axis] = size
        cropped = tf.slice(x, [0] * len(sizes), sizes)
        cropped.set_shape([s if self.is_fixed(s) and s >= 0 else None for s in sizes])
        return cropped

    def locate_extreme(
        self, x: Tensor, axis: int, keepdims: bool, largest: bool
    ) -> tuple[Tensor, Tensor]:
        if type(x) is not _EagerTensor or not x.dtype.is_floating:
            # Keras reads `ndim`, which a `tf.Variable` lacks.
            return super().locate_extreme(tf.convert_to_tensor(x), axis, keepdims, largest)
        # The portable steps, with less Python around each.
        extreme = (tf.reduce_max if largest else tf.reduce_min)(x, axis, keepdims=True)
        rank = tf.where(tf.math.is_nan(x), 2, tf.cast(tf.equal(x, extreme), tf.int32))
        positions, last = tf.argmax(rank, axis), x.ndim - 1
        if axis != last:
            x = tf.transpose(x, [*range(axis), *range(axis + 1, x.ndim), axis])
        values = tf.raw_ops.GatherV2(params=x, indices=positions, axis=last, batch_dims=last)
        if keepdims:
            return tf.expand_dims(values, axis), tf.expand_dims(positions, axis)
        return values, positions

    def exporters(self) -> dict[str, list[Callable[[ExportJob], None]]]:
        from kerasutils.backends.tensorflow import export

        return {"tf_saved_model": [export.write_saved_model], "onnx": [export.write_onnx]}

    def load_export(self, path: Path) -> Callable[[Any], Any]:
        return saved_model.load(path)

    def eager_truth(self, pred: Any) -> bool | None:
        if type(pred) is _EagerTensor:
            value = pred.numpy()
            if type(value) is np.bool_:
                return bool(value)
        return None

    def to_scalar(self, x: Tensor) -> Tensor:
        # Reshaping turns a predicate of the wrong size into an error; `tf.cond` would abort.
        x = tf.convert_to_tensor(x)
        return x if x.shape.rank == 0 else tf.reshape(x, [])

    def is_traced(self, pred: Tensor) -> bool:
        return tf.is_symbolic_tensor(pred)

    def cond(self, conditional: Conditional) -> Outcome:
        return cond.cond(conditional)

    def branch_output(self, leaf: Any) -> Any:
        # `tf.cond` converts all but Keras's variables itself, and takes more than tensors.
        return tf.convert_to_tensor(leaf) if isinstance(leaf, keras.Variable) else leaf

    def writes_inside_branch(self, variable: keras.Variable) -> bool:
        # Replicas can agree on a write only once their branches have met again.
        return not replicas.in_replica()

    def agree_across_replicas(self, variable: keras.Variable, old: Tensor, new: Tensor) -> Tensor:
        return replicas.agree(variable, old, new)

    def outside_trace(self) -> contextlib.AbstractContextManager:
        return tf.init_scope()

    def omits_unused_gradients(self) -> bool:
        return True

    def plain_python(self, function: Function) -> Function:
        return internals.skip_autograph(function)


BACKEND = TensorFlowBackend()
