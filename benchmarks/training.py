"""What really skipping a block saves in a training step."""

import keras
import numpy as np
from keras import ops

from benchmarks.timing import BACKEND, Row, once
from kerasutils import layers

WIDTH, BLOCKS, RATE = 512, 8, 0.5


class MaskedDepth(keras.Layer):
    """Stochastic depth as it is usually written: run the block, and multiply by 0 or 1."""

    def __init__(self, block, rate, seed):
        super().__init__()
        self.block, self.rate, self.seeds = block, rate, keras.random.SeedGenerator(seed)

    def build(self, shape):
        self.block.build(shape)

    def call(self, x):
        keep = ops.cast(keras.random.uniform((), seed=self.seeds) >= self.rate, x.dtype)
        return x + self.block(x) * (keep / (1 - self.rate))


class StockCondDepth(MaskedDepth):
    """The same skip with `keras.ops.cond`, which can run a block that has no state."""

    def call(self, x):
        keep = keras.random.uniform((), seed=self.seeds) >= self.rate
        return ops.cond(keep, lambda: x + self.block(x) / (1 - self.rate), lambda: x)


def make_model(depth):
    x = inputs = keras.Input((WIDTH,))
    for seed in range(BLOCKS):
        dense = [keras.layers.Dense(WIDTH, "relu"), keras.layers.Dense(WIDTH)]
        x = depth(keras.Sequential(dense), RATE, seed)(x)
    model = keras.Model(inputs, x)
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    return model


def measure():
    for batch, steps, target in ((2048, 40, 0.65), (512, 100, None)):
        x = np.random.default_rng(0).normal(size=(batch, WIDTH)).astype("float32")
        models = [make_model(layers.StochasticDepth), make_model(MaskedDepth)]
        models += [make_model(StockCondDepth)] if BACKEND == "jax" else []
        # The mean, not the median: each step runs a different number of blocks.
        times = [
            [once(lambda m=m, x=x: m.train_on_batch(x, x)) for m in models]
            for _ in range(steps + 2)
        ]
        work = f"training step, {BLOCKS} StochasticDepth, batch {batch}"
        ours, masked, *stock = np.mean(times[2:], axis=0)
        yield Row(work, "multiplying by a mask", ours, masked, target)
        if stock:
            yield Row(work, "a plain lax.cond", ours, *stock, 1.03)
