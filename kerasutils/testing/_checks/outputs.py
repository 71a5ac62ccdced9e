"""Whether eager calls give sound numbers, repeat in inference, and train only when told to."""

import inspect

import keras
import numpy as np

from kerasutils._compat.frames import is_hidden_by_profiler
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._probing.advice import MADE_IN_CALL
from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils.testing._case import Case, is_float
from kerasutils.testing._checks.base import (
    Advice,
    Failure,
    Needs,
    Skip,
    check,
    continuing_after_skip,
    first_invalid,
    first_not_finite,
    not_finite,
    phase,
    stage,
)
from kerasutils.testing._checks.probes import preprocessing_apart, run_at_extremes
from kerasutils.testing._checks.shapes import weights_made
from kerasutils.testing._example import Example
from kerasutils.testing._introspection import (
    HIDDEN_BY_PROFILER,
    calls_to,
    python_generators,
)
from kerasutils.testing.portable import harness

_IN_PLACE = Advice(
    "`x *= ...` or `x[...] = ...` on an input. On torch, that writes to the caller's tensor.",
    "write `x = x * ...`, or use `ops.slice_update`.",
)
_NONE_TRAINS = Advice(
    "a test such as `training is False`. Keras leaves `training` as None in a plain call.",
    "write `if training:`.",
)
_UNSTABLE = Advice(
    "`0 / 0`, `inf / inf` or `0 * inf`, as in a norm with no epsilon or a softmax written by hand.",
    "add an epsilon to the divisor, or use a stable op such as `ops.softmax` or `ops.logsumexp`. "
    "If the layer is not meant for such input, refuse it with `kerasutils.error_if`.",
)
_TRAINS_BY_DEFAULT = Advice("`training` defaults to True.", "let it default to False.")
_NOT_DETERMINISTIC = Advice(
    "a random draw or a state update that does not depend on `training`.",
    "give `call` a `training` argument, and draw or update only when it is true. If the "
    'layer is meant to sample or keep state in inference, name "outputs" in `expected_failures`.',
)
_FIXED_SEED = Advice(
    "an int seed gives the same numbers every time.",
    "make a `keras.random.SeedGenerator(seed)` in `__init__`, and pass that as `seed`.",
)
_DRIFT_CALLS = 200
_DRAWS = list(filter(inspect.isfunction, vars(keras.random).values()))


@check(Needs.NOTHING, tests=Needs.CALL)
def outputs(case: Case) -> None:
    for example in case.examples:
        with stage("when called eagerly"):
            layer = case.new_layer() if example is case.example else case.built_layer()
            inferred = _checked_call(case, example, layer, training=False)
            _checked_call(case, example, case.built_layer(example), training=True)
            _check_deterministic(example, layer, inferred)
            used = case.perturbed_layer(example)
            _check_deterministic(example, used, inferred := example.run(used))
        _check_plain_call(case, example, used, inferred)
        with stage("when called eagerly"):
            is_random = difference(example.run(used, training=True), inferred, 1e-5)
            _check_seeds(example, used)
        if is_random and is_hidden_by_profiler():
            case.untested.append(HIDDEN_BY_PROFILER.format("a fixed `seed`"))
    for example in case.examples:
        _check_extremes(case, example)


def skip_if_given_nan(case: Case) -> None:
    """NaN equals NaN in a comparison, so a layer that only passes some on would pass unseen."""
    given = [e for e in case.examples if first_not_finite(e.batch.arrays) is not None]
    for example in given:
        if any((y != y).any() for y in example.run(case.built_layer(example))):
            raise Skip("its input already holds NaN or infinity, and so its output holds NaN")


def _trains_by_default(layer: keras.Layer) -> bool:
    training = inspect.signature(layer.call).parameters.get("training")
    return training is not None and training.default is True


def _checked_call(
    case: Case, example: Example, layer: keras.Layer, training: bool
) -> list[np.ndarray]:
    inputs = example.tensors()
    before = flat_arrays(inputs)
    arrays = flat_arrays(example.call(layer, inputs, training=training))
    with continuing_after_skip(case):
        if (position := first_invalid(arrays)) is not None:
            seen = f"Output {position} holds NaN or infinity {phase(training)}."
            if (weight := first_not_finite(flat_arrays(layer.weights))) is not None:
                seen += f" So does the weight `{layer.weights[weight].path}`."
            raise not_finite(before, Failure(seen, breaks=Needs.FINITE))
    if found := difference(flat_arrays(inputs), before, 0, noun="input"):
        with preprocessing_apart(layer):
            example.call(layer, inputs := example.tensors(), training=training)
        if difference(flat_arrays(inputs), before, 0):
            seen = f"A call {phase(training)} overwrites its input: {found}."
            raise Failure(seen, _IN_PLACE, Needs.GRADIENTS | Needs.DETERMINISTIC)
        case.notes.append("one of Keras's own augmentation layers overwrites its input")
    return arrays


def _check_extremes(case: Case, example: Example) -> None:
    for training in (False, True):
        for extreme in run_at_extremes(case, example, training):
            if (name := extreme.values.first_nan()) is not None:
                seen = f"{name} holds NaN {phase(training)}, on {extreme.what}."
                raise Failure(seen, _UNSTABLE, Needs.NOTHING)
            # A moving mean may take in a NaN that only a later call shows.
            for weight in extreme.layer.weights if extreme.is_zero else ():
                if is_float(weight) and np.isnan(flat_arrays(weight)[0]).any():
                    seen = f"`{weight.path}` holds NaN after a call on {extreme.what}."
                    raise Failure(seen, _UNSTABLE, Needs.NOTHING)


def _check_plain_call(
    case: Case, example: Example, layer: keras.Layer, inferred: list[np.ndarray]
) -> None:
    training = inspect.signature(layer.call).parameters.get("training")
    if training is not None and training.default is inspect.Parameter.empty:
        case.notes.append("`call` requires `training`, so it was always given one")
        return
    augments = any(map(_trains_by_default, flatten_layers(layer)))
    for how, options in (("no `training`", {}), ("`training=None`", {"training": None})):
        weights = flat_arrays(layer.weights)
        with (
            stage(f"in a call with {how}", breaks=Needs.NOTHING if options else None),
            calls_to([keras.random.dropout, keras.layers.Dropout.call]) as calls,
        ):
            arrays = flat_arrays(example.call(layer, example.tensors(), **options))
        if not (found := difference(arrays, inferred, 1e-5)):
            continue
        # Augmentation layers, Keras's own too, train by default, but neither drop nor learn.
        drops = any(call.arguments.get("training", True) for call in calls)
        if not augments or drops or difference(flat_arrays(layer.weights), weights, 0):
            advice = _TRAINS_BY_DEFAULT if augments else _NONE_TRAINS
            seen = f"A call with {how} differs from inference: {found}."
            raise Failure(seen, advice, Needs.NOTHING)


def skip_unless_deterministic(example: Example, layer: keras.Layer) -> None:
    if difference(example.run(layer), example.run(layer), 1e-5):
        raise Skip(
            'inference changes from call to call, so there is nothing to compare; see "outputs"'
        )


def _check_deterministic(example: Example, layer: keras.Layer, first: list[np.ndarray]) -> None:
    """`first` is what the last call in inference gave."""
    read_generators = python_generators(layer)
    start, generators = flat_arrays(layer.weights), read_generators()
    seeds = [v for v in layer.variables if all(v is not weight for weight in layer.weights)]
    seed_states = flat_arrays(seeds)
    # On torch, `Dropout` draws from the framework's own generator.
    with calls_to([*_DRAWS, keras.layers.Dropout.call]) as calls:
        example.run(layer)
    is_unseeded = any(call.arguments.get("seed", 0) is None for call in calls)
    drops = any(call.arguments.get("training") for call in calls)
    draws_in_python = generators != read_generators()
    has_advanced = bool(difference(flat_arrays(seeds), seed_states, 0))
    draws = is_unseeded or drops or draws_in_python or has_advanced
    breaks = Needs.DETERMINISTIC
    if draws_in_python or (is_unseeded and harness().traces_need_seeds):
        breaks |= Needs.DRAWS
    moved = ", ".join(
        f"`{weight.path}`"
        for weight, before in zip(layer.weights, start, strict=False)
        if difference(flat_arrays(weight), [before], 0)
    )
    for _ in range(2):
        if found := difference(example.run(layer), first, 1e-5):
            seen = f"Two calls in inference on one input differ: {found}."
            if weights_made(example, layer, training=False):
                raise Failure(seen, MADE_IN_CALL, Needs.DETERMINISTIC | Needs.WEIGHTS)
            raise Failure(seen, _NOT_DETERMINISTIC if draws or moved else None, breaks)
    # A layer may keep statistics in inference. That is a fault only once it reaches the output.
    deed = f"updates {moved}" if moved else "draws random numbers"
    for count in range(5, _DRIFT_CALLS + 1) if moved or draws else ():
        if found := difference(example.run(layer), first, 1e-3):
            raise Failure(
                f"Inference {deed}, and by call {count} {found}.", _NOT_DETERMINISTIC, breaks
            )
    if moved and (found := _later_difference(example, layer, start, first)):
        raise Failure(f"Inference {deed}, and {found}.", _NOT_DETERMINISTIC, breaks)


def _later_difference(
    example: Example, layer: keras.Layer, start: list[np.ndarray], first: list[np.ndarray]
) -> str:
    """Move each weight that still goes at its first pace, as a counter does, far ahead."""
    now = flat_arrays(layer.weights)
    example.run(layer)
    paces = []
    for weight, a, b in zip(layer.weights, start, now, strict=False):
        a, b, c = (x.astype("float64") for x in (a, b, flat_arrays(weight)[0]))
        pace = (b - a) / _DRIFT_CALLS
        if pace.any() and np.abs(c - b - pace).max() < np.abs(pace).max() / 2:
            paces.append((weight, b, pace))
    for calls in (10**3, 10**5, 10**7) if paces else ():
        for weight, value, pace in paces:
            weight.assign((value + pace * calls).astype(flat_arrays(weight)[0].dtype))
        if found := difference(example.run(layer), first, 1e-3):
            return f"after {calls:,} calls at this pace {found}"
    return ""


def _check_seeds(example: Example, layer: keras.Layer) -> None:
    def fixed_draws(training: bool) -> set[tuple[str, int]]:
        with calls_to(_DRAWS) as calls:
            example.run(layer, training)
        seeds = [(call.name, call.arguments.get("seed")) for call in calls]
        return {(name, int(seed)) for name, seed in seeds if isinstance(seed, int | np.integer)}

    if not (draws := fixed_draws(True)):
        return
    # A draw that inference makes too is a constant, such as a random projection. Dropout never is.
    constants = {draw for draw in fixed_draws(False) if draw[0] != "dropout"}
    if repeated := (draws & fixed_draws(True)) - constants:
        name, seed = min(repeated)
        raise Failure(
            f"Every training step draws the same numbers: `keras.random.{name}` has `seed={seed}`.",
            _FIXED_SEED,
            Needs.NOTHING,
        )
