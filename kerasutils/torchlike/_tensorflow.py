"""What only `kerasutils.torchlike` needs from TensorFlow."""

import tensorflow as tf

from kerasutils.backends.tensorflow.internals import EagerTensor
from kerasutils.backends.types import Tensor
from kerasutils.torchlike import portable


class Torchlike(portable.Torchlike):
    def locate_extreme(
        self, x: Tensor, axis: int, keepdims: bool, largest: bool
    ) -> tuple[Tensor, Tensor]:
        if type(x) is not EagerTensor or not x.dtype.is_floating:
            # Converted, since Keras's ops read `ndim`, which a `tf.Variable` lacks.
            return super().locate_extreme(tf.convert_to_tensor(x), axis, keepdims, largest)
        # The portable steps on TensorFlow's own ops, which cost less Python in an eager call.
        extreme = (tf.reduce_max if largest else tf.reduce_min)(x, axis, keepdims=True)
        rank = tf.where(tf.math.is_nan(x), 2, tf.cast(tf.equal(x, extreme), tf.int32))
        positions, last = tf.argmax(rank, axis), x.ndim - 1
        if axis != last:
            x = tf.transpose(x, [*range(axis), *range(axis + 1, x.ndim), axis])
        values = tf.raw_ops.GatherV2(params=x, indices=positions, axis=last, batch_dims=last)
        if keepdims:
            return tf.expand_dims(values, axis), tf.expand_dims(positions, axis)
        return values, positions

    def take_along(self, x: Tensor, positions: Tensor, axis: int) -> Tensor:
        # Keras's op loses the static sizes, and wraps a negative position around.
        last = len(x.shape) - 1
        order = [{axis: last, last: axis}.get(i, i) for i in range(last + 1)]
        x, positions = tf.transpose(x, order), tf.transpose(positions, order)
        return tf.transpose(tf.gather(x, positions, axis=last, batch_dims=last), order)
