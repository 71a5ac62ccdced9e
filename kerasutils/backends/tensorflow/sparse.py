"""Sparse tensors on TensorFlow, whose own products are slower than the portable ones."""

from typing import Any

import tensorflow as tf

from kerasutils.backends.pattern import Pattern
from kerasutils.backends.sparse import SparseKernels
from kerasutils.backends.types import Size, Tensor


class TensorFlowKernels(SparseKernels):
    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return tf.gather(x, positions)  # `ops.take` would let a negative index wrap around.

    def segment_sum(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        return tf.math.unsorted_segment_sum(x, segments, count)

    def segment_max(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        return tf.math.unsorted_segment_max(x, segments, count)

    def to_native(self, pattern: Pattern, values: Tensor, is_canonical: bool) -> Any:
        shape = [tf.cast(size, tf.int64) if tf.is_tensor(size) else size for size in pattern.shape]
        return tf.SparseTensor(tf.cast(pattern.indices, tf.int64), values, shape)

    def from_native(self, x: Any) -> tuple[Tensor, Tensor, tuple[Size, ...]]:
        sizes = enumerate(x.shape)
        shape = tuple(tf.cast(x.dense_shape[i], tf.int32) if n is None else n for i, n in sizes)
        return x.indices, x.values, shape


PART = TensorFlowKernels()
