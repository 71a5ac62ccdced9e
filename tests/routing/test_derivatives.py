"""Higher derivatives and forward mode, through the layers that route, against dense forms."""

import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils import layers
from tests.control.derivatives import COMPILERS, functional_gradient, gradient, tangent
from tests.helpers import BACKEND, assert_close, randn, staged

X = randn(7, 3)


def route():
    experts = [L.Dense(3, "tanh"), L.Dense(3, "sigmoid")]
    layer = layers.Route([*experts, None])

    def dense(x):
        options = ops.stack([*(expert(x) for expert in experts), x], 1)
        return ops.sum(options * ops.one_hot(ops.argmax(x, 1), 3)[..., None], 1)

    return lambda x: layer(x, index=ops.argmax(x, 1)), dense


def mixed(layer, x, answers):
    """Weigh the answers of all three experts, of which the least likely is left out."""
    scores = ops.softmax(ops.matmul(x, layer.router))
    scores = ops.where(scores > ops.min(scores, 1, keepdims=True), scores, 0.0)
    return ops.sum(answers * (scores / ops.sum(scores, 1, keepdims=True))[..., None], 1)


def mixture():
    layer = layers.MixtureOfExperts([L.Dense(3, "tanh") for _ in range(3)])
    return layer, lambda x: mixed(layer, x, ops.stack([e(x) for e in layer.experts], 1))


def stacked():
    layer = layers.StackedExperts(3, 4)

    def dense(x):
        gate, up = (ops.einsum("ti,eih->teh", x, w) for w in (layer.gate_kernel, layer.up_kernel))
        return mixed(layer, x, ops.einsum("teh,eho->teo", ops.silu(gate) * up, layer.down_kernel))

    return layer, dense


TRANSFORMS = {
    "gradient penalty": lambda f: gradient(lambda x: ops.square(gradient(lambda x: f(x) ** 2)(x))),
    "forward": tangent,
    "functional": functional_gradient,
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # Forward mode calls it.
@pytest.mark.slow_on("jax", "tensorflow")
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("transform", TRANSFORMS if BACKEND == "torch" else list(TRANSFORMS)[:2])
@pytest.mark.parametrize("make", [route, mixture, stacked])
def test_it_has_the_derivatives_of_running_every_expert(make, transform, compiler):
    (ours, dense), x = make(), ops.array(X)
    ours(x)  # Builds.
    transformed, compile = TRANSFORMS[transform], COMPILERS[compiler]
    # TensorFlow's forward mode must be opened outside a compiled function.
    is_outside = (BACKEND, transform) == ("tensorflow", "forward")
    found = transformed(compile(lambda x: ours(x))) if is_outside else compile(transformed(ours))
    assert_close(found(x), transformed(dense)(x), 1e-3)


@pytest.mark.slow_on("tensorflow", "jax")
def test_an_unused_output_with_an_infinite_slope_stays_out_of_the_gradient():
    def doubled(x):
        root = ops.sqrt(x[0] * 0)
        branches = [lambda rows: (2 * rows, ops.sqrt(rows * 0) * root)] * 2
        return ku.smart_route(x[:, 0] > 0, branches, x)[0]

    assert_close(staged(gradient(doubled))(ops.array(X)), 0 * X + 2)
