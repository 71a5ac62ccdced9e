"""Moving rows on TensorFlow, whose graphs take sizes that depend on data unless XLA runs them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kerasutils.backends.frames import frames, module_of
from kerasutils.backends.portable import routing
from kerasutils.backends.target import current_target
from kerasutils.backends.tensorflow.internals import xla_context
from kerasutils.backends.types import Tensor


def is_for_a_converter() -> bool:
    """Whether `export_model` or Keras's `model.export` is tracing. Converters know few ops."""
    if tf.executing_eagerly():
        return False
    is_for_keras = (module_of(frame).startswith("keras.src.export.") for frame in frames())
    return current_target().is_export or any(is_for_keras)


class Routing(routing.Routing):
    def has_run_time_sizes(self) -> bool:
        return xla_context() is None and current_target().has_run_time_sizes

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        if is_for_a_converter() or xla_context():  # XLA fuses those ops into one pass.
            return super().pick(x, columns)
        return tf.gather(x, columns, batch_dims=1)

    def counts(self, index: Tensor, bound: int) -> Tensor:
        if is_for_a_converter():
            return super().counts(index, bound)
        return tf.math.unsorted_segment_sum(tf.ones_like(index), index, bound + 1)[:bound]

    def sorting(self, index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
        # `tf.argsort` first looks for the smallest element, which an empty vector lacks.
        order = tf.math.top_k(-index, tf.size(index)).indices
        if is_for_a_converter():
            return order, tf.math.top_k(-order, tf.size(index)).indices
        return order, tf.math.invert_permutation(order)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return tf.gather(x, positions)

    def pieces(self, x: Tensor, order: Tensor, counts: Any) -> Sequence[Tensor]:
        return tf.split(tf.gather(x, order), counts)
