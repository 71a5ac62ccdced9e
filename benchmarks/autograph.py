"""What `autograph` costs, compiled and eagerly."""

import keras
from keras import ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, compiled, race, wait, with_gradients


class Plain(keras.Layer):
    def build(self, shape):
        self.dense = keras.layers.Dense(shape[-1], "tanh")
        self.dense.build(shape)

    def call(self, x):
        for _ in range(4):
            if ops.mean(x) > -9:
                x = self.dense(x)
        return x


class Converted(Plain):
    call = ku.autograph(Plain.call)


class ByHand(Plain):
    def call(self, x):
        for _ in range(4):
            x = ku.smart_cond(ops.mean(x) > -9, lambda x=x: self.dense(x), lambda x=x: x)
        return x


def timed(layer, x, wrap=lambda function: function):
    layer(x)
    function = wrap(lambda x: layer(x))
    return lambda: wait(function(x))


def measure():
    if BACKEND != "torch":
        x, wrap = ops.ones((256, 256)), lambda function: compiled(with_gradients(function))
        times = race(timed(Converted(), x, wrap), timed(ByHand(), x, wrap), rounds=101)
        yield Row("a compiled step with autograph", "smart_cond", *times, 1.03)
    x = ops.ones((8, 16))
    times = race(timed(Converted(), x), timed(Plain(), x), rounds=41)
    yield Row("an eager call with autograph", "the undecorated layer", *times, 1.2)
