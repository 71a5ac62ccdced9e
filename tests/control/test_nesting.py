"""Every construct inside every other, against the same function in plain NumPy."""

import itertools

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import BACKEND, Fn, assert_close, counter, gradients, to_numpy

X = np.float32([[0.5], [3.0], [-2.0]])

# Each takes `limit`, a scalar from outside, so that no choice depends on the rows of a route.
OURS = {
    "cond": lambda f, x, limit: ku.smart_cond(limit > 0, lambda: f(x), lambda: -x),
    "while": lambda f, x, limit: ku.smart_while(
        lambda s: s[1] < limit, lambda s: (f(s[0]), s[1] + 1), (x, 0.0), 4
    )[0],
    "scan": lambda f, x, limit: ku.smart_scan(lambda x, _: (f(x), None), x, length=2)[0],
    "route": lambda f, x, limit: ku.smart_route(x[:, 0] > 1, [f, lambda x: x / 2], x),
}
PLAIN = {
    "cond": lambda f, x: f(x),
    "while": lambda f, x: f(f(x)),
    "scan": lambda f, x: f(f(x)),
    "route": lambda f, x: np.where(x > 1, x / 2, f(x)),
}
PAIRS = [
    pytest.param(
        a, b, marks=() if {a, b} == {"route", "while"} else pytest.mark.slow_on("jax", "tensorflow")
    )
    for a, b in itertools.product(OURS, OURS)
]


def compiled_gradients(function, jit, *arrays):
    if BACKEND != "tensorflow" or jit:
        return gradients(function, *arrays, compiled=True)
    import tensorflow as tf

    @tf.function(autograph=False)
    def run(*tensors):
        return [
            tf.convert_to_tensor(g)
            for g in tf.gradients(function(*tensors), tensors, None, unconnected_gradients="zero")
        ]

    return to_numpy(run(*arrays))


@pytest.mark.parametrize("jit", [False, True] if BACKEND == "tensorflow" else [False])
@pytest.mark.parametrize(("outer", "inner"), PAIRS)
def test_the_gradient_of_a_pair(outer, inner, jit):
    def ours(x, limit):
        return OURS[outer](lambda x: OURS[inner](lambda x: 1.3 * ops.sin(x), x, limit), x, limit)

    def plain(x):
        return PLAIN[outer](lambda x: PLAIN[inner](lambda x: 1.3 * np.sin(x), x), x)

    x = X.astype(float)
    found, _ = compiled_gradients(ours, jit, X, np.float32(1.5))
    assert_close(found, (plain(x + 1e-6) - plain(x - 1e-6)) / 2e-6, 1e-4, dtype="float32")


@pytest.mark.backends("tensorflow")
def test_a_gather_after_a_conditional_in_a_loop_has_a_gradient():
    def swap(x):
        return ops.take(ku.smart_cond(ops.max(x) > 0, lambda: 2 * x, lambda: x), [1, 0, 0], axis=0)

    def function(x):
        return ku.smart_scan(lambda x, _: (swap(x), None), x, length=2)[0]

    assert_close(compiled_gradients(function, False, X), [np.float32([[4], [8], [0]])])


def test_a_body_that_works_in_place_changes_nothing_of_the_callers():
    def step(total, x):
        x *= 2
        total += x
        return total, total

    def grow(x):
        x += 1
        return x

    start, xs = ops.array(0.0), ops.array([1.0, 2.0, 3.0])
    assert_close(ku.smart_scan(step, start, xs)[1], [2.0, 6.0, 12.0])
    assert_close(ku.smart_while(lambda x: x < 3, grow, start), 3.0)
    assert_close([start, xs], [np.float32(0), np.float32([1, 2, 3])])


def test_a_dict_comes_back_in_the_order_that_it_was_given(mode):
    def same(state):
        assert list(state) == ["z", "a"]
        return {"z": state["z"] + 1, "a": state["a"]}

    def call(x):
        state = {"z": x, "a": -x}
        results = [
            ku.smart_cond(ops.max(x) > 0, lambda: same(state), lambda: state),
            ku.smart_while(lambda s: ops.max(s["z"]) < 4, same, state, 3),
            *ku.smart_scan(lambda s, step: (same(s), same(step)), state, state, 3),
            ku.smart_route(x[:, 0] > -9, [None, same], state),
        ]
        assert [list(result) for result in results] == [["z", "a"]] * 5
        return [result["z"] for result in results]

    assert_close(mode(Fn(call))(X), [X + 1, X + 1, X + 3, X + 1, X + 1])


def test_a_python_zero_is_added_to_floats_and_its_step_counts_once(mode):
    steps = keras.Variable(0, dtype="int32", trainable=False)

    def body(state, x):
        steps.assign_add(1)
        return (state[0] + x[0], state[1] + 1), None

    def call(x):
        total, count = ku.smart_scan(body, (0, 0), x)[0]
        return [total, count, ku.smart_while(lambda t: t < 2.5, lambda t: t + x[0, 0], 0, 9)]

    assert_close(mode(Fn(call, steps))(X), [np.float32(1.5), np.int32(3), np.float32(2.5)])
    assert_close(steps, 3)


INNER_LOOPS = {
    "while": lambda step, x: ku.smart_while(lambda s: s[0] < 4, lambda s: step(*s), (0, x)),
    "scan": lambda step, x: ku.smart_scan(lambda s, _: (step(*s), None), (0, x), length=4)[0],
    "constant slices": lambda step, x: ku.smart_scan(
        lambda s, i: (step(i, s[1]), None), (0, x), np.arange(4, dtype="int32")
    )[0],
}


@pytest.mark.parametrize("inner", INNER_LOOPS)
def test_an_inner_loop_has_the_effects_that_only_its_later_steps_show(mode, inner):
    late, after = counter(), counter()

    def count_if(pred, variable, x):
        return ku.smart_cond(pred, lambda: (variable.assign_add(1), x)[1], lambda: x)

    def step(i, x):
        return i + 1, ku.error_if(count_if(i > 1, late, x) + 1, i > 5, "too many steps")

    def body(total, row):
        steps, total = INNER_LOOPS[inner](step, total + row)
        return count_if(steps > 3, after, total), None

    layer = Fn(lambda x: ku.smart_scan(body, x[0], x)[0], late, after)
    assert_close(mode(layer)(X), X[0] + X.sum() + 12)
    assert_close([late, after], [6, 3])
