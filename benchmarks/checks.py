"""What a passing `error_if` adds to a compiled training step of a small transformer block."""

import keras
import numpy as np
from keras import layers, ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, race


class Block(keras.Layer):
    def __init__(self, error_if):
        super().__init__()
        self.error_if = error_if
        self.attention, self.norm = layers.MultiHeadAttention(4, 32), layers.LayerNormalization()
        self.wide, self.narrow = layers.Dense(512, "gelu"), layers.Dense(128)

    def call(self, x):
        x = self.norm(x + self.attention(x, x))
        x = self.error_if(x, ops.isnan(x), "The attention gave NaN.")
        return x + self.narrow(self.wide(x))


def training_step(error_if):
    model = keras.Sequential([keras.Input((64, 128)), Block(error_if)])
    model.compile("sgd", "mse", jit_compile=BACKEND != "torch")
    x = np.random.default_rng(0).normal(size=(16, 64, 128)).astype("float32")
    return lambda: model.train_on_batch(x, x)


def measure():
    checks = {"error_if": ku.error_if}
    if BACKEND == "jax":
        import equinox

        checks["equinox's error_if"] = equinox.error_if
    steps = map(training_step, [lambda x, pred, message: x, *checks.values()])
    plain, *times = race(*steps, rounds=60)
    for name, seconds in zip(checks, times, strict=True):
        yield Row(f"a training step with {name}", "no check", seconds, plain, 1.03)
