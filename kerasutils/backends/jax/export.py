"""Exporting from JAX."""

import warnings

import jax
import keras

from kerasutils.backends import saved_model
from kerasutils.backends.extras import require
from kerasutils.backends.jax.target import exporting
from kerasutils.backends.types import ExportJob, Tensor


def write_saved_model(job: ExportJob) -> None:
    shapes = job.pack([", ".join(map(str, x.shape)) for x in job.inputs])
    with exporting(onnx=False), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "The `native_serialization` parameter"
        )  # Keras passes it.
        saved_model.write(job, jax2tf_kwargs={"polymorphic_shapes": [shapes]})


def write_onnx(job: ExportJob, control_flow: bool = True) -> None:
    def flat_model(*inputs: Tensor) -> list[Tensor]:
        with keras.StatelessScope():  # A write would leave a tracer in the model.
            outputs = keras.tree.flatten(job.model(job.pack(inputs), training=False))
        return [y for y in outputs if y is not None]

    with exporting(onnx=True, control_flow=control_flow), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Explicitly requested dtype float64")  # jax2onnx does.
        require("jax2onnx", "onnx").to_onnx(
            flat_model,
            [jax.ShapeDtypeStruct(x.shape, x.example.dtype) for x in job.inputs],
            input_names=[x.name for x in job.inputs],
            return_mode="file",
            output_path=str(job.path),
        )


def write_onnx_without_control_flow(job: ExportJob) -> None:
    """Evaluate both branches and select: jax2onnx converts some ops only outside an `If`."""
    write_onnx(job, control_flow=False)
