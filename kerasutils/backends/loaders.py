"""Opening an export with its own runtime, as a function of NumPy arrays."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from kerasutils.backends.extras import require


def load_saved_model(path: Path) -> Callable[[Any], Any]:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    # The closure keeps `loaded`, and so the variables, alive.
    return lambda inputs: tf.nest.map_structure(lambda y: y.numpy(), loaded.serve(inputs))


def load_torch_program(path: Path) -> Callable[[Any], Any]:
    import torch

    module = torch.export.load(path).module()

    def to_numpy(y: Any) -> Any:
        return None if y is None else keras.ops.convert_to_numpy(y)

    def serve(inputs: Any) -> Any:
        device = keras.ops.zeros(()).device
        tensors = keras.tree.map_structure(lambda x: torch.tensor(x, device=device), inputs)
        return keras.tree.map_structure(to_numpy, module(tensors))

    return serve


def load_onnx(path: Path) -> Callable[[Any], Any]:
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Errors arrive as exceptions, so they need no log.
    try:
        # From bytes, so that a file which leans on a second one fails now, not once it is moved.
        session = runtime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise ValueError(f"onnxruntime cannot load the exported model: {error}") from error
    names = [x.name for x in session.get_inputs()]
    return lambda data: session.run(None, dict(zip(names, keras.tree.flatten(data), strict=True)))
