"""`smart_route` against computing every branch on every row and selecting."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.helpers import (
    Fn,
    HideZeros,
    assert_close,
    assert_trains_as_eagerly,
    gradients,
    randn,
    to_numpy,
)
from tests.trace.failing import assert_fails

ON_TORCH_ALONE = pytest.mark.slow_on("jax", "tensorflow")
BRANCHES = [ops.tanh, None, lambda x: x * x, lambda x: ops.reshape(x, (ops.shape(x)[0], -1)) + 1]
ROUTINGS = {
    "even": np.arange(150) % 4,
    "skewed": np.int32([2] * 147 + [0, 1, 0]),
    "one": np.full(150, 3),
    "passed": np.full(150, 1),
}


def select(index, x):
    return np.choose(index[..., None], [np.tanh(x), x, x * x, x + 1])


def router(branches=BRANCHES, *parts):
    return Fn(lambda pair: ku.smart_route(pair[0], branches, pair[1]), *parts)


def test_every_row_gets_its_own_branch_however_they_are_spread(mode):
    run, x = mode(router()), randn(150, 3)
    for index in ROUTINGS.values():
        assert_close(run([index.astype("int32"), x]), select(index, x))


@settings(max_examples=8)
@given(st.lists(st.integers(0, 5), max_size=2), st.integers(1, 4), st.integers(0, 99))
@pytest.mark.slow_on("jax", "tensorflow")
def test_an_index_of_any_rank_and_size(leading, used, seed):
    index = np.random.default_rng(seed).integers(0, used, leading).astype("int32")
    x = randn(*leading, 2, seed=seed)
    branches = [*BRANCHES[:3], lambda x: x + 1]
    assert_close(ku.smart_route(index, branches, x), select(index, x))


@pytest.mark.slow_on("jax")
def test_tokens_with_nested_inputs_and_outputs(mode):
    def first(rows):
        return {"sum": rows["a"] + rows["b"][0], "id": rows["b"][1], "none": None}

    def second(rows):
        return {"id": -rows["b"][1], "none": None, "sum": rows["a"]}

    def call(x):
        ids = ops.cast(x[..., 0] * 10, "int32")
        found = ku.smart_route(x[..., 0] > 0, [first, second], {"a": x, "b": [2 * x, ids]})
        return [found["sum"], found["id"]]

    x = randn(3, 7, 2)
    ids, picks = (x[..., 0] * 10).astype("int32"), x[..., 0] > 0
    expected = [np.where(picks[..., None], x, 3 * x), np.where(picks, -ids, ids)]
    assert_close(mode(Fn(call))(x), expected)


@pytest.mark.parametrize(
    "index", [[0, 1, 0], *(pytest.param([n] * 3, marks=ON_TORCH_ALONE) for n in (0, 2))]
)
def test_examples_of_unknown_length_with_idle_branches(mode, index):
    run = mode(router([ops.tanh, lambda x: ops.cumsum(x, 1), None]))
    x, index = randn(3, 5, 2), np.int32(index)
    assert_close(run([index, x]), np.choose(index[:, None, None], [np.tanh(x), x.cumsum(1), x]))


def test_an_empty_batch(mode):
    assert mode(router(BRANCHES[:3]))([np.int32([]), randn(0, 3)]).shape == (0, 3)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("offset", [0, *(pytest.param(n, marks=ON_TORCH_ALONE) for n in (9, -9))])
def test_a_branch_sees_only_its_own_rows_so_gradients_are_finite(compiled, offset):
    def routed(x, scale):
        branches = [lambda x: ops.log(-x) * scale, lambda x: ops.sqrt(x * scale)]
        return ku.smart_route(x > 0, branches, x)

    x = randn(70) + offset
    root = np.sqrt(2 * np.abs(x))
    by_x, by_scale = (
        np.where(x > 0, 1 / root, 2 / x),
        np.where(x > 0, x / root / 2, np.log(np.abs(x))),
    )
    found = gradients(routed, x, np.float32(2), compiled=compiled)
    assert_close(found, [by_x, np.asarray(by_scale.sum())], 1e-4)


@pytest.mark.backends("jax")
def test_compiled_branches_run_on_few_more_rows_than_chose_them(jax):
    seen = [[], [], []]

    def branch(i):
        return lambda x: jax.debug.callback(lambda x: seen[i].extend(x.tolist()), x) or x

    x = np.arange(1, 2001, dtype="float32")
    index = (x % 10 == 0).astype("int32")
    jax.block_until_ready(
        jax.jit(lambda i, x: ku.smart_route(i, map(branch, range(3)), x))(index, x)
    )
    jax.effects_barrier()
    assert [set(rows) for rows in seen] == [set(x[index == i]) for i in range(3)]
    assert sum(map(len, seen)) < 1.25 * len(x)


@pytest.mark.parametrize("eagerly", [False, True])
@pytest.mark.parametrize("takes_no_rows", [False, True])
@pytest.mark.slow_on("jax")
def test_an_idle_branch_is_built_and_its_weights_get_a_zero_gradient(eagerly, takes_no_rows):
    busy, idle = L.Dense(3), L.Dense(3)

    def fussy(x):
        assert not (takes_no_rows and x.shape[0] == 0)
        return ops.log(idle(x) - 99)

    layer = Fn(lambda x: ku.smart_route(x[:, 0] > 50, [busy, fussy], x), busy, idle)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=eagerly)
    before = to_numpy([busy.kernel, idle.kernel])
    model.train_on_batch(randn(4, 3), randn(4, 3))  # Keras warns of a missing gradient.
    assert not np.allclose(to_numpy(busy.kernel), before[0])
    assert_close(idle.kernel, before[1], 0)


def test_draws_are_fresh_for_every_row_branch_and_call(mode):
    seeds = keras.random.SeedGenerator(0)

    def draw(x):
        return x + keras.random.uniform(ops.shape(x), seed=seeds)

    run = mode(router([draw, draw], seeds))
    inputs = [np.arange(200, dtype="int32") % 2, np.zeros((200, 4), "float32")]
    assert len(np.unique(np.concatenate([run(inputs), run(inputs)]), axis=0)) == 400


def test_the_gradient_sees_the_draws_of_the_forward_pass(jit):
    scale = keras.Variable(np.ones(5, "float32"))
    drop = L.Dropout(0.5, seed=0)

    def call(x):
        return ku.smart_route(x[:, 0] > 0, [lambda x: drop(x * scale, training=True)] * 2, x)

    model = keras.Sequential([keras.Input((5,)), Fn(call, scale, drop)])
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: ops.sum(y), jit_compile=jit)
    loss = model.train_on_batch(randn(200, 5), randn(200, 5))
    assert_close(np.asarray((1 - scale.numpy()).sum()), np.float32(loss), 1e-3)


@pytest.mark.slow_on("jax")
def test_masks_go_with_their_rows_and_come_back(mode):
    masking, pool, hide = L.Masking(), L.GlobalAveragePooling1D(), HideZeros()

    def call(pair):
        index, x = pair
        inside = ku.smart_route(index, [pool, lambda x: x[:, 0]], masking(x))
        return [inside, pool(ku.smart_route(index, [lambda x: x + 1, hide, None], x))]

    x = np.float32([[[2], [0]], [[4], [0]]])
    found = mode(Fn(call))([np.int32([0, 1]), x])
    assert_close(found, [np.float32([[2], [4]]), np.float32([[2], [4]])])


@pytest.mark.parametrize("index", [[0, 1], [0, 0]])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: L.BatchNormalization(name="norm"),
            r"`branches\[1\]` writes to .*norm/moving_mean",
        ),
        (lambda: L.ActivityRegularization(1.0, name="tax"), "`add_loss` of the layer `tax`"),
    ],
)
@pytest.mark.slow_on("jax", "tensorflow")
def test_a_write_or_a_loss_is_refused_by_name(mode, make, message, index):
    layer = make()
    run = mode(router([None, lambda x: layer(x, training=True)], layer))
    with pytest.raises(ValueError, match=message):
        run([np.int32(index), randn(2, 3)])


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_fails(mode, request, index):
    run, inputs = mode(router(BRANCHES[:3])), [np.int32([0, index]), randn(2, 3)]
    assert_fails(request, lambda: run(inputs), "out of range for 3 branches")


@pytest.mark.slow_on("jax")
def test_an_idle_branch_leaves_no_nan_in_an_eager_gradient():
    def routed(x, used, unused):
        return ku.smart_route(
            [0, 0], [lambda x: x * used, lambda x: x * ops.sqrt(used + unused)], x
        )

    found = gradients(routed, np.float32([1, 2]), np.float32(-1), np.float32(-1))
    assert_close(found, [np.float32([-1, -1]), np.float32(3), np.float32(0)])


@pytest.mark.slow_on("jax")
def test_an_empty_batch_trains(jit):
    experts = [L.Dense(3), L.Dense(3)]
    layer = Fn(lambda x: ku.smart_route(x[:, 0] > 0, experts, x), *experts)
    model = keras.Sequential([keras.Input((3,)), L.Dense(3), layer])
    model.compile("sgd", lambda _, y: ops.sum(y), jit_compile=jit)
    for size in (0, 4, 2, 0):  # On TensorFlow, the last runs in a graph for any size.
        before = model.get_weights()
        model.train_on_batch(randn(size, 3), randn(size, 3))
        assert all(map(np.array_equal, before, model.get_weights())) == (size == 0)


@pytest.mark.parametrize(
    ("index", "branches", "inputs", "error", "message"),
    [
        ([0.5, 1], [None], randn(2), TypeError, "integer or bool"),
        ([0, 0], [], randn(2), ValueError, "is empty"),
        ([0, 0], [3], randn(2), TypeError, r"`branches\[0\]` must be a function"),
        ([0, 0], [None], [randn(2), randn(3)], ValueError, r"float32\[3\] for `inputs\[1\]`"),
        ([0, 0], [None], None, ValueError, "no tensor"),
        ([0, 0], [ops.sum], randn(2), ValueError, "one row for each row"),
        ([0, 0], [None, lambda x: x[:, :1]], randn(2, 3), ValueError, r"\[1\] from `branches\[1"),
        ([0, 1], [ops.abs, lambda x: [x]], randn(2), ValueError, "missing"),
        (keras.Input((), dtype="int32"), [None], randn(2), TypeError, "`Route`"),
    ],
)
def test_bad_arguments_are_refused(index, branches, inputs, error, message):
    with pytest.raises(error, match=message):
        ku.smart_route(index, branches, inputs)


def _inside(kind, route):
    if kind == "loop":
        return lambda x: ku.smart_while(lambda x: ops.mean(x) < 9, route, x, 2)
    if kind == "branch":
        return lambda x: ku.smart_cond(ops.mean(x) < 9, lambda: route(x), lambda: x)
    return route


@pytest.mark.backends("tensorflow", "jax", reason="torch has no XLA")
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("tokens", marks=pytest.mark.slow_on("jax")),
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("examples", "loop", "branch")),
    ],
)
def test_it_trains_under_xla_with_sizes_that_vary(kind):
    def apply(x):
        experts = [L.Dense(3, "tanh"), L.Dense(3)]

        def looping(x):
            return ku.smart_scan(lambda x, _: (experts[1](x), None), x, length=2)[0]

        def route(x):
            index = ops.argmax(x[:, 0] if kind == "examples" else x, -1)
            return ku.smart_route(index, [experts[0], None, looping], x)

        return Fn(_inside(kind, route), *experts)(x)

    assert_trains_as_eagerly(apply, sizes=((2, 5), (3, 6), (4, 40)))


def test_it_can_be_vectorized():
    index, x = np.int32([[0, 1, 2], [2, 2, 2]]), randn(2, 3, 4)
    pair = [ops.convert_to_tensor(index), ops.convert_to_tensor(x)]
    found = ops.vectorized_map(lambda pair: ku.smart_route(pair[0], BRANCHES[:3], pair[1]), pair)
    assert_close(found, select(index, x))


@pytest.mark.backends("tensorflow")
def test_a_branch_that_cannot_run_twice_still_trains_under_xla(tf):
    scale = tf.Variable(2.0)

    @tf.function(jit_compile=True, autograph=False)
    def gradient(x):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(ku.smart_route(x > 0, [None, lambda x: tf.sqrt(x) * scale], x))
        return tape.gradient(total, scale)

    assert float(gradient(tf.constant([-1.0, 4, 9]))) == pytest.approx(5)
