"""Whether the layer is what shape inference and `build` say it is."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._core.arguments import summarize
from kerasutils.backends.keras_internals import flatten_layers
from kerasutils.testing._case import Case, Example
from kerasutils.testing._checks.base import Advice, Failure, check, phase, step
from kerasutils.testing._watch import calls_to

_MADE_IN_CALL = Advice(
    "a layer is made inside `call`, and thrown away with its weights.",
    "make it in `__init__`, and keep it in an attribute.",
)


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
            compare_specs(inferred, example.run(layer, training), phase(training))


def compare_specs(
    inferred: list[Any], real: list[np.ndarray], where: str, advice: Advice | None = None
) -> None:
    if len(inferred) != len(real):
        raise Failure(f"Keras infers {len(inferred)} outputs, but there are {len(real)} {where}.")
    for position, (spec, y) in enumerate(zip(inferred, real, strict=True)):
        fits = len(spec.shape) == y.ndim and all(
            size in (None, actual) for size, actual in zip(spec.shape, y.shape, strict=True)
        )
        if not fits or _dtype_here(spec.dtype) != _dtype_here(y.dtype.name):
            raise Failure(
                f"Keras infers {summarize(spec)} for output {position}, but it is {summarize(y)} "
                f"{where}.",
                advice,
            )


def _dtype_here(dtype: str) -> str:
    """Give what `dtype` becomes on this backend, which may have no 64-bit types."""
    if dtype in ("string", "object"):
        return "string"
    return keras.backend.standardize_dtype(ops.convert_to_tensor(np.zeros((), dtype)).dtype)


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
    except Exception:  # The "shapes" check reports this. An eager call builds the layer too.
        layer = case.built_layer()
    before = census()
    for example in case.examples:
        for training in (False, True):
            made = _weights_made(example, layer, training)
            if late := sorted(name.rpartition(" (")[0] for name in census() - before):
                raise Failure(
                    f"After it was built, a call {phase(training)} added {', '.join(late)}."
                )
            # A weight that is made only once may belong to a shared layer that another owns.
            if made and (made := _weights_made(example, layer, training)):
                raise Failure(
                    f"Every call {phase(training)} makes new weights, which are never trained, "
                    f"for {', '.join(made)}.",
                    _MADE_IN_CALL,
                )


def _weights_made(example: Example, layer: keras.Layer, training: bool) -> list[str]:
    """Call the layer, and name the kinds of layer that were given a trainable weight."""
    with (
        step(f"{phase(training)}, after it was built"),
        calls_to([keras.Layer.add_weight]) as calls,
    ):
        example.run(layer, training)
    owners = [arguments["self"] for _, arguments in calls if arguments["trainable"]]
    return sorted({f"a `{type(owner).__name__}`" for owner in owners if owner.trainable})
