"""Serving an export with its own runtime alone.

Flat formats give their first output. An ONNX server also takes an index or a slice of its outputs.
"""

import keras
import numpy as np
import pytest

from kerasutils.backends.trace import current_target
from tests.helpers import BACKEND, ROOT, Fn

RELEASED = ROOT / "tests/fixtures/exports"  # Written by an earlier release. Never rewrite them.
NATIVE = "torch" if BACKEND == "torch" else "tf_saved_model"
SUFFIXES = {
    "onnx": ".onnx",
    "torch": ".pt2",
    "tf_saved_model": "",
    "litert": ".tflite",
    "openvino": ".xml",
}
ALL_FORMATS = [NATIVE, "onnx", "openvino", *["litert"] * (BACKEND == "tensorflow")]


def quick_on(*backends):
    """Mark a test as slow on the other backends, where it would only repeat itself at more cost."""
    return pytest.mark.slow_on(*{"tensorflow", "jax", "torch"}.difference(backends))


def formats(*names, slow=()):
    """OpenVINO's file is made from ONNX alike on every backend, so TensorFlow's run covers it."""
    marks = {"openvino": quick_on("tensorflow")} | dict.fromkeys(slow, pytest.mark.slow)
    cases = [pytest.param(x, marks=marks.get(x, ())) for x in names if x in ALL_FORMATS]
    return pytest.mark.parametrize("format", cases)


every_format, only_onnx = formats(*ALL_FORMATS), formats("onnx")
# For a model whose parts have quick tests in the other formats, which are slow with these.
onnx_first = formats("onnx", NATIVE, slow=[NATIVE])
every_format_onnx_first = formats(*ALL_FORMATS, slow=set(ALL_FORMATS) - {"onnx"})


def traced_as(traced, eager, **kwargs):
    """A layer whose export computes `traced`, as if a converter had got it wrong."""
    return Fn(lambda x: (traced if current_target().is_export else eager)(x), **kwargs)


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
