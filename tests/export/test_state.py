"""Models that remember: the variables that a call writes go in and out of the artifact."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.export.runtimes import NATIVE, every_format, formats, only_onnx, quick_on
from tests.helpers import BACKEND, Fn, assert_close, counter, randn, to_numpy


def streaming():
    return keras.Sequential([keras.Input(batch_shape=(1, 2, 3)), L.LSTM(4, stateful=True)])


def keeps_state_inside(format):
    return (format, BACKEND) == ("tf_saved_model", "tensorflow")


@quick_on("tensorflow")
@only_onnx
def test_onnxruntime_alone_can_carry_the_state_on_from_where_the_model_was(export):
    import onnxruntime

    model = streaming()
    model(randn(1, 2, 3, seed=9))
    before = to_numpy(model.layers[0].states)
    report = export(model, randn(1, 2, 3)).report
    assert_close([part.initial for part in report.state], list(before), 0)
    assert_close(to_numpy(model.layers[0].states), before, 0)

    session = onnxruntime.InferenceSession(report.path)
    assert tuple(port.name for port in session.get_inputs()) == report.inputs
    assert tuple(port.name for port in session.get_outputs()) == report.outputs
    assert report.inputs[1:] == tuple(part.input for part in report.state)
    assert report.outputs[1:] == tuple(part.output for part in report.state)
    state = [part.initial for part in report.state]
    for seed in range(3):
        x = randn(1, 2, 3, seed=seed)
        y, *state = session.run(None, dict(zip(report.inputs, [x, *state], strict=True)))
        assert_close(y, model(x))


@pytest.mark.slow_on("jax", "torch")
@every_format
def test_load_export_carries_a_recurrent_state_and_resets_it(export, format):
    model, x = streaming(), randn(1, 2, 3)
    report = export(model, x, dynamic_axes={0: None}).report
    assert len(report.state) == (0 if keeps_state_inside(format) else 2)
    served, expected = ku.load_export(report.path), [to_numpy(model(x)) for _ in range(3)]
    assert_close([served(x) for _ in range(3)], expected)
    served.reset()
    assert_close(served(x), expected[0])


class Tally(keras.Layer):
    """Counts its calls, the rare ones among them, and the steps of a loop."""

    def build(self, shape):
        self.calls, self.rare = counter(), counter()
        self.steps = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        def count(variable, result):
            variable.assign_add(1)
            return result

        self.calls.assign_add(1)
        x = ku.smart_cond(ops.max(x) == 77, lambda: count(self.rare, -x), lambda: x)
        ku.smart_while(lambda n: n < x[0, 0], lambda n: count(self.steps, n + 1), 0.0, 3)
        return x + self.steps + ops.cast(self.calls * 10 + self.rare * 100, "float32")


@formats("onnx", NATIVE, "openvino", "litert")
def test_writes_in_a_loop_and_in_a_branch_that_no_probe_takes_are_state(export, format):
    model = Tally()
    report = export(model, np.float32([[2, 1]]), dynamic_axes={0: None}).report
    assert [variable.numpy() for variable in model.variables] == [0, 0, 0]
    assert len(report.state) == (0 if keeps_state_inside(format) else 3)
    assert not report.evaluates_both_branches
    served = ku.load_export(report.path)
    answers = [served([[x, 0]])[0, 1] for x in (2.0, 77.0, 9.0)]
    assert answers == [2 + 10, 2 + 20 + 100, 5 + 30 + 100]


@quick_on("torch")
@only_onnx
def test_a_counter_that_only_counts_is_state_and_its_branch_stays_real(export):
    import onnx

    hits, dense = counter(), L.Dense(3)

    def costly(x):
        hits.assign_add(1)
        return dense(x)

    model = Fn(lambda x: ku.smart_cond(ops.sum(x) > 0, lambda: costly(x), lambda: x), dense, hits)
    served = ku.load_export(path := export(model, np.ones((2, 3))).report.path)
    assert "If" in {node.op_type for node in onnx.load(path).graph.node}
    for sign in (1, -1, 1):
        served(sign * np.ones((1, 3)))
    assert list(served.state.values()) == [2]


@quick_on("tensorflow")
@formats("onnx", NATIVE)
@pytest.mark.parametrize("fault", ["written", "read"])
def test_state_that_goes_wrong_only_in_a_later_call_is_refused(export, fault):
    total = keras.Variable(0.0, trainable=False)

    def call(x):
        off = 1.1 if ku.is_symbolic_tensor(x) and type(x.shape[0]) is not int else 1.0
        y = x + total * (off if fault == "read" else 1.0)
        total.assign(total * (off if fault == "written" else 1.0) + ops.mean(x, (0, 1)))
        return y

    with pytest.raises(ValueError, match=r"differs from the live one in call \d of a sequence"):
        export(Fn(call, total), randn(2, 3))
    assert total.numpy() == 0


@quick_on("tensorflow")
@only_onnx
def test_the_check_goes_on_calling_until_the_state_takes_every_branch(export):
    calls = counter()

    def call(x):
        calls.assign_add(1)
        return ku.smart_cond(calls > 20, lambda: -x, lambda: x)

    assert not export(Fn(call, calls), randn(2, 3)).report.warnings


@pytest.mark.backends("jax", "torch", reason="a SavedModel from TensorFlow keeps its state inside")
@formats(NATIVE)
def test_a_structured_format_takes_the_state_after_its_own_argument(export):
    total = keras.Variable(np.zeros(3, "float32"), trainable=False)

    def call(x):
        return {"sum": total.assign_add(x["b"][0] - x["a"][0]) * 1}

    x = {"b": randn(1, 3), "a": randn(1, 3, seed=1)}
    report = export(Fn(call, total), x, dynamic_axes={key: {0: None} for key in x}).report
    if BACKEND == "torch":
        import torch

        serve, read = torch.export.load(report.path).module(), torch.tensor
    else:
        import tensorflow as tf

        serve, read = (loaded := tf.saved_model.load(report.path)).serve, tf.constant  # noqa: F841
    y, state = serve({key: read(x[key]) for key in x}, read(np.ones(3, "float32")))
    assert_close([y.numpy(), state.numpy()], [1 + x["b"][0] - x["a"][0]] * 2)
    assert_close(ku.load_export(report.path)(x), {"sum": x["b"][0] - x["a"][0]})


@quick_on("tensorflow")
@only_onnx
def test_a_variable_that_is_made_anew_in_each_call_is_refused(export):
    def call(x):
        return x + keras.Variable("zeros", shape=()).assign(ops.sum(x))

    with pytest.raises(ValueError, match="Each call of the model writes to a new variable"):
        export(Fn(call), randn(2, 3))
