"""Keeping the replicas of a `tf.distribute` strategy alike when they take different branches."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf


def in_replica() -> bool:
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def agree(variable: keras.Variable, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """Give every replica the value of the first one that changed `variable`."""
    # A variable with an aggregation is already combined in the way its author chose.
    if variable.aggregation != "none" or not in_replica():
        return new
    changed = tf.cast(tf.reduce_any(tf.not_equal(old, new)), tf.float32)
    context = tf.distribute.get_replica_context()
    values, changes = context.all_gather([new[None], changed[None]], axis=0)
    return tf.gather(values, tf.argmax(changes))


@contextlib.contextmanager
def explaining_cross_replica_ops() -> Iterator[None]:
    """Reword the error that TensorFlow gives for such an op inside control flow."""
    try:
        yield
    except RuntimeError as error:
        if "`merge_call` called while defining a new graph" not in str(error):
            raise
        raise ValueError(
            "A run-time branch holds a cross-replica op, such as a synchronized "
            "BatchNormalization. A replica that took the other branch would never join it. Move "
            "the op out of the branch, or pass `synchronized=False`."
        ) from error
