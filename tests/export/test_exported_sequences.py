"""Keras's layers over time export with any batch size and length, as real loops."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.export.formats import find_format
from tests.export.converting import convert, job_for, operators, write
from tests.export.runtimes import ALL_FORMATS, open_artifact, skip_without_runtime
from tests.helpers import Fn, assert_close, randn, to_numpy, to_tensors

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
BIASED = {"bias_initializer": "random_normal"}
ALL = {"return_sequences": True, **BIASED}


class Leaky(keras.Layer):
    """A cell whose output is not its state."""

    state_size = 2

    def build(self, shape):
        self.dense = L.Dense(2, "tanh")
        self.dense.build(shape)

    def call(self, x, states):
        state = states[0] / 2 + self.dense(x)
        return state * 3, [state]


def with_holes(batch, length):
    """Steps of zeros at the start, in the middle and at the end, and one row of nothing else."""
    x = randn(batch, length, 3)
    x[np.random.default_rng(0).random((batch, length)) < 0.4] = 0
    x[1:2], x[2:3, 0], x[3:4, -1] = 0, 0, 0
    return x


def everything_from(rnn, masked, states=0):
    """Join all that `rnn` gives. Its first states come from the input."""

    def call(x):
        first = [ops.tanh(x[:, -1, :2] + 1 + i) for i in range(states)] or None
        mask = ops.any(x != 0, 2) if masked else None
        outputs = keras.tree.flatten(rnn(x, initial_state=first, mask=mask))
        return ops.concatenate([y[:, None] if y.ndim == 2 else y for y in outputs], 1)

    return Fn(call, rnn)


def case(name, make, operator, states=0, quick_on=("tensorflow", "jax")):
    slow = pytest.mark.slow_on(*{"tensorflow", "jax", "torch"} - set(quick_on))
    return pytest.param(make, operator, states, id=name, marks=slow)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("make", "operator", "states"),
    [
        case("simple", lambda: L.SimpleRNN(2, return_state=True, **BIASED), "RNN", 1),
        case("gru", lambda: L.GRU(2, return_state=True, **ALL), "GRU", 1, ["torch", "jax"]),
        case("old gru", lambda: L.GRU(2, reset_after=False, **BIASED), "GRU", 0, ["tensorflow"]),
        case("no bias", lambda: L.GRU(2, use_bias=False, go_backwards=True), "GRU", 0, ["torch"]),
        case("lstm", lambda: L.LSTM(2, return_state=True, go_backwards=True, **ALL), "LSTM", 2),
        case("zeros", lambda: L.LSTM(2, zero_output_for_mask=True), "LSTM", 2, ["tensorflow"]),
        case("both ways", lambda: L.Bidirectional(L.LSTM(2, **ALL)), "LSTM", 0, ["tensorflow"]),
        case("softsign", lambda: L.GRU(2, "softsign", go_backwards=True), "Loop", 1, []),
        case("cell", lambda: L.RNN(Leaky(), True, True), "Loop", 1, ["tensorflow", "jax", "torch"]),
        case("stacked", lambda: L.RNN([L.LSTMCell(2), L.LSTMCell(2)], True), "Loop", 0, []),
    ],
)
def test_a_recurrent_layer_serves_any_size(make, operator, states, masked, tmp_path):
    model = everything_from(make(), masked, states)
    serve = convert(model, randn(2, 4, 3), tmp_path)
    assert {"RNN", "GRU", "LSTM", "Loop"} & set(operators(serve.path)) == {operator}
    for x in (with_holes(5, 7), randn(1, 1, 3)):
        assert_close(serve(x), to_numpy(model(to_tensors(x))), 1e-4)


@pytest.mark.slow_on("jax", "torch")
def test_an_empty_input_does_not_abort_onnxruntime(tmp_path):
    serve = convert(L.GRU(2), randn(2, 4, 3), tmp_path)
    assert serve(randn(0, 4, 3)).shape == (0, 2)
    with pytest.raises(Exception, match="needs a step"):
        serve(randn(2, 0, 3))


@pytest.mark.parametrize(
    "format",
    [pytest.param(x, marks=pytest.mark.slow if x != "torch" else ()) for x in ALL_FORMATS],
)
def test_a_masked_model_passes_the_check_and_is_left_as_it_was(export):
    rnn = L.Bidirectional(L.GRU(2, return_sequences=True))
    layers = [L.Embedding(9, 3, mask_zero=True), rnn, L.TimeDistributed(L.Dense(2))]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    serve, ids = export(model, np.int32([[1, 2, 3], [4, 5, 0]])), np.int32([[3, 0, 4, 1, 0]] * 3)
    assert_close(serve(ids), to_numpy(model(ids)), 1e-4)
    assert rnn.forward_layer.use_cudnn == "auto"
    assert "inner_loop" not in vars(rnn.forward_layer)


@pytest.mark.slow_on("jax", "torch")
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("make", [lambda: L.SimpleRNN(2, "relu"), lambda: L.LSTM(2)])
def test_openvino_gives_the_last_state_of_each_row(make, masked, tmp_path):
    skip_without_runtime("openvino")
    model, x, path = everything_from(make(), masked), with_holes(5, 7), tmp_path / "model.xml"
    write(job_for(model, randn(2, 4, 3), path), find_format("openvino").writers()[0])
    assert_close(open_artifact(path, "openvino", ["x"])(x), to_numpy(model(to_tensors(x))), 1e-4)


@pytest.mark.slow_on("jax", "torch")
@pytest.mark.parametrize("format", ["onnx"])
def test_a_branch_in_a_cell_counts_as_verified(export):
    class Gated(Leaky):
        def call(self, x, states):
            x = ku.smart_cond(ops.sum(x) > 0, lambda: x, lambda: x * 2)
            return super().call(x, states)

    model = keras.Sequential([keras.Input((None, 3)), L.RNN(Gated())])
    assert not export(model, randn(2, 4, 3)).report.warnings


@pytest.mark.slow_on("torch")
@pytest.mark.parametrize(
    ("make", "is_loop"),
    [
        (lambda: L.Dense(2), False),
        (lambda: keras.Sequential([L.Reshape((3, 1)), L.Conv1D(2, 2), L.Flatten()]), False),
        (lambda: Fn(lambda x: x - ops.mean(x, 0)), True),
    ],
    ids=["dense", "sequential", "one that mixes rows"],
)
def test_time_distributed_serves_any_size(make, is_loop, tmp_path):
    model = L.TimeDistributed(make())
    serve = convert(model, randn(2, 4, 3), tmp_path)
    assert ("Loop" in operators(serve.path)) == is_loop
    for x in (randn(3, 5, 3), randn(1, 1, 3)):
        assert_close(serve(x), to_numpy(model(x)), 1e-4)


@pytest.mark.slow_on("jax", "torch")
def test_time_distributed_hands_on_its_mask(tmp_path):
    words = L.TimeDistributed(L.GRU(2))
    model = Fn(lambda x: words(x[..., None], mask=x > 0), words)
    serve, x = convert(model, randn(2, 4, 3), tmp_path), randn(3, 2, 3)
    assert_close(serve(x), to_numpy(model(x)), 1e-4)
