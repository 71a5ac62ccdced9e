"""A custom layer in `tf.data`, beside the stock preprocessing layer that does the same work."""

import importlib.util

import keras
import numpy as np

import kerasutils as ku
from benchmarks.timing import Row, race


class Rescale(keras.Layer):
    def call(self, images):
        return images * (1 / 255) + 0.5


def measure():
    if not importlib.util.find_spec("tensorflow"):
        return
    import tensorflow as tf

    for side in (32, 224):
        batches = tf.data.Dataset.from_tensors(np.ones((32, side, side, 3), "float32")).repeat(20)
        functions = ku.for_tf_data(Rescale()), keras.layers.Rescaling(1 / 255, 0.5)
        epochs = [lambda d=d: sum(1 for _ in d) for d in map(batches.map, functions)]
        work = f"20 batches of 32 images, {side} x {side}"
        yield Row(work, "keras.layers.Rescaling", *race(*epochs, rounds=7))
