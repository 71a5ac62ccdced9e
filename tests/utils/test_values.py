"""`constant_value`, `explain_constant`, the symbolic checks and devices."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasutils as ku
from tests.helpers import Fn


@pytest.mark.parametrize("convert", [lambda x: x, np.asarray, ops.convert_to_tensor])
@pytest.mark.parametrize("value", [True, False, 0, 3, 0.5])
def test_rank_0_gives_a_python_scalar(convert, value):
    got = ku.constant_value(convert(value))
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize("dtype", ["int32", "float32", "bfloat16"])
def test_a_higher_rank_gives_an_array_of_its_own(dtype):
    tensor = ops.ones((2,), dtype)
    value = ku.constant_value(tensor)
    assert (type(value), value.dtype.name) == (np.ndarray, dtype)
    value[0] = 5
    assert ku.constant_value(tensor).tolist() == [1, 1]


def test_a_list_is_known_when_its_items_are():
    assert ku.constant_value([1, ops.convert_to_tensor(2)]).tolist() == [1, 2]
    assert ku.constant_value((None, 2)) is None


def test_variables_and_keras_tensors_are_unknown(tf, torch):
    unknown = [keras.Variable(1.0), tf.Variable(1), torch.nn.Parameter(torch.ones(()))]
    assert [ku.constant_value(x) for x in [*unknown, keras.Input((1,)), None]] == [None] * 5


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="Received: dict"):
        ku.constant_value({"a": 1})


def test_a_traced_tensor_is_symbolic_and_unknown():
    seen = []

    def call(x):
        seen.append((ku.is_symbolic_tensor(x), ku.constant_value(x), ku.device_of(x)))
        return x

    Fn(call)(keras.Input((3,)))
    assert set(seen) == {(True, None, None)}


def test_explanations(jax):
    assert ku.explain_constant(np.arange(3)) == "The value is known now: [0, 1, 2]."
    assert "an array, float64[9, 9]" in ku.explain_constant(np.ones((9, 9)))
    assert "`KerasTensor`" in ku.explain_constant(keras.Input((1,)))
    said = []
    jax.eval_shape(lambda x: said.append(ku.explain_constant(x)), 1.0)
    assert said == ["The value is not known now: it is a JAX tracer."]


def test_graph_tensors_of_every_layout_are_symbolic(tf):
    values = [tf.ones(2), tf.sparse.eye(2), tf.ragged.constant([[1], []])]
    variable, seen = tf.Variable(1.0), []
    tf.function(lambda xs: seen.extend(map(ku.is_symbolic_tensor, [*xs, variable])))(values)
    assert seen == [True, True, True, False]
    assert not any(map(ku.is_symbolic_tensor, values))


@pytest.mark.slow_on("tensorflow", "jax")
def test_meta_and_fake_tensors_are_symbolic(torch):
    assert ku.is_symbolic_tensor(torch.ones(2, device="meta"))
    assert ku.is_symbolic_tensor(torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2)))
    assert not ku.is_symbolic_tensor(torch.ones(2))


@pytest.mark.parametrize("x", [1, None, "x", np.ones(2), [keras.KerasTensor((1,))]], ids=type)
def test_other_things_are_not_symbolic(x):
    assert ku.is_symbolic_tensor(x) is False


def test_all_symbolic_looks_at_every_leaf():
    x = keras.Input((1,))
    assert ku.are_all_symbolic_tensors({"a": [x, (x,)]})
    assert not ku.are_all_symbolic_tensors({"a": [x, (ops.ones(1),)]})


def test_new_weights_are_on_the_default_device():
    assert ku.device_of(keras.Variable(1.0)) == ku.default_device()
    with keras.device("cpu:0"):
        assert ku.device_of(ops.ones(2) * 2) == "cpu:0"
    with pytest.raises(TypeError, match="Received: list"):
        ku.device_of([1])


@pytest.mark.gpu
def test_a_gpu_is_the_default_when_there_is_one():
    assert not ku.default_device().startswith("cpu")


def test_a_tensors_shape_is_a_known_value():
    assert ku.constant_value(ops.ones((2, 3)).shape).tolist() == [2, 3]
