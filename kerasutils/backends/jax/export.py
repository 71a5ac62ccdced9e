"""Exporting from JAX."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import keras
from jax.extend.core import jaxpr_as_fun

from kerasutils.backends import litert, onnx_graphs, saved_model
from kerasutils.backends.extras import require
from kerasutils.backends.jax.onnx_sizes import with_plain_sizes
from kerasutils.backends.portable import export
from kerasutils.backends.target import targeting
from kerasutils.backends.types import ExportInput, ExportJob, Writer


def write_saved_model(job: ExportJob) -> None:
    options = _jax2tf_options(job, [job.pack(list(map(_shape_text, job.inputs)))])
    with warnings.catch_warnings():
        # Keras passes a deprecated argument to jax2tf, which warns, and it warns itself if
        # TensorFlow sees no GPU, which a file for both platforms does not need.
        warnings.filterwarnings(
            "ignore", "The `native_serialization` parameter|JAX backend is using"
        )
        saved_model.write(
            job, jax2tf_kwargs=options | {"native_serialization_platforms": ("cpu", "cuda")}
        )


def write_litert(job: ExportJob) -> None:
    from jax.experimental import jax2tf

    options = _jax2tf_options(job, list(map(_shape_text, job.inputs)))
    litert.write(
        job, jax2tf.convert(job.run_flat, native_serialization_platforms=["cpu"], **options)
    )


def _jax2tf_options(job: ExportJob, shapes: list[Any]) -> dict[str, Any]:
    # jax2tf cannot differentiate some ops, such as pooling, at symbolic sizes. Serving needs none.
    return {
        "polymorphic_shapes": shapes,
        "polymorphic_constraints": _constraints(job),
        "with_gradient": False,
    }


class _SharedScope(jax.export.SymbolicScope):
    """jax2onnx deep-copies sizes, and JAX fails to copy a scope once it has cached some bounds."""

    def __deepcopy__(self, memo: dict) -> "_SharedScope":
        return self


def write_onnx(job: ExportJob, control_flow: bool = True, primitives: bool = False) -> None:
    """Convert with jax2onnx, which gets some models right only in one of these ways.

    Args:
        job: What to write.
        control_flow: If false, evaluate both branches and select: some ops fail inside an `If`.
        primitives: Whether to trace first, past the converter's stand-ins for `jnp` functions.
    """
    scope = _SharedScope(_constraints(job))
    shapes = [jax.export.symbolic_shape(_shape_text(x), scope=scope) for x in job.inputs]
    specs = list(
        map(
            jax.ShapeDtypeStruct,
            shapes,
            (jax.dtypes.canonicalize_dtype(x.example.dtype) for x in job.inputs),
        )
    )
    with (
        targeting(is_onnx=True, has_assertions=False, has_control_flow=control_flow),
        warnings.catch_warnings(),
    ):
        # jax2onnx asks JAX for float64 in its own stand-ins, and JAX warns.
        warnings.filterwarnings("ignore", "Explicitly requested dtype float64")
        function = _as_primitives(job.run_flat, specs) if primitives else job.run_flat
        converted = require("jax2onnx", "onnx").to_onnx(
            function, specs, input_names=[x.name for x in job.inputs]
        )
    from kerasutils.backends.jax.onnx_spellings import respell  # Imports optional onnx.

    respell(converted)
    onnx_graphs.unmark_negative_classes(converted)
    onnx_graphs.save(converted, job)


def _as_primitives(function: Callable[..., Any], specs: list[Any]) -> Callable[..., Any]:
    traced = jax.make_jaxpr(function)(*specs)
    # The padding is added while jax2onnx traces, so that it uses the converter's own `take`. Its
    # conversion of `lax.gather` fails on a size that is derived from another.
    return lambda *inputs: jaxpr_as_fun(with_plain_sizes(traced))(*inputs)


def _shape_text(x: ExportInput) -> str:
    """Write a declared size as `step * symbol + offset`, so that JAX can divide it."""
    sizes = list(map(str, x.shape))
    for axis, bounds in x.bounds.items():
        sizes[axis] = f"{bounds.step} * {sizes[axis]} + {_offset(bounds)}"
    return ", ".join(sizes)


def _offset(bounds: range) -> int:
    # A symbol is at least 1, so the offset is negative if the first size is below the step.
    return bounds.start % bounds.step - bounds.step * (bounds.start < bounds.step)


def _constraints(job: ExportJob) -> tuple[str, ...]:
    declared = {x.symbols[axis]: bounds for x in job.inputs for axis, bounds in x.bounds.items()}
    return tuple(
        f"{symbol} {comparison} {(limit - _offset(bounds)) // bounds.step}"
        for symbol, bounds in declared.items()
        for comparison, limit in ((">=", bounds[0]), ("<=", bounds[-1]))
    )


class Export(export.Export):
    saved_model = (Writer("jax2tf", write_saved_model),)
    onnx = tuple(
        Writer(
            "jax2onnx",
            functools.partial(write_onnx, control_flow=control_flow, primitives=primitives),
            keeps_branches=control_flow,
        )
        for control_flow in (True, False)
        for primitives in (False, True)
    )
    litert = (Writer("jax2tf and TensorFlow's LiteRT converter", write_litert),)

    def full_precision(self) -> contextlib.AbstractContextManager:
        return jax.default_matmul_precision("highest")

    def for_many_sizes(self, model: keras.Layer) -> Callable[[Any], Any]:
        # Eagerly, JAX would compile each op apart at each new size.
        @jax.jit
        def run(values: list[Any], inputs: Any) -> Any:
            with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
                return model(inputs, training=False)

        return lambda inputs: run([variable.value for variable in model.variables], inputs)
