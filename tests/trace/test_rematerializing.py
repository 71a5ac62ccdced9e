"""Under a `RematScope`, our layers train exactly as they do without one."""

import keras
import numpy as np
import pytest
from keras import layers as L

import kerasutils as ku
from tests.helpers import assert_close, randn

QUICK_ON_TORCH = pytest.mark.slow_on("tensorflow", "jax")


def block():
    dense = L.Dense(3, activity_regularizer="l2")
    return keras.Sequential([dense, L.BatchNormalization(), L.Dropout(0.5, seed=1)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ku.layers.StochasticDepth(block(), 0.4, seed=1),
        pytest.param(lambda: ku.layers.WarmupGate(block(), 2), marks=QUICK_ON_TORCH),
        pytest.param(lambda: ku.layers.Repeat(block(), 2), marks=QUICK_ON_TORCH),
    ],
    ids=["StochasticDepth", "WarmupGate", "Repeat"],
)
def test_the_backward_pass_sees_the_draws_and_writes_of_the_forward_one(make, jit):
    def train(remat):
        keras.utils.set_random_seed(0)
        with keras.RematScope(remat):
            layer = make()
        model = keras.Sequential([keras.Input((3,)), L.Dense(3), layer])
        model.compile("sgd", "mse", jit_compile=jit)
        losses = [model.train_on_batch(randn(4, 3, seed=i), randn(4, 3)) for i in range(5)]
        return np.float32(losses), [v.numpy() for v in model.variables if "seed" not in v.path]

    assert_close(train("full"), train(None), 1e-4)


@pytest.mark.backends("torch", reason="it runs the Python again, where that can be counted")
@pytest.mark.parametrize(("mode", "runs"), [("full", 2), ("activations", 1)])
def test_the_layer_is_really_run_again(mode, runs):
    calls = []
    with keras.RematScope(mode):
        layer = ku.layers.WarmupGate(L.Lambda(lambda x: calls.append(1) or x.sin(), (3,)), 0)
    layer.build((2, 3))
    calls.clear()
    layer(keras.ops.ones((2, 3)).requires_grad_(), training=True).sum().backward()
    assert len(calls) == runs


@pytest.mark.backends("torch", reason="elsewhere Keras's own remat of a model refuses any effect")
@pytest.mark.parametrize("inner", ["full", None])
def test_inside_a_whole_model_that_is_run_again(inner):
    def train(outer, inner):
        keras.utils.set_random_seed(0)
        with keras.RematScope(inner):
            skip = ku.layers.StochasticDepth(block(), 0.4, seed=1)
            gate = ku.layers.WarmupGate(block(), 2)
        with keras.RematScope(outer):
            inputs = keras.Input((3,))
            model = keras.Model(inputs, L.Dense(3)(skip(gate(skip(L.Dense(3)(inputs))))))
        model.compile("sgd", "mse")
        losses = [model.train_on_batch(randn(4, 3, seed=i), randn(4, 3)) for i in range(5)]
        return np.float32(losses), [v.numpy() for v in model.variables if "seed" not in v.path]

    assert_close(train("full", inner), train(None, None), 1e-4)
