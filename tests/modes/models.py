"""One small model for each kind of control flow and each wrapping layer, to run in every mode."""

import functools

import keras
import numpy as np
from keras import ops

import kerasutils as ku
from kerasutils import layers
from tests.helpers import KERAS

# The rows of the first half are negative, so two devices that each get a half see different data.
X = np.random.default_rng(0).normal(size=(8, 6, 4)).astype("float32") / 2
X += np.float32([-1] * 4 + [2] * 4)[:, None, None]


def dense():
    return keras.layers.Dense(4, "tanh")


class Custom(keras.Layer):
    """Calls `function(self, x)`, which may use two dense layers and a counter."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function, self.a, self.b = function, dense(), dense()

    def build(self, shape):
        self.a.build(shape)
        self.b.build(shape)
        self.count = self.add_weight(shape=(), dtype="int", initializer="zeros", trainable=False)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.function(self, x)


def cond(self, x):
    def counted():
        self.count.assign_add(1)
        self.add_loss(ops.mean(x) / 10)
        return self.a(x)

    return self.b(ku.smart_cond(ops.any(x > 1), counted, lambda: -x))


@ku.autograph
def converted(self, x):
    if ops.any(x > 1):
        x = self.a(x)
    return self.b(x)


def switch(self, x):
    index = ops.sum(ops.cast(x[:, 0, 0] > 0, "int32")) // 4
    return self.b(ku.smart_switch(index, [lambda: self.a(-x), lambda: self.a(x), lambda: x]))


def loop(self, x):
    def step(y):
        self.count.assign_add(1)
        return (y + self.a(y)) / 3

    return self.b(ku.smart_while(lambda y: ops.max(y) > 0.9, step, x, max_steps=4))


def scan(self, x):
    def step(state, row):
        return (self.a(state + row),) * 2

    return self.b(ku.smart_scan(step, ops.zeros((ku.dim_size(x, 0), 4)), x, axis=1)[1])


def route(self, x):
    index = ops.cast(x[..., 0] > 0, "int32") + ops.cast(x[..., 1] > 2, "int32")
    return ku.smart_route(index, [self.a, self.b, None], x)


def checked(self, x):
    return self.b(self.a(ku.error_if(x, ops.max(x) > 100, "too large")))


def shapes(self, x):
    windows = ku.rearrange(ku.pad_to_multiple(x, 1, 4), "b (n w) d -> (b n) w d", w=4)
    y = ku.rearrange(self.b(self.a(windows)), "(b n) w d -> b (n w) d", n=2)
    return ku.crop_like(y, 1, x)


def custom(function):
    return lambda x: Custom(function)(x)


PARTS = {
    **{
        f.__name__: custom(f) for f in (cond, converted, switch, loop, scan, route, checked, shapes)
    },
    "Cond": lambda x: layers.Cond(dense(), dense())(x, pred=ops.mean(x) > 0),
    "WarmupGate": lambda x: layers.WarmupGate(dense(), 1)(x),
    "StochasticDepth": lambda x: layers.StochasticDepth(dense(), 0.5, seed=1)(x),
    "Repeat": lambda x: layers.Repeat(dense(), 3, tolerance=0.01)(x),
    "Route": lambda x: layers.Route([dense(), dense()])(x, index=x[:, 0, 0] > 0),
    "StackedExperts": lambda x: layers.StackedExperts(3, 2)(x),
    "Windowed": lambda x: layers.Windowed(dense(), 4)(x),
    "MixtureOfExperts": lambda x: layers.MixtureOfExperts(
        [dense(), dense(), dense()], balance_weight=0.1
    )(x),
}
# The parts in which no row affects another, so that it does not matter which rows a process has.
BY_ROW = [
    "scan",
    "route",
    "checked",
    "shapes",
    "WarmupGate",
    "StochasticDepth",
    "Route",
    "Windowed",
]


def set_weights(layer):
    """Not by initializers, whose seeds come from a generator that all threads share."""
    for seed, weight in enumerate(layer.trainable_weights):
        values = np.random.default_rng(seed).normal(size=weight.shape) / 2
        weight.assign(values.astype("float32"))


def counting_layer():
    """One layer that routes, and then counts the steps of a loop."""
    layer = Custom(lambda self, x: loop(self, x + route(self, x)))
    layer.build(X.shape)
    set_weights(layer)
    return layer


def make_model(names):
    """Add up the named parts, each after a dense layer that gives it a gradient to pass back."""
    inputs = keras.Input(X.shape[1:])
    x = inputs + dense()(inputs) / 10
    model = keras.Model(inputs, sum(PARTS[name](x) for name in names))
    set_weights(model)
    # Not Adam, which blows rounding up to a whole step where a gradient is zero.
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    return model


def trained(names, x=X):
    """Give the weights after two steps on `x`, and what the model then predicts."""
    model = make_model(names)
    weights = np.ones(len(x), "float32") if KERAS < (3, 13) else None  # It cannot shard a None.
    for _ in range(2):
        model.train_on_batch(x, x, weights)
    return {
        "trainable": [weight.numpy() for weight in model.trainable_weights],
        "other": [weight.numpy() for weight in model.non_trainable_weights],
        "predictions": model.predict_on_batch(x),
    }


on_one_device = functools.cache(lambda: trained(PARTS))


def data_parallel():
    return keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu"))


def model_parallel(shape):
    """Split the batch `shape[0]` ways, and the columns of every kernel `shape[1]` ways."""
    devices = keras.distribution.list_devices("cpu")
    layouts = keras.distribution.LayoutMap(
        keras.distribution.DeviceMesh(shape, ["batch", "model"], devices)
    )
    layouts["kernel"] = (None, "model")
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")
