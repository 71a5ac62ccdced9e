"""How long the default checks take on a small layer."""

import keras
import numpy as np
from keras import layers

from benchmarks.timing import Row, once
from kerasutils.testing import check_layer


class Block(keras.Layer):
    def build(self, shape):
        self.dense = layers.Dense(shape[-1], "gelu")
        self.dropout = layers.Dropout(0.1)
        self.norm = layers.LayerNormalization()
        self.dense.build(shape)
        self.norm.build(shape)

    def call(self, x, training=False):
        return self.norm(x + self.dropout(self.dense(x), training=training))


class Transformer(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, shape):
        self.attention = layers.MultiHeadAttention(2, shape[-1] // 2, dropout=0.1)
        self.widen, self.narrow = layers.Dense(2 * shape[-1], "gelu"), layers.Dense(shape[-1])
        self.norms = [layers.LayerNormalization(), layers.LayerNormalization()]
        self.dropout = layers.Dropout(0.1)
        self.attention.build(shape, shape)
        self.narrow.build((*shape[:-1], 2 * shape[-1]))
        for layer in (self.widen, *self.norms):
            layer.build(shape)

    def call(self, x, training=False):
        attended = self.attention(x, x, training=training)
        x = self.norms[0](x + self.dropout(attended, training=training))
        return self.norms[1](x + self.dropout(self.narrow(self.widen(x)), training=training))


def measure():
    x = np.random.default_rng(0).normal(size=(5, 16, 32))
    seconds = once(lambda: check_layer(lambda: layers.Dense(8, "relu"), x[:4]))
    yield Row("check_layer on a Dense layer", "10 s", seconds, 10, 1)
    # Each of another shape, so that JAX has compiled none of its ops yet.
    seconds = once(lambda: check_layer(Block, x[:3, :12, :24]))
    yield Row("check_layer on a residual block", "10 s", seconds, 10, 1)
    seconds = once(lambda: check_layer(Transformer, x[:, :10, :20]))
    yield Row("check_layer on a transformer block", "10 s", seconds, 10, 1)
