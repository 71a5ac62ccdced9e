"""Exporting from JAX."""

import warnings
from typing import Any

import jax
import keras

from kerasutils.backends import saved_model
from kerasutils.backends.extras import require
from kerasutils.backends.target import exporting
from kerasutils.backends.types import ExportJob, Tensor

# Keras's `argmax` needs this op, and jax2onnx writes it into a file of an older opset.
_OPSET_OF_BITCAST = 26


def write_saved_model(job: ExportJob) -> None:
    shapes = job.pack([", ".join(map(str, x.shape)) for x in job.inputs])
    with exporting(onnx=False), warnings.catch_warnings():
        # Keras passes it.
        warnings.filterwarnings("ignore", "The `native_serialization` parameter")
        saved_model.write(job, jax2tf_kwargs={"polymorphic_shapes": [shapes]})


def write_onnx(job: ExportJob, control_flow: bool = True) -> None:
    def flat_model(*inputs: Tensor) -> list[Tensor]:
        with keras.StatelessScope():  # A write would leave a tracer in the model.
            outputs = keras.tree.flatten(job.model(job.pack(inputs), training=False))
        return [y for y in outputs if y is not None]

    with exporting(onnx=True, control_flow=control_flow), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Explicitly requested dtype float64")  # jax2onnx does.
        converted = require("jax2onnx", "onnx").to_onnx(
            flat_model,
            [jax.ShapeDtypeStruct(x.shape, x.example.dtype) for x in job.inputs],
            input_names=[x.name for x in job.inputs],
        )
    if _holds_bitcast(converted.graph):
        (standard,) = (opset for opset in converted.opset_import if not opset.domain)
        standard.version = max(standard.version, _OPSET_OF_BITCAST)
    # Its own writer would put large weights in a second file.
    job.path.write_bytes(converted.SerializeToString())


def _holds_bitcast(graph: Any) -> bool:
    return any(
        node.op_type == "BitCast" or any(_holds_bitcast(field.g) for field in node.attribute)
        for node in graph.node
    )


def write_onnx_without_control_flow(job: ExportJob) -> None:
    """Evaluate both branches and select: jax2onnx converts some ops only outside an `If`."""
    write_onnx(job, control_flow=False)
