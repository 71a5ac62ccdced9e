"""Whether eager calls give sound numbers: steady in inference, and fresh draws in training."""

import contextlib
import inspect

import keras
import numpy as np

from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils.backends.keras_internals import flatten_layers
from kerasutils.testing._case import Case
from kerasutils.testing._causes import MADE_IN_CALL
from kerasutils.testing._checks import frozen
from kerasutils.testing._checks.base import (
    Advice,
    Failure,
    Needs,
    Skip,
    check,
    first_not_finite,
    phase,
    step,
)
from kerasutils.testing._checks.shapes import weights_made
from kerasutils.testing._example import Example
from kerasutils.testing._watch import BLIND, calls_to, is_blind

_UNSTEADY = Advice(
    "a random draw or a state update that does not depend on `training`.",
    "give `call` a `training` argument, and draw or update only when it is true.",
)
_IN_PLACE = Advice(
    "`x *= ...` or `x[...] = ...` on an input. On torch, that writes to the caller's tensor.",
    "write `x = x * ...`, or use `ops.slice_update`.",
)
_NONE_TRAINS = Advice(
    "a test such as `training is False`. Keras leaves `training` as None in a plain call.",
    "write `if training:`.",
)
_FIXED_SEED = Advice(
    "an int seed gives the same numbers every time.",
    "make a `keras.random.SeedGenerator(seed)` in `__init__`, and pass that as `seed`.",
)
_DRIFT_CALLS = 200
_DRAWS = list(filter(inspect.isfunction, vars(keras.random).values()))


@check(Needs.NOTHING, tests=Needs.CALL)
def outputs(case: Case) -> None:
    layer = case.new_layer()
    is_random = False
    for example in case.examples:
        with step("when called eagerly"):
            inferred = _checked_call(example, layer, training=False)
            trained = _checked_call(example, case.built_layer(example), training=True)
            _check_steady(example, layer, inferred)
            _check_plain_call(example, layer, inferred)
            example.run(layer, training=True)
            if difference(trained, inferred, 1e-5):
                is_random = True
                _check_seeds(example, layer)
    if is_random and is_blind():
        raise Skip(BLIND.format("a fixed `seed`"))


def _augments(layer: keras.Layer) -> bool:
    """Whether a part of `layer` defaults to training, as augmentation layers do on purpose."""
    signatures = [inspect.signature(inner.call).parameters for inner in flatten_layers(layer)]
    return any(s["training"].default is True for s in signatures if "training" in s)


def _checked_call(example: Example, layer: keras.Layer, training: bool) -> list[np.ndarray]:
    inputs = example.tensors()
    before = flat_arrays(inputs)
    arrays = flat_arrays(example.call(layer, inputs, training=training))
    if (position := first_not_finite(arrays)) is not None:
        raise Failure(
            f"Output {position} holds NaN or infinity {phase(training)}.", breaks=Needs.FINITE
        )
    found = difference(flat_arrays(inputs), before, 0, noun="input")
    # Some of Keras 3.12's own layers, such as `RandomBrightness`, do this. No author can mend that.
    if found and not (type(layer).call.__module__.startswith("keras.") or _augments(layer)):
        raise Failure(
            f"A call {phase(training)} overwrites its input: {found}.",
            _IN_PLACE,
            Needs.GRADIENTS | Needs.STEADY,
        )
    return arrays


def _check_steady(example: Example, layer: keras.Layer, first: list[np.ndarray]) -> None:
    weights = flat_arrays(layer.weights)
    for _ in range(3):
        if found := difference(example.run(layer), first, 1e-5):
            raise _unsteady(example, layer, f"Two calls in inference on one input differ: {found}.")
    moved = [
        f"`{weight.path}`"
        for weight, before in zip(layer.weights, weights, strict=False)
        if difference(flat_arrays(weight), [before], 0)
    ]
    # A layer may keep statistics in inference. That is a fault only once it reaches the output.
    for count in range(5, _DRIFT_CALLS + 1) if moved else ():
        if found := difference(example.run(layer), first, 1e-3):
            raise Failure(
                f"Inference updates {', '.join(moved)}, and by call {count} {found}.",
                _UNSTEADY,
                Needs.STEADY,
            )


def _unsteady(example: Example, layer: keras.Layer, seen: str) -> Failure:
    """Look for what changes from one call to the next."""
    if weights_made(example, layer, training=False):
        return Failure(seen, MADE_IN_CALL, Needs.STEADY | Needs.WEIGHTS)
    generators, values = frozen.python_generators(layer), flat_arrays(layer.variables)
    with calls_to(_DRAWS) as draws:
        example.run(layer)
    has_drawn = draws or generators != frozen.python_generators(layer)
    has_changed = has_drawn or difference(flat_arrays(layer.variables), values, 0)
    return Failure(seen, _UNSTEADY if has_changed else None, Needs.STEADY)


def _check_plain_call(example: Example, layer: keras.Layer, inferred: list[np.ndarray]) -> None:
    if _augments(layer):
        return
    for how, options in (("no `training`", {}), ("`training=None`", {"training": None})):
        found = ""
        with contextlib.suppress(Exception):  # A layer may require `training`.
            arrays = flat_arrays(example.call(layer, example.tensors(), **options))
            found = difference(arrays, inferred, 1e-5)
        if found:
            raise Failure(
                f"A call with {how} differs from inference: {found}.", _NONE_TRAINS, Needs.NOTHING
            )


def _check_seeds(example: Example, layer: keras.Layer) -> None:
    def fixed_draws(training: bool) -> set[tuple[str, int]]:
        with calls_to(_DRAWS) as calls:
            example.run(layer, training)
        seeds = [(name, arguments.get("seed")) for name, arguments in calls]
        return {(name, int(seed)) for name, seed in seeds if isinstance(seed, int | np.integer)}

    draws = fixed_draws(True)
    # A draw that inference makes too is a constant, such as a random projection.
    if draws and (repeated := (draws & fixed_draws(True)) - fixed_draws(False)):
        name, seed = min(repeated)
        raise Failure(
            f"Every training step draws the same numbers: `keras.random.{name}` has `seed={seed}`.",
            _FIXED_SEED,
            Needs.NOTHING,
        )
