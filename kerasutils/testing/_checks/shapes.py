"""Whether the layer is what shape inference and `build` say it is."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.frames import is_hidden_by_profiler
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._core.arguments import summarize
from kerasutils._probing.advice import MADE_IN_CALL
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import (
    Advice,
    Failure,
    Needs,
    Skip,
    check,
    is_stock,
    phase,
    stage,
)
from kerasutils.testing._example import Example
from kerasutils.testing._introspection import HIDDEN_BY_PROFILER, calls_to

_LATE = Advice(
    "a weight or sublayer is made or first used in a branch of `call` that building skips.",
    "make sublayers in `__init__` and weights in `build`, and call each sublayer's `build` there.",
)
_ONLY_SHAPE = Advice(
    "`compute_output_shape` always declares the layer's compute dtype.",
    "write `compute_output_spec`, and return a `keras.KerasTensor` of the right dtype.",
)
# What `Layer.__init__` gives each, unless it is told otherwise.
_DEFAULTS = {
    "supports_masking": False,
    "supports_jit": True,
    "trainable": True,
    "autocast": True,
    "input_spec": None,
    "activity_regularizer": None,
}


@check(Needs.CALL | Needs.DRAWS, tests=Needs.INFERENCE | Needs.SHAPES)
def shapes(case: Case) -> None:
    for example in case.examples:
        layer = case.new_layer()
        with stage("in shape inference"):
            inferred = example.flat_call(layer, example.symbolic(dynamic=False))
        for training in (False, True):
            compare_specs(layer, inferred, example.run(layer, training), phase(training))


def compare_specs(layer: keras.Layer, inferred: list, real: list[np.ndarray], where: str) -> None:
    methods = ("compute_output_spec", "compute_output_shape")
    own = [name for name in methods if getattr(type(layer), name) is not getattr(keras.Layer, name)]
    advice = Advice(f"`{own[0]}` disagrees with `call`.", "make the two agree.") if own else None
    if len(inferred) != len(real):
        seen = f"Keras infers {len(inferred)} outputs, but there are {len(real)} {where}."
        raise Failure(seen, advice)
    for position, (spec, y) in enumerate(zip(inferred, real, strict=True)):
        fits = len(spec.shape) == y.ndim and all(
            size in (None, actual) for size, actual in zip(spec.shape, y.shape, strict=True)
        )
        if not fits or _dtype_here(spec.dtype) != _dtype_here(y.dtype.name):
            raise Failure(
                f"Keras infers {summarize(spec)} for output {position}, but it is {summarize(y)} "
                f"{where}.",
                _ONLY_SHAPE if fits and own == ["compute_output_shape"] else advice,
                Needs.SHAPES,
            )


def _dtype_here(dtype: str) -> str:
    """Give what `dtype` becomes on this backend, which may have no 64-bit types."""
    if dtype in ("string", "object"):
        return "string"
    return keras.backend.standardize_dtype(ops.convert_to_tensor(np.zeros((), dtype)).dtype)


@check(Needs.CALL | Needs.WEIGHTS, tests=Needs.WEIGHTS)
def build(case: Case) -> None:
    def contents() -> set[str]:
        names = {f"the weight `{weight.path}` ({id(weight):x})" for weight in layer.variables}
        return names | {
            f"the layer `{inner.name}` ({id(inner):x})" for inner in flatten_layers(layer)
        }

    check_early_settings(case, [name for name in _DEFAULTS if name != "supports_masking"])
    layer = case.new_layer()
    try:
        case.example.call(layer, case.example.symbolic(dynamic=False))
    except Exception:  # The "shapes" check reports this. An eager call builds the layer too.
        layer = case.built_layer()
    before = contents()
    for example in case.examples:
        for training in (False, True):
            made = weights_made(example, layer, training)
            if late := sorted(name.rpartition(" (")[0] for name in contents() - before):
                raise Failure(
                    f"After it was built, a call {phase(training)} added {', '.join(late)}.", _LATE
                )
            # A weight that is made only once may belong to a shared layer that another owns.
            if made and (made := weights_made(example, layer, training)):
                raise Failure(
                    f"Every call {phase(training)} makes new weights, which are never trained, "
                    f"for {', '.join(made)}.",
                    MADE_IN_CALL,
                )
    if is_hidden_by_profiler():
        raise Skip(HIDDEN_BY_PROFILER.format("a layer that is made inside `call`"))


def weights_made(example: Example, layer: keras.Layer, training: bool) -> list[str]:
    """Call the layer, and name the kinds of layer that were given a trainable weight."""
    with (
        stage(f"{phase(training)}, after it was built"),
        calls_to([keras.Layer.add_weight]) as calls,
    ):
        example.run(layer, training)
    owners = [call.arguments["self"] for call in calls if call.arguments["trainable"]]
    return sorted({f"a `{type(owner).__name__}`" for owner in owners if owner.trainable})


def check_early_settings(case: Case, names: Iterable[str]) -> None:
    def early(arguments: dict[str, Any]) -> tuple[keras.Layer, list[str]]:
        layer = arguments["self"]
        return layer, [n for n in names if getattr(layer, n, _DEFAULTS[n]) is not _DEFAULTS[n]]

    with calls_to([keras.Layer.__init__], early) as calls:
        case.built_layer()
    for layer, found in (call.arguments for call in calls):
        for name in found if not is_stock(layer) else ():
            if getattr(layer, name) is _DEFAULTS[name]:
                raise Failure(
                    f"`{type(layer).__name__}` sets `{name}`, but it ends up as {_DEFAULTS[name]}.",
                    Advice(
                        f"`self.{name}` is set before `super().__init__()`, which resets it.",
                        "call `super().__init__(**kwargs)` first.",
                    ),
                    Needs.NOTHING,
                )
