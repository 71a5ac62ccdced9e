import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import Fn, assert_close, randn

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
    assert_close(mean, np.full(3, 0.01))
