"""Three layers that need a loop, each trained, checked, saved and exported."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.testing import check_layer
from tests.helpers import BACKEND, assert_close, randn


class AdaptiveComputation(keras.Layer):
    """Thinks until every example has spent its halting budget (Graves, 2016)."""

    def build(self, shape):
        parts = [L.Dense(shape[-1], "tanh"), L.BatchNormalization(), L.Dropout(0.1)]
        self.think, self.halt = keras.Sequential(parts), L.Dense(1, "sigmoid")
        self.think.build(shape)
        self.halt.build(shape)

    def call(self, x, training=False):
        def ponder(state):
            h, answer, left = state
            h = self.think(h, training=training)
            share = ops.minimum(self.halt(h), left)
            return h, answer + share * h, left - share

        init = x, ops.zeros_like(x), ops.ones_like(x[:, :1])
        return ku.smart_while(lambda state: ops.max(state[2]) > 0.01, ponder, init, max_steps=6)[1]


class ScannedGRU(keras.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 12))
        self.recurrent_kernel = self.add_weight(shape=(4, 12))
        self.bias = self.add_weight(shape=(2, 12), initializer="zeros")

    def call(self, x):
        def cell(h, projected):
            own = ops.matmul(h, self.recurrent_kernel) + self.bias[1]
            update = ops.sigmoid(projected[:, :4] + own[:, :4])
            reset = ops.sigmoid(projected[:, 4:8] + own[:, 4:8])
            h = update * h + (1 - update) * ops.tanh(projected[:, 8:] + reset * own[:, 8:])
            return h, h

        first = ops.zeros((ku.shape_list(x)[0], 4), x.dtype)
        return ku.smart_scan(cell, first, ops.matmul(x, self.kernel) + self.bias[0], axis=1)[1]


class GreedyDecoder(keras.Layer):
    """Gives the logits of each step, until every row has chosen token 0."""

    STEPS, TOKENS = 5, 3

    def build(self, shape):
        self.table = self.add_weight(shape=(self.TOKENS, shape[-1]), initializer="random_normal")
        self.project, self.head = L.Dense(3 * shape[-1]), L.Dense(self.TOKENS)
        self.project.build(shape)
        self.head.build(shape)

    def step(self, state):
        i, x, keys, values, logits, _ = state
        width, places = x.shape[-1], ops.arange(self.STEPS, dtype="int32")
        here = ops.cast(ops.equal(places, i), x.dtype)[None, :, None]
        projected = self.project(x)[:, None]
        keys = keys + here * projected[..., :width]
        values = values + here * projected[..., width : 2 * width]
        scores = ops.sum(keys * projected[..., 2 * width :], -1)
        weights = ops.softmax(scores - 1e4 * ops.cast(places > i, x.dtype))
        new = self.head(x + ops.sum(weights[..., None] * values, 1))
        chosen = ops.cast(new >= ops.max(new, -1, keepdims=True), x.dtype)
        goes_on = ops.min(chosen[:, 0]) < 1
        return (
            i + 1,
            ops.matmul(chosen, self.table),
            keys,
            values,
            logits + here * new[:, None],
            goes_on,
        )

    def call(self, x):
        batch, width = ku.shape_list(x)
        cache = ops.zeros((batch, self.STEPS, width), x.dtype)
        init = 0, x, cache, cache, ops.zeros((batch, self.STEPS, self.TOKENS), x.dtype), True
        return ku.smart_while(lambda state: state[-1], self.step, init, self.STEPS)[4]


@pytest.mark.parametrize(
    ("make", "example", "axes"),
    [
        (AdaptiveComputation, randn(8, 4), None),
        (ScannedGRU, randn(2, 5, 3), [1]),
        (GreedyDecoder, randn(2, 4), None),
    ],
    ids=["adaptive computation", "GRU", "decoder"],
)
@pytest.mark.slow
def test_it_trains_saves_and_exports(make, example, axes):
    report = check_layer(make, example, dynamic_axes=axes, also=["export"])
    skipped = {"masks", *["compiled"] * (BACKEND == "torch")}
    if "was not tried" in report["export"].message:
        pytest.skip(report["export"].message)
    assert {result.name for result in report if result.status != "passed"} == skipped


@pytest.mark.slow_on("tensorflow", "jax")
def test_the_scanned_gru_trains_to_the_weights_of_kerass(jit):
    x, models = randn(6, 5, 3), []
    for layer in (L.GRU(4, return_sequences=True, use_cudnn=False), ScannedGRU()):
        models.append(keras.Sequential([keras.Input((None, 3)), layer]))
        models[-1].compile("sgd", "mse", jit_compile=jit)
    models[1].set_weights(models[0].get_weights())
    for model in models:
        model.fit(x, randn(6, 5, 4), batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert_close(*(model.get_weights() for model in models), 1e-4)
    assert_close(*(model(x) for model in models), 1e-4)


def test_the_decoder_stops_early(mode):
    decoder = GreedyDecoder()
    decoder.build((None, 4))
    for bias, steps in ((100, 1), (-100, 5)):
        decoder.head.bias.assign([bias, 0, 0])
        assert np.abs(mode(decoder)(randn(2, 4))).any((0, 2)).sum() == steps
