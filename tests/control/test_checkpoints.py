"""The gradient of a loop that keeps only some of its states, against arithmetic in NumPy."""

import gc
import itertools
import types
import weakref

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.control.derivatives import COMPILERS, gradient
from tests.helpers import (
    BACKEND,
    KERAS,
    Fn,
    assert_close,
    assert_trains_as_eagerly,
    counter,
    gradients,
    randn,
    staged,
)

X, W = randn(3), np.float32(0.01)
frees_at_once = pytest.mark.skipif(
    KERAS < (3, 13), reason="on torch, its `tree.flatten` leaves tensors in reference cycles"
)


def turned(x, w, steps, **options):
    """The step depends on its number, so one that is run out of turn shows."""

    def body(state):
        number, x = state
        return number + 1, x + w * ops.sin(x + ops.cast(number, "float32"))

    return ku.smart_while(lambda state: state[0] < steps, body, (0, x), **options)[1]


def turned_gradients(steps):
    x, by_x, by_w = X.astype(float), np.ones(3), np.zeros(3)
    for number in range(steps):
        slope = 1 + W * np.cos(x + number)
        by_x, by_w, x = by_x * slope, by_w * slope + np.sin(x + number), x + W * np.sin(x + number)
    return [by_x.astype("float32"), np.float32(by_w.sum())]


@pytest.mark.parametrize(
    "checkpoints", [None, 1, 4, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 7))]
)
def test_one_program_differentiates_any_number_of_steps(checkpoints):
    def both(x, w, steps):
        def function(inputs):
            return turned(inputs[:3], inputs[3], steps, checkpoints=checkpoints)

        found = gradient(function)(ops.append(x, w))
        return [found[:3], found[3]]

    run, long = staged(both), [67, 68, 135, 700] if BACKEND != "torch" else []
    for steps in [*range(9), 11, 12, 13, 21, *long]:
        found = run(*map(ops.convert_to_tensor, (X, W, np.int32(steps))))
        assert_close(found, turned_gradients(steps), 2e-4)


@pytest.mark.parametrize("how", COMPILERS)
def test_a_scan_with_checkpoints_has_the_gradient_of_one_without(how):
    def scanned(xs, **options):
        last, ys = ku.smart_scan(lambda h, x: (ops.tanh(h + x), h * x), xs[0], xs, **options)
        return ops.sin(ys) * last

    xs = ops.convert_to_tensor(randn(11, 2))
    found = COMPILERS[how](gradient(lambda xs: scanned(xs, checkpoints=3)))(xs)
    assert_close(found, gradient(scanned)(xs))


class Noisy(keras.Layer):
    """Each step draws, normalises, adds a loss and counts. Dropout inherits `training`."""

    def __init__(self, checkpoints):
        super().__init__()
        self.checkpoints, self.tests = checkpoints, counter()
        self.dense = keras.layers.Dense(3, "tanh", activity_regularizer="l2")
        self.drop = keras.layers.Dropout(0.3, seed=1)
        self.norm = keras.layers.BatchNormalization(momentum=0.5)

    def build(self, shape):
        self.dense.build(shape)
        self.norm.build(shape)

    def call(self, x):
        def test(state):
            self.tests.assign_add(1)
            return state[0] < 9

        def body(state):
            return state[0] + 1, self.norm(self.drop(self.dense(state[1] + x)))

        x = ku.smart_while(test, body, (0, x), checkpoints=self.checkpoints)[1]
        return self.drop(x)  # By now `x` and the seed are no longer what the body read.


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_step_that_is_run_again_draws_the_same_and_writes_nothing(jit):
    def train(checkpoints, **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), Noisy(checkpoints)])
        model.compile(keras.optimizers.SGD(0.01), "mse", **options)
        losses = [np.float32(model.train_on_batch(randn(8, 3), randn(8, 3, seed=1))) for _ in "ab"]
        return losses, [variable.numpy() for variable in model.variables]

    if BACKEND == "tensorflow" and jit:  # XLA draws other numbers than an eager op.
        expected = train(None, jit_compile=True)
    else:
        expected = train(None, jit_compile=False, run_eagerly=True)
    assert_close(train(2, jit_compile=jit, run_eagerly=not jit), expected, 1e-3)


def scratch_states(function, x, *others):
    """Count how many copies of `x` would fit in the memory that the compiled function needs."""
    compiled = staged(function).lower(x, *others).compile()
    return compiled.memory_analysis().temp_size_in_bytes / x.nbytes


@pytest.mark.backends("jax", reason="it tells the memory of a compiled function")
@pytest.mark.parametrize(
    ("size", "options", "most"),
    [
        (2**12, {}, 110),
        (2**12, {"max_steps": 10**6}, 110),
        (2**12, {"checkpoints": 5}, 15),
        (2**24, {}, 18),
    ],
)
def test_memory_follows_the_checkpoints_and_not_the_steps(size, options, most):
    def run(x, steps):
        return gradient(lambda x: turned(x, W, steps, **options))(x)

    assert 5 <= scratch_states(run, np.empty(size, "float32"), np.int32(0)) <= most


@pytest.mark.backends("jax", reason="it tells the memory of a compiled function")
def test_a_loop_that_is_not_differentiated_keeps_no_checkpoint():
    x = np.empty(2**12, "float32")
    assert scratch_states(lambda x, steps: turned(x, W, steps), x, np.int32(0)) < 4


@pytest.mark.backends("jax", reason="a compiled loop can count its runs on the host")
@pytest.mark.parametrize(
    ("steps", "most"), [(60, 2), pytest.param(9000, 3.7, marks=pytest.mark.slow)]
)
def test_a_step_runs_only_a_few_times(jax, steps, most):
    runs = itertools.count()

    @jax.custom_jvp
    def counted(x):
        return jax.pure_callback(lambda x: (next(runs), x)[1], x, x)

    counted.defjvps(lambda tangent, *_: tangent)

    def function(x):
        return ku.smart_while(
            lambda s: s[0] < steps, lambda s: (s[0] + 1, ops.sin(counted(s[1]))), (0, x)
        )[1]

    staged(gradient(function))(ops.ones(())).block_until_ready()
    assert 2 <= next(runs) / steps <= most


@pytest.mark.backends("torch", reason="the others trace the body")
class TestRunningPythonAgain:
    @frees_at_once
    def test_only_the_checkpoints_stay_alive(self):
        alive, counts = weakref.WeakSet(), []

        def body(x):
            alive.add((y := ops.tanh(x)).untyped_storage())
            counts.append(len(alive))
            return y

        gradients(lambda x: ku.smart_while(lambda x: True, body, x, 200, checkpoints=6), X)
        assert max(counts) <= 9
        assert len(counts) <= 5 * 200

    @frees_at_once
    def test_a_graph_that_is_dropped_frees_its_checkpoints(self):
        x = ops.convert_to_tensor(X).requires_grad_()
        body = Fn(ops.tanh)
        reference = weakref.ref(body)
        ku.smart_while(lambda x: True, body, x, 5, checkpoints=2)
        del body
        gc.collect()
        assert reference() is None

    def test_a_body_that_holds_the_result_is_freed_by_the_next_loop(self):
        def run(x):
            x = ku.smart_while(lambda x: True, lambda h: ops.tanh(h * x), x, 5, checkpoints=2)
            return weakref.ref(x), x

        x = ops.convert_to_tensor(X).requires_grad_()
        dropped, (_, kept) = run(x)[0], run(x)
        last = run(x)[1]
        gc.collect()
        assert dropped() is None
        assert_close(gradient(lambda _: kept)(x), gradient(lambda _: last)(x))

    @pytest.mark.parametrize("checkpoints", [1, 3, 8])
    @pytest.mark.parametrize("order", [1, 2])
    def test_a_body_may_read_and_leave_tensors_anywhere(self, checkpoints, order):
        def function(w, **options):
            # Each capture is made from the one before, and the last is first read in a late step.
            box = types.SimpleNamespace(a=ops.sin(w), left=[])
            box.b = box.a * w
            box.c = ops.cos(box.b)
            box.a.register_hook(lambda upstream: 2 * upstream)

            def body(state):
                number, (h, same) = state[0], state[1:]
                h, change = h + 0, ops.sin(h * box.a + box.b) * w
                h += 0.1 * (change + box.c if number > 11 else change)
                if number == 7 and not box.left:
                    box.left.append(h * h)
                return number + 1, h, same

            _, h, same = ku.smart_while(lambda s: s[0] < 23, body, (0, w, box.b), **options)
            return h * same + box.left[0]

        def derivative(**options):
            first = gradient(lambda w: function(w, **options))
            return (first if order == 1 else gradient(first))(ops.convert_to_tensor(X))

        assert_close(derivative(checkpoints=checkpoints), derivative(), 1e-4)

    def test_a_state_in_an_attribute_keeps_its_gradient(self):
        def function(x, **options):
            box = types.SimpleNamespace(h=x)

            def body(state, _):
                box.h = ops.sin(box.h) * x
                return state + box.h, None

            return ku.smart_scan(body, x, length=9, **options)[0] + box.h

        assert_close(gradients(lambda x: function(x, checkpoints=2), X), gradients(function, X))

    def test_a_counter_may_be_changed_in_place(self):
        def function(x):
            time = ops.zeros(())
            while time < 9:
                x = ops.sin(x + time)
                time += 1
            return x

        assert_close(gradients(ku.autograph(function, checkpoints=2), X), gradients(function, X))

    def test_the_graph_does_not_grow_with_the_steps(self):
        def nodes(steps):
            x = ops.convert_to_tensor(X).requires_grad_()
            scale = ops.cos(x)
            y = ku.smart_while(
                lambda h: True, lambda h: ops.sin(h) * scale, x, steps, checkpoints=4
            )
            pending, seen = [y.grad_fn], set()
            while pending:
                if (node := pending.pop()) not in seen and node is not None:
                    seen.add(node)
                    pending += [source for source, _ in node.next_functions]
            return len(seen)

        assert nodes(300) == nodes(10)

    def test_the_body_may_take_a_gradient_and_draw_from_torch(self, torch):
        def function(x, **options):
            def body(x, _):
                return x + gradient(ops.sin)(x) * torch.rand_like(x), None

            torch.manual_seed(0)
            return ku.smart_scan(body, x, length=7, **options)[0]

        assert_close(gradients(lambda x: function(x, checkpoints=2), X), gradients(function, X))

    def test_a_condition_that_draws_is_run_again_too(self, torch):
        def function(x, **options):
            torch.manual_seed(0)
            test, body = lambda x: torch.rand(()) < 2, lambda x: x + ops.sin(x) * torch.rand_like(x)
            return ku.smart_while(test, body, x, 7, **options)

        assert_close(gradients(lambda x: function(x, checkpoints=2), X), gradients(function, X))

    @pytest.mark.parametrize("changed", ["state", "y"])
    def test_a_body_that_has_changed_by_then_however_little_is_refused(self, changed):
        rates = {name: ops.full((5000,), 2.0) for name in ("state", "y")}  # Too large to copy.

        def function(x):
            def body(x, _):
                return ops.sin(x * rates["state"][0]), ops.sin(x * rates["y"][0])

            ys = ku.smart_scan(body, x, length=5, checkpoints=2)[1]
            rates[changed] += 1e-6
            return ys

        with pytest.raises(ValueError, match="did not do the same"):
            gradients(function, X)

    def test_a_state_that_is_a_view_is_run_again_exactly(self):
        def function(x, **options):
            def body(x, _):
                return ops.tanh(ops.tile(x, (1, 2)).T @ x)[1::2].T, None

            return ku.smart_scan(body, x, length=9, **options)[0]

        x = randn(19, 19) / 4
        assert_close(gradients(lambda x: function(x, checkpoints=3), x), gradients(function, x))

    def test_a_saved_tensor_that_is_changed_in_place_is_refused(self):
        def body(state):
            number, x = state[0], state[1] + 0
            y = x * x
            if number:
                x += 1
            return number + 1, y

        with pytest.raises(RuntimeError, match="inplace operation"):
            gradients(
                lambda x: ku.smart_while(lambda s: True, body, (0, x), 3, checkpoints=2)[1], X
            )


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("op", ["random", "time", "variable"])
def test_a_body_that_cannot_be_repeated_is_refused(tf, op):
    variable = tf.Variable(2.0)
    draw = {"random": lambda: tf.random.normal(()), "time": tf.timestamp}.get(
        op, lambda: variable.assign_add(1)
    )

    def function(x, **options):
        body = lambda s: (s[0] + 1, s[1] * tf.cast(draw(), "float32"))  # noqa: E731
        return ku.smart_while(lambda s: s[0] < 3, body, (0, x), **options)[1]

    with pytest.raises(ValueError, match="would not do the same twice"):
        gradients(lambda x: function(x, checkpoints=2), X)
    with pytest.raises(LookupError, match="give XLA `max_steps`"):
        COMPILERS["xla"](gradient(function))(X)


@pytest.mark.parametrize(("checkpoints", "error"), [(0, ValueError), (2.0, TypeError)])
def test_checkpoints_must_be_a_positive_int(checkpoints, error):
    for call in (
        lambda: ku.smart_while(abs, abs, 0, checkpoints=checkpoints),
        lambda: ku.smart_scan(max, 0, X, checkpoints=checkpoints),
        lambda: ku.layers.Repeat(keras.layers.Identity(), 2, checkpoints=checkpoints),
    ):
        with pytest.raises(error, match="`checkpoints` must be"):
            call()


@pytest.mark.slow
@pytest.mark.backends("tensorflow", "jax", reason="torch runs a plain loop")
def test_nested_loops_with_no_bound_train_under_xla_with_sizes_that_vary():
    def apply(x):
        cell = keras.layers.Dense(3, "tanh")

        def refine(h):
            return ku.smart_while(lambda h: ops.max(ops.abs(h)) > 0.3, lambda h: cell(h) / 2, h)

        def call(x):
            def body(h, x):
                return (refine(h + x),) * 2

            mask = x[..., 0] > -0.5
            return ku.smart_scan(body, x[:, 0], x, axis=1, mask=mask, checkpoints=2)[1]

        return Fn(call, cell)(x)

    assert_trains_as_eagerly(apply, sizes=[(4, 3), (5, 6), (1, 4)], tolerance=2e-3)


@pytest.mark.backends("tensorflow")
def test_a_graph_keeps_checkpoints_and_still_asserts(tf):
    def body(x):
        tf.debugging.assert_less(x[0], 4.0, "too large")
        return x + 1

    @COMPILERS["graph"]
    def run(x, end):
        return gradient(lambda x: ku.smart_while(lambda x: x[0] < end, body, x) ** 2)(x)

    x, few, many = tf.zeros(2), tf.constant(3.0), tf.constant(9.0)
    assert "TensorListPushBack" not in str(run.get_concrete_function(x, few).graph.as_graph_def())
    assert_close(run(x, few), np.full(2, 6, "float32"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        run(x, many)


def test_what_only_the_condition_reads_puts_no_nan_in_the_gradient():
    def body(state, target):
        x, before, _ = state
        new = ops.minimum(before + 1, target)  # `before` is not used at the end, but leads to `x`.
        return new, x, ops.sqrt(ops.sum(ops.square(before - new)))

    def function(target):
        init = target - 2, target - 2, 1.0
        return ku.smart_while(lambda state: state[2] > 0, lambda s: body(s, target), init)[0] ** 3

    first = gradient(function)
    found = staged(lambda x: [first(x), gradient(first)(x)])(ops.array([2.5]))
    assert_close(found, [np.float32([3 * 2.5**2]), np.float32([6 * 2.5])])


def steep(x):
    """Zero, with an infinite slope that no compiler can simplify away."""
    return ops.sqrt(ops.relu(-x) + ops.sin(x) - ops.sin(x))


def thrice(body, state, **options):
    return ku.smart_scan(lambda state, _: body(state), state, length=3, **options)


def stepped(state, w):
    return ku.smart_cond(state[0] > 0, lambda: (state[0] * w, steep(state[0])), lambda: state)


# Each is w**4, beside something steep that is not differentiated.
UNUSED = {
    "y": lambda w: thrice(lambda x: (x * w, steep(x)), w)[0],
    "y, with checkpoints": lambda w: thrice(lambda x: (x * w, steep(x)), w, checkpoints=2)[0],
    "state": lambda w: thrice(lambda s: ((s[0] * w, steep(s[0])), s[0] * w), (w, steep(w)))[1][-1],
    "capture": lambda w: (lambda c: ku.smart_while(lambda x: x < 4 + c, lambda x: x * w, w))(
        steep(w)
    ),
    "time": lambda w: ku.smart_while(
        lambda s: s[0] < 3,
        lambda s: (s[0] + 1, s[1] * w + ops.minimum(ops.sqrt(s[0]), 0)),
        (0.0, w),
    )[1],
    "last step": lambda w: ku.smart_while(
        lambda s: s[0] < 4,
        lambda s: (s[0] * s[1], w + ops.minimum(ops.sqrt(w * ops.cast(s[0] < 3, "float32")), 0)),
        (w, w),
    )[0],
    "branch": lambda w: stepped((w**3, w), w)[0],
    "branch in a loop": lambda w: ku.smart_while(
        lambda s: s[0] < 4, lambda s: stepped(s, w), (w, w)
    )[0],
}


@pytest.mark.parametrize("how", COMPILERS)
@pytest.mark.parametrize(
    "order", [1, pytest.param(2, marks=pytest.mark.slow_on("jax", "tensorflow"))]
)
@pytest.mark.parametrize("name", UNUSED)
def test_what_is_not_used_puts_no_nan_in_a_gradient(name, order, how):
    function = gradient(UNUSED[name]) if order == 1 else gradient(gradient(UNUSED[name]))
    assert_close(COMPILERS[how](function)(ops.array(1.5)), np.float32([13.5, 27][order - 1]))


@pytest.mark.backends("tensorflow")
def test_nor_does_it_in_a_loop_that_keeps_tensorflows_own_gradient(tf):
    one = tf.Variable(1.0)

    def function(w):
        return thrice(lambda s: ((s[0] * w * one, steep(s[0])), steep(s[0])), (w, w))[0][0]

    assert_close(COMPILERS["graph"](gradient(function))(ops.array(1.5)), np.float32(13.5))


@pytest.mark.slow_on("tensorflow")
def test_a_custom_gradient_has_the_second_derivative_of_the_plain_form():
    @ops.custom_gradient
    def tripled(x):
        return x * 1, lambda *args, upstream=None: 3 * (args[0] if upstream is None else upstream)

    def looped(w):
        return ku.smart_while(lambda x: x < 3, lambda x: tripled(x) * w, w) ** 2

    def plain(w):
        return (tripled(tripled(w) * w) * w) ** 2

    w = ops.array(1.5)
    assert_close(staged(gradient(gradient(looped)))(w), gradient(gradient(plain))(w))


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_body_that_gathers_and_pads_has_a_second_derivative():
    def body(h, x):
        return ops.sin(ops.take(x, ops.argmax(h), 0) * ops.pad(h, [[1, 0]])[:-1] + h)

    def looped(x):
        return thrice(lambda h: (body(h, x), None), x[0], checkpoints=2)[0]

    def second(function):
        return gradient(lambda x: gradient(function)(x) ** 2)

    x = ops.array(randn(3, 3))
    expected = second(lambda x: body(body(body(x[0], x), x), x))(x)
    assert_close(staged(second(looped))(x), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.backends("tensorflow", "jax", reason="torch would take minutes")
def test_a_million_steps():
    def function(x):
        return ku.smart_while(
            lambda s: s[0] < 10**6, lambda s: (s[0] + 1, s[2], s[1] + x), (0, x, x)
        )[1]

    assert_close(staged(gradient(function))(ops.ones(2)), np.full(2, 500_001, "float32"), 0)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize(
    "function",
    [
        lambda w: ku.smart_scan(lambda x, y: (x * y, x * y), w, ops.stack([w] * 3))[1][-1],
        lambda w: ku.smart_cond(w > 0, lambda: w**4, lambda: w),
    ],
    ids=["scan", "cond"],
)
def test_a_tape_may_lie_around_a_compiled_function(function):
    second = gradient(gradient(COMPILERS["xla"](function)))
    assert_close(second(ops.array(1.5)), np.float32(27))


@pytest.mark.backends("tensorflow")
def test_a_gradient_of_zeros_can_be_differentiated_by_those_zeros(tf):
    def tangent(x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = ku.smart_while(lambda x: x[0] < 5, lambda x: 2 * x, x)
            outer.watch(zeros := tf.zeros_like(y))
            found = inner.gradient(y, x, zeros)
        return outer.gradient(found, zeros)

    assert_close(staged(tangent)(tf.ones(1)), [8.0])
