"""Train a model of kerasutils layers on handwritten digits, then reload and export it."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops
from rich.console import Console
from rich.progress import Progress

import kerasutils as ku
from kerasutils import layers
from kerasutils.backends import backend
from kerasutils.backends.extras import require
from kerasutils.backends.types import Tensor

_WIDTH = 128
_BATCH_SIZE = 64
_SKIP_RATES = (0.1, 0.3, 0.5)
_SERVING_BATCH_SIZES = (1, 7, 100)


def add_command(commands: Any) -> None:
    parser = commands.add_parser("demo", help="train a small model on handwritten digits")
    parser.add_argument("--epochs", type=_positive, default=30, help="default: %(default)s")
    parser.set_defaults(run=run)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


class RunCounter(keras.Layer):
    """Counts the training steps on which the block around it really ran."""

    def build(self, input_shape: Any) -> None:
        self.runs = self.add_weight(shape=(), dtype="int", initializer="zeros", trainable=False)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if training:
            self.runs.assign_add(1)
        return inputs


def _block(counter: RunCounter) -> keras.Layer:
    return keras.Sequential(
        [
            counter,
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.Dense(_WIDTH, activation="relu"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(_WIDTH),
        ]
    )


def _build_model(example: np.ndarray) -> tuple[keras.Model, dict[str, RunCounter]]:
    inputs = ku.inputs_like(example)
    # Pixels may come from 0 to 16, as in the data set, or already scaled to 1.
    x = layers.Cond(keras.layers.Rescaling(1 / 16))(inputs, pred=ops.max(inputs) > 1)
    x = keras.layers.Dense(_WIDTH, activation="relu")(x)
    counters = {}
    for rate in _SKIP_RATES:
        counters[f"StochasticDepth(rate={rate})"] = counter = RunCounter()
        x = layers.StochasticDepth(_block(counter), rate)(x)
    counters["WarmupGate(steps=20)"] = counter = RunCounter()
    x = layers.WarmupGate(_block(counter), steps=20)(x)
    return keras.Model(inputs, keras.layers.Dense(10)(x)), counters


def _train(model: keras.Model, x: np.ndarray, y: np.ndarray, epochs: int, console: Console) -> None:
    steps = epochs * -(-len(x) // _BATCH_SIZE)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    with Progress(console=console) as progress:
        task = progress.add_task("Training", total=epochs)
        advance = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: progress.advance(task))
        model.fit(x, y, _BATCH_SIZE, epochs, verbose=0, callbacks=[advance])


def run(arguments: argparse.Namespace) -> int:
    digits = require("sklearn.datasets", "demo").load_digits()
    pixels, labels = digits.data.astype("float32"), digits.target.astype("int32")
    x, test_x, y, test_y = require("sklearn.model_selection", "demo").train_test_split(
        pixels, labels, stratify=labels, random_state=0
    )
    console = Console(highlight=False, markup=False)
    keras.utils.set_random_seed(0)
    model, counters = _build_model(x)
    console.print(f"Backend: {keras.backend.backend()}")
    _train(model, x, y, arguments.epochs, console)

    devices = sorted({str(ku.device_of(weight)) for weight in model.weights})
    console.print(f"Weights on: {', '.join(devices)}")
    steps = int(model.optimizer.iterations.numpy())
    for name, counter in counters.items():
        runs = int(counter.runs.numpy())
        console.print(f"{name}: ran {runs}, skipped {steps - runs} of {steps} steps")
    logits = model.predict_on_batch(test_x)
    console.print(f"Test accuracy: {np.mean(logits.argmax(-1) == test_y):.1%}")

    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "digits.keras"))
        reloaded = keras.saving.load_model(Path(folder, "digits.keras"), {"RunCounter": RunCounter})
        format = next(name for name in backend.exporters() if name != "onnx")
        artifact = Path(folder, "digits.pt2" if format == "torch" else "digits")
        ku.export_model(reloaded, artifact, test_x[:4], format=format)
        servers = {
            "Reloaded": reloaded.predict_on_batch,
            f"Exported as {format}": backend.load_export(artifact),
        }
        worst = 0.0
        for name, serve in servers.items():
            for size in _SERVING_BATCH_SIZES:
                error = float(np.abs(serve(test_x[:size]) - logits[:size]).max())
                console.print(f"{name}, batch of {size}: logits within {error:.1e}")
                worst = max(worst, error)
    return 0 if worst < 0.05 else 1
