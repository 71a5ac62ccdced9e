"""A routed branch that mixes its rows gives the eager result, or is refused."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.helpers import BACKEND, SelfAttention, assert_close, randn

X = randn(70, 4, 3)


def count(x):
    return ops.shape(x)[0]


def with_fixed_sizes(branch):
    """Route in the way that cannot hand a branch just its own rows."""

    def route(x):
        return ku.smart_route(x[:, 0, 0] > 0, [None, branch], x)

    if BACKEND == "tensorflow":
        import tensorflow as tf

        signature = [tf.TensorSpec((None, None, 3))]
        return tf.function(route, signature, jit_compile=True, autograph=False)(X)
    if BACKEND == "jax":
        import jax

        return jax.jit(route)(X)
    return ops.vectorized_map(route, ops.array(X[None]))[0]


MIXING = {
    "mean": lambda x: x - ops.mean(x, 0),
    "first row": lambda x: x - x[:1],
    "running sum": lambda x: ops.cumsum(x, 0),
    "sort": lambda x: ops.sort(x, 0),
    "flip": lambda x: ops.flip(x, 0),
    "roll": lambda x: ops.roll(x, 1, 0),
    "softmax": lambda x: ops.softmax(x, 0),
    "pairs": lambda x: ops.einsum("ij,jtd->itd", ops.matmul(x[:, 0], ops.transpose(x[:, 0])), x),
    "position": lambda x: x + ops.cast(ops.arange(count(x)), "float32")[:, None, None],
    "scan": lambda x: ku.smart_scan(lambda last, row: (row, last), ops.zeros_like(x[0]), x)[1],
    "predicate": lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: x, lambda: -x),
    "in a branch": lambda x: ku.smart_cond(ops.max(x) > 0, lambda: x / ops.std(x), lambda: x),
    "inner index": lambda x: ku.smart_route(x[:, 0, 0] > ops.mean(x), [ops.abs, ops.sin], x),
    "count": lambda x: x / count(x),
}


@pytest.mark.parametrize("name", MIXING)
def test_it_is_refused_with_the_name_of_the_op(name):
    with pytest.raises(ValueError, match=r"`branches\[1\]` makes .* on the others.* in the op `"):
        with_fixed_sizes(MIXING[name])


def normalised_by_steps(x):
    return ku.smart_while(lambda x: ops.max(ops.abs(x)) > 1, lambda x: x / 2, x, 5)


def looked_up(x):
    best = ops.argmax(x[:, 0], -1)
    return x + ops.take_along_axis(x[:, 0], best[:, None], 1)[:, None]


def with_layers():
    layers = [SelfAttention(), L.Conv1D(211, 2, padding="same"), L.LayerNormalization()]
    return keras.Sequential([keras.Input((None, 3)), *layers, L.GRU(3, return_sequences=True)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: x - ops.max(x, 0),
        lambda: normalised_by_steps,
        lambda: looked_up,
        lambda: lambda x: [ops.mean(x), ops.cumsum(ops.softmax(ops.flip(x, 1)), 1)][1],
        pytest.param(with_layers, marks=pytest.mark.backends("tensorflow", "jax")),
    ],
    ids=["maximum", "while", "lookup", "other axes", "stock layers"],
)
def test_it_equals_the_eager_result(make):
    branch, is_own = make(), X[:, 0, 0] > 0
    expected = X.copy()
    expected[is_own] = ops.convert_to_numpy(branch(ops.array(X[is_own])))
    assert_close(with_fixed_sizes(branch), np.float32(expected), 1e-4)
