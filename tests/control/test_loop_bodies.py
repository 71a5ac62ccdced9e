"""The gradient of loops whose bodies use a framework's own tools, against a Python `for`."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.control.derivatives import COMPILERS, gradient
from tests.helpers import assert_close, randn, to_numpy

X = randn(4, 3)


def plain(step, x, steps=5):
    for _ in range(steps):
        x = step(x)
    return x


def looped(step, x, steps=5, **options):
    def body(state):
        return state[0] + 1, step(state[1])

    return ku.smart_while(lambda state: state[0] < steps, body, (0, x), **options)[1]


def scanned(step, x, steps=5, **options):
    return ku.smart_scan(lambda x, _: (step(x), None), x, length=steps, **options)[0]


def bounded(step, x, steps=5):
    return looped(step, x, steps, checkpoints=3)


def dense():
    layer = L.Dense(3, "tanh", kernel_initializer=keras.initializers.GlorotUniform(0))
    layer.build(X.shape)
    return layer


def by_weights(tf, loop, step, weights):
    def run(x):
        with tf.GradientTape() as tape:
            y = loop(step, x)
        return y, tape.gradient(y, weights)

    return run


tensorflow_ways = pytest.mark.parametrize(
    ("how", "loop"),
    [
        ("eager", looped),
        ("graph", scanned),
        pytest.param("eager", bounded, marks=pytest.mark.slow),
        pytest.param("graph", looped, marks=pytest.mark.slow),
        pytest.param("xla", looped, marks=pytest.mark.slow),
    ],
)


def cut(step, x):
    return looped(step, x, max_steps=9)


# A body that reads a weight where it cannot be given a copy is not run again.
stored_ways = pytest.mark.parametrize(("how", "loop"), [("graph", looped), ("xla", cut)])


@pytest.mark.backends("tensorflow")
def test_checkpoints_are_refused_where_a_tf_function_reads_a_weight(tf):
    layer, x = dense(), ops.array(X)
    step = tf.function(lambda x: layer(x))
    with pytest.raises(ValueError, match=r"a weight that a `tf\.function`"):
        by_weights(tf, bounded, step, layer.weights)(x)
    layer.bias.assign_add(ops.ones(3))
    assert_close(step(x), layer(x))


@pytest.mark.backends("tensorflow")
@stored_ways
def test_a_tf_function_in_a_body_follows_the_weights(tf, how, loop):
    layer, x = dense(), ops.array(X)
    step = tf.function(lambda x: layer(x))
    for _ in range(2):
        found = COMPILERS[how](by_weights(tf, loop, step, layer.weights))(x)
        assert_close(found, by_weights(tf, plain, layer, layer.weights)(x), 1e-4)
        layer.bias.assign_add(0.5 * ops.ones(3))
    assert_close(step(x), layer(x))


@pytest.mark.backends("tensorflow")
@tensorflow_ways
def test_a_weight_that_the_body_assigns_has_the_gradient_of_its_reads(tf, how, loop):
    def found(compiler, loop):
        weight, memory = keras.Variable(1.5), keras.Variable(0.0, trainable=False)

        def step(x):
            weight.assign(weight * 0.9)
            memory.assign(memory + ops.sum(x) * weight)
            return ops.sin(x * weight + memory / 9)

        return compiler(by_weights(tf, loop, step, [weight]))(ops.array(X))

    assert_close(found(COMPILERS[how], loop), found(COMPILERS["eager"], plain), 1e-4)


@pytest.mark.backends("tensorflow")
@tensorflow_ways
@pytest.mark.parametrize("is_updated", [False, True])
def test_a_tape_in_a_body_reaches_the_weights(tf, how, loop, is_updated):
    def found(compiler, loop):
        layer = dense()

        def step(x):
            with tf.GradientTape() as tape:
                loss = ops.sum(layer(x) ** 2)
            by_kernel = tape.gradient(loss, layer.trainable_weights)[0]
            if is_updated:
                layer.kernel.assign_sub(0.1 * by_kernel)
            return x - 0.1 * ops.matmul(x, by_kernel)

        return compiler(by_weights(tf, loop, step, layer.weights))(ops.array(X))

    assert_close(found(COMPILERS[how], loop), found(COMPILERS["eager"], plain), 1e-3)


@pytest.mark.backends("tensorflow")
@stored_ways
def test_a_custom_gradient_in_a_body_gets_its_variables(tf, how, loop):
    weight = keras.Variable(0.5)

    @tf.custom_gradient
    def step(x):
        def backward(upstream, variables):
            return upstream * 0.5, [3 * ops.sum(upstream * x)]

        return x * weight, backward

    expected = by_weights(tf, plain, step, [weight])(ops.array(X))
    assert_close(COMPILERS[how](by_weights(tf, loop, step, [weight]))(ops.array(X)), expected, 1e-4)


@pytest.mark.backends("torch")
def test_steps_that_run_again_leave_torchs_buffers_alone(torch):
    def found(loop):
        norm, x = torch.nn.BatchNorm1d(3), torch.tensor(X, requires_grad=True)
        norm.to((y := ops.array(1.0) * x.to(ops.zeros(()).device)).device)
        loop(lambda x: (norm(x) + 1).sin(), y, 12).square().sum().backward()
        return to_numpy([x.grad, norm.weight.grad, *norm.buffers()])

    assert_close(found(bounded), found(plain), 1e-4)


@pytest.mark.backends("torch")
def test_a_body_may_hold_tensors_that_are_in_no_graph(torch):
    layer = dense()

    def step(x):
        with torch.no_grad():
            scale = layer.kernel.value.T.norm()
        return x - torch.func.grad(lambda x: layer(x).sum())(x) / scale

    found, expected = (gradient(lambda x, f=f: f(step, x, 12)) for f in (bounded, plain))
    assert_close(found(ops.array(X)), expected(ops.array(X)), 1e-4)


@pytest.mark.slow_on("tensorflow")
def test_the_second_derivative_of_a_while_in_a_scan():
    def curvature(outer, inner):
        def run(x):
            return outer(lambda y: inner(lambda z: ops.sin(z * x), y, 2), x, 2)

        return gradient(lambda x: gradient(run)(x) ** 2)

    compiler, x = list(COMPILERS.values())[-1], ops.array(X)
    assert_close(compiler(curvature(scanned, looped))(x), curvature(plain, plain)(x), 1e-3)


@pytest.mark.backends("jax")
def test_what_needs_no_gradient_may_have_none(jax):
    def slope(loop):
        def run(w):
            def step(state):
                time, x = state
                return time + 0.1, x * w + jax.pure_callback(np.sin, time, time)

            return loop(step, (ops.array(0.0), ops.array(X)))[1]

        return jax.jit(gradient(run))(X)

    assert_close(slope(looped), slope(plain), 1e-4)


@pytest.mark.slow
@pytest.mark.backends("jax")
def test_a_loop_in_a_shard_map(jax):
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows")

    def slope(loop):
        def run(x):
            return loop(lambda y: ops.sin(y * x), x)

        return jax.jit(gradient(jax.shard_map(run, mesh=mesh, in_specs=rows, out_specs=rows)))(X)

    assert_close(slope(looped), slope(plain), 1e-4)
