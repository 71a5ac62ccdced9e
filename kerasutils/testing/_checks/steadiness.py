"""Whether inference gives the same at every call, and training draws anew."""

import inspect

import keras
import numpy as np

from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils.backends import backend
from kerasutils.testing._causes import MADE_IN_CALL
from kerasutils.testing._checks.base import Advice, Failure, Needs, Skip
from kerasutils.testing._checks.shapes import weights_made
from kerasutils.testing._example import Example
from kerasutils.testing._generators import python_generators
from kerasutils.testing._watch import calls_to
from kerasutils.testing.portable import Harness

_UNSTEADY = Advice(
    "a random draw or a state update that does not depend on `training`.",
    "give `call` a `training` argument, and draw or update only when it is true.",
)
_FIXED_SEED = Advice(
    "an int seed gives the same numbers every time.",
    "make a `keras.random.SeedGenerator(seed)` in `__init__`, and pass that as `seed`.",
)
_DRIFT_CALLS = 200
_DRAWS = list(filter(inspect.isfunction, vars(keras.random).values()))


def skip_unless_steady(example: Example, layer: keras.Layer) -> None:
    if difference(example.run(layer), example.run(layer), 1e-5):
        raise Skip(
            'inference changes from call to call, so there is nothing to compare; see "outputs"'
        )


def check_steady(example: Example, layer: keras.Layer, first: list[np.ndarray]) -> None:
    """`first` is what the last call in inference gave."""
    start, generators = flat_arrays(layer.weights), python_generators(layer)
    seeds = [v for v in layer.variables if all(v is not weight for weight in layer.weights)]
    seed_states = flat_arrays(seeds)
    # On torch, `Dropout` draws from the framework's own generator.
    with calls_to([*_DRAWS, keras.layers.Dropout.call]) as calls:
        example.run(layer)
    is_unseeded = any(arguments.get("seed", 0) is None for _, arguments in calls)
    drops = any(arguments.get("training") for _, arguments in calls)
    draws_in_python = generators != python_generators(layer)
    has_advanced = bool(difference(flat_arrays(seeds), seed_states, 0))
    draws = is_unseeded or drops or draws_in_python or has_advanced
    breaks = Needs.STEADY
    if draws_in_python or (is_unseeded and backend.part(Harness).traces_need_seeds):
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
                raise Failure(seen, MADE_IN_CALL, Needs.STEADY | Needs.WEIGHTS)
            raise Failure(seen, _UNSTEADY if draws or moved else None, breaks)
    # A layer may keep statistics in inference. That is a fault only once it reaches the output.
    deed = f"updates {moved}" if moved else "draws random numbers"
    for count in range(5, _DRIFT_CALLS + 1) if moved or draws else ():
        if found := difference(example.run(layer), first, 1e-3):
            raise Failure(f"Inference {deed}, and by call {count} {found}.", _UNSTEADY, breaks)
    if moved and (found := _later_difference(example, layer, start, first)):
        raise Failure(f"Inference {deed}, and {found}.", _UNSTEADY, breaks)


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


def check_seeds(example: Example, layer: keras.Layer) -> None:
    def fixed_draws(training: bool) -> set[tuple[str, int]]:
        with calls_to(_DRAWS) as calls:
            example.run(layer, training)
        seeds = [(name, arguments.get("seed")) for name, arguments in calls]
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
