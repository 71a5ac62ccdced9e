import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, assert_close, never, randn

pytestmark = pytest.mark.backends("jax")


def test_a_run_time_predicate_is_one_lax_cond(jax):
    jaxpr = jax.make_jaxpr(lambda p, x: ku.smart_cond(p, lambda: x + 1, lambda: x))(True, 1.0)
    assert [equation.primitive.name for equation in jaxpr.eqns].count("cond") == 1


def test_an_eager_predicate_compiles_nothing(jax, caplog):
    preds = [ops.convert_to_tensor(value) for value in (True, [True], 3)]
    with jax.log_compiles():
        assert [ku.smart_cond(pred, lambda: 1, lambda: 2) for pred in preds] == [1, 1, 1]
    assert not caplog.records


def test_vmap_picks_for_each_element(jax):
    absolute = jax.vmap(lambda x: ku.smart_cond(x > 0, lambda: x, lambda: -x))
    assert_close(absolute(randn(5)), np.abs(randn(5)))


def test_no_tracer_outlives_its_branch(jax):
    norm = keras.layers.BatchNormalization()
    layer = Fn(
        lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: norm(x, training=True), lambda: x), norm
    )
    layer(keras.Input((3,)))
    state = [
        [v.value for v in vs] for vs in (layer.trainable_variables, layer.non_trainable_variables)
    ]
    with jax.checking_leaks():
        _, (mean, _) = jax.jit(layer.stateless_call)(*state, np.ones((2, 3), "float32"))
    assert_close(mean, np.full(3, 0.01, "float32"))


def test_a_predicate_that_follows_from_constants_traces_one_branch(jax):
    def function(x):
        size = ops.convert_to_tensor(x.shape[0])
        return ku.smart_cond(
            x[0] > 0, lambda: ku.smart_cond(ops.mod(size, 2) == 1, lambda: x * 2, never), lambda: x
        )

    assert_close(
        jax.jit(jax.grad(lambda x: function(x).sum()))(ops.ones(3)), np.full(3, 2, "float32")
    )


def test_a_symbolic_size_or_an_axis_index_is_never_taken_for_a_constant(jax):
    def by_size(x):
        return ku.smart_cond(ku.dim_size(x, 0) > 2, lambda: x, lambda: -x)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    exported = jax.export.export(jax.jit(by_size))(spec)
    assert [exported.call(ops.ones(n))[0] for n in (2, 3)] == [-1, 1]
    by_row = jax.jit(lambda x: ku.smart_cond(jax.lax.axis_index("i") > 0, lambda: x, lambda: -x))
    assert jax.vmap(by_row, axis_name="i")(ops.ones(2)).tolist() == [-1, 1]
