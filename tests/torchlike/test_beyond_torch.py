"""Variables, generators and row assignment, where Keras has its own ways; and a real port."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils import torchlike
from kerasutils.testing import check_layer
from tests.helpers import Fn, assert_close, gradients, randn, to_numpy

X = randn(4, 3)


def test_out_assigns_and_returns_a_variable(mode):
    total = keras.Variable(np.zeros(3, "float32"), trainable=False)

    def call(x):
        assert torchlike.sum(x, 0, out=total) is total
        return x

    mode(Fn(call, total))(X)
    assert_close(total.numpy(), X.sum(0))


def test_requires_grad_gives_a_trainable_variable():
    made = [torchlike.randn(2, requires_grad=True), torchlike.zeros_like(X, requires_grad=True)]
    assert all(isinstance(x, keras.Variable) and x.trainable for x in made)


class Affine(keras.Layer):
    def build(self, shape):
        self.kernel = torchlike.randn(shape[-1], 1, requires_grad=True)
        self.gain = torchlike.ones(1, requires_grad=True)
        self.power = torchlike.full((1,), 2.0, requires_grad=True)
        self.bias = torchlike.zeros(1, requires_grad=True)
        self.shift = torchlike.zeros_like(self.bias, requires_grad=True)

    def call(self, x):
        scale = torchlike.pow(self.gain, self.power)
        return torchlike.mul(torchlike.matmul(x, self.kernel), scale) + self.bias + self.shift


class Holder(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x)


def functional(layer):
    inputs = keras.Input((3,))
    return keras.Model(inputs, Fn(layer, layer)(inputs))


@pytest.mark.parametrize("wrap", [lambda layer: keras.Sequential([layer]), Holder, functional])
def test_variables_made_in_build_are_trained_when_keras_builds_the_layer(wrap):
    torchlike.manual_seed(0)
    expected = [to_numpy(torchlike.randn(3, 1)), *np.float32([[1], [2], [0], [0]])]
    torchlike.manual_seed(0)
    layer = Affine()
    model = wrap(layer)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(X, X[:, :1], shuffle=False, verbose=0)
    assert_close(layer.get_weights(), expected)
    model.optimizer.learning_rate = 0.1
    model.fit(X, X[:, :1], verbose=0)
    assert not np.allclose(layer.kernel.numpy(), expected[0])


@pytest.mark.backends("tensorflow", reason="only TensorFlow rewrites Python")
def test_build_is_recognised_when_autograph_rewrites_it(tf):
    layer = Affine()

    @tf.function
    def step(x):
        if not layer.built:
            layer.build(x.shape)
        return layer(x)

    assert_close(step(X), X @ layer.kernel.numpy())


@pytest.mark.parametrize("nested", [False, True])
def test_a_variable_made_in_a_traced_call_is_refused(compiled_mode, nested):
    layer = Fn(lambda x: x * torchlike.ones(3, requires_grad=True))
    if nested:  # `Sequential.build` calls the layer.
        layer = keras.Sequential([layer])
    with pytest.raises((TypeError, RuntimeError), match="traced `call`"):
        compiled_mode(layer)(X)


def test_manual_seed_repeats_the_draws():
    def draws(seed):
        generator = torchlike.manual_seed(seed)
        made = [
            torchlike.randn(500),
            torchlike.randn([500]),
            torchlike.randn(500, generator=generator),
        ]
        return np.array(to_numpy(made))

    first = draws(1)
    assert np.array_equal(first, draws(1))
    assert not np.isin(first, draws(2)).all(1).any()
    assert not np.array_equal(first[0], first[1])
    np.testing.assert_allclose([first.mean(), first.std()], [0, 1], atol=0.1)


@pytest.mark.parametrize("seeded", [True, False])
def test_randn_in_a_layer_is_fresh_or_refuses(mode, seeded):
    layer = Fn(
        lambda x: torchlike.randn(ku.shape_list(x), generator=layer.seeds if seeded else None)
    )
    layer.seeds = keras.random.SeedGenerator(0)
    run = mode(layer)
    try:
        is_right = not np.array_equal(run(X), run(X))
    except ValueError as refusal:
        is_right = not seeded and "generator=self.generator" in str(refusal)
    assert is_right


def test_narrow_row_set_is_differentiable_in_both(mode):
    def replace(x, new):
        return torchlike.narrow_row_set(x, 1, 3, new)

    new, expected = randn(2, 3, seed=1), X.copy()
    expected[1:3] = new
    assert_close(mode(Fn(lambda inputs: replace(*inputs)))([X, new]), expected)
    by_x, by_new = gradients(lambda *a: ops.multiply(replace(*a), X), X, new, compiled=True)
    assert_close([by_x, by_new], [X * [[1], [0], [0], [1]], X[1:3]], dtype="float32")


@pytest.mark.own_process
def test_rows_out_of_range_are_refused_at_run_time(jit):
    inputs = keras.Input((3,))
    model = keras.Model(inputs, torchlike.narrow_row_set(inputs, 2, 4, np.zeros((2, 3))))
    model.compile(jit_compile=jit)
    assert not model.predict_on_batch(X)[2:].any()
    with pytest.raises(Exception, match=r"out of range|Expected size|requested shape"):
        model.predict_on_batch(X[:3])


def variable(*shape):
    return keras.Variable(np.zeros(shape, "float32"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: torchlike.abs(X, out=ops.zeros((4, 3))), TypeError, "must be a `keras.Variable`"),
        (lambda: torchlike.abs(X, out=variable(3)), ValueError, "cannot be resized"),
        (lambda: torchlike.abs(keras.Input((3,)), out=variable(4, 3)), TypeError, "KerasTensor"),
        (lambda: torchlike.max(X, 0, out=variable(3)), TypeError, "both values and indices"),
        (
            lambda: torchlike.zeros_like(keras.Input((3,)), requires_grad=True),
            TypeError,
            "functional",
        ),
        (lambda: torchlike.ones(2, dtype="int32", requires_grad=True), TypeError, "float variable"),
        (lambda: torchlike.sub(X > 0, X > 1), TypeError, "two bools"),
        (lambda: torchlike.full((1,), 2.5, dtype="complex64"), TypeError, "a real one"),
        (lambda: torchlike.mul(X, np.complex64(1j)), TypeError, "complex numbers"),
        (lambda: torchlike.max(X, 0, other=X), TypeError, "not both"),
        (lambda: torchlike.full((2,), X), TypeError, "rank 0"),
        (lambda: torchlike.zeros(None, 3), TypeError, "shape_list"),
        (lambda: torchlike.zeros(2, pin_memory=True), TypeError, "pin_memory"),
        (lambda: torchlike.zeros(2, device="moon"), ValueError, "`device`"),
        (lambda: torchlike.chunk(keras.Input((3,)), 2), ValueError, "static size"),
        (lambda: torchlike.sum(X, 2), ValueError, "out of range"),
        (lambda: torchlike.mean(np.int32([1])), TypeError, "takes floats"),
        (lambda: torchlike.dot(X, X[:, :1]), ValueError, "last axes"),
        (lambda: torchlike.div(X, 2, rounding_mode="up"), ValueError, "rounding_mode"),
        (lambda: torchlike.narrow_row_set(X, 3, 5, X[:2]), ValueError, "out of range"),
        (lambda: torchlike.narrow_row_set(X, -1, 1, X[:2]), ValueError, "out of range"),
        (lambda: torchlike.narrow_row_set(X, 0, 2, X[:1]), ValueError, r"shape \(2, 3\)"),
    ],
)
def test_what_is_not_supported_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()


PAIRWISE = ["add", "sub", "mul", "div", "pow", "clamp", "min", "max", "matmul", "dot"]


@pytest.mark.parametrize("name", [*PAIRWISE, "cat", "stack", "narrow_row_set"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_variable_that_a_functional_model_would_not_train_is_refused(name, order):
    a, b = [keras.Input(batch_shape=(3, 3)), variable(3, 3)][::order]
    arguments = {"cat": [[a, b]], "stack": [[a, b]], "narrow_row_set": [a, 0, 3, b]}
    with pytest.raises(TypeError, match="neither track nor train"):
        getattr(torchlike, name)(*arguments.get(name, [a, b]))


@pytest.mark.parametrize(
    "name", [*PAIRWISE, "sqrt", "rsqrt", "abs", "sum", "prod", "mean", "zeros_like"]
)
def test_complex_numbers_are_refused(name):
    z = ops.convert_to_tensor(np.complex64([3j]))
    with pytest.raises(TypeError, match="complex numbers"):
        getattr(torchlike, name)(*[z] * (1 + (name in PAIRWISE)))


class PortedAttention(keras.Layer):
    def __init__(self, width, heads, **kwargs):
        super().__init__(**kwargs)
        self.width, self.heads = width, heads
        self.qkv = keras.layers.Dense(3 * width)
        self.out = keras.layers.Dense(width)

    def call(self, x):
        normed = torchlike.mul(x, torchlike.rsqrt(torchlike.mean(x * x, -1, keepdim=True) + 1e-6))
        parts = torchlike.chunk(self.qkv(normed), 3, dim=-1)
        q, k, v = (torchlike.stack(torchlike.chunk(p, self.heads, dim=-1), dim=1) for p in parts)
        scores = torchlike.div(torchlike.matmul(q, ops.swapaxes(k, 2, 3)), q.shape[-1] ** 0.5)
        mixed = torchlike.matmul(torchlike.softmax(torchlike.clamp(scores, max=2.0), dim=-1), v)
        return torchlike.add(
            x, self.out(torchlike.flatten(ops.swapaxes(mixed, 1, 2), 2)), alpha=0.5
        )


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_ported_attention_block_gives_torchs_numbers_and_passes_the_checks(torch):
    class Attention(torch.nn.Module):
        def __init__(self, width, heads):
            super().__init__()
            self.width, self.heads = width, heads
            self.qkv = torch.nn.Linear(width, 3 * width)
            self.out = torch.nn.Linear(width, width)

        def forward(self, x):
            normed = torch.mul(x, torch.rsqrt(torch.mean(x * x, -1, keepdim=True) + 1e-6))
            parts = torch.chunk(self.qkv(normed), 3, dim=-1)
            q, k, v = (torch.stack(torch.chunk(p, self.heads, dim=-1), dim=1) for p in parts)
            scores = torch.div(torch.matmul(q, torch.swapaxes(k, 2, 3)), q.shape[-1] ** 0.5)
            mixed = torch.matmul(torch.softmax(torch.clamp(scores, max=2.0), dim=-1), v)
            return torch.add(x, self.out(torch.flatten(torch.swapaxes(mixed, 1, 2), 2)), alpha=0.5)

    x, original, port = randn(3, 5, 8), Attention(8, 2), PortedAttention(8, 2)
    port(x)
    port.set_weights([p.detach().numpy().T for p in original.parameters()])
    assert_close(port(x), original(torch.tensor(x)).detach().numpy())
    check_layer(lambda: PortedAttention(8, 2), x, dynamic_axes=[1])
