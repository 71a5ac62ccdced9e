"""Trains on two replicas and prints what each ends with. Devices are set up once a process."""

import json
import sys

import keras
import numpy as np
from keras import ops

import kerasutils as ku
from kerasutils import layers

# Each half of the batch goes to one replica, so on TensorFlow and torch they branch differently.
X = np.random.default_rng(0).normal(size=(8, 6, 3)).astype("float32")
X += np.float32([-2] * 4 + [3] * 4)[:, None, None]
STEPS = 4


class CountsPositive(keras.Layer):
    def build(self, shape):
        self.count = self.add_weight(shape=(), dtype="int", initializer="zeros", trainable=False)

    def call(self, x):
        def bump():
            self.count.assign_add(1)
            return x

        return ku.smart_cond(ops.mean(x) > 0, bump, lambda: x)


def make_model(synchronized=False):
    def block():
        norm = keras.layers.BatchNormalization(synchronized=synchronized)
        return keras.Sequential([keras.layers.Dense(3), norm, keras.layers.Dropout(0.1)])

    keras.utils.set_random_seed(0)
    inputs = keras.Input((6, 3))
    x = CountsPositive(name="counts")(inputs)
    x = layers.Cond(block(), keras.layers.Dense(3))(x, pred=ops.mean(x) > 0)
    x = layers.WarmupGate(block(), 2, name="gate")(layers.StochasticDepth(block(), 0.5)(x))
    x = layers.Route([keras.layers.Dense(3), keras.layers.Dense(3)])(x, index=inputs[:, 0, 0] > 0)
    x = layers.MixtureOfExperts([keras.layers.Dense(3) for _ in range(3)], balance_weight=0.1)(x)
    model = keras.Model(inputs, layers.Windowed(keras.layers.Dense(3), 4)(x))
    # Not Adam, which blows rounding up to a whole step where a gradient is zero.
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    return model


def fit(model):
    model.fit(X, X, batch_size=8, epochs=STEPS, shuffle=False, verbose=0)


def state(model, read):
    def flat(variables):
        return np.concatenate([np.ravel(read(v)) for v in variables]).tolist()

    return {
        "trainable": flat(model.trainable_variables),
        "other": flat(model.non_trainable_variables),
        "count": int(read(model.get_layer("counts").count)),
        "step": int(read(model.get_layer("gate").step)),
    }


def on_tensorflow():
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model, synchronized = make_model(), make_model(synchronized=True)
    fit(model)
    report = {"replicas": [state(model, lambda v, i=i: v.value.values[i].numpy()) for i in (0, 1)]}
    try:
        fit(synchronized)
    except ValueError as error:
        report["refusal"] = str(error)
    return report


def on_jax():
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_platforms", "cpu")
    fit(single := make_model())
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    fit(model := make_model())
    shards = [state(model, lambda v, i=i: v.value.addressable_data(i)) for i in (0, 1)]
    return {"replicas": shards, "single": state(single, lambda v: v.numpy())}


def on_torch():
    import torch

    rank, store = int(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = make_model()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    x = torch.from_numpy(X[4 * rank : 4 * rank + 4])
    for _ in range(STEPS):
        optimizer.zero_grad()
        (parallel(x, training=True) - x).square().mean().backward()
        optimizer.step()
    torch.distributed.destroy_process_group()
    return state(model, lambda v: v.numpy())


if __name__ == "__main__":
    print(json.dumps(globals()[f"on_{keras.backend.backend()}"]()))
