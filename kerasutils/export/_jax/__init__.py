"""Exporting from JAX."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from kerasutils._compat.upstream import ignoring_warnings
from kerasutils.backends.types import ExportJob, Writer
from kerasutils.export import portable
from kerasutils.export._formats import litert, saved_model
from kerasutils.export._jax.onnx_rewrites import for_litert
from kerasutils.export._jax.onnx_writer import write_onnx
from kerasutils.export._jax.reference import Compiler
from kerasutils.export._jax.symbolic_shapes import (
    constraints,
    live_dtype,
    shape_text,
    with_inferred_constraints,
)


def write_saved_model(job: ExportJob) -> None:
    options = _jax2tf_options(job, list(job.arguments(list(map(shape_text, job.inputs)))))
    # Keras passes a deprecated argument to jax2tf, which warns, and it warns itself if TensorFlow
    # sees no GPU, which a file for both platforms does not need.
    quiet = ignoring_warnings("The `native_serialization` parameter|JAX backend is using")
    with quiet, _keeping_64_bits(job), _without_folders():
        saved_model.write(
            job, jax2tf_kwargs=options | {"native_serialization_platforms": ("cpu", "cuda")}
        )


def write_litert(job: ExportJob) -> None:
    from jax.experimental import jax2tf

    options = _jax2tf_options(job, list(map(shape_text, job.inputs)))
    function = jax2tf.convert(
        for_litert(job.run_flat), native_serialization_platforms=["cpu"], **options
    )
    with _keeping_64_bits(job), _without_folders():
        litert.write(job, function)


def _keeping_64_bits(job: ExportJob) -> contextlib.AbstractContextManager:
    """jax2tf narrows its arguments even in the mode in which the model keeps 64 bits."""
    dtypes = [x.example.dtype for x in job.inputs] + [x.dtype for x in job.model.variables]
    is_wide = any(live_dtype(dtype).itemsize == 8 for dtype in set(dtypes))
    return jax.enable_x64() if is_wide else contextlib.nullcontext()


@contextlib.contextmanager
def _without_folders() -> Iterator[None]:
    """StableHLO names the source file of each op, which would tell the paths of this machine."""
    option = "jax_hlo_source_file_canonicalization_regex"
    before = getattr(jax.config, option)
    jax.config.update(option, r".*[/\\]")
    try:
        yield
    finally:
        jax.config.update(option, before)


def _jax2tf_options(job: ExportJob, shapes: list[Any]) -> dict[str, Any]:
    # jax2tf cannot differentiate some ops, such as pooling, at symbolic sizes. Serving needs none.
    return {
        "polymorphic_shapes": shapes,
        "polymorphic_constraints": constraints(job),
        "with_gradient": False,
    }


class Export(portable.Export):
    saved_model = (Writer("jax2tf", with_inferred_constraints(write_saved_model)),)
    onnx = tuple(
        Writer(
            "jax2onnx",
            with_inferred_constraints(
                functools.partial(write_onnx, control_flow=control_flow, primitives=primitives)
            ),
            keeps_branches=control_flow,
        )
        for control_flow in (True, False)
        for primitives in (False, True)
    )
    litert = (
        Writer("jax2tf and TensorFlow's LiteRT converter", with_inferred_constraints(write_litert)),
    )
    masked_step_repeats = "state"
    spare_steps = 400

    def shuffled_apart(self, axis: int, rank: int) -> range:
        return range(rank)

    def runner(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return Compiler(function)

    def when_run(self, callback: Callable[..., None], *tensors: Any) -> None:
        jax.debug.callback(callback, *tensors)
