"""A model whose branches write state and draw random numbers, which replicas must agree on."""

import keras
import numpy as np
from keras import ops

import kerasutils as ku
from kerasutils import layers
from tests.modes.models import X, dense

STEPS = 4


class CountsPositive(keras.Layer):
    def build(self, shape):
        self.count = self.add_weight(shape=(), dtype="int", initializer="zeros", trainable=False)

    def call(self, x):
        def bump():
            self.count.assign_add(1)
            return x

        return ku.smart_cond(ops.mean(x) > 0, bump, lambda: x)


def block(synchronized=False):
    norm = keras.layers.BatchNormalization(synchronized=synchronized)
    return keras.Sequential([dense(), norm, keras.layers.Dropout(0.1)])


def make_model():
    keras.utils.set_random_seed(0)
    inputs = keras.Input(X.shape[1:])
    x = CountsPositive(name="counts")(inputs)
    x = layers.Cond(block(), dense())(x, pred=ops.mean(x) > 0)
    x = layers.WarmupGate(block(), 2, name="gate")(layers.StochasticDepth(block(), 0.5)(x))
    x = layers.Route([dense(), dense()])(x, index=inputs[:, 0, 0] > 0)
    x = layers.MixtureOfExperts([dense() for _ in range(3)], balance_weight=0.1)(x)
    model = keras.Model(inputs, layers.Windowed(dense(), 4)(x))
    # Not Adam, which blows rounding up to a whole step where a gradient is zero.
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    return model


def fit(model):
    model.fit(X, X, batch_size=len(X), epochs=STEPS, shuffle=False, verbose=0)
    return model


def state(model, read=lambda variable: variable.numpy()):
    return {
        "trainable": [np.asarray(read(v)) for v in model.trainable_variables],
        "other": [np.asarray(read(v)) for v in model.non_trainable_variables],
        "count": int(read(model.get_layer("counts").count)),
        "step": int(read(model.get_layer("gate").step)),
    }
