"""Two layers that a user might write, which the manual does not show, from training to export."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils.testing import check_layer
from tests.helpers import randn


def block(width):
    norm = keras.layers.BatchNormalization()
    return keras.Sequential([keras.layers.Dense(width, "tanh"), norm, keras.layers.Dropout(0.1)])


class EarlyExit(keras.Layer):
    """Refines its answer only while it is unsure."""

    def __init__(self, threshold=0.6, **kwargs):
        super().__init__(**kwargs)
        self.threshold = threshold

    def build(self, shape):
        self.blocks = [block(shape[-1]) for _ in range(2)]
        for each in self.blocks:
            each.build(shape)

    def call(self, x, training=False):
        def refine(x, remaining):
            if not remaining:
                return x
            is_sure = ops.mean(ops.max(ops.softmax(x), -1)) > self.threshold
            return ku.smart_cond(
                is_sure,
                lambda: x,
                lambda: refine(x + remaining[0](x, training=training), remaining[1:]),
            )

        return refine(x, list(self.blocks))


class HardMixture(keras.Layer):
    """Sends the whole batch to the one expert that the router likes best."""

    def __init__(self, experts=3, **kwargs):
        super().__init__(**kwargs)
        self.router = keras.layers.Dense(experts, "softmax")
        self.experts = [block(4) for _ in range(experts)]

    def build(self, shape):
        for layer in (self.router, *self.experts):
            layer.build(shape)

    def call(self, x, training=False):
        scores = ops.mean(self.router(x), axis=0)
        branches = [lambda e=e: e(x, training=training) for e in self.experts]
        return ku.smart_switch(ops.argmax(scores), branches) * ops.max(scores)


@pytest.mark.slow
@pytest.mark.parametrize("make", [EarlyExit, HardMixture])
def test_it_trains_saves_and_exports(make):
    x = randn(8, 4) * 0.3
    meant = {"rows": "Its scale is a mean over the batch."} if make is HardMixture else {}
    report = check_layer(
        make, x, more_examples=[x * 50, -np.abs(x)], also=["export"], expected_failures=meant
    )
    assert {report[name].status for name in ("training", "saving")} == {"passed"}
