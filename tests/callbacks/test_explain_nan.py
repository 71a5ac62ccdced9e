"""`ExplainNaN` stops `fit`, and finds the layer, the batch and the weights at fault."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from tests.helpers import BACKEND, Fn, assert_close, randn

ONES = np.ones((12, 1), "float32")
several_steps = pytest.mark.skipif(
    BACKEND == "torch" and keras.__version__.startswith("3.12."),
    reason="Keras 3.12 has no `steps_per_execution` on torch",
)


def rows_with(value, row):
    x = np.ones((12, 2), "float32") + np.arange(12, dtype="float32")[:, None] / 12
    x[row] = value
    return x


def fit(model, x, y=ONES, **options):
    explain = ku.callbacks.ExplainNaN()
    options = {"batch_size": 2, "shuffle": False, "epochs": 2, "verbose": 0, **options}
    return explain, model.fit(x, y, callbacks=[explain], **options)


class Net(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.log, self.head = L.Activation(ops.log, name="log"), L.Dense(1, name="head")

    def call(self, x):
        return self.head(self.log(x))


@pytest.mark.parametrize(
    "options",
    [{"run_eagerly": True}, {}, pytest.param({"steps_per_execution": 4}, marks=several_steps)],
    ids=["eager", "default", "several_steps"],
)
def test_the_batch_and_the_weights_that_caused_it(options, capsys):
    model, x = Net(), rows_with(-1, row=5)
    model.compile("sgd", "mse", **options)
    explain, history = fit(model, x)
    assert history.epoch == [0]
    assert int(model.optimizer.iterations.numpy()) == 3
    assert (explain.epoch, explain.batch, explain.report.first_nonfinite.name) == (0, 2, "log")
    assert_close(explain.data[0], x[4:6])
    assert np.isfinite(explain.weights[0]).all()
    assert np.isnan(model.get_weights()[0]).all()
    printed = capsys.readouterr().out
    assert "the loss of batch 3 of epoch 1 is not finite" in printed
    assert "`net/log` makes NaN" in printed


def test_a_gradient_is_traced_back_to_its_step(jit):
    dense = L.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([dense, L.Activation(ops.sqrt, name="root")])
    model.compile("sgd", "mse", jit_compile=jit)
    explain, _ = fit(model, rows_with(0, row=11))  # The last batch, so the next epoch shows it.
    assert (explain.epoch, explain.batch, explain.report.first_nonfinite) == (0, 5, None)
    assert explain.report.first_nonfinite_gradient.name == "root"


def test_an_update_that_overflows_is_named(capsys):
    model = keras.Sequential([L.Dense(1, name="dense")])
    model.compile(keras.optimizers.SGD(1e38), "mse")
    explain, _ = fit(model, rows_with(1, row=0) * 100)
    assert (explain.batch, explain.report.cause) == (1, "weight")
    assert "batch 1 of epoch 1, whose values and gradients are finite" in capsys.readouterr().out


def test_the_same_units_are_dropped_again():
    seen = []
    model = keras.Sequential([L.Dropout(0.1), Fn(lambda x: 1 / x, name="inverse"), L.Dense(1)])
    model.compile("sgd", "mse", jit_compile=BACKEND == "jax")
    for _ in range(3):
        model.build((None, 2))
        explain, _ = fit(model, rows_with(1, row=0), epochs=9)
        seen.append(explain.report.first_nonfinite.name)
        model.set_weights(explain.weights)
    assert seen == ["inverse"] * 3


@pytest.mark.filterwarnings("ignore:Your input ran out of data")  # Keras 3.12, of any generator.
@pytest.mark.parametrize("steps", [1, pytest.param(4, marks=several_steps)])
def test_healthy_training_is_unchanged(steps):
    def trained(callbacks):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([L.Dropout(0.5), L.Dense(1)])
        model.compile("sgd", "mse", steps_per_execution=steps)
        batches = ((x, x[:, :1], np.ones(2, "float32")) for x in randn(6, 2, 2))
        history = model.fit(batches, shuffle=False, verbose=0, callbacks=callbacks)
        assert model.train_function.__name__ != "train_once"
        return model.get_weights(), np.array(history.history["loss"])

    assert_close(trained([explain := ku.callbacks.ExplainNaN()]), trained([]))
    assert explain.report is None


def test_a_loss_from_add_loss_alone():
    class Divergence(keras.Layer):
        def call(self, x):
            self.add_loss(ops.mean(ops.log(x[0])) + ops.mean(x[1]))
            return x[1]

    inputs = keras.Input((2,))
    model = keras.Model(inputs, Divergence(name="divergence")([inputs, L.Dense(1)(inputs)]))
    model.compile("sgd")
    explain, _ = fit(model, rows_with(-1, row=2), None)
    assert (explain.batch, explain.report.first_nonfinite.name) == (1, "divergence")


@pytest.mark.backends("tensorflow", "torch")
def test_a_train_step_of_the_users_own(capsys):
    class Own(Net):
        def train_step(self, x):
            name = "own_loss" if self.calls_itself else "error"
            return {name: ops.mean(self(x) if self.calls_itself else self.log(x))}

        def call(self, x):
            return super().call(x) if self.calls_itself else 1 / 0

        def build(self, shape):
            self.log.build(shape)
            self.head.build(shape)

    for Own.calls_itself in True, False:
        model = Own()
        model.build((None, 2))
        model.compile(run_eagerly=True)
        explain, history = fit(model, rows_with(-1, row=2), None)
        assert (history.epoch, explain.batch) == ([0], 1)
        assert ("`net/log` makes NaN" if Own.calls_itself else "could not be run again") in (
            capsys.readouterr().out
        )


@pytest.mark.slow
@pytest.mark.backends("torch")
@pytest.mark.filterwarnings("ignore")  # torch's compiler has many.
def test_under_torch_compile():
    model = Net()
    model.compile("sgd", "mse", jit_compile=True)
    explain, _ = fit(model, rows_with(-1, row=5))
    assert (explain.batch, explain.report.first_nonfinite.name) == (2, "log")
