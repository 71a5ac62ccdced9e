"""Keeping the replicas of a `tf.distribute` strategy alike when they take different branches."""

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
