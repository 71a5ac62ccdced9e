"""What an exported conditional saves, served by onnxruntime."""

import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import ops

import kerasutils as ku
from benchmarks.timing import Row, race


def serve(model, example, more_examples=()):
    """Export `model` to ONNX, and give a function that makes a timed call on an array."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        report = ku.export_model(model, path, example, format="onnx", more_examples=more_examples)
        session = onnxruntime.InferenceSession(path.read_bytes())
    return lambda x: lambda: session.run(None, {report.inputs[0]: x})


def measure():
    inputs = keras.Input((512,))
    costly = keras.Sequential([keras.layers.Dense(512, "relu") for _ in range(6)])
    model = keras.Model(inputs, ku.layers.Cond(costly)(inputs, pred=ops.sum(inputs) > 0))
    x = np.ones((256, 512), "float32")
    on = serve(model, x[:2])
    yield Row("onnxruntime, the cheap branch", "the costly branch", *race(on(-x), on(x)), 0.2)
