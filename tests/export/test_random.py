"""Seeded draws in an export, judged by SciPy's distributions."""

import threading

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops, random

import kerasutils as ku
from kerasutils._compat.keras_internals import backend_random
from kerasutils.export._random import portable_random
from tests.export.runtimes import ALL_FORMATS, only_onnx, quick_on
from tests.helpers import BACKEND, KERAS, Fn, assert_close, randn, to_numpy

stats = pytest.importorskip("scipy.stats")
each_format = pytest.mark.parametrize(
    "format", dict.fromkeys([*ALL_FORMATS, *["litert"] * (BACKEND == "jax")])
)
ROWS = 20_000
CHANCES = [0.5, 0.3, 0, 0.15, 0.05]
with np.errstate(divide="ignore"):
    LOGITS = np.log(CHANCES, dtype="float32")


def law_of(*chances):
    return stats.rv_discrete(values=(range(len(chances)), np.float64(chances) / sum(chances)))


# Each draws for a tensor of zeros, and has the distribution that its draws follow.
DRAWS = {
    "uniform": (lambda x, s: random.uniform(ops.shape(x), -1, 3, seed=s), stats.uniform(-1, 4)),
    "normal": (lambda x, s: random.normal(ops.shape(x), 1, 2, seed=s), stats.norm(1, 2)),
    "truncated_normal": (
        lambda x, s: random.truncated_normal(ops.shape(x), 1, 3, seed=s),
        stats.truncnorm(-2, 2, 1, 3),
    ),
    "randint": (lambda x, s: random.randint(ops.shape(x), -3, 4, seed=s), stats.randint(-3, 4)),
    "categorical": (
        lambda x, s: random.categorical(x[:, :1] + ops.array(LOGITS), 2, seed=s),
        law_of(*CHANCES),
    ),
    "dropout": (lambda x, s: random.dropout(x + 0.75, 0.25, seed=s), law_of(1, 3)),
    "gamma": (lambda x, s: random.gamma(ops.shape(x), 0.7, seed=s), stats.gamma(0.7)),
    "beta": (lambda x, s: random.beta(ops.shape(x), 2.0, x + 0.5, seed=s), stats.beta(2, 0.5)),
    "binomial": (lambda x, s: random.binomial(ops.shape(x), 9, 0.7, seed=s), stats.binom(9, 0.7)),
}
EXTREMES = {
    "randint of many": (
        lambda x, s: random.randint(x.shape, 0, 1_400_000_000, seed=s),
        stats.randint(0, 1_400_000_000),
    ),
    "randint of all": (
        lambda x, s: random.randint(x.shape, -(2**31), 2**31 - 1, seed=s),
        stats.uniform(-(2**31), 2**32),
    ),
    "gamma of 0.1": (lambda x, s: random.gamma(x.shape, 0.1, seed=s), stats.gamma(0.1)),
    "gamma of 1e6": (lambda x, s: random.gamma(x.shape, 1e6, seed=s), stats.gamma(1e6)),
    **{
        f"binomial of {n} and {p}": (
            lambda x, s, n=n, p=p: random.binomial(x.shape, n, x + p, seed=s),
            stats.binom(n, p),
        )
        for n, p in [(5, 0), (5, 1), (0, 0.5), (110, 0.5), (120, 0.5), (1e6, 1e-5), (1e5, 0.9)]
    },
}


def assert_follows(draws, law):
    """The Kolmogorov-Smirnov test, which a right generator fails once in about 100,000 times."""
    values, counts = np.unique(draws, return_counts=True)
    assert law.support()[0] <= values[0] <= values[-1] <= law.support()[1]
    distance = np.abs(np.cumsum(counts) / draws.size - law.cdf(values.astype("float64"))).max()
    assert distance < 2.5 / draws.size**0.5


class Draws(keras.Layer):
    def __init__(self, function, seed=1):
        super().__init__()
        self.function, self.seeds = function, random.SeedGenerator(seed)

    def call(self, x):
        return self.function(x, self.seeds)


def drawn(function, shape=(ROWS, 2), seed=1):
    with portable_random():
        return to_numpy(function(ops.zeros(shape), random.SeedGenerator(seed)))


@quick_on("tensorflow", "torch")
@pytest.mark.parametrize("name", DRAWS | EXTREMES)
def test_each_function_has_its_distribution(name):
    function, law = (DRAWS | EXTREMES)[name]
    assert_follows(drawn(function), law)


def test_neighbors_later_calls_and_other_seeds_are_independent():
    def twice(x, seed):
        return [random.uniform(x.shape, seed=seed) for _ in range(2)]

    (first, second), (other, _) = (drawn(twice, (2 * ROWS,), seed) for seed in (1, 2))
    for a, b in [(first[::2], first[1::2]), (first, second), (first, other), (second, other)]:
        assert stats.chisquare(np.histogram2d(a, b, 16)[0].ravel()).pvalue > 1e-5


@pytest.mark.parametrize(
    "axis", [1, pytest.param(0, marks=pytest.mark.slow), pytest.param(-1, marks=pytest.mark.slow)]
)
def test_a_shuffle_keeps_together_what_the_backend_does(axis):
    x = np.indices((12, 12, 12), "float32")[axis]

    def shuffled(_, seed):
        return random.shuffle(ops.array(x), axis, seed)

    def varies(y):
        return [bool(np.diff(y, axis=other).any()) for other in range(3)]

    ours, stock = drawn(shuffled), to_numpy(shuffled(None, random.SeedGenerator(1)))
    assert_close(np.sort(ours, axis), x, 0)
    assert varies(ours) == varies(stock)


def test_a_dropout_shares_its_mask_along_a_noise_shape():
    y = drawn(lambda x, s: random.dropout(x + 1, 0.5, (None, 1), seed=s))
    assert (y[:, 0] == y[:, 1]).all()
    assert_follows(y[:, 0] / 2, law_of(1, 1))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_uniform_draw_never_rounds_up_to_1(dtype):
    def draw(x, seed):
        y = random.uniform(x.shape, dtype=dtype, seed=seed)
        assert keras.backend.standardize_dtype(y.dtype) == dtype
        return ops.cast(y, "float32")

    assert 0.99 < drawn(draw).max() < 1


def test_keras_draws_through_the_module_that_is_wrapped(monkeypatch):
    monkeypatch.setattr(backend_random, "dropout", lambda x, *_, **__: x + 1)
    x = ops.zeros((1, 1))
    assert_close([random.dropout(x, 0.5), L.Dropout(0.5)(x, training=True)], [x + 1, x + 1])


def test_a_fixed_seed_and_other_threads_keep_the_backends_numbers():
    def draw(seed):
        return to_numpy(random.normal((3,), seed=seed))

    expected, elsewhere = [draw(7), draw(random.SeedGenerator(7))], []
    thread = threading.Thread(target=lambda: elsewhere.append(draw(random.SeedGenerator(7))))
    with portable_random():
        thread.start()
        thread.join()
        assert_close([draw(7), *elsewhere], expected, 0)
    assert_close(draw(random.SeedGenerator(7)), expected[1], 0)


def serve_draws(export, names):
    """Export the named functions as one model, and hold what it serves to their distributions."""
    model = Draws(lambda x, seed: {name: DRAWS[name][0](ops.zeros_like(x), seed) for name in names})
    served = ku.load_export(export(model, randn(2, 2)).report.path)
    first, second = (served(np.zeros((ROWS, 2), "float32")) for _ in range(2))
    served.reset()
    again = served(np.zeros((ROWS, 2), "float32"))
    for name in names:
        assert_follows(first[name], DRAWS[name][1])
        assert (first[name] != second[name]).mean() > 0.3
        assert_close(again[name], first[name], 0)


@quick_on("tensorflow")
@only_onnx
def test_tokens_are_sampled_afresh_until_a_reset(export):
    serve_draws(export, ["categorical"])


@pytest.mark.slow
@each_format
def test_every_function_is_served_in_every_format(export):
    serve_draws(export, DRAWS)


@pytest.mark.slow
@each_format
def test_a_shuffle_is_served(export, format, request):
    if (BACKEND, format) == ("jax", "litert"):
        request.applymarker(pytest.mark.xfail(reason="its converter cannot sort a dynamic axis"))
    model = Draws(lambda x, seed: random.shuffle(x, seed=seed))
    served = ku.load_export(export(model, randn(3, 1)).report.path)
    x = np.arange(4, dtype="float32")[:, None]
    orders = np.stack([served(x)[:, 0] for _ in range(500)])
    assert (np.sort(orders) == x.T).all()
    assert_follows(orders[:, 0], stats.randint(0, 4))


@quick_on("tensorflow")
@only_onnx
@pytest.mark.parametrize("seed", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_a_dropout_that_stays_on_leaves_the_models_seed_alone(export, seed):
    inputs, dropout = keras.Input((50,)), L.Dropout(0.25, seed=seed)
    model, x = keras.Model(inputs, dropout(inputs, training=True)), np.full((400, 50), 0.75, "f")
    if KERAS < (3, 16) and to_numpy(model(x, training=False)).all():
        pytest.skip("its functional models turn such a dropout off in inference")
    before = to_numpy(dropout.seed_generator.state).copy()
    assert_follows(ku.load_export(export(model, x[:2]).report.path)(x), law_of(1, 3))
    assert_close(dropout.seed_generator.state.value, before, 0)


@quick_on("tensorflow")
@only_onnx
def test_a_categorical_draw_takes_huge_logits_and_refuses_those_with_no_distribution(export):
    model = Draws(lambda x, seed: random.categorical(x, 1, seed=seed))
    served = ku.load_export(export(model, randn(2, 3)).report.path)
    counts = np.bincount(served(np.tile(np.float32([-1e9, -np.inf, -1e9]), (999, 1))).ravel())
    assert (counts[1], 400 < counts[0] < 600) == (0, True)
    for row in [0, np.nan, 1], [0, np.inf, np.inf], [-np.inf] * 3:
        with pytest.raises(Exception, match="none can be drawn"):
            served(np.float32([row]))


@pytest.mark.slow
@each_format
def test_each_step_of_a_loop_draws_afresh_and_so_does_a_branch(export):
    def walk(x, seed):
        def step(total, _):
            return total + random.normal(ops.shape(total), seed=seed), None

        def steps():
            return ku.smart_scan(step, x, ops.zeros(9))[0]

        return ku.smart_cond(ops.sum(x) >= 0, steps, lambda: x)

    served = ku.load_export(export(Draws(walk), randn(2, 2)).report.path)
    x = np.zeros((ROWS, 2), "float32")
    first, _, second = served(x), served(x - 1), served(x)
    assert_follows(first, stats.norm(0, 3))
    assert_follows(first - second, stats.norm(0, 18**0.5))


LAYERS = {
    "GaussianNoise": lambda: L.GaussianNoise(1.0),
    "AlphaDropout": lambda: L.AlphaDropout(0.3),
    "SpatialDropout1D": lambda: L.SpatialDropout1D(0.5),
    "LSTM": lambda: L.LSTM(2, dropout=0.5, recurrent_dropout=0.5),
    "TimeDistributed": lambda: L.TimeDistributed(L.Dropout(0.5)),
    "StochasticDepth": lambda: ku.layers.StochasticDepth(L.Dense(4), 0.5),
}


@pytest.mark.slow
@only_onnx
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_is_told_to_train_draws_in_the_file(export, name):
    layer, x = LAYERS[name](), randn(2, 3, 4)
    layer(x)
    served = ku.load_export(export(Fn(lambda x: layer(x, training=True), layer), x).report.path)
    assert len({served(x).tobytes() for _ in range(30)}) > 1


@quick_on("tensorflow")
@only_onnx
def test_a_draw_outside_keras_is_refused_with_the_cure(export):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="SeedGenerator"):
        export(Fn(lambda x: x + float(rng.normal())), randn(2, 2))


@only_onnx
def test_a_draw_with_no_seed_is_refused_with_the_cure(export):
    with pytest.raises(ValueError, match=r"(?s)keras\.random\.normal.* no seed.*SeedGenerator"):
        export(Fn(lambda x: x + random.normal(ops.shape(x))), randn(2, 2))
