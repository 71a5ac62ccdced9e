"""A script that exports in a fresh process, and prints what about the process has changed."""

import contextlib
import logging
import os
import pickle
import random
import sys
import threading
import warnings

import keras
import numpy as np
from keras import ops

import kerasutils as ku

PATCHABLE = ("jax", "jax.numpy", "jax.lax", "jax.nn", "keras.ops", "tensorflow", "torch")


def settings():
    if keras.backend.backend() == "jax":
        return dict(sys.modules["jax"].config.values)
    if keras.backend.backend() == "tensorflow":
        tf = sys.modules["tensorflow"]
        return {
            "tf32": tf.config.experimental.tensor_float_32_execution_enabled(),
            "eager": tf.executing_eagerly(),
            "log": tf.get_logger().level,
        }
    torch = sys.modules["torch"]
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    kernels = (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)
    # A kernel that inherits its precision reads the same as one that was set, until this changes.
    before, torch.backends.fp32_precision = torch.backends.fp32_precision, "tf32"
    inherited = [kernel.fp32_precision for kernel in kernels]
    torch.backends.fp32_precision = before
    return {
        "precision": [kernel.fp32_precision for kernel in kernels],
        "inherited precision": inherited,
        "gradients": torch.is_grad_enabled(),
        "generator": torch.get_rng_state().tolist(),
    }


def snapshot():
    owners = {name: sys.modules[name] for name in PATCHABLE if name in sys.modules}
    owners |= {kind.__name__: kind for kind in (keras.Layer, keras.Model, keras.layers.Dense)}
    return {
        **{
            f"{owner}.{name}": id(value)
            for owner, namespace in owners.items()
            for name, value in vars(namespace).items()
            if callable(value)
        },
        **settings(),
        "logging": (list(logging.root.handlers), logging.root.level, logging.root.manager.disable),
        **{f"${name}": value for name, value in os.environ.items()},
        "folder": os.getcwd(),
        "Python's random numbers": random.getstate(),
        "NumPy's random numbers": pickle.dumps(np.random.get_state()),
        "streams": (sys.stdout, sys.stderr, sys.excepthook, warnings.showwarning),
        "threads": [thread for thread in threading.enumerate() if not thread.daemon],
        "recursion limit": sys.getrecursionlimit(),
        "keras": (keras.config.floatx(), keras.config.dtype_policy().name),
    }


class Branching(keras.Layer):
    def call(self, x):
        return ku.smart_cond(ops.sum(x) > 0, lambda: ops.cumsum(x, 1), lambda: x)


class Unexportable(keras.Layer):
    def call(self, x):
        return x if ops.sum(x) > 0 else -x


def main(folder, *formats):
    x = np.ones((2, 3), "float32")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), Branching()])
    before = snapshot()
    for format in formats:
        options = {"format": format, "dynamic_axes": {0: None}}
        ku.export_model(model, f"{folder}/{format}", x, **options)
        with contextlib.suppress(ValueError):
            ku.export_model(Unexportable(), f"{folder}/{format}", x, **options)
    after = snapshot()
    watched = [*before, *(name for name in after if name[0] == "$" and name not in before)]
    print([name for name in watched if after.get(name) != before.get(name)])


if __name__ == "__main__":
    main(*sys.argv[1:])
