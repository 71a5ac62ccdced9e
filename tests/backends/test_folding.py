"""Folding inside `tf.function`: what it decides, what it must not, and its bounds."""

import keras
import numpy as np
import pytest

import kerasutils as ku

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.backends("tensorflow")

EAGER = np.arange(500)  # Large enough to be captured, not copied into the graph.


def inside_graph(look, build):
    """Apply `look` to `build(x, flag)`, for an unknown flag and x of shape (None, 3, 4)."""
    seen = []

    def function(x, flag):
        tensor = build(x, flag)
        before = tensor.graph.as_graph_def()
        seen.append(look(tensor))
        assert tensor.graph.as_graph_def() == before

    specs = tf.TensorSpec([None, 3, 4]), tf.TensorSpec([], tf.bool)
    tf.function(function, autograph=False).get_concrete_function(*specs)
    return seen[0]


def folded(build):
    return inside_graph(ku.constant_value, build)


def nested(function):
    return tf.function(function, autograph=False)


FOLDS = {
    "comparison": (lambda x, flag: tf.constant(3) > 2, True),
    "any pure op": (lambda x, flag: tf.linalg.trace(tf.eye(3) @ tf.eye(3)), 3),
    "several outputs": (lambda x, flag: tf.math.top_k([1, 9, 5], 2).indices, [1, 2]),
    "renamed attribute": (lambda x, flag: tf.squeeze([[[7]]], 0), [[7]]),
    "strings": (lambda x, flag: tf.strings.length(tf.strings.join(["a", "bc"])), 3),
    "data-dependent size": (lambda x, flag: tf.size(tf.unique([1, 1, 2]).y), 2),
    "large data": (lambda x, flag: tf.math.segment_sum([500_000, 2], [0, 1])[0], 500_000),
    "root": (lambda x, flag: tf.sqrt(tf.cast(tf.shape(x), tf.float32))[2], 2),
    "denormals": (lambda x, flag: tf.equal(1e-40, 0.0), None),
    "slice": (lambda x, flag: tf.shape(x)[1], 3),
    "product": (lambda x, flag: tf.reduce_prod(tf.shape(x)[1:]), 12),
    "gather": (lambda x, flag: tf.gather(tf.shape(x), [2, 1]), [4, 3]),
    "unstack": (lambda x, flag: tf.unstack(tf.shape(x))[2], 4),
    "cast": (lambda x, flag: (tf.cast(tf.shape(x), tf.float32) / 2)[2], 2),
    "concat": (lambda x, flag: tf.concat([tf.shape(x), [7]], 0)[2:], [4, 7]),
    "stack": (lambda x, flag: tf.stack([flag, True])[1], True),
    "division": (lambda x, flag: (12 // (tf.shape(x) - 1))[1], 6),
    "rank": (lambda x, flag: tf.rank(x) + tf.size(x[:, :0]), 3),
    "zeros_like": (lambda x, flag: tf.raw_ops.ZerosLike(x=flag), False),
    "and": (lambda x, flag: False & flag, False),
    "or": (lambda x, flag: flag | True, True),
    "all": (lambda x, flag: tf.reduce_all(tf.equal(tf.shape(x), [8, 3, 5])), False),
    "any": (lambda x, flag: tf.reduce_any([flag, tf.shape(x)[1] > 2]), True),
    "where": (lambda x, flag: tf.where(tf.constant(True), 5, tf.shape(x)[0]), 5),
    "old where": (lambda x, flag: tf.compat.v1.where(False, tf.shape(x)[0], 5), 5),
    "nested call": (lambda x, flag: nested(lambda a, b: a * 2)(tf.constant(4), flag), 8),
    "nested partial": (lambda x, flag: nested(lambda s: s[1:] + 1)(tf.shape(x)), [4, 5]),
    "nested capture": (lambda x, flag: (lambda s: nested(lambda: s[2])())(tf.shape(x)), 4),
    "taken branch": (lambda x, flag: tf.cond(tf.shape(x)[1] > 2, lambda: 1, lambda: 2), 1),
    "shape of a large tensor": (lambda x, flag: tf.size(tf.fill([20_000] * 2, 1)), 20_000**2),
}


@pytest.mark.parametrize("case", FOLDS)
def test_it_folds(case):
    build, expected = FOLDS[case]
    if expected is None:  # Whatever the kernel says, which is not what NumPy does.
        expected = build(None, None).numpy()
    assert np.array_equal(folded(build), expected)


def test_it_sees_captured_tensors_and_enclosing_graphs():
    eager, seen = tf.constant(EAGER), []

    def build(x, flag):
        size = tf.shape(x)[1]

        def look():
            seen.append(ku.constant_value(size + tf.cast(eager[7], tf.int32)))
            return 0

        nested(lambda: tf.cond(flag, look, look))()
        tf.while_loop(lambda i: i < size, lambda i: (i + 1 + look(),), (0,))
        return size

    folded(build)
    assert set(seen) == {10}


def test_a_call_is_folded_under_a_gradient_tape():
    def build(x, flag):
        with tf.GradientTape() as tape:
            tape.watch(x)
            return nested(lambda x, n: (tf.sin(x), n + 1))(x, tf.constant(1))[1]

    assert folded(build) == 2


def test_a_folded_predicate_traces_one_branch():
    def build(x, flag):
        return ku.smart_cond(tf.reduce_prod(tf.shape(x)[1:]) > 5, lambda: x[:, 0], lambda: 1 / 0)

    assert inside_graph(lambda tensor: tensor.shape, build) == [None, 4]


NEVER = {
    "argument": (lambda x, flag: ~flag, "`flag`, an argument"),
    "batch": (lambda x, flag: tf.shape(x)[0] > 1, "axis 0 of `x` is dynamic"),
    "whole shape": (lambda x, flag: tf.shape(x), "axis 0 of `x` is dynamic"),
    "random": (lambda x, flag: tf.random.uniform([]), "RandomUniform"),
    "seeded random": (lambda x, flag: tf.random.stateless_normal([], [1, 2]), "Stateless"),
    "callback": (lambda x, flag: tf.py_function(lambda: 1, [], tf.int32), "PyFunc"),
    "pure callback": (lambda x, flag: tf.numpy_function(int, [], tf.int64, False), "PyFunc"),
    "default": (lambda x, flag: tf.compat.v1.placeholder_with_default(1, []), "Placeholder"),
    "zero times NaN": (lambda x, flag: 0.0 * x[0, 0, 0], "`x`"),
    "NaN in a product": (lambda x, flag: tf.reduce_prod([0.0, x[0, 0, 0]]), "`x`"),
    "self-equality": (lambda x, flag: (lambda v: v == v)(x[0, 0, 0]), "`x`"),
    "all of maybe nothing": (lambda x, flag: tf.reduce_all(False & (x > 0)), "`x`"),
    "failing op": (lambda x, flag: tf.constant(1) // 0, "fails"),
    "large": (lambda x, flag: tf.reduce_sum(tf.fill([20_000] * 2, 1.0)), "100,000 elements"),
    "large, computed": (lambda x, flag: tf.fill(tf.abs([-20_000] * 2), 1.0)[0, 0], "100,000"),
    "large range": (lambda x, flag: tf.range(tf.abs(-(2**30)))[0], "100,000"),
    "large by data": (lambda x, flag: tf.math.segment_sum([1.0], [2**30])[0], "100,000"),
}


@pytest.mark.parametrize("case", NEVER)
def test_it_does_not_fold_and_says_why(case):
    build, reason = NEVER[case]
    assert folded(build) is None
    assert reason in inside_graph(ku.explain_constant, build)


@pytest.mark.parametrize("make", [tf.Variable, keras.Variable])
def test_a_variable_is_named(make):
    step = make(1.0, name="step")
    said = inside_graph(ku.explain_constant, lambda x, flag: nested(lambda: step + 1)() > 0)
    assert said == "The value is not known now: it reads the variable `step`."


def test_arguments_and_loop_variables_are_not_folded_from_their_first_values():
    seen = []

    def look(i):
        seen.append(ku.constant_value(i))
        return (i + 1,)

    def build(x, flag):
        nested(look)(tf.constant(0))
        return tf.while_loop(lambda i: i < 3, look, (0,))[0]

    assert folded(build) is None
    assert set(seen) == {None}


def test_a_plain_graph_is_folded_and_left_feedable():
    with tf.Graph().as_default() as graph:
        three = tf.constant(3)
        assert ku.constant_value(three * 2) == 6
    assert len(graph.get_operations()) == 3
    assert graph.is_feedable(three)


@pytest.fixture
def kernel_runs(monkeypatch):
    from kerasutils.backends.tensorflow.folding import kernels

    runs, run = [], kernels.run
    monkeypatch.setattr(
        kernels, "run", lambda op, *a, **k: runs.append(op.name) or run(op, *a, **k)
    )
    return runs


# Both are longer than Python's limit on recursion.
@pytest.mark.parametrize("length", [1_500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_long_chain_of_shared_ops_is_evaluated_once_for_all_predicates(kernel_runs, length):
    def build(x, flag):
        value = tf.constant(1)
        for _ in range(length):
            value = tf.raw_ops.Maximum(x=value, y=value)
        assert ku.constant_value(value > 0) is True
        return value < 0

    assert folded(build) is False
    assert len(kernel_runs) == length + 2


def test_calls_that_double_at_each_level_stay_bounded(kernel_runs):
    def tower(step):
        function = nested(step)
        for _ in range(12):
            function = nested(lambda n, f=function: f(f(n)))
        return function

    assert folded(lambda x, flag: tower(tf.abs)(tf.constant(1))) == 1
    assert folded(lambda x, flag: tower(lambda n: n + 1)(tf.constant(1))) is None
    assert len(kernel_runs) < 2_000
