"""What a call costs when the predicate is known, and what the import costs."""

import os
import subprocess
import sys
from timeit import Timer

import keras

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, race


def bare(pred, a, b):
    return a() if pred else b()


def call(cond, pred):
    names = {"cond": cond, "pred": pred, "a": lambda: 1, "b": lambda: 2}
    return Timer("cond(pred, a, b)", globals=names)


def import_seconds():
    code = (
        "import time, keras; start = time.perf_counter(); import kerasutils; "
        "print(time.perf_counter() - start)"
    )
    # With bytecode cached, as after an install.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, check=True
    )
    return float(run.stdout)


def measure():
    work = "smart_cond, Python bool"
    ours, plain, stock = race(*(call(f, True) for f in (ku.smart_cond, bare, keras.ops.cond)))
    yield Row(work, "a bare function", ours, plain, 1.5)
    yield Row(work, "keras.ops.cond", ours, stock, 0.01)

    tensor = keras.ops.convert_to_tensor(True)
    if BACKEND == "tensorflow":
        import tensorflow as tf
        from tf_keras.src.utils import control_flow_util, tf_utils

        internal = tf.__internal__.smart_cond.smart_cond
        yield Row(work, "TensorFlow's", *race(call(ku.smart_cond, True), call(internal, True)), 0.6)
        times = race(call(ku.smart_cond, tensor), call(control_flow_util.smart_cond, tensor))
        yield Row("smart_cond, eager tensor", "Keras 2's", *times, 1)
        x = tf.ones((8, 4))
        times = race(lambda: ku.get_tensor_spec(x, True), lambda: tf_utils.get_tensor_spec(x, True))
        yield Row("get_tensor_spec(x, True)", "Keras 2's", *times, 0.33)
    else:
        times = race(call(ku.smart_cond, tensor), call(bare, tensor))
        yield Row("smart_cond, eager tensor", "bool(tensor) and the call", *times, 2)
    seconds = min(import_seconds() for _ in range(3))
    yield Row("import kerasutils, after keras", "15 ms", seconds, 0.015, 1)
