"""`smart_while` and `smart_scan`, against plain Python loops."""

import contextlib
import itertools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import kerasutils as ku
from tests.helpers import (
    BACKEND,
    Fn,
    assert_close,
    assert_trains_as_eagerly,
    counter,
    gradients,
    randn,
)

X = np.abs(randn(4, 3)) + 1
traced_only = pytest.mark.backends("tensorflow", "jax", reason="torch runs a plain loop")


def plain_while(cond_fn, body_fn, state, max_steps=None):
    for _ in itertools.count() if max_steps is None else range(max_steps):
        if not cond_fn(state):
            break
        state = body_fn(state)
    return state


def plain_scan(body_fn, state, xs=None, length=None):
    ys = []
    for i in range(length if xs is None else len(xs)):
        state, y = body_fn(state, None if xs is None else xs[i])
        ys.append(y)
    return state, None if ys[0] is None else ops.stack(ys)


@pytest.mark.parametrize("max_steps", [None, 4, 0])
def test_a_while_carries_a_nested_state_with_numbers(mode, max_steps):
    def call(x):
        def body(state):
            return {"x": (state["x"][0] / 2, None), "n": state["n"] + 1, "flag": True}

        init = {"x": (x, None), "n": 0, "flag": False}
        last = ku.smart_while(lambda state: ops.max(state["x"][0]) > 1, body, init, max_steps)
        return last["x"][0], last["n"], last["flag"]

    run = mode(Fn(call))
    for top, needed in ((0.5, 0), (6, 3), (100, 7)):
        steps = needed if max_steps is None else min(needed, max_steps)
        expected = (np.float32([[top]]) / 2**steps, np.int32(steps), np.array(steps > 0))
        assert_close(run(np.float32([[top]])), expected)


@pytest.mark.parametrize(("axis", "reverse"), [(1, False), (-2, True)])
def test_a_scan_stacks_nested_outputs_at_any_length(mode, axis, reverse):
    def call(x):
        def body(total, slices):
            total = total + slices["a"] * slices["b"][0]
            return total, (total, {"sign": total[:, :1] > 0})

        init = ops.zeros((ku.shape_list(x)[0], 3))
        return ku.smart_scan(body, init, {"a": x, "b": [x + 1]}, axis=axis, reverse=reverse)

    layer = Fn(call)
    for length in (4, 1, 0):
        x, order = randn(2, length, 3), slice(None, None, -1 if reverse else 1)
        sums = np.cumsum((x * (x + 1))[:, order], 1)[:, order]
        assert_close(mode(layer)(x), ((x * (x + 1)).sum(1), (sums, {"sign": sums[..., :1] > 0})))


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("xla", [False, True])
def test_one_graph_scans_every_length_and_differentiates_it(tf, xla):
    @tf.function(input_signature=[tf.TensorSpec([None, None])], jit_compile=xla, autograph=False)
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            _, sums = ku.smart_scan(lambda s, x: (s + x, s + x), tf.zeros(tf.shape(x)[1:]), x)
        return sums, tape.gradient(sums, x)

    for length in (3, 0, 5):
        x = randn(length, 2)
        assert_close(function(x), (x.cumsum(0), np.ones_like(x).cumsum(0)[::-1]))


@pytest.mark.backends("tensorflow")
def test_a_trained_scan_of_no_steps_runs_no_step(tf):
    @tf.function(input_signature=[tf.TensorSpec([None])], autograph=False)
    def function(x):
        def body(state, _):
            return (state[0] + 1, state[1] + ku.error_if(x[state[0]], x[state[0]] < 0, "no")), None

        with tf.GradientTape() as tape:
            tape.watch(x)
            (_, total), _ = ku.smart_scan(body, (0, 0.0), length=ku.shape_list(x)[0])
        return tape.gradient(total, x)

    for length in (2, 0):
        assert_close(function(tf.ones(length)), np.ones(length, "float32"))


def test_a_scan_may_run_a_number_of_times_that_is_a_size(mode):
    def call(x):
        return ku.smart_scan(lambda n, _: (n + 2, n), 0, length=ku.shape_list(x)[0])

    assert_close(mode(Fn(call))(X), (np.int32(8), np.arange(0, 8, 2, "int32")))


class Stateful(keras.Layer):
    """Writes, draws and normalises, in a branch in a scan in a while of the given kinds."""

    def __init__(self, cond, loop, scan):
        super().__init__()
        self.cond, self.loop, self.scan = cond, loop, scan
        self.norm = keras.layers.BatchNormalization(momentum=0.5)
        self.seeds = keras.random.SeedGenerator(3)
        self.tests, self.steps, self.odd = counter(), counter(), counter()

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x):
        def test(x):
            self.tests.assign_add(1)
            return ops.max(x) > 1

        def inner(x, _):
            def odd():
                self.odd.assign_add(self.steps)
                keras.random.normal((), seed=self.seeds)
                self.norm(x, training=True)
                return x

            self.steps.assign_add(1)
            return self.cond(ops.mod(self.steps, 2) == 1, odd, lambda: x / 2), None

        x = ops.cast(x, self.compute_dtype)
        return self.loop(test, lambda x: self.scan(inner, x, length=2)[0], x, 3)

    def compute_output_shape(self, shape):
        return shape


def assert_state_follows_a_plain_loop(mode, tolerance):
    plain = Stateful(lambda p, a, b: a() if p else b(), plain_while, plain_scan)
    smart = Stateful(ku.smart_cond, ku.smart_while, ku.smart_scan)
    run = mode(smart)
    for x in (X, X / 10, X * 100):
        assert_close(run(x), plain(x), tolerance)
        assert_close(*([v.numpy() for v in layer.variables] for layer in (smart, plain)), tolerance)


def test_state_follows_a_plain_loop(mode):
    assert_state_follows_a_plain_loop(mode, 1e-4)


def test_state_follows_a_plain_loop_under_mixed_precision(mode, mixed_precision):
    assert_state_follows_a_plain_loop(mode, 3e-2)


@pytest.mark.parametrize("loop", ["while", "scan"])
def test_each_step_draws_afresh_and_the_gradient_sees_the_same_draws(loop, jit):
    class Noisy(keras.Layer):
        def build(self, shape):
            self.scale = self.add_weight(shape=(), initializer="ones")
            self.draws = self.add_weight(shape=(3,), initializer="zeros", trainable=False)
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, x):
            def body(x):
                draw = keras.random.normal((1,), seed=self.seeds)
                self.draws.assign(ops.concatenate([self.draws[1:], draw]))
                return x + draw * self.scale

            if loop == "scan":
                return ku.smart_scan(lambda x, _: (body(x), None), x, length=3)[0]
            return ku.smart_while(lambda x: True, body, x, max_steps=3)

    model = keras.Sequential([keras.Input((3,)), noisy := Noisy()])
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: ops.mean(y), jit_compile=jit)
    model.train_on_batch(X, X)
    assert len(set(noisy.draws.numpy())) == 3
    assert_close(1 - noisy.scale, ops.sum(noisy.draws))


@pytest.mark.parametrize("compiled", [False, True])
def test_steps_that_are_not_taken_leave_no_nan(compiled):
    def function(x, w):
        return ku.smart_while(lambda x: x > 0, lambda x: ops.sqrt(x) - w, x, max_steps=9)

    found = gradients(function, np.float32(16), np.float32(3), compiled=compiled)
    assert_close(found, [np.float32(1 / 16), np.float32(-1.5)])


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_mask_in_the_state_survives(mode, made_inside):
    masking, pool = keras.layers.Masking(), keras.layers.GlobalAveragePooling1D()
    double = keras.layers.Activation(lambda x: x * 2)

    def call(x):
        def body(state):
            x = masking(state[0]) if made_inside else state[0]
            return double(x), state[1] + pool(x)

        init = (x if made_inside else masking(x), ops.zeros_like(x[:, 0]))
        y, total = ku.smart_while(lambda state: ops.max(state[0]) < 7, body, init, 5)
        return pool(y), total

    found = mode(Fn(call, masking, pool, double))(np.float32([[[2], [0]]]))
    assert_close(found, (np.float32([[8]]), np.float32([[6]])))


def test_a_mask_that_the_body_drops_hides_nothing_afterwards(mode):
    masking, pool = keras.layers.Masking(), keras.layers.GlobalAveragePooling1D()
    layer = Fn(lambda x: pool(ku.smart_scan(lambda x, _: (x * 2, None), masking(x), length=1)[0]))
    assert mode(layer)(np.float32([[[2], [0]]])).item() == 2


def test_a_python_number_takes_the_dtype_that_the_body_gives_it(mode):
    def call(x):
        return ku.smart_scan(lambda total, x: (ops.add(total, ops.sum(x)), None), 0, x)[0]

    assert_close(mode(Fn(call))(X), np.array(X.sum()))


@pytest.mark.parametrize("loop", ["while", "scan"])
def test_layers_first_called_in_a_body_are_built_in_shape_inference(loop):
    dense = keras.layers.Dense(3)

    def call(x):
        if loop == "while":
            return ku.smart_while(lambda x: False, dense, x, 0)
        return ku.smart_scan(lambda s, x: (s, dense(x)), 0, x, axis=1)[1]

    layer = Fn(call, dense)
    assert layer(keras.Input((None, 3))).shape == (None, None, 3)
    assert len(layer.weights) == 2


def test_layers_first_built_by_a_compiled_loop_keep_real_weights():
    class Lazy(keras.Model):
        def build(self, shape):
            self.dense = keras.layers.Dense(3)

        def call(self, x):
            return ku.smart_scan(lambda x, _: (self.dense(x), None), x, length=2)[0]

    model = Lazy()
    assert_close(model.predict_on_batch(X), model.dense(model.dense(X)))


@traced_only
def test_a_traced_body_runs_a_few_times_however_long_and_deep_the_loops_are():
    def nest(x, depth):
        def body(x):
            calls.append(depth)
            return nest(x, depth - 1) if depth else x * 1.0001

        return ku.smart_while(lambda x: ops.max(x) < 3, body, x, max_steps=20)

    calls = []
    gradients(lambda x: nest(x, 2), X / 9, compiled=True)
    assert [calls.count(depth) for depth in (2, 1, 0)] == [2, 3, 4]


@pytest.mark.backends("jax")
def test_an_eager_loop_compiles_nothing(jax, caplog):
    def run():
        return ku.smart_while(lambda x: x > 1, lambda x: x / 2, 40.0)

    run()
    with jax.log_compiles():
        last = run()
    assert not caplog.records
    assert last == 0.625


@pytest.mark.backends("jax", "torch", reason="TensorFlow vectorizes its own loop")
def test_each_example_takes_its_own_steps_in_a_vectorized_map():
    def function(x):
        return ops.vectorized_map(lambda v: ku.smart_while(lambda v: v > 1, lambda v: v / 2, v), x)

    assert_close(gradients(function, np.float32([0.5, 3, 100])), [np.float32([1, 1 / 4, 1 / 128])])


@traced_only
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda h: {"h": h[:, :1]},
            r"`state\['h'\]` changes from float32 of shape \(.*3\) to .*1\)",
        ),
        (lambda h: {"h": ops.cast(h, "int32")}, r"`state\['h'\]` changes from float32 .* to int32"),
        (lambda h: {"h": h, "more": h}, r"structure of `state` changes at `state\['more'\]`"),
    ],
)
def test_a_state_that_changes_its_form_is_refused(mode, change, message):
    class Changes(keras.Layer):
        def call(self, x):
            return ku.smart_while(lambda s: True, lambda s: change(s["h"]), {"h": x}, 2)["h"]

        def compute_output_shape(self, shape):
            return shape

    with pytest.raises(ValueError, match=message):
        mode(Changes())(X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ku.smart_while(True, abs, 1), TypeError, "`cond_fn` must be a function"),
        (lambda: ku.smart_while(abs, abs, 1, -1), ValueError, "`max_steps` must be at least 0"),
        (lambda: ku.smart_while(abs, abs, 1, 2.5), TypeError, "`max_steps` must be an int"),
        (lambda: ku.smart_while(abs, abs, "1"), TypeError, "`state` must be a tensor"),
        (lambda: ku.smart_while(lambda x: x > 0, abs, X), ValueError, "exactly one element"),
        (lambda: ku.smart_while(abs, abs, keras.Input((1,))), TypeError, "layers.Repeat"),
        (lambda: ku.smart_scan(lambda s, x: (s, x), 0), ValueError, "`xs` or `length`"),
        (lambda: ku.smart_scan(lambda s, x: s, 0, X), TypeError, "must return a pair"),
        (lambda: ku.smart_scan(lambda s, x: (s, x), 0, X, 9), ValueError, "4 for `xs`, 9 for"),
        (lambda: ku.smart_scan(lambda s, x: (s, x), 0, X, axis=2), ValueError, "out of range"),
        (lambda: ku.smart_scan(lambda s, x: (s, s), 0, X, axis=1), ValueError, "stacked on axis 1"),
    ],
)
def test_a_wrong_call_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@traced_only
@pytest.mark.slow_on("jax")
def test_nested_loops_and_branches_train_under_xla_as_they_do_eagerly():
    def apply(x):
        cell, norm = keras.layers.Dense(3, "tanh"), keras.layers.BatchNormalization(momentum=0.5)

        def refine(h):
            return ku.smart_while(lambda h: ops.max(ops.abs(h)) > 0.3, lambda h: cell(h) / 2, h, 3)

        def body(h, x):
            h = ku.smart_cond(ops.mean(x) > 0, lambda: refine(h + x), lambda: h - cell(x))
            return h, norm(h, training=True)

        def call(x):
            def scan():
                return ku.smart_scan(body, x[:, 0], x, axis=1)[1]

            return ku.smart_cond(ku.dim_size(x, 0) > 1, scan, lambda: cell(x))

        return Fn(call, cell, norm)(x)

    with (
        pytest.warns(UserWarning, match="Gradients do not exist")
        if BACKEND == "tensorflow"
        else contextlib.nullcontext()
    ):
        assert_trains_as_eagerly(apply, sizes=[(4, 3), (5, 2), (1, 4)], tolerance=2e-3)


programs = st.recursive(
    st.sampled_from(["sin", "scale", "count"]),
    lambda inner: st.tuples(st.sampled_from(["while", "scan", "if", "then"]), inner, inner),
    max_leaves=6,
)


def interpret(program, x, w, count, cond, loop, scan):
    def run(program, x):
        if program == "count":
            count.assign_add(1)
            return x + ops.cast(count, "float32") / 10
        if isinstance(program, str):
            return ops.sin(x) * 2 if program == "sin" else x * w - 0.4
        kind, a, b = program
        if kind == "then":
            return run(b, run(a, x))
        if kind == "if":
            return cond(ops.sum(x) > 1, lambda: run(a, x), lambda: run(b, x))
        if kind == "while":
            return run(b, loop(lambda x: ops.sum(x) > 0.5, lambda x: run(a, x), x, 3))
        state, ys = scan(lambda s, row: (run(a, s + row), run(b, s)), x, ops.stack([w, -w]))
        return state + ops.mean(ys, 0)

    return run(program, x)


@settings(max_examples=12)
@given(st.tuples(st.sampled_from(["while", "scan"]), programs, programs))
def test_random_programs_give_plain_pythons_values_state_and_gradients(program):
    def results(compiled, *control):
        count = counter()

        def function(x, w):
            with keras.StatelessScope([(count, 0)]):
                y = interpret(program, x, w, count, *control)
                return y * y + ops.sum(x + w) * ops.cast(count, "float32")

        return gradients(
            function, np.float32([0.9, 0.7]), np.float32([0.6, 0.8]), compiled=compiled
        )

    expected = results(False, lambda p, a, b: a() if p else b(), plain_while, plain_scan)
    assert_close(results(True, ku.smart_cond, ku.smart_while, ku.smart_scan), expected, 1e-3)
