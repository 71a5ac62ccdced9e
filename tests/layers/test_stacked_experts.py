"""`StackedExperts` against running every expert on every token."""

import functools

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._experts.tiling import Grouped
from kerasutils.backends import backend
from kerasutils.layers import MixtureOfExperts, StackedExperts
from tests.helpers import (
    Fn,
    assert_close,
    assert_trains_as_eagerly,
    gradients,
    randn,
    slow_modes,
    to_numpy,
)

X = randn(3, 40, 4)


def experts(count=5, top_k=2, **options):
    layer = StackedExperts(count, 6, top_k, **options)
    layer.build((None, None, 4))
    return layer


def values_of(layer):
    return [weight.numpy() for weight in layer.trainable_weights]


def called_with(layer, x, *values):
    others = [weight.value for weight in layer.non_trainable_variables]
    return layer.stateless_call(list(values), others, x)[0]


def dense(layer, x, router, *kernels):
    """Every expert on every token, on Keras's ops."""
    probabilities = ops.softmax(ops.matmul(x, router))
    is_chosen = probabilities >= ops.sort(probabilities)[..., -layer.top_k, None]
    shares = ops.where(is_chosen, probabilities, 0.0)
    if layer.top_k > 1 if layer.normalize is None else layer.normalize:
        shares = shares / ops.sum(shares, -1, keepdims=True)
    first, *up = (ops.einsum("bti,eih->bteh", x, kernel) for kernel in kernels[:-1])
    hidden = layer.activation(first) * (up[0] if up else 1.0)
    return ops.einsum("bteh,eho->bto", hidden * shares[..., None], kernels[-1])


def assert_equals_dense(layer, compiled=False):
    def slopes(function):
        return gradients(
            lambda *xs: ops.sin(function(layer, *xs)), X, *values_of(layer), compiled=compiled
        )

    assert_close(slopes(called_with), slopes(dense), 2e-4)


@slow_modes("jax:eager")
def test_it_equals_running_every_expert(mode):
    layer = experts()
    run = mode(layer)
    for x in (X, X / 9 + randn(4)):  # The second sends most tokens to the same two experts.
        assert_close(run(x), dense(layer, x, *values_of(layer)))


@pytest.mark.slow_on("jax", "tensorflow")
@pytest.mark.parametrize("shape", [(1, 1, 4), (0, 3, 4)])
def test_one_token_and_none(mode, shape):
    layer, x = experts(16, 3), randn(*shape)
    expected = dense(layer, x, *values_of(layer)) if x.size else x
    assert_close(mode(layer)(x), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param(
            {"gated": False, "activation": "gelu"}, marks=pytest.mark.slow_on("jax", "tensorflow")
        ),
        pytest.param({"activation": ops.tanh}, marks=pytest.mark.slow_on("jax", "tensorflow")),
        *(
            pytest.param(options, marks=pytest.mark.slow_on("jax", "tensorflow"))
            for options in (
                {"top_k": 1},
                {"top_k": 1, "normalize": True},
                {"normalize": False, "activation": None},
                {"top_k": 5},
            )
        ),
    ],
    ids=lambda options: " ".join(options),
)
def test_its_gradients_are_those_of_running_every_expert(options):
    assert_equals_dense(experts(**options), compiled=True)


@pytest.mark.slow_on("jax")
def test_the_form_for_a_gpu_has_the_same_gradients(monkeypatch):
    monkeypatch.setattr(backend.part(Grouped), "is_on_cpu", lambda x: False)
    assert_equals_dense(experts())


@pytest.mark.backends("torch")
def test_a_gradient_can_be_differentiated_again(torch):
    layer = experts()

    def curvature(function):
        def penalty(x, *values):
            (slope,) = torch.autograd.grad(
                function(layer, x, *values).sin().sum(), x, create_graph=True
            )
            return slope.square()

        return gradients(penalty, X, *values_of(layer))

    def plain(layer, x, *values):
        with keras.StatelessScope() as scope:  # Its constructor would detach the values.
            scope.state_mapping.update(zip(map(id, layer.trainable_weights), values, strict=True))
            return layer(x)

    assert_close(curvature(plain), curvature(dense), 1e-3)


@pytest.mark.backends("torch")
def test_a_long_group_is_cut_into_pieces():
    layer, x = StackedExperts(3, 2), randn(1, 3000, 4)
    layer.build(x.shape)
    found = [
        gradients(functools.partial(f, layer), x, *values_of(layer)) for f in (called_with, dense)
    ]
    assert_close(*found, 1e-3)


@pytest.mark.backends("torch")
def test_decoding_without_gradients(torch):
    layer, x, mask = experts(16, 3), randn(2, 2, 4), np.array([[True, False], [True, True]])
    with torch.no_grad():
        found = layer(x, mask=ops.array(mask))
    assert_close(found, to_numpy(dense(layer, x, *values_of(layer))) * mask[..., None])


@pytest.mark.slow_on("tensorflow", "jax")
def test_masked_tokens_count_nowhere(jit):
    layer, is_real = experts(balance_weight=0.5), randn(3, 40, seed=1) > 0
    scores = np.exp(X[is_real] @ layer.router.numpy())
    load = np.bincount(np.argsort(-scores)[:, :2].ravel(), minlength=5) / (2 * is_real.sum())
    balance = 5 * load @ (scores / scores.sum(-1, keepdims=True)).mean(0)
    expected = to_numpy(dense(layer, X, *values_of(layer)))[is_real].sum() + 0.5 * balance

    inputs = [keras.Input((40, 4)), keras.Input((40,), dtype="bool")]
    total = Fn(lambda pair: ops.sum(layer(pair[0], mask=pair[1]), (1, 2)), layer)
    model = keras.Model(inputs, total(inputs))
    model.compile("sgd", lambda _, y: ops.sum(y), jit_compile=jit)
    loss = model.train_on_batch([np.where(is_real[..., None], X, np.nan), is_real], np.zeros(3))
    assert float(loss) == pytest.approx(expected, abs=1e-4)
    assert_close(layer.load.numpy(), load.astype("float32"))
    assert all(np.isfinite(value).all() for value in values_of(layer))


@pytest.mark.parametrize(
    "tokens", [3, pytest.param(600, marks=pytest.mark.slow_on("jax", "tensorflow"))]
)
def test_a_tie_goes_to_the_first_expert(mode, tokens):
    layer = experts(20, 5)
    layer.router.assign(np.tile(np.float32([-1, 1, 0, 1]), (4, 5)))
    x = np.resize(np.float32([[1, 0, 0, 0], [-0.0] * 4, [-1, 0, 0, 0]]), (tokens, 4))
    expected = np.int32([[1, 3, 5, 7, 9], [0, 1, 2, 3, 4], [0, 4, 8, 12, 16]])
    assert_close(mode(Fn(lambda x: layer.choose(x)[1], layer))(x), np.resize(expected, (tokens, 5)))


@pytest.mark.slow_on("jax", "tensorflow")
def test_it_shares_its_router_with_a_mixture_of_layers():
    stacked = experts(3, gated=False, balance_weight=0.1)
    parts = [
        keras.Sequential([L.Dense(6, "silu", False), L.Dense(4, None, False)]) for _ in range(3)
    ]
    mixture = MixtureOfExperts(parts, balance_weight=0.1)
    mixture.build(X.shape)
    mixture.router.assign(stacked.router)
    for part, *kernels in zip(parts, *values_of(stacked)[1:], strict=True):
        part.set_weights(kernels)
    found = [
        [each(X, training=True), each.losses, each.load.numpy()] for each in (stacked, mixture)
    ]
    assert_close(*found)


@pytest.mark.slow_on("jax", "tensorflow")
def test_it_learns_and_reloads(jit, tmp_path):
    layer = StackedExperts(4, 16, activation=L.PReLU(), normalize=False)
    model = keras.Sequential([keras.Input((None, 4)), StackedExperts(4, 16), layer])
    model.compile(keras.optimizers.Adam(0.02), "mse", jit_compile=jit)
    losses = model.fit(X, X, epochs=25, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    assert layer.activation.alpha.numpy().all()
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(X[:, :3]), model(X)[:, :3])


@pytest.mark.slow_on("jax", "tensorflow")
def test_mixed_precision(mixed_precision):
    layer = experts(top_k=5)
    found = layer(X)
    assert keras.backend.standardize_dtype(found.dtype) == "bfloat16"
    assert_close(ops.cast(found, "float32"), dense(layer, X, *values_of(layer)), 0.05)


def test_each_expert_starts_as_a_dense_layer_would():
    layer = StackedExperts(64, 24)
    layer.build((None, 40))
    gate, up, down = values_of(layer)[1:]
    assert [x.std() for x in (gate, up, down)] == pytest.approx([(2 / 64) ** 0.5] * 3, rel=0.02)
    assert not np.allclose(gate, up)


@pytest.mark.backends("tensorflow", "jax", reason="torch has no XLA")
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("plain", marks=pytest.mark.slow_on("jax")),
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("loop", "branch", "route")),
    ],
)
def test_it_trains_under_xla_with_sizes_that_vary(kind):
    def apply(x):
        options = {"balance_weight": 0, "track_load": False} if kind == "route" else {}
        layer = StackedExperts(3, 4, **options)
        layer.build(x.shape)
        call = {
            "plain": layer,
            "loop": lambda x: ku.smart_while(lambda x: ops.mean(x) < 9, layer, x, 2),
            "branch": lambda x: ku.smart_cond(ops.mean(x) < 9, lambda: layer(x), lambda: x),
            "route": lambda x: ku.smart_route(x[..., 0] > 0, [layer, None], x),
        }[kind]
        return Fn(call, layer)(x)

    assert_trains_as_eagerly(apply, sizes=((2, 5), (1, 50)))


@pytest.mark.slow_on("tensorflow")
def test_it_can_be_a_routed_branch(compiled_mode):
    layer = experts(balance_weight=0, track_load=False)
    routed = Fn(lambda x: ku.smart_route(x[..., 0] > 0, [None, layer], x), layer)
    expected = np.where(X[..., :1] > 0, to_numpy(dense(layer, X, *values_of(layer))), X)
    assert_close(compiled_mode(routed)(X), expected)


@pytest.mark.slow_on("jax", "tensorflow")
def test_a_tensor_says_whether_to_note_the_load():
    layer = experts()
    for is_training in (False, True):
        layer(X, training=ops.array(is_training))
        assert layer.load.numpy().sum() == pytest.approx(int(is_training))


@pytest.mark.backends("torch")
def test_it_runs_under_torchs_autocast(torch):
    layer = experts(top_k=5)
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(X)
    assert_close(found, dense(layer, X, *values_of(layer)), 0.05)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: StackedExperts(0, 4), ValueError, "`num_experts` must be at least 1"),
        (lambda: StackedExperts(4, 4.0), TypeError, "`hidden_units` must be an int"),
        (lambda: StackedExperts(1, 4), ValueError, "at most the number of experts"),
        (lambda: StackedExperts(4, 4, balance_weight=-1), ValueError, "not negative"),
        (lambda: StackedExperts(4, 4)(randn(3)), ValueError, "features"),
        (lambda: StackedExperts(4, 4)([X, X]), TypeError, "takes one tensor"),
        (lambda: StackedExperts(4, 4)(np.int32([[1]])), ValueError, "takes floats"),
        (lambda: StackedExperts(4, 4)(keras.Input((None,))), ValueError, "known number"),
    ],
)
def test_bad_arguments_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.backends("torch")
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Dynamo warns of each break in its graph.
def test_it_trains_where_torch_compiles_the_backward_pass_alone(torch):
    layer, x = StackedExperts(3, 5), ops.array(randn(6, 4)).requires_grad_()
    uncompiled = torch.compiler.disable(layer)

    def gradient():
        return torch.autograd.grad(uncompiled(x).square().sum(), x)[0]

    assert_close(torch.compile(gradient, backend="eager")(), gradient())
