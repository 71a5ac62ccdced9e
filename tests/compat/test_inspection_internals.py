"""The private names that `inspect_run` and `ExplainNaN` rely on, and each framework's own cases."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._compat import keras_internals, patching
from kerasutils._compat.patching import Wrapping, wrapped
from tests.helpers import Fn, assert_close, randn, to_numpy


def test_a_method_is_wrapped_once_and_put_back_by_the_last_to_leave():
    built = []

    def noting(build):
        return lambda layer, spec: (build(layer, spec), built.append(layer.built))

    wrapping = Wrapping(keras.Layer, keras_internals.BUILD, noting)
    method = getattr(keras.Layer, keras_internals.BUILD)
    with wrapped([wrapping]):
        with pytest.raises(AttributeError), wrapped([wrapping, wrapping._replace(name="none")]):
            pass
        assert patching.is_anything_patched()
        L.Dense(1)(randn(1, 1))
    assert built == [True]
    assert getattr(keras.Layer, keras_internals.BUILD) is method
    assert not patching.is_anything_patched()


@pytest.mark.parametrize("unroll", [False, True])
def test_all_but_an_rnns_trial_steps_are_steps(unroll):
    trials = []

    class Cell(L.SimpleRNNCell):
        def __call__(self, *args, **kwargs):
            trials.append(keras_internals.is_trial_step())
            return super().__call__(*args, **kwargs)

    rnn = L.RNN([L.SimpleRNNCell(1), Cell(1)], unroll=unroll)
    rnn.build((1, 3, 1))
    report = ku.inspect_run(rnn, randn(1, 3, 1))
    assert any(trials)
    assert [call.kind for call in report.calls].count("Cell") == 3


def test_an_inner_call_keeps_the_losses_of_the_last_one():
    layer = L.ActivityRegularization(l1=1.0)
    layer(np.float32([[2]]))
    with keras_internals.as_inner_calls():
        layer(np.float32([[3]]))
    assert to_numpy(layer.losses) == [2, 3]


def test_own_weights_and_sublayers():
    dense, scale = L.Dense(1), keras.Variable(1.0)
    dense.build((1, 1))
    owner = Fn(dense, dense, scale)
    assert [id(weight) for weight in keras_internals.own_weights(owner)] == [id(scale)]
    assert (keras_internals.sublayers(owner), keras_internals.sublayers(dense)) == ([dense], [])


def test_the_global_seed_is_the_one_that_draws_use():
    keras.random.normal(())
    (state,) = keras_internals.global_seed_variables()
    before = to_numpy(state).copy()
    first = keras.random.normal(())
    state.assign(before)
    assert_close(keras.random.normal(()), first, 0)


def test_logits_are_passed_on():
    sure, label = keras.activations.softmax(ops.convert_to_tensor([[30.0, 0.0]])), np.int32([1])
    loss = keras.losses.sparse_categorical_crossentropy
    assert_close(loss(label, keras_internals.keep_logits(sure * 1, sure)), loss(label, sure))


def test_batches_are_stacked_from_keras_3_16():
    is_new = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)
    assert (keras_internals.unstacked_batches_type() is not None) == is_new


@pytest.mark.backends("tensorflow")
def test_a_call_that_is_a_tf_function_is_seen_into_and_left_alone(tf):
    class Compiled(keras.Layer):
        def __init__(self):
            super().__init__()
            self.norm = L.BatchNormalization(name="norm")
            self.norm.build((None, 2))

        @tf.function
        def call(self, x):
            return self.norm(x, training=True)

    layer, x = Compiled(), randn(3, 2)
    for model in layer, Fn(layer, layer):
        model(x)
        before = layer.get_weights()
        assert_close(ku.inspect_run(model, x, keep="norm").outputs["norm"][0], layer.call(x))
        layer.set_weights(before)
        ku.inspect_run(model, x)
        assert_close(layer.get_weights(), before, 0)


@pytest.mark.backends("tensorflow")
def test_strings_and_ragged_and_sparse_tensors(tf):
    words = L.TextVectorization(vocabulary=["a", "b"], ragged=True)
    (call, *_) = ku.inspect_run(words, tf.constant(["a b b", "a"])).calls
    assert call.inputs[0][:3] == ((2,), "string", None)
    assert call.outputs[0][:5] == ((2, None), "int64", 2, 3, 2.5)
    x = tf.sparse.from_dense(np.float32([[0, np.nan], [2, 0]]))
    assert ku.inspect_run(L.Dense(1), x).cause == "inputs"


@pytest.mark.backends("torch")
def test_a_torch_module_keeps_its_buffers_and_is_blamed_for_its_weights(torch):
    module = torch.nn.BatchNorm1d(2)
    layer = L.TorchModuleWrapper(module)
    module.weight.data[0] = np.nan
    assert ku.inspect_run(layer, randn(3, 2), training=True).cause == "weight"
    assert module.running_mean.tolist() == [0, 0]


@pytest.mark.backends("torch")
def test_a_write_in_place_to_an_input_reaches_the_caller_while_differentiating():
    def add_one(x):
        x += 1
        return x

    dense, add = L.Dense(2), Fn(add_one)
    model = keras.Sequential([keras.Input((2,)), dense, Fn(lambda x: add(x) * x, add)], name="net")
    model.compile("sgd", "mse")
    x = randn(3, 2)
    assert_close(ku.inspect_run(model, x, targets=x, keep="net").outputs["net"][0], model(x))


@pytest.mark.backends("torch")
def test_watch_breaks_no_graph(torch):
    watch = ku.watch
    double = torch.compile(lambda x: watch(x, "x") * 2, fullgraph=True, backend="eager")
    assert double(torch.ones(1)).tolist() == [2]


def test_a_call_that_is_vectorized_has_a_shape_and_no_values():
    inner = L.ReLU(name="inner")
    report = ku.inspect_run(
        Fn(lambda x: ops.vectorized_map(inner, x), inner), randn(3, 2), keep="*"
    )
    assert report.calls[1].outputs[0][:3] == ((2,), "float32", None)
    assert report.outputs["inner"] == [None]
