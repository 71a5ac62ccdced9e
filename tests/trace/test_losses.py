"""A loss counts once for each time that its code really runs."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, assert_close, randn

ONES = np.ones((1, 2), "float32")


def in_branches(step, x):
    x = ku.smart_cond(ops.sum(x) > 0, lambda: step(step(x)), lambda: x)  # 2 + 4
    x = ku.smart_cond(ops.sum(x) < 0, lambda: step(x), lambda: x)
    return ku.smart_switch(ops.cast(ops.max(x), "int32") - 2, [lambda: x, lambda: step(x)])  # 6


def in_loops(step, x):
    x = ku.smart_while(lambda h: ops.max(h) < 3, step, x, max_steps=9)  # 2 + 4

    def sometimes(h, _):
        return ku.smart_cond(ops.max(h) < 5, lambda: step(h), lambda: h), h

    return ku.smart_scan(sometimes, x, length=3)[0]  # 6 + 8


CASES = [(in_branches, 12.0, 6.0), (in_loops, 20.0, 8.0)]


def penalised(run, by):
    """Each step adds the sum of its input as a loss, and 1 to the input."""
    tax = L.Identity(activity_regularizer=ops.sum)

    def step(h):
        if by == "add_loss":
            layer.add_loss(h)
            return h + 1
        return tax(h) + 1

    layer = Fn(lambda x: run(step, x), tax)
    return keras.Sequential([keras.Input((2,)), L.Dense(2, None, False, "identity"), layer])


@pytest.mark.parametrize("by", ["add_loss", "a regularizer"])
@pytest.mark.parametrize(("run", "loss", "slope"), CASES)
def test_in_training_with_its_gradient(run, loss, slope, by, jit):
    model = penalised(run, by)
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: 0 * ops.sum(y), jit_compile=jit)
    assert_close(np.float32(model.train_on_batch(ONES, ONES)), loss)
    assert_close(model.weights[0], (np.eye(2) - slope / 2), dtype="float32")


@pytest.mark.parametrize("by", ["add_loss", "a regularizer"])
@pytest.mark.parametrize(("run", "loss", "slope"), CASES)
def test_eagerly_and_under_stateless_call(run, loss, slope, by):
    model = penalised(run, by)
    for _ in range(2):
        model(ONES)
        assert_close(sum(map(ops.sum, model.losses)), loss)
    values = [v.value for v in model.trainable_variables]
    *_, losses = model.stateless_call(values, [], ops.array(ONES), return_losses=True)
    assert_close(sum(map(ops.sum, losses)), loss)


@pytest.mark.slow_on("jax")
def test_a_mixture_in_a_loop_trains_and_evaluates_as_eagerly(jit):
    def run(**options):
        keras.utils.set_random_seed(0)
        mixture = ku.layers.MixtureOfExperts([L.Dense(2), L.Dense(2)], 1, balance_weight=1.0)
        model = keras.Sequential([keras.Input((2,)), ku.layers.Repeat(mixture, 2)])
        model.compile("sgd", "mse", **options)
        x = randn(4, 2)
        losses = [model.train_on_batch(x, -x), model.test_on_batch(x, -x)]
        return np.float32(losses), model.get_weights()

    assert_close(run(jit_compile=jit), run(jit_compile=False, run_eagerly=True), 1e-4)


def regularized():
    return keras.layers.Dense(3, activity_regularizer="l2")


CALLED_TWICE = {
    "mixture": lambda: ku.layers.MixtureOfExperts(
        [keras.layers.Dense(3) for _ in range(2)], top_k=1, balance_weight=1.0
    ),
    "stacked": lambda: ku.layers.StackedExperts(2, 4, top_k=1, balance_weight=1.0),
    "depth": lambda: ku.layers.StochasticDepth(regularized(), 0.5),
    "windows": lambda: ku.layers.Windowed(regularized(), 2),
}


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize("name", CALLED_TWICE)
def test_a_layer_that_a_model_calls_twice_counts_both_losses(name):
    layer, inputs, x = CALLED_TWICE[name](), keras.Input((2, 3)), randn(4, 2, 3)
    model = keras.Model(inputs, layer(layer(inputs)))
    first = layer(x)
    expected = sum(layer.losses)
    layer(first)
    expected += sum(layer.losses)
    model.compile("sgd", lambda y, predictions: 0 * predictions)
    assert_close(np.float32(model.test_on_batch(x, x)), expected, 1e-4)
