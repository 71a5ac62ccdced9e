import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops
from scipy.special import softmax

from kerasutils import layers, smart_route, smart_scan
from tests.helpers import (
    Fn,
    assert_close,
    assert_trains_as_eagerly,
    gradients,
    randn,
    to_numpy,
)

ON_TORCH_ALONE = pytest.mark.slow_on("jax", "tensorflow")


def mixture(top_k=2, count=4, **options):
    layer = layers.MixtureOfExperts([L.Dense(2, "tanh") for _ in range(count)], top_k, **options)
    layer.build((None, None, 3))
    return layer


def dense_mixture(layer, x):
    """Every expert on every token. Gives the outputs, the probabilities and the choices."""
    probabilities = softmax(x @ layer.router.numpy(), -1)
    is_chosen = probabilities >= np.sort(probabilities, -1)[..., -layer.top_k, None]
    weights = probabilities * is_chosen
    weights = weights / weights.sum(-1, keepdims=True) if layer.top_k > 1 else weights
    answers = np.stack([np.tanh(x @ e.kernel.numpy() + e.bias.numpy()) for e in layer.experts], -1)
    return (answers * weights[..., None, :]).sum(-1), probabilities, is_chosen


@pytest.mark.parametrize("top_k", [2, *(pytest.param(k, marks=ON_TORCH_ALONE) for k in (1, 4))])
def test_a_mixture_equals_running_every_expert(mode, top_k):
    layer, x = mixture(top_k), randn(3, 20, 3)
    assert_close(mode(layer)(x), dense_mixture(layer, x)[0])


@pytest.mark.parametrize("compiled", [pytest.param(False, marks=ON_TORCH_ALONE), True])
def test_its_gradient_is_that_of_running_every_expert(compiled):
    layer, x = mixture(), randn(3, 20, 3)
    is_chosen = dense_mixture(layer, x)[2].astype("float32")

    def dense(x):
        weights = ops.multiply(ops.softmax(ops.matmul(x, layer.router)), is_chosen)
        answers = ops.stack([expert(x) for expert in layer.experts], -1)
        return ops.sum(answers * (weights / ops.sum(weights, -1, keepdims=True))[..., None, :], -1)

    assert_close(gradients(layer, x, compiled=compiled), gradients(dense, x), 1e-4)


@pytest.mark.slow_on("jax", "tensorflow")
def test_masked_tokens_count_nowhere_and_the_router_learns_at_top_1(jit):
    layer, x = mixture(1, balance_weight=0.5), randn(4, 9, 3)
    is_real = randn(4, 9, seed=1) > 0
    y, probabilities, is_chosen = dense_mixture(layer, x)
    load, router = is_chosen[is_real].mean(0), layer.router.numpy().copy()
    expected = y[is_real].sum() + 0.5 * 4 * (load * probabilities[is_real].mean(0)).sum()

    inputs = [keras.Input((9, 3)), keras.Input((9,), dtype="bool")]
    total = Fn(lambda pair: ops.sum(layer(pair[0], mask=pair[1]), (1, 2)), layer)
    model = keras.Model(inputs, total(inputs))
    model.compile("sgd", lambda _, y: ops.sum(y), jit_compile=jit)
    loss = model.train_on_batch([np.where(is_real[..., None], x, np.nan), is_real], np.zeros(4))
    assert float(loss) == pytest.approx(expected, abs=1e-4)
    assert_close(layer.load, load, dtype="float32")
    assert 1e-4 < np.abs(layer.router.numpy() - router).max() < 1


@pytest.mark.slow_on("jax", "tensorflow")
def test_the_task_alone_trains_the_router_at_top_1():
    model = keras.Sequential([keras.Input((None, 3)), layer := mixture(1)])
    model.compile("sgd", "mse")
    before = layer.router.numpy().copy()
    model.train_on_batch(randn(2, 5, 3), randn(2, 5, 2))
    assert not np.allclose(layer.router.numpy(), before)


@pytest.mark.slow_on("jax", "tensorflow")
def test_choose_tells_where_the_tokens_go():
    layer, x = mixture(), randn(2, 5, 3)
    weights, numbers = to_numpy(layer.choose(x))
    assert np.take_along_axis(dense_mixture(layer, x)[2], numbers, -1).all()
    assert_close(weights.sum(-1), np.ones((2, 5), "float32"))


@pytest.mark.slow_on("jax", "tensorflow")
def test_a_mixture_of_mixtures_trains_under_mixed_precision(mixed_precision, jit):
    inner = [mixture(1, 2, track_load=False) for _ in range(2)]
    inputs = keras.Input((None, 3))
    x = layers.Route([None, L.Dense(3)])(inputs, index=inputs[..., 0] > 0)
    model = keras.Model(inputs, layers.MixtureOfExperts(inner, 1)(x))
    model.compile("adam", "mse", jit_compile=jit)
    losses = [model.train_on_batch(randn(4, 9, 3), np.ones((4, 9, 2))) for _ in range(3)]
    assert model.output.dtype == "bfloat16"
    assert np.isfinite(losses).all()
    assert losses[-1] < losses[0]


@pytest.mark.backends("tensorflow", "jax", reason="torch has no XLA")
@pytest.mark.slow
def test_a_mixture_trains_under_xla_with_sizes_that_vary():
    def apply(x):
        return layers.MixtureOfExperts([L.Dense(3) for _ in range(3)], balance_weight=0.1)(x)

    assert_trains_as_eagerly(apply, sizes=((2, 5), (3, 6), (1, 50)))


@pytest.mark.slow_on("jax", "tensorflow")
def test_a_route_keeps_a_mask_and_reloads_in_a_functional_model(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    embed, dense = L.Embedding(9, 3, mask_zero=True), L.Dense(3)
    x = layers.Route([dense, None])(embed(ids), index=ids > 4)
    keras.Model(ids, L.GlobalAveragePooling1D()(x)).save(tmp_path / "m.keras")
    table = embed.embeddings.numpy()
    expected = (to_numpy(dense(table[2:3])) + table[7:8]) / 2
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert_close(model.predict_on_batch(np.int32([[2, 7, 0]])), expected)


@pytest.mark.slow_on("jax", "tensorflow")
def test_easy_digits_leave_at_the_first_exit():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    x, y = (digits.data / 16).astype("float32"), digits.target
    first = keras.Sequential([keras.Input((64,)), L.Dense(10, "softmax")])
    deep = keras.Sequential([keras.Input((64,)), L.Dense(128, "relu"), L.Dense(10, "softmax")])
    for model in (first, deep):
        model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
        model.fit(x[:1400], y[:1400], batch_size=200, epochs=10, verbose=0)

    inputs = keras.Input((64,))
    guess = first(inputs)
    is_hard = ops.max(guess, -1) < 0.8
    exits = [Fn(lambda rows: rows[1]), Fn(lambda rows: deep(rows[0]), deep)]
    outputs = layers.Route(exits)([inputs, guess], index=is_hard)
    answers, hard = keras.Model(inputs, [outputs, is_hard]).predict_on_batch(x[1400:])

    quick, slow = (model.predict_on_batch(x[1400:]) for model in (first, deep))
    assert_close(answers, np.where(hard[:, None], slow, quick), 1e-4)
    accuracy = [np.mean(p.argmax(-1) == y[1400:]) for p in (quick, answers, slow)]
    assert 0.1 < hard.mean() < 0.6
    assert accuracy[1] > max(accuracy[0], accuracy[2] - 0.01)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: layers.Route([abs]), TypeError, r"`branches\[0\]` must be a Keras layer"),
        (lambda: layers.Route([None])(randn(2), index=randn(2)), TypeError, "integer or bool"),
        (lambda: layers.Route([None])(randn(2), index=[0, 0, 0]), ValueError, "leading axes"),
        (lambda: layers.Route([None, L.Dense(1)])(randn(1, 3), index=[0]), ValueError, "differ"),
        (lambda: layers.MixtureOfExperts([]), ValueError, "is empty"),
        (lambda: layers.MixtureOfExperts([None]), TypeError, "must be a Keras layer"),
        (lambda: layers.MixtureOfExperts([L.Dense(1)]), ValueError, "at most the number"),
        (lambda: mixture(balance_weight=-1), ValueError, "not negative"),
        (lambda: layers.MixtureOfExperts([L.Dense(1)], 1)(randn(3)), ValueError, "features"),
    ],
)
def test_bad_arguments_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.slow_on("jax", "tensorflow")
def test_a_balanced_mixture_runs_in_a_loop_and_in_a_routed_branch_only_in_inference():
    layer, x = layers.MixtureOfExperts([L.Dense(3), L.Dense(3)], balance_weight=0.1), randn(2, 3)
    twice = smart_scan(lambda x, _: (layer(x, training=True), None), x, length=2)[0]
    assert_close(twice, layer(layer(x)), 1e-4)
    assert_close(smart_route([0, 0], [layer], x), layer(x))
    with pytest.raises(ValueError, match="adds a loss"):
        smart_route([0, 0], [lambda x: layer(x, training=True)], x)
