"""The gradient of loops whose bodies use a framework's own tools, against a Python `for`."""

import functools
import random
import weakref
from collections import Counter
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.control.derivatives import COMPILERS, functional_gradient, gradient, tangent
from tests.helpers import Fn, assert_close, randn, to_numpy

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


@pytest.mark.backends("tensorflow")
def test_the_gradient_fails_if_a_weight_behind_a_tf_function_has_changed_since(tf):
    layer = dense()
    with tf.GradientTape() as tape:
        y = bounded(tf.function(lambda x: layer(x)), ops.array(X))
    layer.bias.assign_add(ops.ones(3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="has been assigned since"):
        tape.gradient(y, layer.weights)


@pytest.mark.backends("tensorflow")
def test_a_tf_function_may_not_read_what_the_body_writes(tf):
    scale = keras.Variable(0.5, trainable=False)
    (scaled := tf.function(lambda x: x * scale))(x := ops.array(X))

    def step(x):
        scale.assign(scale * 2)
        return scaled(x)

    with pytest.raises(ValueError, match="where the write would be missed"):
        COMPILERS["graph"](lambda x: looped(step, x))(x)


@pytest.mark.slow
@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("loop", [looped, scanned])
def test_a_rematerialized_layer_in_a_body_needs_no_bound(tf, loop, jit):
    with keras.RematScope("full"):
        layer = dense()
    run = by_weights(tf, loop, layer, layer.weights)
    found = tf.function(run, [tf.TensorSpec([None, 3])], autograph=False, jit_compile=jit)(X)
    assert_close(found, by_weights(tf, plain, layer, layer.weights)(ops.array(X)), 1e-4)


@pytest.mark.slow
@pytest.mark.backends("tensorflow")
def test_the_second_derivative_by_a_weight_behind_a_tf_function(tf):
    def penalty(loop):
        def run(x):
            with tf.GradientTape() as tape:
                total = ops.sum(by_weights(tf, loop, step, layer.weights)(x)[1][0] ** 2)
            return tape.gradient(total, layer.weights)

        return run

    layer, x = dense(), ops.array(X)
    step = tf.function(lambda x: layer(x))
    assert_close(COMPILERS["xla"](penalty(looped))(x), penalty(plain)(x), 1e-3)


@pytest.mark.backends("tensorflow")
@tensorflow_ways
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
@tensorflow_ways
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


@pytest.mark.slow_on("tensorflow")
@pytest.mark.parametrize("loop", [looped, bounded])
def test_a_second_derivative_by_what_the_first_left_alone(loop):
    def mixed(loop):
        def run(x, w):
            return loop(lambda state: (state[0] * state[1], state[1] * w), (x, ops.ones(())), 3)[0]

        return gradient(lambda w: gradient(lambda x: run(x, w))(ops.array(1.0)))

    assert float(to_numpy(list(COMPILERS.values())[-1](mixed(loop))(ops.array(2.0)))) == 12


@pytest.mark.slow_on("tensorflow")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_forward_mode_over_the_gradient_of_a_loop_with_checkpoints():
    def curvature(loop):
        return tangent(functional_gradient(lambda x: loop(lambda y: ops.sin(y * x), x)))

    assert_close(curvature(bounded)(ops.array(X)), curvature(plain)(ops.array(X)), 1e-3)


@pytest.mark.slow
@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("jit", [False, True])
def test_two_tapes_around_a_function_with_an_open_size(tf, jit):
    def curvature(function):
        return gradient(lambda x: gradient(function)(x) ** 2)(ops.array(X))

    options = {"input_signature": [tf.TensorSpec([None, 3])], "jit_compile": jit}
    found = curvature(tf.function(lambda x: looped(ops.sin, x), autograph=False, **options))
    assert_close(found, curvature(lambda x: plain(ops.sin, x)), 1e-3)


@pytest.mark.backends("jax")
def test_the_second_derivative_of_a_while_in_one_of_jaxs_scans(jax):
    def curvature(inner):
        def run(x):
            def step(y, _):
                return inner(lambda z: ops.sin(z * x), y, 2), None

            return jax.lax.scan(step, x, length=2)[0]

        return jax.jit(gradient(lambda x: gradient(run)(x) ** 2))(X)

    assert_close(curvature(looped), curvature(plain), 1e-3)


@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize("values", [[0, 3, 2], [0, 0, 2], [0, 0, 0]])
def test_a_product_at_repeated_indices_has_higher_derivatives_at_zeros(values):
    def third(function):
        for _ in range(3):
            function = (lambda f: lambda x: gradient(f)(x) * ops.array([1.0, 2, 3]) + x * x * x)(
                function
            )
            yield function(ops.array(values, "float32"))

    def by_at(x):
        return (ku.at(ops.array([2.0, 5]))[ops.array([0, 0, 0])].multiply(x)[0] + 1) ** 2

    assert_close(list(third(by_at)), list(third(lambda x: (2 * x[0] * x[1] * x[2] + 1) ** 2)), 1e-4)


@pytest.mark.slow
@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("how", ["eager", "xla"])
def test_the_third_derivative_of_a_route(tf, how):
    def third(function):
        return gradient(lambda x: gradient(gradient(function))(x) ** 2)

    def routed(x):
        return ku.smart_route(x[:, 0] > 0, [layer, ops.sin], x)

    layer, run = dense(), third(routed)
    if how == "xla":
        run = tf.function(run, [tf.TensorSpec([None, 3])], autograph=False, jit_compile=True)
    expected = third(lambda x: ops.where(x[:, :1] > 0, ops.sin(x), layer(x)))
    assert_close(run(ops.array(X)), expected(ops.array(X)), 1e-3)


@pytest.mark.backends("tensorflow")
def test_forward_mode_by_the_kernels_of_stacked_experts(tf):
    (layer := ku.layers.StackedExperts(3, 4))(X)
    kernel = layer.trainable_weights[-1].value  # The output is linear in it.
    with tf.autodiff.ForwardAccumulator(kernel, tf.identity(kernel)) as accumulator:
        y = layer(X)
    assert_close(accumulator.jvp(y), y)


@pytest.mark.backends("torch")
def test_a_vectorized_hessian_of_stacked_experts(torch):
    layer = ku.layers.StackedExperts(3, 4)

    def hessian(**options):
        return torch.autograd.functional.hessian(lambda x: layer(x).sum(), ops.array(X), **options)

    assert_close(hessian(vectorize=True), hessian(), 1e-4)


@pytest.mark.backends("torch")
def test_steps_that_run_again_leave_the_bodys_own_records_alone(torch):
    module, totals, seen = torch.nn.Module(), {"steps": 0}, []
    module.register_buffer("steps", torch.zeros(()))

    class Counter(keras.Layer):
        shared = 0

        def build(self):
            self.n, self.tensor, self.array, self.late = 0, torch.zeros(()), np.zeros(1), None

        def call(self, x):
            self.n += 1
            Counter.shared += 1
            self.tensor += 1
            self.array += 1
            self.late = SimpleNamespace(n=5) if self.n == 5 else self.late
            if len(seen) > 5:
                self.late.n += 1
            return ops.sin(x)

    def step(x):
        module.steps += 1
        totals["steps"] += 1
        seen.append(None)
        return model(x)

    model = keras.Sequential([keras.Input((3,)), own := Counter()])
    own.build()
    Counter.shared = 0
    gradient(lambda x: bounded(step, x, 12))(ops.array(X))
    assert [int(module.steps), totals["steps"], len(seen), own.n, Counter.shared] == [12] * 5
    assert [int(own.tensor), own.array[0], own.late.n] == [12] * 3


@pytest.mark.backends("torch")
def test_steps_that_cannot_be_taken_back_do_not_run_again(tmp_path):
    with (tmp_path / "log").open("w") as log, pytest.raises(ValueError, match="change `log`"):
        gradient(lambda x: bounded(lambda x: x * log.write("."), x, 12))(ops.array(X))
    assert (tmp_path / "log").read_text() == "." * 12


@pytest.mark.backends("tensorflow", "torch", reason="JAX's variables are values")
def test_a_body_may_assign_a_trainable_weight_that_holds_infinity():
    best = keras.Variable(-np.inf)

    def step(x):
        best.assign(ops.maximum(best, ops.max(x)))
        return x / 2

    list(COMPILERS.values())[-1](lambda x: bounded(step, x))(ops.array(X))
    assert_close(to_numpy(best), X.max())


@pytest.mark.slow
@pytest.mark.backends("jax")
def test_a_typed_key_in_the_state_and_a_mean_over_a_mapped_axis(jax):
    def step(state):
        (key, own), x = jax.random.split(state[0]), state[1]
        return key, ops.sin(x - jax.lax.pmean(x, "rows") / 2 + jax.random.normal(own, x.shape))

    def slope(loop):
        run = jax.vmap(lambda x: loop(step, (jax.random.key(0), x))[1], axis_name="rows")
        return jax.jit(gradient(run))(X)

    assert_close(slope(looped), slope(plain), 1e-4)


@pytest.mark.backends("jax")
def test_forward_mode_names_the_stock_loop_in_a_body(jax):
    def step(x):
        return jax.lax.while_loop(lambda x: x.max() > 0.1, lambda x: x / 2, x)

    with pytest.raises(ValueError, match=r"Write it with `kerasutils\.smart_while`"):
        jax.jit(tangent(lambda x: looped(step, x)))(X)


def _with_a_detached_memory(torch, loop, x):
    own = SimpleNamespace(memory=x * 2)
    y = loop(lambda h: (h + own.memory).sin(), x, 12)
    own.memory = own.memory.detach()
    return y, []


def _with_a_cell_whose_masks_are_reset(torch, loop, x):
    cell = L.GRUCell(3, dropout=0.3, recurrent_dropout=0.3, seed=1)
    y = loop(lambda h: cell(x, [h], training=True)[0], x, 12)
    cell.reset_dropout_mask()
    cell.reset_recurrent_dropout_mask()
    return y, []


def _with_spectral_norm_and_a_hook(torch, loop, x):
    inner, seen = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(3, 3)), []
    inner.register_forward_hook(lambda *_: seen.append(0))
    layer = L.TorchModuleWrapper(torch.nn.Sequential(inner, torch.nn.Tanh()).to(x.device))
    return loop(layer, x, 12), [seen, *inner.buffers()]


def _with_a_cut_every_few_steps(torch, loop, x):
    class Truncating(keras.Model):
        def step(self, h):
            self.steps += 1
            flags["cut"] = not flags["cut"] if self.steps % 4 in (0, 3) else flags["cut"]
            return dense_layer(h.detach() + x if flags["cut"] else h)

    (model := Truncating()).steps, flags, dense_layer, seen = 0, {"cut": False}, dense(), []
    dense_layer.register_forward_hook(lambda *_: seen.append(0))
    return loop(model.step, x, 12), [[model.steps, flags["cut"]], seen]


def _with_totals_that_grow_in_place(torch, loop, x):
    own, total = SimpleNamespace(total=x.sum() * 0), x.sum() * 0

    def step(h):
        nonlocal total
        own.total += h.square().sum()
        total += h.sum()
        return h.sin()

    return loop(step, x, 12) + (own.total + total) / 99, [own.total, total]


def _with_a_broadcast_constant(torch, loop, x):
    scale = torch.ones(1, device=x.device).expand(x.shape)
    return loop(lambda h: (h * scale).sin(), x, 12), []


def _with_generators_and_counters(torch, loop, x):
    own, rng, counts = torch.Generator().manual_seed(0), random.Random(0), Counter()
    log, total = np.zeros(12), torch.zeros(())

    def step(h):
        log[counts["steps"]] = rng.random()
        counts["steps"] += 1
        total.data.add_(1)
        return (h * log.sum() / 9 + torch.randn(3, generator=own).to(x.device)).sin()

    return loop(step, x, 12), [log, total, counts.values(), own.get_state()]


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    "program",
    [
        _with_a_detached_memory,
        _with_a_cell_whose_masks_are_reset,
        _with_spectral_norm_and_a_hook,
        _with_a_cut_every_few_steps,
        _with_totals_that_grow_in_place,
        _with_a_broadcast_constant,
        _with_generators_and_counters,
    ],
)
def test_steps_that_run_again_see_the_objects_as_they_were(torch, program):
    def found(loop):
        keras.utils.set_random_seed(0)
        y, records = program(torch, loop, x := ops.array(X).requires_grad_())
        y.square().sum().backward()
        return to_numpy([x.grad, *(z if torch.is_tensor(z) else np.array([*z]) for z in records)])

    assert_close(found(bounded), found(plain), 1e-4)


@pytest.mark.backends("torch")
def test_a_result_that_is_kept_in_an_attribute_keeps_no_earlier_graph(torch):
    own, x = SimpleNamespace(last=None, steps=0), ops.array(X).requires_grad_()

    def step(h):
        own.steps += 1
        return h.sin()

    own.last = bounded(step, x, 12)
    first, own.last = weakref.ref(own.last), bounded(step, x, 12)
    assert first() is None


@pytest.mark.slow
@pytest.mark.backends("jax")
@pytest.mark.parametrize("loop", [looped, functools.partial(scanned, checkpoints=3)])
def test_derivatives_of_a_mapped_loop_that_was_traced_first(jax, loop):
    def found(loop):
        def run(w, x):  # The time is the same for every row.
            x, time = loop(lambda s: (ops.sin(s[0] * w * s[1]), s[1] * 1.1), (x, w[0]))
            return x * time

        def forces(w):
            return jax.vmap(gradient(lambda x: run(w, x)))(X) ** 2 + jax.jacfwd(run, 1)(w, X[0])[0]

        mapped = jax.jit(jax.vmap(run, (None, 0)))
        return gradient(lambda w: mapped(w, X))(X[0]), gradient(jax.jit(forces))(X[0])

    assert_close(found(loop), found(plain), 1e-3)


@pytest.mark.backends("tensorflow")
def test_a_weight_that_is_read_under_remat_and_beside_it_trains_under_xla():
    def trained(loop, jit):
        layer = dense()
        step = lambda x: keras.remat(lambda x: layer(x))(x) + layer.bias  # noqa: E731
        model = keras.Sequential([keras.Input((3,)), Fn(lambda x: loop(step, x, 3), layer)])
        model.compile("sgd", "mse", jit_compile=jit, run_eagerly=not jit)
        model.train_on_batch(X, X)
        return model.get_weights()

    assert_close(trained(looped, True), trained(plain, False), 1e-4)


@pytest.mark.backends("jax")
def test_two_maps_around_a_traced_loop_keep_their_axes(jax):
    def run(x, steps):
        return looped(lambda y: y * 2, x, steps)

    table, steps = jax.vmap(jax.vmap(jax.jit(run), (None, 0)), (0, None)), np.int32([1, 3, 4])
    found = jax.jvp(lambda x: table(x, steps), [np.float32([1, 10])], [np.float32([1, -1])])
    assert_close(found, tuple(np.outer(x, 2**steps).astype("float32") for x in ([1, 10], [1, -1])))


@pytest.mark.slow
@pytest.mark.backends("tensorflow")
def test_a_loss_that_is_added_under_remat_reaches_the_weights(tf):
    layer = L.Dense(3, "tanh", activity_regularizer="l2")
    layer.build(X.shape)

    def slope(loop, step):
        outer = Fn(lambda x: loop(step, x, 3), layer)
        return lambda x: by_weights(
            tf, lambda f, x: f(x) + sum(outer.losses), outer, layer.weights
        )(x)

    found = COMPILERS["xla"](slope(looped, keras.remat(lambda x: layer(x))))(ops.array(X))
    assert_close(found, slope(plain, layer)(ops.array(X)), 1e-4)
