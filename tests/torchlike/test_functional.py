"""`torchlike.nn.functional`, and the new shapes at unknown sizes, with real torch as the oracle."""

import keras
import numpy as np
import pytest

import kerasutils as ku
from kerasutils import torchlike
from tests.helpers import Fn, assert_close, gradients, randn, slow_modes

torch = pytest.importorskip("torch")
F = torchlike.nn.functional


def attention(t, f, x, w):
    heads = t.transpose(t.unflatten(x, -1, (2, 2)), 1, 2)
    visible = t.unsqueeze(x[..., 0] > 0.8, 1)[..., None, :]  # Some rows see nothing.
    attend = f.scaled_dot_product_attention
    return [
        attend(heads, heads, heads, visible),
        attend(heads, heads, heads, t.where(visible, 0.5, -np.inf), scale=2.0),
        attend(heads[:, :, :2], heads, heads, is_causal=True),
        attend(heads, heads[:, :1], heads[:, :1], enable_gqa=True),
    ]


def by_sizes(t, f, x, w):
    batch, length, _ = x.shape if t is torch else ku.shape_list(x)
    positions = t.broadcast_to(t.arange(1, length + 1), (batch, -1))
    return [
        t.reshape(t.reshape(x, (batch, length, -1, 2)), (-1, 4)),
        t.mul(t.tril(t.ones(length, length)), t.sum(x)),
        t.mul(t.gather(x[..., 0], 1, t.sub(length, positions)), t.arange(0, 2 * length, 2)),
    ]


CALLS = {
    "linear": lambda t, f, x, w: [f.linear(x, w, w[:, 0]), f.linear(x, w[0])],
    "embedding": lambda t, f, x, w: [f.embedding(t.argmax(x[..., :3], -1), w, padding_idx=-2)],
    "layer_norm": lambda t, f, x, w: [f.layer_norm(x, (4,), w[0], w[1], 0.1), f.layer_norm(x, [4])],
    "activations": lambda t, f, x, w: [
        f.gelu(x),
        f.gelu(x, approximate="tanh"),
        f.relu(x),
        f.silu(x),
    ],
    "softmax": lambda t, f, x, w: [f.softmax(x, dim=1)],
    "normalize": lambda t, f, x, w: [f.normalize(x), f.normalize(x, 1, -1), f.normalize(x, np.inf)],
    "attention": attention,
    "sizes": by_sizes,
}
X, W = randn(2, 5, 4), randn(3, 4, seed=1)


def expected(name, x):
    return [
        y.numpy() for y in CALLS[name](torch, torch.nn.functional, torch.tensor(x), torch.tensor(W))
    ]


def everything(x):
    w = keras.ops.convert_to_tensor(W)
    return [y for call in CALLS.values() for y in call(torchlike, F, x, w)]


@slow_modes("jax:eager", "tensorflow:xla", "tensorflow:stateless")
def test_values(mode):
    assert_close(mode(Fn(everything))(X), [y for name in CALLS for y in expected(name, X)], 1e-4)


@pytest.mark.parametrize("name", CALLS)
def test_gradients(name):
    def total(t, f, x, w):
        return sum(t.sum(t.mul(y, t.tanh(y))) for y in CALLS[name](t, f, x, w))

    tensors = [torch.tensor(a, requires_grad=True) for a in (X, W)]
    found = torch.autograd.grad(
        total(torch, torch.nn.functional, *tensors), tensors, materialize_grads=True
    )
    ours = gradients(lambda x, w: total(torchlike, F, x, w), X, W, compiled=True)
    assert_close(ours, [gradient.numpy() for gradient in found], 1e-3)


def test_unknown_lengths_in_a_functional_model_that_is_saved(tmp_path):
    inputs, names = keras.Input((None, 4)), ["attention", "normalize", "activations", "softmax"]
    outputs = [y for name in names for y in CALLS[name](torchlike, F, inputs, None)]
    assert outputs[0].shape == (None, 2, None, 2)
    keras.Model(inputs, outputs).save(tmp_path / "m.keras")
    found = keras.saving.load_model(tmp_path / "m.keras").predict_on_batch(X)
    assert_close(found, [y for name in names for y in expected(name, X)], 1e-4)


def test_a_zero_vector_is_normalized_to_zero_with_a_finite_gradient():
    assert np.isfinite(gradients(F.normalize, np.zeros((1, 3), "float32"))[0]).all()


def test_attention_drops_weights_with_the_layers_generator():
    x, generator = torchlike.ones(1, 200, 1), keras.random.SeedGenerator(0)
    y = ku.constant_value(F.scaled_dot_product_attention(x, x, x, None, 0.5, generator=generator))
    assert y.std() > 0.01
    assert y.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.linear(X, W.T), ValueError, "outputs, inputs"),
        (lambda: F.embedding(np.array([3]), W), ValueError, "holds 3"),
        (lambda: F.layer_norm(X, (5,)), ValueError, "normalized_shape"),
        (lambda: F.relu(X, inplace=True), ValueError, "inplace"),
        (lambda: F.scaled_dot_product_attention(X, X, X, None, 0.1), ValueError, "generator"),
        (lambda: torchlike.reshape(X, (3, -1)), ValueError, "Cannot reshape"),
        (
            lambda: torchlike.reshape(keras.Input(batch_shape=(2, 2)), (3,)),
            ValueError,
            "Cannot reshape",
        ),
        (lambda: torchlike.squeeze(keras.Input((1,))), ValueError, "cannot tell"),
        (lambda: torchlike.split(X, [1, 2]), ValueError, "do not add up"),
        (lambda: torchlike.permute(X, (0, 0, 1)), ValueError, "each dimension"),
        (lambda: torchlike.broadcast_to(X, (3, 5, 4)), ValueError, "Cannot broadcast"),
        (lambda: torchlike.where(X, X, X), TypeError, "bool tensor"),
        (lambda: torchlike.gather(W, 0, np.array([[-1]])), ValueError, "holds -1"),
        (lambda: torchlike.topk(X, 9), ValueError, "is shorter"),
        (lambda: torchlike.arange(3, 0), ValueError, "`step`"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
