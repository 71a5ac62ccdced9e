"""Under XLA, with a batch size and a length that change from step to step, as on a GPU."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils import layers
from tests.helpers import (
    Fn,
    SelfAttention,
    assert_close,
    assert_trains_as_eagerly,
    counter,
    randn,
)

pytestmark = [
    pytest.mark.backends("tensorflow", "jax", reason="torch has no XLA"),
    # The eager run of a bare conditional is a plain `if`, which gives the other branch no gradient.
    pytest.mark.filterwarnings("ignore:Gradients do not exist"),
]


def norms():
    return keras.Sequential(
        [L.Dense(3), L.BatchNormalization(momentum=0.5), L.LayerNormalization()]
    )


def nested():
    inner = layers.StochasticDepth(layers.Windowed(L.Dense(3, "tanh"), 4), 0.4, seed=2)
    return layers.WarmupGate(keras.Sequential([inner, L.BatchNormalization()]), 1)


BLOCKS = {
    "dense": lambda: L.Dense(3, "tanh", activity_regularizer="l2"),
    "convolution": lambda: L.Conv1D(3, 3, padding="same"),
    "attention": SelfAttention,
    "norms": norms,
    "recurrent": lambda: L.GRU(3, return_sequences=True),
    "nested": nested,
}
WRAPPERS = {
    "Cond": lambda make, x: layers.Cond(make(), L.Dense(3))(x, pred=ku.dim_size(x, 1) != 6),
    "Cond on data": lambda make, x: layers.Cond(make())(x, pred=ops.mean(x) > -0.05),
    "StochasticDepth": lambda make, x: layers.StochasticDepth(make(), 0.4, seed=1)(x),
    "WarmupGate": lambda make, x: layers.WarmupGate(make(), 2)(x),
    "Repeat": lambda make, x: layers.Repeat(make(), 3, tolerance=0.5)(x),
    "Windowed": lambda make, x: layers.Windowed(make(), 4)(x),
}
QUICK = {
    ("WarmupGate", "convolution"): (),
    ("Repeat", "dense"): (),
    ("Cond on data", "dense"): pytest.mark.slow_on("tensorflow", "jax"),
    ("StochasticDepth", "nested"): pytest.mark.slow_on("tensorflow", "jax"),
}


@pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
@pytest.mark.parametrize(
    ("wrapper", "block"),
    [
        pytest.param(wrapper, block, marks=QUICK.get((wrapper, block), pytest.mark.slow))
        for wrapper in WRAPPERS
        for block in BLOCKS
    ],
)
@pytest.mark.slow_on("jax")
def test_a_wrapper_trains_as_it_does_eagerly(wrapper, block):
    assert_trains_as_eagerly(lambda x: WRAPPERS[wrapper](BLOCKS[block], x))


@pytest.mark.slow_on("jax")
def test_a_switch_with_sizes_from_outside_trains_as_it_does_eagerly():
    def apply(x):
        experts = [L.Dense(3) for _ in range(3)]

        def call(x):
            batch, length, _ = ku.shape_list(x)
            rows = ops.reshape(x, (-1, 3))
            branches = [lambda e=e: ops.reshape(e(rows), (batch, length, 3)) for e in experts]
            return ku.smart_switch(ops.argmax(x[0, 0]), branches)

        return Fn(call, *experts)(x)

    assert_trains_as_eagerly(apply)


def test_the_backward_pass_sees_the_same_draws_and_writes_nothing_again():
    class Noisy(keras.Layer):
        def build(self, shape):
            self.scale = self.add_weight(shape=(), initializer="ones")
            self.total = self.add_weight(shape=(), initializer="zeros", trainable=False)
            self.runs, self.seeds = counter(), keras.random.SeedGenerator(0)

        def call(self, x, training=False):
            noise = keras.random.normal(ops.shape(x), seed=self.seeds)
            self.runs.assign_add(1)
            self.total.assign_add(ops.mean(noise))
            return x + noise * self.scale

    noisy = Noisy()
    model = keras.Sequential([keras.Input((None, 3)), layers.WarmupGate(noisy, 0)])
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: ops.mean(y), jit_compile=True)
    for batch, length in ((2, 3), (3, 5), (1, 4)):
        model.train_on_batch(*[randn(batch, length, 3)] * 2)
    assert noisy.runs.numpy() == 3
    assert_close(1 - noisy.scale, noisy.total)


def wide(kernel):
    return keras.Sequential([L.Conv1D(3, kernel), L.GlobalMaxPooling1D()])


class Guarded(Fn):
    """Declares its shapes, since JAX cannot infer the maximum over a length that may be zero."""

    def build(self, shape):
        for part in self.parts:
            part.build((None, None, 3))

    def compute_output_shape(self, shape):
        return (None, 3)


def guarded_by_a_layer(x):
    return layers.Cond(wide(7), L.GlobalMaxPooling1D())(x, pred=ku.dim_size(x, 1) >= 7)


def guarded_by_cases(x):
    blocks = {kernel: wide(kernel) for kernel in (9, 7, 4)}

    def call(x):
        cases = [(ku.dim_size(x, 1) >= n, lambda b=b: b(x)) for n, b in blocks.items()]
        return ku.smart_case(cases, lambda: ops.max(x, 1))

    return Guarded(call, *blocks.values())(x)


def guarded_inside_another_branch(x):
    long_enough = ops.logical_and(ku.dim_size(x, 1) - 3 > 3, ku.dim_size(x, 0) > 0)
    guard = layers.Cond(wide(7), L.GlobalMaxPooling1D())

    def call(inputs):
        x, pred = inputs
        return ku.smart_cond(ops.max(x) > -9, lambda: guard(x, pred=pred), lambda: x[:, 0])

    return Guarded(call, guard)([x, long_enough])


@pytest.mark.parametrize(
    "guarded",
    [
        guarded_by_a_layer,
        *(
            pytest.param(each, marks=pytest.mark.slow_on("tensorflow"))
            for each in (guarded_by_cases, guarded_inside_another_branch)
        ),
    ],
)
@pytest.mark.slow_on("jax")
def test_a_size_guard_protects_its_branch(guarded):
    assert_trains_as_eagerly(guarded, sizes=[(2, 9), (3, 8), (2, 5), (1, 3)])


def test_a_short_last_batch():
    block = layers.StochasticDepth(L.Dense(3), 0.3, seed=0)
    model = keras.Sequential([keras.Input((8, 3)), L.Dense(3), block])
    model.compile("sgd", "mse", jit_compile=True)
    history = model.fit(randn(10, 8, 3), randn(10, 8, 3), batch_size=4, epochs=2, verbose=0)
    assert model.optimizer.iterations.numpy() == 6
    assert np.isfinite(history.history["loss"]).all()
