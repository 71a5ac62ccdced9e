"""Exporting from JAX."""

import functools
import warnings
from collections.abc import Callable

import jax
import keras
from jax.extend.core import jaxpr_as_fun

from kerasutils.backends import saved_model
from kerasutils.backends.extras import require
from kerasutils.backends.target import exporting
from kerasutils.backends.types import ExportInput, ExportJob, Tensor


def write_saved_model(job: ExportJob) -> None:
    shapes = job.pack(list(map(_shape_text, job.inputs)))
    # It is for serving, and the gradients of some ops, such as pooling, need fixed sizes.
    options = {"polymorphic_shapes": [shapes], "with_gradient": False}
    with exporting(onnx=False), warnings.catch_warnings():
        # Keras passes it.
        warnings.filterwarnings("ignore", "The `native_serialization` parameter")
        saved_model.write(job, jax2tf_kwargs=options)


def write_onnx(job: ExportJob, control_flow: bool = True, primitives: bool = False) -> None:
    """Convert with jax2onnx, which gets some models right only in one of these ways.

    Args:
        job: What to write.
        control_flow: If false, evaluate both branches and select: some ops fail inside an `If`.
        primitives: Whether to trace first, past the converter's stand-ins for `jnp` functions.
    """

    def flat_model(*inputs: Tensor) -> list[Tensor]:
        with keras.StatelessScope():  # A write would leave a tracer in the model.
            outputs = keras.tree.flatten(job.model(job.pack(inputs), training=False))
        return [y for y in outputs if y is not None]

    scope = jax.export.SymbolicScope()
    shapes = [jax.export.symbolic_shape(_shape_text(x), scope=scope) for x in job.inputs]
    specs = list(map(jax.ShapeDtypeStruct, shapes, (x.example.dtype for x in job.inputs)))
    with exporting(onnx=True, control_flow=control_flow), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Explicitly requested dtype float64")  # jax2onnx does.
        converted = require("jax2onnx", "onnx").to_onnx(
            jaxpr_as_fun(jax.make_jaxpr(flat_model)(*specs)) if primitives else flat_model,
            specs,
            input_names=[x.name for x in job.inputs],
        )
    from kerasutils.backends.jax.onnx_spellings import respell  # Needs onnx, as jax2onnx does.

    respell(converted)
    # Its own writer would put large weights in a second file.
    job.path.write_bytes(converted.SerializeToString())


def _shape_text(x: ExportInput) -> str:
    return ", ".join(map(str, x.shape))


ONNX_WRITERS: list[Callable[[ExportJob], None]] = [
    functools.partial(write_onnx, control_flow=control_flow, primitives=primitives)
    for primitives in (False, True)
    for control_flow in (True, False)
]
