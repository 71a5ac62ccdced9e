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


def make_model(depth, shape=(WIDTH,), jit_compile="auto"):
    x = inputs = keras.Input(shape)
    for seed in range(BLOCKS):
        dense = [keras.layers.Dense(shape[-1], "relu"), keras.layers.Dense(shape[-1])]
        x = depth(keras.Sequential(dense), RATE, seed)(x)
    model = keras.Model(inputs, x)
    model.compile(keras.optimizers.SGD(1e-4), "mse", jit_compile=jit_compile)
    return model


def mean_step_times(models, batches):
    """The mean, not the median: each step runs a different number of blocks."""
    for x in {x.shape: x for x in batches}.values():
        for model in models * 2:  # Compiles, and then lets the allocator settle.
            model.train_on_batch(x, x)
    times = [[once(lambda m=m, x=x: m.train_on_batch(x, x)) for m in models] for x in batches]
    return np.mean(times, axis=0)


def random_batch(*sizes):
    return np.random.default_rng(0).normal(size=(*sizes, WIDTH)).astype("float32")


def measure():
    if BACKEND != "torch":
        models = [make_model(d, (None, WIDTH), True) for d in (layers.StochasticDepth, MaskedDepth)]
        batches = [random_batch(*sizes) for sizes in ((16, 128), (15, 112), (14, 144))] * 14
        work = f"training step, {BLOCKS} StochasticDepth, XLA, varying sizes"
        yield Row(work, "multiplying by a mask", *mean_step_times(models, batches), 0.8)
    for batch, steps, target in ((2048, 40, 0.65), (512, 100, None)):
        models = [make_model(layers.StochasticDepth), make_model(MaskedDepth)]
        models += [make_model(StockCondDepth)] if BACKEND == "jax" else []
        work = f"training step, {BLOCKS} StochasticDepth, batch {batch}"
        ours, masked, *stock = mean_step_times(models, [random_batch(batch)] * steps)
        yield Row(work, "multiplying by a mask", ours, masked, target)
        if stock:
            yield Row(work, "a plain lax.cond", ours, *stock, 1.03)
