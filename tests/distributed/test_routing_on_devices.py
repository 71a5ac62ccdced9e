"""On JAX's four CPU devices, each one routes only its own rows."""

import collections

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, assert_close, randn

pytestmark = pytest.mark.backends("jax")
X = randn(2048, 16)


@pytest.fixture
def spread(jax):
    """Sets `DataParallel`, and gives a function that deals an array's rows out to the devices."""
    distribution = keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu"))
    with distribution.scope():
        yield lambda x: jax.device_put(x, distribution.get_data_layout(x.shape).backend_layout)


def test_no_device_runs_a_branch_on_the_rows_of_another(jax, spread):
    seen = collections.defaultdict(list)

    def branch(x):
        is_on_one = jax.sharding.get_abstract_mesh().manual_axes
        device = jax.lax.axis_index("batch") if is_on_one else -1
        jax.debug.callback(lambda d, x: seen[int(d)].extend(x.tolist()), device, x)
        return x + 1

    x = np.arange(2048, dtype="float32")
    assert_close(jax.jit(lambda x: ku.smart_route(x % 3 == 0, [branch] * 2, x))(spread(x)), x + 1)
    jax.effects_barrier()
    assert {d: set(rows) for d, rows in seen.items()} == dict(enumerate(map(set, x.reshape(4, -1))))
    assert max(map(len, seen.values())) <= 0.35 * len(x)


def test_devices_draw_their_own_numbers_and_a_check_on_one_fails_the_call(spread):
    seeds = keras.random.SeedGenerator(0)

    def draw(x):
        x = ku.error_if(x, x > 1, "too large")
        return x + keras.random.uniform(ops.shape(x), seed=seeds)

    layer = Fn(lambda x: ku.smart_route(x[:, 0] > 0.5, [draw, None], x), seeds)
    model, x = keras.Sequential([keras.Input((4,)), layer]), np.zeros((256, 4), "float32")
    x[:60, 0] = 1  # So the first device makes the fewest draws.
    drawn = model.predict(np.concatenate([x, x]), batch_size=256, verbose=0)
    assert len(np.unique(drawn, axis=0)) == 2 * 196 + 1
    x[-1, 1] = 2
    with pytest.raises(Exception, match="too large"):
        model.predict_on_batch(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ku.layers.StackedExperts(4, 64),
        pytest.param(
            lambda: ku.layers.StackedExperts(4, 64, activation=keras.layers.PReLU("ones")),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: ku.layers.MixtureOfExperts([keras.layers.Dense(64) for _ in range(4)]),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["stacked", "stacked with a layer", "mixture"],
)
def test_experts_gather_no_rows_and_have_the_gradients_of_one_device(jax, spread, make):
    layer = make()
    layer(keras.KerasTensor(X.shape))
    weights = [weight.numpy() for weight in layer.trainable_variables]

    def loss(weights, x):
        others = [weight.value for weight in layer.non_trainable_variables]
        y, (load,), losses = layer.stateless_call(
            weights, others, x, training=True, return_losses=True
        )
        return ops.mean(ops.sin(y)) + sum(losses), load

    def compiled(x):
        return jax.jit(jax.grad(loss, has_aux=True)).lower(weights, x).compile()

    parted = compiled(spread(X))
    keras.distribution.set_distribution(None)
    whole = compiled(X)
    assert "all-gather" not in parted.as_text()
    assert parted.cost_analysis()["flops"] <= 0.35 * whole.cost_analysis()["flops"]
    assert_close(parted(weights, spread(X)), whole(weights, X))


def test_ragged_dot_gives_each_device_its_part_of_the_groups(jax, spread):
    weights, sizes = randn(3, 16, 4), np.int32([700, 0, 900])
    program = jax.jit(ku.ragged_dot).lower(spread(X), weights, sizes).compile()
    assert "all-gather" not in program.as_text()
    expected = [X[:700] @ weights[0], X[700:1600] @ weights[2], np.zeros((448, 4), "float32")]
    assert_close(program(spread(X), weights, sizes), np.concatenate(expected))
