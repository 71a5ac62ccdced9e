"""Moving rows on TensorFlow, whose graphs take sizes that depend on data unless XLA runs them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kerasutils._routing import portable
from kerasutils.backends import backend
from kerasutils.backends.tensorflow.control import with_dense_gradient
from kerasutils.backends.tensorflow.internals import (
    is_being_vectorized,
    is_tape_recording,
    xla_context,
)
from kerasutils.backends.types import Tensor


class Routing(portable.Routing):
    def needs_whole_batches(self) -> bool:
        return is_being_vectorized() and not xla_context()  # Under XLA, the loops refuse it.

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        if backend.runtime.is_for_converter() or xla_context():  # XLA fuses those ops into one.
            return super().pick(x, columns)
        return tf.gather(x, columns, batch_dims=1)

    def counts(self, index: Tensor, bound: int) -> Tensor:
        if backend.runtime.is_for_converter():
            return super().counts(index, bound)
        return tf.math.unsorted_segment_sum(tf.ones_like(index), index, bound + 1)[:bound]

    def sorting(self, index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
        # `tf.argsort` first looks for the smallest element, which an empty vector lacks.
        order = tf.math.top_k(-index, tf.size(index)).indices
        if backend.runtime.is_for_converter():
            return order, tf.math.top_k(-order, tf.size(index)).indices
        # XLA tries to work out `invert_permutation` while compiling, and fails on some programs.
        return order, tf.scatter_nd(order[:, None], tf.range(tf.size(order)), tf.shape(order))

    def partition(self, x: Tensor, order: Any, counts: Any) -> Sequence[Tensor]:
        return tf.split(_gathered(x, order), counts)

    def stitch(self, parts: list[Tensor], positions: Any) -> Tensor:
        return _gathered(backend.ops.concatenate(parts), positions)


def _gathered(x: Tensor, positions: Any) -> Tensor:
    return tf.gather(with_dense_gradient(x) if is_tape_recording() else x, positions)
