"""Naming the first layer at which a compiled run differs from the eager one."""

import keras
import numpy as np
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._probing.layer_outputs import EveryOutput, first_layer_that_differs
from tests.helpers import BACKEND, Fn, assert_close, randn, to_numpy


class Net(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.shift = 0.0
        self.first, self.both = L.Dense(3, name="first"), L.Dense(3, name="both")
        self.rnn = L.SimpleRNN(3, name="rnn")
        self.moved = Fn(lambda x: {"a": x, "b": x + self.shift}, name="moved")

    def call(self, x):
        x = self.first(self.first(x))
        x = self.both(ku.smart_cond(ops.sum(x) < 1e9, lambda: self.both(x), lambda: x))
        return self.rnn(self.moved(x)["b"])


def named(every, outputs):
    return every.named(to_numpy(outputs))


def test_the_first_layer_that_differs_is_named(jit):
    model, x = Net(), randn(2, 4, 3)
    y = model(x)
    every = EveryOutput(model)
    eager = named(every, every(x))
    assert [str(name) for name in eager][:2] == ["`net/first`", "`net/first` (call 2 of `first`)"]
    assert_close(list(eager.values())[-1], y)

    every.compile(jit_compile=jit, run_eagerly=BACKEND == "jax" and not jit)
    assert not first_layer_that_differs(named(every, every.predict_on_batch(x)), eager, 1e-4)
    model.shift = 2.0
    assert first_layer_that_differs(named(every, every(x)), eager, 1e-4).startswith(
        "The first layer that differs is `net/moved` (output['b']): its output is off by up to 2"
    )


def test_a_later_write_in_place_leaves_an_output_as_it_was():
    def add_one(x):
        y = dense(x)
        y += 1
        return y

    dense, x = L.Dense(2), randn(2, 2)
    model = Fn(add_one, dense)
    model(x)
    inner, outer = to_numpy(EveryOutput(model)(x))
    assert_close(outer - inner, np.ones((2, 2), "float32"))
