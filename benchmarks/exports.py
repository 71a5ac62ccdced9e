"""What an export costs to make, and to serve with onnxruntime."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from keras import ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, once, race
from kerasutils.export._onnx import nonfinite
from kerasutils.export._verify import Verifier


def serve(model, example, more_examples=()):
    """Export `model` to ONNX, and give a function that makes a timed call on an array."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        report = ku.export_model(model, path, example, format="onnx", more_examples=more_examples)
        session = onnxruntime.InferenceSession(path.read_bytes())
    return lambda x: lambda: session.run(None, {report.inputs[0]: x})


def conditional():
    inputs = keras.Input((512,))
    costly = keras.Sequential([keras.layers.Dense(512, "relu") for _ in range(6)])
    model = keras.Model(inputs, ku.layers.Cond(costly)(inputs, pred=ops.sum(inputs) > 0))
    x = np.ones((256, 512), "float32")
    on = serve(model, x[:2])
    yield Row("onnxruntime, the cheap branch", "the costly branch", *race(on(-x), on(x)), 0.2)


def torch_lstm(features, units):
    """torch's own export of `nn.LSTM`. Only its older exporter keeps the length dynamic."""
    import onnxruntime
    import torch

    class Outputs(torch.nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Outputs(features, units, batch_first=True),
            (torch.ones(2, 3, features),),
            path := Path(folder, "lstm.onnx"),
            input_names=["x"],
            dynamic_axes={"x": [0, 1]},
            dynamo=False,
        )
        session = onnxruntime.InferenceSession(path.read_bytes())
    return lambda x: lambda: session.run(None, {"x": x})


def recurrent():
    lstm = keras.layers.LSTM(256, return_sequences=True)
    model = keras.Sequential([keras.Input((None, 128)), lstm])
    ours, theirs = serve(model, np.ones((2, 3, 128), "float32")), torch_lstm(128, 256)
    for batch in (1, 32):
        x = np.random.default_rng(0).normal(size=(batch, 100, 128)).astype("float32")
        work = f"onnxruntime, LSTM(256), {batch} x 100 steps"
        yield Row(work, "torch's export of nn.LSTM", *race(ours(x), theirs(x)), 1.2)


def keeping_nan():
    """What it costs that a NaN never becomes a number."""
    stock, rng = keras.layers, np.random.default_rng(0)
    stages = [
        x for n in (32, 64) for x in (stock.Conv2D(n, 3, activation="relu"), stock.MaxPool2D())
    ]
    for name, shape, layers in [
        ("two pooled convolutions", (32, 28, 28, 1), stages),
        ("Conv1D and a maximum", (32, 100, 64), [stock.Conv1D(128, 5), stock.GlobalMaxPool1D()]),
        ("LSTM(64)", (32, 100, 32), [stock.LSTM(64, return_sequences=True)]),
    ]:
        model, x = (
            keras.Sequential([keras.Input(shape[1:]), *layers]),
            rng.normal(size=shape).astype("float32"),
        )
        ours = serve(model, x[:2])
        with mock.patch.object(nonfinite, "keep_nan"), mock.patch.object(Verifier, "verify"):
            bare = serve(model, x[:2])
        yield Row(f"onnxruntime, {name}", "the same, blind to NaN", *race(ours(x), bare(x)), 1.03)


def megabytes_of(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1e3


def export_cost(count):
    """Export `count` large layers. Give the weights and the extra peak in MB, and the seconds."""

    def export(model):
        with tempfile.TemporaryDirectory() as folder:
            x = np.random.default_rng(0).normal(size=(2, model.input_shape[1])).astype("float32")
            return once(lambda: ku.export_model(model, Path(folder, "m.onnx"), x, format="onnx"))

    def stack(width, count):
        layers = [keras.layers.Dense(width, "tanh") for _ in range(count)]
        return keras.Sequential([keras.Input((width,)), *layers])

    export(stack(2, 1))  # Imports the converter.
    model = stack(2048, count)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak anew.
    before, seconds = megabytes_of("VmRSS"), export(model)
    return 4 * model.count_params() / 1e6, megabytes_of("VmHWM") - before, seconds


def large_models():
    """Each in a fresh process, where no freed memory hides the peak. It reads Linux's /proc."""
    times = []
    for count in (6, 60):
        code = f"from benchmarks.exports import export_cost; print(*export_cost({count}))"
        printed = subprocess.check_output([sys.executable, "-c", code], text=True)
        weights, extra, seconds = map(float, printed.split()[-3:])
        times.append(seconds)
        work = f"extra memory, {count} Dense(2048) from {BACKEND}"
        yield Row(work, "the weights", extra, weights, 5, "MB")
    yield Row("time to export and check 60 Dense(2048)", "that of 6", times[1], times[0], 10)


def measure():
    yield from conditional()
    yield from recurrent()
    yield from keeping_nan()
    if sys.platform == "linux":
        yield from large_models()
