"""Indexed updates on TensorFlow."""

import tensorflow as tf

from kerasutils.backends import backend
from kerasutils.backends.portable import indexing
from kerasutils.backends.target import current_target
from kerasutils.backends.types import Size, Tensor

_SCATTERS = {
    "set": tf.tensor_scatter_nd_update,
    "clear": tf.tensor_scatter_nd_update,
    "add": tf.tensor_scatter_nd_add,
    "min": tf.tensor_scatter_nd_min,
    "max": tf.tensor_scatter_nd_max,
}


class Indexing(indexing.Indexing):
    minimum, maximum = staticmethod(tf.minimum), staticmethod(tf.maximum)

    def broadcast(self, x: Tensor, sizes: list[Size]) -> Tensor:
        shape = [size if type(size) is int else None for size in sizes]
        if None not in shape and x.shape == shape:
            return x
        x = tf.broadcast_to(x, sizes or tf.constant([], tf.int32))
        x.set_shape(shape)
        return x

    def gather(self, x: Tensor, positions: list[Tensor]) -> Tensor:
        return tf.gather_nd(x, tf.stack(positions, -1))

    def scatter(self, x: Tensor, positions: list[Tensor], values: Tensor, mode: str) -> Tensor:
        rows = tf.stack(positions, -1)
        if rows.shape.rank == 1:
            rows, values = rows[None], values[None]
        if mode == "multiply":
            return x * _products(x, rows, values)
        result = _SCATTERS[mode](x, rows, values)
        result.set_shape(x.shape)
        return result


def _products(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Give the product of the values at each position. TensorFlow has no scatter that does."""
    sizes, flat, count = backend.sizes.of(x), 0, 1
    for size, position in zip(sizes, tf.unstack(rows, axis=-1), strict=False):
        flat, count = flat * size + position, count * size
    if not current_target().is_onnx:
        return tf.reshape(tf.math.unsorted_segment_prod(values, flat, count), sizes)
    # tf2onnx has no segments of a run-time length, so each position looks at every value.
    flat, rest = tf.reshape(flat, [-1]), sizes[rows.shape[-1] :]
    is_own = tf.equal(tf.range(count)[:, None], flat)[(..., *[None] * len(rest))]
    factors = tf.where(is_own, tf.reshape(values, [tf.size(flat), *rest]), tf.ones((), x.dtype))
    return tf.reshape(tf.reduce_prod(factors, 1), sizes)
