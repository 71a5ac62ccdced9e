"""The demo: train on handwritten digits, then reload and export. Internal: not public API."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils import layers
from kerasutils._compat.upstream import require
from kerasutils.backends.types import Tensor
from kerasutils.export import export_model, load_export
from kerasutils.export.formats import available_formats
from kerasutils.utils import device_of, inputs_like

_WIDTH = 128
_BATCH_SIZE = 64
_SKIP_RATES = (0.1, 0.3, 0.5)
_SERVING_BATCH_SIZES = (1, 7, 100)


class DemoResult(NamedTuple):
    used_xla: bool
    devices: list[str]
    steps: int
    runs: dict[str, int]  # On how many of the steps each block ran.
    accuracy: float
    errors: dict[tuple[str, int], float]  # Against the live model, by server and batch size.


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
    inputs = inputs_like(example)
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


def _train(
    model: keras.Model,
    x: np.ndarray,
    y: np.ndarray,
    epochs: int,
    xla: bool,
    after_epoch: Callable[[], Any],
) -> None:
    steps = epochs * -(-len(x) // _BATCH_SIZE)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        jit_compile=xla or "auto",
    )
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: after_epoch())
    model.fit(x, y, _BATCH_SIZE, epochs, verbose=0, callbacks=[callback])


def run_demo(epochs: int, xla: bool, after_epoch: Callable[[], Any]) -> DemoResult:
    digits = require("sklearn.datasets", "demo").load_digits()
    pixels, labels = digits.data.astype("float32"), digits.target.astype("int32")
    x, test_x, y, test_y = require("sklearn.model_selection", "demo").train_test_split(
        pixels, labels, stratify=labels, random_state=0
    )
    keras.utils.set_random_seed(0)
    model, counters = _build_model(x)
    _train(model, x, y, epochs, xla, after_epoch)
    logits = model.predict_on_batch(test_x)
    return DemoResult(
        used_xla=bool(model.jit_compile),
        devices=sorted({str(device_of(weight)) for weight in model.weights}),
        steps=int(model.optimizer.iterations.numpy()),
        runs={name: int(counter.runs.numpy()) for name, counter in counters.items()},
        accuracy=float(np.mean(logits.argmax(-1) == test_y)),
        errors=_serving_errors(model, test_x, logits),
    )


def _serving_errors(
    model: keras.Model, x: np.ndarray, logits: np.ndarray
) -> dict[tuple[str, int], float]:
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "digits.keras"))
        reloaded = keras.saving.load_model(Path(folder, "digits.keras"), {"RunCounter": RunCounter})
        servers = {"Reloaded": reloaded.predict_on_batch}
        format = available_formats()[0]
        artifact = Path(folder, f"digits{format.suffix}")
        export_model(reloaded, artifact, x[:4], format=format.name)
        servers[f"Exported as {format.name}"] = load_export(artifact)
        return {
            (name, size): float(np.abs(serve(x[:size]) - logits[:size]).max())
            for name, serve in servers.items()
            for size in _SERVING_BATCH_SIZES
        }
