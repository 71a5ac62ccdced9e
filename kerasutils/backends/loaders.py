"""Opening an export with its own runtime on the CPU, as a function of NumPy arrays."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras

from kerasutils.backends import owner_of
from kerasutils.backends.extras import require

Names = Sequence[str]


def load_saved_model(path: Path, inputs: Names, outputs: Names) -> Callable[[Any], Any]:
    import tensorflow as tf

    with tf.device("cpu:0"):
        loaded = tf.saved_model.load(str(path))

    def serve(data: Any) -> Any:  # It holds `loaded`, without which the variables would be freed.
        with tf.device("cpu:0"):
            return tf.nest.map_structure(
                lambda y: None if y is None else y.numpy(), loaded.serve(data)
            )

    return serve


def load_torch_program(path: Path, inputs: Names, outputs: Names) -> Callable[[Any], Any]:
    import torch

    module = torch.export.load(path).module()

    def to_numpy(y: Any) -> Any:
        return None if y is None else owner_of(y).to_numpy(y)

    return lambda data: keras.tree.map_structure(
        to_numpy, module(keras.tree.map_structure(torch.tensor, data))
    )


def load_litert(path: Path, inputs: Names, outputs: Names) -> Callable[[Any], Any]:
    runtime = require("ai_edge_litert.interpreter", "litert")
    runner = runtime.Interpreter(model_content=path.read_bytes()).get_signature_runner()
    return lambda data: list(map(runner(**_by_name(inputs, data)).__getitem__, outputs))


def load_openvino(path: Path, inputs: Names, outputs: Names) -> Callable[[Any], Any]:
    # Left to itself, OpenVINO computes in bfloat16 on the processors that have it.
    options = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = require("openvino", "openvino").Core().compile_model(path, "CPU", options)
    return lambda data: list(map(compiled(_by_name(inputs, data)).__getitem__, outputs))


def load_onnx(path: Path, inputs: Names, outputs: Names) -> Callable[[Any], Any]:
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Errors arrive as exceptions, so they need no log.
    try:
        # From bytes, so that a file which leans on a second one fails now, not once it is moved.
        session = runtime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise ValueError(f"onnxruntime cannot load the exported model: {error}") from error
    return lambda data: session.run(list(outputs), _by_name(inputs, data))


def _by_name(names: Names, data: Any) -> dict[str, Any]:
    return dict(zip(names, keras.tree.flatten(data), strict=True))
