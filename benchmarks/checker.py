"""How long the default checks take on a small layer."""

import keras
import numpy as np

from benchmarks.timing import Row, once
from kerasutils.testing import check_layer


def measure():
    x = np.random.default_rng(0).normal(size=(4, 16, 32))
    seconds = once(lambda: check_layer(lambda: keras.layers.Dense(8, "relu"), x))
    yield Row("check_layer on a Dense layer", "10 s", seconds, 10, 1)
