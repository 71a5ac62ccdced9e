"""Predicates known only at run time, against a plain `if`."""

from collections import OrderedDict

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from kerasutils._compat.keras_internals import get_mask, no_autocast
from tests.helpers import BACKEND, Fn, HideZeros, assert_close, counter, gradients, randn

X = np.abs(randn(4, 3)) + 1


def plain_if(pred, true_fn, false_fn):
    return true_fn() if pred else false_fn()


def test_nested_outputs_may_hold_none_and_numbers(mode):
    def call(x):
        out = ku.smart_cond(
            ops.sum(x) > 0,
            lambda: {"b": (x * 2, None), "a": [1.0]},
            lambda: {"a": [2.0], "b": (x - 1, None)},
        )
        assert out["b"][1] is None
        return out["b"][0] * out["a"][0]

    run = mode(Fn(call))
    assert_close(run(X), X * 2)
    assert_close(run(-X), (-X - 1) * 2)


def test_a_run_time_index_picks_its_branch(mode):
    def call(x):
        branches = [lambda i=i: x * 0 + i for i in range(5)]
        return ku.smart_switch(ops.cast(ops.max(x), "int8"), branches)

    run = mode(Fn(call))
    assert [run(np.float32([[i]])).item() for i in range(5)] == [0, 1, 2, 3, 4]


@pytest.mark.backends("tensorflow", "jax", reason="on torch an index is always known now")
def test_the_first_true_case_wins(mode):
    def call(x):
        top = ops.max(x)
        cases = [(top > 5, 1), (False, 2), (top < 0, 3), (top > 3, 4), (top > 4, 5), (True, 6)]
        return ku.smart_case([(p, lambda v=v: x * 0 + v) for p, v in cases], lambda: x)

    run = mode(Fn(call))
    assert [run(np.float32([[v]])).item() for v in (9, -1, 4.5, 1)] == [1, 3, 4, 6]


def test_a_variable_predicate_stays_live(mode):
    flag = keras.Variable([True], dtype="bool", trainable=False)
    run = mode(Fn(lambda x: ku.smart_cond(flag, lambda: x, lambda: -x), flag))
    assert_close(run(X), X)
    flag.assign([False])
    assert_close(run(X), -X)


def test_each_branch_is_traced_once():
    calls = []

    def nest(x, depth):
        def branch(side):
            calls.append((depth, side))
            return nest(x + 1, depth - 1) if depth and side else x

        return ku.smart_cond(ops.sum(x) > 0, lambda: branch(True), lambda: branch(False))

    gradients(lambda x: nest(x, 3), X, compiled=True)
    assert len(calls) == len(set(calls)) == (4 if BACKEND == "torch" else 8)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_flow_through_the_taken_branch_only(compiled):
    def function(x, w):
        return ku.smart_cond(ops.sum(x) > 0, lambda: ops.sqrt(x) * w, lambda: x * 3)

    got = gradients(function, -X, X, compiled=compiled)
    assert_close(got, [np.full_like(X, 3), np.zeros_like(X)])


class Stateful(keras.Layer):
    """Writes, draws and normalises, in nested branches of the given conditional."""

    def __init__(self, cond):
        super().__init__()
        self.cond = cond
        self.norm = keras.layers.BatchNormalization(momentum=0.5)
        self.seeds = keras.random.SeedGenerator(3)
        self.a, self.b = counter(), counter()
        self.exact = self.add_weight(
            initializer=keras.initializers.Constant(1.001), trainable=False
        )

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x):
        def outer():
            self.a.assign_add(1)
            y = self.cond(ops.max(x) > 10, inner, lambda: x)
            self.b.assign_add(self.a)
            return y

        def inner():
            self.a.assign(self.a * 3 + self.b)
            with no_autocast():  # Keras 3.12 would round this write under a plain `if` too.
                self.exact.assign(2.002)
            keras.random.normal((), seed=self.seeds)
            return self.norm(x, training=True)

        def other():
            self.b.assign_add(100)
            return x

        x = ops.cast(x, self.compute_dtype)  # `stateless_call` leaves that to the layer.
        self.b.assign_add(1)
        return self.cond(ops.mean(x) > 0, outer, other) + ops.cast(self.a, x.dtype)

    def compute_output_shape(self, shape):
        return shape


def assert_state_follows_a_plain_if(mode, tolerance):
    plain, smart = Stateful(plain_if), Stateful(ku.smart_cond)
    run = mode(smart)
    for x in (X, -X, X * 20, X, X * 30):
        assert_close(run(x), plain(x), tolerance)
        assert smart.exact.numpy() == plain.exact.numpy()
        assert_close(*([v.numpy() for v in layer.variables] for layer in (smart, plain)), tolerance)


def test_state_follows_a_plain_if(mode):
    assert_state_follows_a_plain_if(mode, 1e-4)


def test_state_follows_a_plain_if_under_mixed_precision(mode, mixed_precision):
    assert_state_follows_a_plain_if(mode, 3e-2)


def test_outputs_and_masks_are_paired_by_key(mode):
    masking = keras.layers.Masking()

    def call(x):
        out = ku.smart_cond(
            ops.sum(x) > 0,
            lambda: OrderedDict(a=masking(x), b=x[:, :1] * 2),
            lambda: OrderedDict(b=x[:, :1] * 20, a=masking(x * 10)),
        )
        return out["a"], out["b"], get_mask(out["a"])

    x = np.float32([[[-1], [0]]])
    assert_close(mode(Fn(call, masking))(x), (x * 10, x[:, :1] * 20, np.array([[True, False]])))


@pytest.mark.backends("tensorflow", "jax", reason="torch runs a plain `if`")
def test_a_variable_made_from_a_value_in_a_branch_is_explained():
    def function(x):
        return ku.smart_cond(ops.sum(x) > 0, lambda: x * keras.Variable(2.0), lambda: x)

    with pytest.raises(ValueError, match="before the conditional"):
        gradients(function, X, compiled=True)


def test_layers_first_built_by_predict_keep_real_weights():
    class Lazy(keras.Model):
        def build(self, shape):
            self.a, self.b = keras.layers.Dense(3), keras.layers.Dense(3)

        def call(self, x):
            return ku.smart_cond(ops.sum(x) > 0, lambda: self.a(x), lambda: self.b(x))

    model = Lazy()
    both = model.predict(np.concatenate([X, -X]), batch_size=4, verbose=0)
    assert_close(both, ops.concatenate([model.a(X), model.b(-X)]))


def test_each_example_takes_its_own_branch_in_a_vectorized_map():
    def one(row):
        return ku.smart_cond(ops.sum(row) > 0, lambda: row * 2, lambda: -row)

    x = np.float32([[1, 2], [-3, -4]])
    assert_close(ops.vectorized_map(one, ops.convert_to_tensor(x)), np.float32([[2, 4], [3, 4]]))


def test_dropout_in_a_branch_draws_afresh(mode):
    dropout = keras.layers.Dropout(0.5, seed=1)
    branch = Fn(
        lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: dropout(x, training=True), lambda: x),
        dropout,
    )
    run, ones = mode(branch), np.ones((8, 8), "float32")
    assert not np.array_equal(run(ones), run(ones))


def test_each_switch_branch_writes_its_own_variable(mode):
    counts = [counter() for _ in range(4)]

    def call(x):
        def bump(variable):
            variable.assign_add(1)
            return x

        index = ops.cast(ops.max(x), "int32")
        return ku.smart_switch(index, [lambda v=v: bump(v) for v in counts])

    run = mode(Fn(call, *counts))
    for index in (3, 1, 3, 0):
        run(np.float32([[index]]))
    assert [int(v.numpy()) for v in counts] == [1, 1, 0, 2]


@pytest.mark.parametrize("masked_side", [True, False])
def test_a_mask_survives_and_the_other_branch_gets_a_true_one(mode, masked_side):
    masking, pool = keras.layers.Masking(), keras.layers.GlobalAveragePooling1D()

    def call(x):
        branches = [lambda: masking(x), lambda: x * 1][:: 1 if masked_side else -1]
        return pool(ku.smart_cond((ops.sum(x) > 0) == masked_side, *branches))

    run, x = mode(Fn(call, masking, pool)), np.float32([[[4], [0], [0], [0]]])
    assert (run(x).item(), run(-x).item()) == (4, -1)


def penalised(x, layer):
    def branch():
        layer.add_loss(ops.sum(x))
        return x

    return ku.smart_cond(ops.sum(x) > 0, branch, lambda: x)


@pytest.mark.backends("tensorflow", "jax", reason="torch trains with a plain `if`")
def test_eagerly_a_loss_counts_only_when_taken():
    layer = Fn(lambda x: penalised(x, layer))
    layer(-X)
    assert layer.losses == []
    layer(X)
    assert_close(layer.losses, [np.array(X.sum())])


@pytest.mark.parametrize("pred", ["tensor", "variable"])
@pytest.mark.parametrize("needs_values", [False, True])
def test_shape_inference_builds_both_branches(pred, needs_values):
    a, b = keras.layers.Dense(2), keras.layers.Dense(2)
    flag = keras.Variable(True, dtype="bool", trainable=False)

    def call(x):
        if needs_values and BACKEND == "torch":
            x.sum().item()  # Keras then infers shapes on real tensors.
        p = flag if pred == "variable" else ops.sum(x) > 0
        return ku.smart_cond(p, lambda: a(x), lambda: b(x))

    layer = Fn(call, a, b)
    assert layer(keras.Input((3,))).shape == (None, 2)
    assert len(layer.weights) == 4


@pytest.mark.backends("jax", "torch", reason="TensorFlow accepts what `tf.cond` does")
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda x: [x, x[:, :1]], r"output\[1\] is float32 of shape \(2, 3\) .*\(2, 1\) from"),
        (lambda x: [ops.cast(x, "int32"), x], r"output\[0\] is float32 .* and int32"),
        (lambda x: [x, None], r"output\[1\] .* and None"),
        (lambda x: [x], "differ in structure"),
    ],
)
def test_branches_that_differ_are_refused(other, message):
    layer = Fn(lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: [x, x], lambda: other(x)))
    with pytest.raises((ValueError, RuntimeError), match=message):
        layer(keras.KerasTensor((2, 3)))


def test_a_failed_branch_leaves_no_scope_behind():
    variable = counter()
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        Fn(lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: 1 / 0, lambda: x))(keras.Input((3,)))
    variable.assign(5)
    assert variable.numpy() == 5


@pytest.mark.parametrize("masked_side", [True, False])
@pytest.mark.parametrize("returns_it", [True, False])
def test_a_mask_put_on_a_branchs_input_stays_in_that_branch(mode, masked_side, returns_it):
    hide, pool = HideZeros(), keras.layers.GlobalAveragePooling1D()

    def call(x):
        x, pred = x * 1, (ops.sum(x) > 0) == masked_side
        branches = [lambda: hide(x), lambda: x]
        if not returns_it:
            branches = [lambda f=f: pool(f()) for f in branches]
        y = ku.smart_cond(pred, *branches[:: 1 if masked_side else -1])
        return pool(y) if returns_it else y

    run, x = mode(Fn(call, hide, pool)), np.float32([[[2], [0]]])
    assert (run(x).item(), run(-x).item()) == (2, -1)


CHOOSERS = {
    "cond": ku.smart_cond,
    "case": lambda pred, a, b: ku.smart_case([(pred, a)], b),
    "switch": lambda pred, a, b: ku.smart_switch(ops.cast(pred, "int32"), [b, a]),
    "phase": lambda pred, a, b: ku.in_train_phase(a, b, pred),
}


@pytest.mark.parametrize("choose", CHOOSERS.values(), ids=CHOOSERS)
def test_a_returned_variable_is_read_as_its_branch_ends(mode, choose):
    count = counter()

    def call(x):
        seen = choose(ops.sum(x) > 0, lambda: [count, count.value], lambda: [count + 10] * 2)
        count.assign_add(1)
        return [ops.add(each, 0) for each in seen]

    run = mode(Fn(call, count))
    assert np.array([run(x) for x in (X, X, -X)]).tolist() == [[0, 0], [1, 1], [12, 12]]


def test_a_python_predicate_returns_the_variable_itself():
    count = counter()
    assert ku.smart_cond(True, lambda: count, lambda: None) is count


@pytest.mark.backends("jax", "torch", reason="TensorFlow's `vectorized_map` partitions the rows")
def test_the_untaken_branch_gives_no_gradient_in_a_vectorized_map():
    def function(x, w):
        def one(v):
            def inner():
                return ku.smart_cond(v > 5, lambda: ops.log(v - 5), lambda: ops.sqrt(v * w))

            return ku.smart_cond(v > 0, inner, lambda: v * 3)

        return ops.vectorized_map(one, x)

    found = gradients(function, np.float32([4, -1, 7]), np.float32(1))
    assert_close(found, [np.float32([0.25, 3, 0.5]), np.float32(1)])
