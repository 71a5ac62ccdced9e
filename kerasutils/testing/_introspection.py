"""Seeing what a layer holds, and which of Keras's functions it calls."""

import contextlib
import functools
import inspect
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.frames import profiling
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._core import heap
from kerasutils._probing.comparing import flat_arrays
from kerasutils.backends import owner_of

HIDDEN_BY_PROFILER = "a profiler is running, and hides {} from the check"
_CONTAINERS = (Mapping, list, tuple, set, deque)


def attributes_in(layer: keras.Layer) -> dict[str, Any]:
    """Give the attributes of a layer and its sublayers, under names that a twin would share."""
    bookkeeping = vars(keras.Layer()).keys() - {"activity_regularizer"}
    found: dict[str, Any] = {}
    for position, inner in enumerate(flatten_layers(layer)):
        owner = f"{type(inner).__name__} (layer {position})." if position else ""
        found |= {owner + name: x for name, x in vars(inner).items() if name not in bookkeeping}
    return found


def values_in(layer: keras.Layer) -> dict[str, Any]:
    """Give those attributes, and all that their containers and the user's own objects hold."""
    found = attributes_in(layer)
    holders = heap.walk(list(found.items()), _members)
    return found | dict(member for name, x in holders for member in _members(name, x))


def _members(name: str, x: Any) -> list[heap.Named]:
    if isinstance(x, _CONTAINERS):
        items = x.items() if isinstance(x, Mapping) else enumerate(x)
        return [(f"{name}[{key!r}]", item) for key, item in items if not isinstance(item, str)]
    if isinstance(x, keras.Layer) or inspect.ismodule(x) or callable(x):
        return []
    return [(f"{name}.{key}", value) for key, value in heap.attributes_of(x).items()]


def numbers_in(layer: keras.Layer) -> dict[str, np.ndarray]:
    """Read the numbers that a layer keeps outside its weights."""
    found, attributes = {}, attributes_in(layer)
    for name, x in values_in(layer).items():
        path = name if "(layer " in name else f"{type(layer).__name__}.{name}"
        if isinstance(x, int | float | np.number | np.ndarray):
            found[path] = np.array(x)
        elif isinstance(x, _CONTAINERS):
            found[f"len({path})"] = np.array(len(x))
        # A tensor in a container is most often an activation that is kept to look at.
        elif name in attributes and owner_of(x).is_tensor(x) and not isinstance(x, keras.Variable):
            found[path] = np.array(np.nan) if owner_of(x).is_symbolic(x) else flat_arrays(x)[0]
    return found


def python_generators(layer: keras.Layer) -> Callable[[], bytes]:
    """Make a function that reads the global random states, and any that `layer` reaches."""
    held_by = functools.partial(heap.held_by_code, type(layer).__module__.partition(".")[0])
    reached = (x for _, x in heap.walk([("", inner) for inner in flatten_layers(layer)], held_by))
    own = [
        x
        for x in reached
        if isinstance(x, heap.RANDOM_STATES) and not isinstance(x, random.SystemRandom)
    ]
    return lambda: pickle.dumps([random.getstate(), np.random.get_state(), own])


class WatchedCall(NamedTuple):
    name: str
    arguments: Any
    within: tuple["WatchedCall", ...]  # The watched calls that were running, outermost first.


@contextlib.contextmanager
def calls_to(
    functions: Iterable[Callable[..., Any]], read: Callable[[dict[str, Any]], Any] = dict
) -> Iterator[list[WatchedCall]]:
    """Collect each call of `functions`, with what `read` makes of its arguments."""
    # By id, since hashing a code object at every call is slow.
    watched = {id(inspect.unwrap(function).__code__) for function in functions}
    calls: list[WatchedCall] = []
    running: list[WatchedCall] = []

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and id(frame.f_code) in watched:
            calls.append(WatchedCall(frame.f_code.co_name, read(frame.f_locals), tuple(running)))
            running.append(calls[-1])
        elif event == "return" and id(frame.f_code) in watched:
            running.pop()

    with profiling(note) if watched else contextlib.nullcontext():
        yield calls
