"""Whether the layer is what shape inference and `build` say it is, at every size."""

import contextlib
import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils.backends.keras_internals import flatten_layers
from kerasutils.testing._case import Case, Example, harness
from kerasutils.testing._checks.base import Failure, Skip, check, phase, step
from kerasutils.utils._arguments import summarize
from kerasutils.utils._batches import Axis, Batch
from kerasutils.utils._numbers import difference, flat_arrays, tolerance_for


@check(
    "`compute_output_shape` or `compute_output_spec` disagrees with `call`, or `call` needs values "
    "that shape inference does not have.",
    "correct that method, or write one. `compute_output_shape` always declares the compute dtype: "
    "for another, write `compute_output_spec`.",
)
def shapes(case: Case) -> None:
    for example in case.examples:
        layer = case.new_layer()
        with step("in shape inference"):
            inferred = example.flat_call(layer, example.symbolic(dynamic=False))
        for training in (False, True):
            _compare_specs(inferred, example.run(layer, training), phase(training))


def _compare_specs(inferred: list[Any], real: list[np.ndarray], where: str) -> None:
    if len(inferred) != len(real):
        raise Failure(f"Keras infers {len(inferred)} outputs, but there are {len(real)} {where}.")
    for position, (spec, y) in enumerate(zip(inferred, real, strict=True)):
        fits = len(spec.shape) == y.ndim and all(
            size in (None, actual) for size, actual in zip(spec.shape, y.shape, strict=True)
        )
        if not fits or _dtype_here(spec.dtype) != _dtype_here(y.dtype.name):
            raise Failure(
                f"Keras infers {summarize(spec)} for output {position}, but it is {summarize(y)} "
                f"{where}."
            )


def _dtype_here(dtype: str) -> str:
    """Give what `dtype` becomes on this backend, which may have no 64-bit types."""
    if dtype in ("string", "object"):
        return "string"
    return keras.backend.standardize_dtype(ops.convert_to_tensor(np.zeros((), dtype)).dtype)


@check(
    "a size read from `x.shape`, or kept from `build`, is None or out of date.",
    "read sizes in `call` with `kerasutils.shape_list` or `dim_size`, and reshape with `split_dim` "
    "and `merge_dims`. If an input has no batch axis, say so in `dynamic_axes`.",
)
def dynamic_sizes(case: Case) -> None:
    if not case.example.batch.axes:
        raise Skip("no axis is dynamic")
    for example in case.examples:
        layer = case.new_layer()
        with step("in a functional model with unknown sizes"):
            inferred = example.flat_call(layer, example.symbolic())
        batch = example.batch.tied(functools.partial(_works, example, layer))
        for axis in batch.axes:
            _check_axis(case, example, layer, inferred, batch, axis)
        _check_trace(example, layer, batch)


def _works(example: Example, layer: keras.Layer, batch: Batch) -> bool:
    with contextlib.suppress(Exception):
        example.run(layer, batch=batch)
        return True
    return False


def _check_axis(
    case: Case, example: Example, layer: keras.Layer, inferred: list, batch: Batch, axis: Axis
) -> None:
    size = batch.size(axis)
    is_batch = axis.name == "batch"
    # A length of 1 is too short for many a correct layer. A batch of 1 never is.
    others = [2 * size + 1] + [1] * (is_batch and size > 1 and batch.can_shrink(axis))
    shapes = {size: [y.shape for y in example.run(layer)]}
    built_on_example = case.built_layer()
    for other in others:
        where = f"when {batch.describe(axis)} has size {other}"
        probe = batch.resized(axis, other)
        with step(where):
            example.run(layer, training=True, batch=probe)
            outputs = example.run(layer, batch=probe)
        _compare_specs(inferred, outputs, where)
        shapes[other] = [y.shape for y in outputs]
        if is_batch:
            with step(f"{where}, having been built for {size}"):
                built_on_example.set_weights(layer.get_weights())
                again = example.run(built_on_example, batch=probe)
            is_steady = not difference(example.run(layer, batch=probe), outputs, 1e-5)
            if is_steady and (found := difference(again, outputs, tolerance_for(layer))):
                raise Failure(
                    f"A layer built for size {size} answers differently {where}: {found}."
                )
    for position, by_size in enumerate(zip(*shapes.values(), strict=True)):
        on_example, larger, *_ = by_size
        if is_batch and on_example[:1] == larger[:1] == (size,) and len(set(by_size)) > 1:
            raise Failure(
                f"Output {position} keeps the example's batch size: its shape is {larger} for a "
                f"batch of {others[0]}."
            )


def _check_trace(example: Example, layer: keras.Layer, batch: Batch) -> None:
    """`compute_output_shape` spares `call` from unknown sizes only until it is compiled."""

    def trace(inputs: list) -> None:
        for training in (False, True):
            call = functools.partial(example.flat_call, layer, training=training)
            harness.with_open_sizes(call, inputs)(example.tensors())

    try:
        trace([x._replace(symbols={}) for x in batch.inputs])
    except Exception:  # Not for want of sizes, so it is for "compiled" to report.
        return
    with step("when traced with unknown sizes"):
        trace(batch.inputs)


@check(
    "a weight or sublayer is made or first used in a branch of `call` that building skips.",
    "make sublayers in `__init__` and weights in `build`, and call each sublayer's `build` there.",
)
def build(case: Case) -> None:
    def census() -> set[str]:
        names = {f"the weight `{weight.path}` ({id(weight):x})" for weight in layer.variables}
        return names | {
            f"the layer `{inner.name}` ({id(inner):x})" for inner in flatten_layers(layer)
        }

    layer = case.new_layer()
    try:
        case.example.call(layer, case.example.symbolic(dynamic=False))
    except Exception:  # For "shapes" to report. An eager call builds a layer too.
        layer = case.built_layer()
    before = census()
    for example in case.examples:
        for training in (False, True):
            with step(f"{phase(training)}, after it was built"):
                flat_arrays(example.call(layer, example.tensors(), training=training))
            if late := sorted(name.rpartition(" (")[0] for name in census() - before):
                raise Failure(
                    f"After it was built, a call {phase(training)} added {', '.join(late)}."
                )
