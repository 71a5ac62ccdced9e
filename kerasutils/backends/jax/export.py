"""Exporting from JAX."""

import functools
import warnings

import jax
from jax.extend.core import jaxpr_as_fun

from kerasutils.backends import saved_model
from kerasutils.backends.extras import require
from kerasutils.backends.portable import export
from kerasutils.backends.target import targeting
from kerasutils.backends.types import ExportInput, ExportJob


def write_saved_model(job: ExportJob) -> None:
    shapes = job.pack(list(map(_shape_text, job.inputs)))
    # jax2tf cannot differentiate some ops, such as pooling, at symbolic sizes. Serving needs none.
    options = {"polymorphic_shapes": [shapes], "with_gradient": False}
    with targeting(is_export=True), warnings.catch_warnings():
        # Keras passes a deprecated argument to jax2tf, which warns.
        warnings.filterwarnings("ignore", "The `native_serialization` parameter")
        saved_model.write(job, jax2tf_kwargs=options)


def write_onnx(job: ExportJob, control_flow: bool = True, primitives: bool = False) -> None:
    """Convert with jax2onnx, which gets some models right only in one of these ways.

    Args:
        job: What to write.
        control_flow: If false, evaluate both branches and select: some ops fail inside an `If`.
        primitives: Whether to trace first, past the converter's stand-ins for `jnp` functions.
    """
    scope = jax.export.SymbolicScope()
    shapes = [jax.export.symbolic_shape(_shape_text(x), scope=scope) for x in job.inputs]
    specs = list(map(jax.ShapeDtypeStruct, shapes, (x.example.dtype for x in job.inputs)))
    with (
        targeting(is_export=True, is_onnx=True, has_control_flow=control_flow),
        warnings.catch_warnings(),
    ):
        # jax2onnx asks JAX for float64 in its own stand-ins, and JAX warns.
        warnings.filterwarnings("ignore", "Explicitly requested dtype float64")
        converted = require("jax2onnx", "onnx").to_onnx(
            jaxpr_as_fun(jax.make_jaxpr(job.run_flat)(*specs)) if primitives else job.run_flat,
            specs,
            input_names=[x.name for x in job.inputs],
        )
    from kerasutils.backends.jax.onnx_spellings import respell  # Imports optional onnx.

    respell(converted)
    # jax2onnx's own writer would put large weights in a second file.
    job.path.write_bytes(converted.SerializeToString())


def _shape_text(x: ExportInput) -> str:
    return ", ".join(map(str, x.shape))


class Export(export.Export):
    saved_model = (write_saved_model,)
    onnx = tuple(
        functools.partial(write_onnx, control_flow=control_flow, primitives=primitives)
        for primitives in (False, True)
        for control_flow in (True, False)
    )
