"""How long the default checks take on a small layer."""

import keras
import numpy as np

from benchmarks.timing import Row, once
from kerasutils.testing import check_layer


class Block(keras.Layer):
    def build(self, shape):
        self.dense = keras.layers.Dense(shape[-1], "gelu")
        self.dropout = keras.layers.Dropout(0.1)
        self.norm = keras.layers.LayerNormalization()
        self.dense.build(shape)
        self.norm.build(shape)

    def call(self, x, training=False):
        return self.norm(x + self.dropout(self.dense(x), training=training))


def measure():
    x = np.random.default_rng(0).normal(size=(4, 16, 32))
    seconds = once(lambda: check_layer(lambda: keras.layers.Dense(8, "relu"), x))
    yield Row("check_layer on a Dense layer", "10 s", seconds, 10, 1)
    # Of another shape, so that JAX has compiled none of its ops yet.
    seconds = once(lambda: check_layer(Block, x[:3, :12, :24]))
    yield Row("check_layer on a residual block", "10 s", seconds, 10, 1)
