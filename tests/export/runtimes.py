"""Serving an export with its own runtime alone.

Flat formats give their first output. An ONNX server also takes an index or a slice of its outputs.
"""

import keras
import numpy as np
import pytest

from tests.helpers import BACKEND

NATIVE = "torch" if BACKEND == "torch" else "tf_saved_model"
SUFFIXES = {
    "onnx": ".onnx",
    "torch": ".pt2",
    "tf_saved_model": "",
    "litert": ".tflite",
    "openvino": ".xml",
}
ALL_FORMATS = [NATIVE, "onnx", "openvino", *["litert"] * (BACKEND == "tensorflow")]
every_format = pytest.mark.parametrize("format", ALL_FORMATS)


def skip_without_runtime(format):
    modules = {"tf_saved_model": "tensorflow", "onnx": "onnxruntime", "litert": "ai_edge_litert"}
    pytest.importorskip(modules.get(format, format))
    if BACKEND == "jax" and format in ("onnx", "openvino"):
        pytest.importorskip("jax2onnx")


def open_artifact(path, format, names):
    def by_name(x):
        return dict(zip(names, keras.tree.flatten(x), strict=True))

    if format == "tf_saved_model":
        import tensorflow as tf

        loaded = tf.saved_model.load(str(path))
        return lambda x: tf.nest.map_structure(np.asarray, loaded.serve(x))
    if format == "torch":
        import torch

        module = torch.export.load(path).module()
        return lambda x: keras.tree.map_structure(
            lambda y: y.detach().numpy(), module(keras.tree.map_structure(torch.tensor, x))
        )
    if format == "litert":
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(str(path)).get_signature_runner()
        return lambda x: next(iter(runner(**by_name(x)).values()))
    if format == "openvino":
        import openvino

        compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda x: compiled(by_name(x))[0]
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda x, outputs=0: session.run(None, by_name(x))[outputs]
