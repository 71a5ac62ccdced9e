"""What a trace freezes, and a few calls need not show: Python state and Python randomness."""

import itertools
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils.backends import owner_of
from kerasutils.testing._attributes import attributes_of
from kerasutils.testing._checks.base import Advice, Failure, phase
from kerasutils.utils import is_symbolic_tensor

FROZEN = Advice(
    "NumPy or Python randomness, or state kept outside the layer's own weights. A trace runs the "
    "Python code once and keeps what it saw.",
    "draw with `keras.random` and a `SeedGenerator` attribute, and keep state in "
    "`add_weight(trainable=False)`, changed with `assign`.",
)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_DRAWS = 200
_MAX_DEPTH, _MAX_ITEMS = 3, 100  # A container may hold itself, or a whole vocabulary.


class CallRecord(NamedTuple):
    """All that one call gave and changed."""

    training: bool
    outputs: list[np.ndarray]  # And last, the sum of the layer's losses.
    variables: list[np.ndarray]
    attributes: dict[str, np.ndarray]
    drew_globally: bool  # From a generator of Python's or NumPy's.
    draws_differently: Callable[[], bool]
    repeat: Callable[[], list[np.ndarray]]  # Calls the layer once more, with no new trace.
    rewind: Callable[[], None]  # Sets the variables to the same values each time.


def python_generators(layer: keras.Layer) -> bytes:
    """Give the states of Python's and NumPy's global generators, and of any that `layer` keeps."""
    own = [x.value for x in attributes_of(layer) if isinstance(x.value, _GENERATORS)]
    return pickle.dumps([random.getstate(), np.random.get_state(), own])


def attributes(layer: keras.Layer) -> dict[str, np.ndarray]:
    """Read the numbers that a layer keeps outside its weights."""
    found = {}
    for owner, position, name, value, is_keras_own in attributes_of(layer):
        if is_keras_own or isinstance(value, keras.Variable):
            continue
        path, suffix = f"{type(owner).__name__}.{name}", f" (layer {position})" * bool(position)
        if is_symbolic_tensor(value):
            found[f"`{path}`{suffix}"] = np.array(np.nan)
        elif owner_of(value).is_tensor(value):
            found[f"`{path}`{suffix}"] = flat_arrays(value)[0]
        else:
            found |= {f"`{key}`{suffix}": x for key, x in _numbers(value, path, _MAX_DEPTH)}
    return found


def _numbers(value: Any, path: str, depth: int) -> Iterator[tuple[str, np.ndarray]]:
    """Find Python's and NumPy's numbers. Tensors in a container are most often kept to look at."""
    if isinstance(value, int | float | np.number | np.ndarray):
        yield path, np.array(value)
    elif depth and isinstance(value, Mapping | list | tuple | set | deque):
        yield f"len({path})", np.array(len(value))
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in itertools.islice(items, _MAX_ITEMS):
            yield from _numbers(item, f"{path}[{key!r}]", depth - 1)


def check_attributes(
    actual: list[CallRecord], expected: list[CallRecord], under: str, tolerance: float
) -> None:
    """Look at Python state directly, since a counter may take many steps to reach the output."""
    for name, last in expected[-2].attributes.items():
        is_state = difference([last], [expected[-3].attributes.get(name, last)], 0)
        if is_state and difference(
            [actual[-2].attributes.get(name, np.array(np.nan))], [last], tolerance
        ):
            raise Failure(
                f"{under}, {name} does not change at each call, as it does eagerly.", FROZEN
            )


def check_variety(actual: list[CallRecord], expected: list[CallRecord], under: str) -> None:
    """Fail if the compiled output never changes, though the eager one often does."""
    if any(_changes(actual[-2], _DRAWS, 1e-6)):
        return
    if sum(_changes(expected[-2], 32, 1e-6)) >= 8:
        raise Failure(f"{under}, training gives the same output at every call.", FROZEN)


def check_global_draws(
    actual: list[CallRecord], expected: list[CallRecord], under: str, tolerance: float
) -> None:
    """Fail if a global generator changes the eager output, but not the compiled one."""
    for compiled, eager in zip(actual[-2:], expected[-2:], strict=True):
        if compiled.drew_globally or not eager.drew_globally:
            continue
        matters = any(_changes(eager, _DRAWS, tolerance, rewind=True))
        if matters and not any(_changes(compiled, _DRAWS, tolerance, rewind=True)):
            raise Failure(
                f"{under}, a draw from Python's or NumPy's generator {phase(eager.training)} is "
                "made only once. Eagerly it is made at each call, and changes the output.",
                FROZEN,
            )


def check_eager_draws(calls: list[CallRecord], tolerance: float) -> None:
    """With no compiler at hand, fail on a draw that any compiler would make only once."""
    for call in calls[-2:]:
        if call.drew_globally and any(_changes(call, _DRAWS, tolerance, rewind=True)):
            raise Failure(
                f"A draw from Python's or NumPy's generator {phase(call.training)} changes the "
                "output. On TensorFlow and JAX, and in an export, it would be made only once.",
                FROZEN,
            )


def has_python_state(calls: list[CallRecord]) -> bool:
    """Whether eager calls draw from a Python generator, or change a number in an attribute."""
    before, after = calls[-3].attributes, calls[-2].attributes
    changes = (difference([x], [before.get(name, x)], 0) for name, x in after.items())
    return any(call.drew_globally for call in calls[2:]) or any(changes)


def _changes(
    call: CallRecord, times: int, tolerance: float, rewind: bool = False
) -> Iterator[bool]:
    """Repeat a call, and say each time whether it gave something else than the time before."""

    def outputs() -> list[np.ndarray]:
        if rewind:  # Seed generators are variables too, so only other randomness is left.
            call.rewind()
        return call.repeat()

    for before, after in itertools.pairwise(outputs() for _ in range(times + 1)):
        yield bool(difference(after, before, tolerance))
