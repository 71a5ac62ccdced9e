"""Reading and changing the sizes of TensorFlow's tensors."""

from typing import Any

import numpy as np
import tensorflow as tf

from kerasutils.backends import backend
from kerasutils.backends.portable import sizes
from kerasutils.backends.target import current_target
from kerasutils.backends.tensorflow.internals import EagerTensor, xla_context
from kerasutils.backends.tensorflow.xla_cond import follows_from_sizes
from kerasutils.backends.types import Size, Tensor


class Sizes(sizes.Sizes):
    def of(self, x: Tensor) -> list[Size]:
        sizes = x.shape.as_list()
        if type(x) is EagerTensor or None not in sizes:
            return sizes
        known_later = tf.shape(x)
        return [known_later[axis] if n is None else n for axis, n in enumerate(sizes)]

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        return tf.ensure_shape(x, [None] * rank) if x.shape.rank is None else x

    def smaller(self, size: Size, other: Size) -> Size:
        return tf.minimum(size, other)

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return tf.reshape(x, sizes)

    def split_axis(self, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
        if len(sizes) != 1:
            return super().split_axis(x, axis, sizes)
        # The graph optimizer drops a reshape that keeps the rank, and its check with it.
        return tf.squeeze(super().split_axis(x, axis, [*sizes, 1]), axis + 1)

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        widths = [[0, 0] for _ in x.shape]
        widths[axis][1] = size - self.of(x)[axis]
        # `tf.cast` would take a Python float through float32.
        value = value if tf.is_tensor(value) else np.array(value).astype(x.dtype.as_numpy_dtype)
        return tf.pad(x, widths, constant_values=tf.cast(value, x.dtype))

    def crop_axis(self, x: Tensor, axis: int, size: Size, start: Size = 0) -> Tensor:
        if current_target().is_onnx and not all(map(self.is_fixed, (start, size, x.shape[axis]))):
            # ONNX's slice stops quietly at the end of an axis. The sum keeps the check in use.
            failed = backend.checks.raise_if(start + size > self.of(x)[axis], sizes.TOO_SHORT)
            return tf.gather(x, tf.range(size) + (start + tf.cast(failed, tf.int32)), axis=axis)
        if xla_context() and tf.is_symbolic_tensor(size) and follows_from_sizes(size):
            # XLA can abort on the gradient of a `tf.slice` that turns out to be empty.
            return self.split_axis(super().crop_axis(x, axis, size, start), axis, [size])
        kept = [-1 if old is None else old for old in x.shape]
        kept[axis] = size
        cropped = tf.slice(x, [start if i == axis else 0 for i in range(len(kept))], kept)
        cropped.set_shape([n if self.is_fixed(n) and n >= 0 else None for n in kept])
        return cropped

    def zeros(self, sizes: list[Size], like: Tensor) -> Tensor:
        zeros = tf.zeros(sizes, like.dtype)
        zeros.set_shape([size if self.is_fixed(size) else None for size in sizes])
        return zeros

    def range(self, size: Size) -> Tensor:
        return tf.range(size, dtype=tf.int32)

    def transpose(self, x: Tensor, order: list[int]) -> Tensor:
        return tf.transpose(x, order)

    def is_size(self, x: Any) -> bool:
        return tf.is_symbolic_tensor(x) and follows_from_sizes(x, without_op="StopGradient")

    def as_data(self, x: Any) -> Any:
        is_integer = tf.is_symbolic_tensor(x) and x.dtype.is_integer
        # An integer has no gradient to stop, so this op is only a mark.
        return tf.stop_gradient(x) if is_integer and tf.get_static_value(x) is None else x
