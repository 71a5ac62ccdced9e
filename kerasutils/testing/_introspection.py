"""Seeing what a layer holds, and which of Keras's functions it calls."""

import contextlib
import inspect
import itertools
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._compat.frames import frames, is_library, module_of
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._probing.comparing import flat_arrays
from kerasutils.backends import owner_of
from kerasutils.utils import is_symbolic_tensor

_MAX_DEPTH, _MAX_ITEMS = 3, 100  # A container may hold itself, or a whole vocabulary.


class Attribute(NamedTuple):
    owner: keras.Layer
    position: int  # Of the owner among all the layers. The outermost is at 0.
    name: str
    value: Any
    is_keras_own: bool  # Whether every layer has it, as part of Keras's bookkeeping.

    @property
    def label(self) -> str:
        """A name that two layers of the same build give to the same attribute."""
        if not self.position:
            return self.name
        return f"{type(self.owner).__name__} (layer {self.position}).{self.name}"


def attributes_of(layer: keras.Layer) -> Iterator[Attribute]:
    bookkeeping = vars(keras.Layer())
    for position, inner in enumerate(flatten_layers(layer)):
        for name, value in vars(inner).items():
            yield Attribute(inner, position, name, value, name in bookkeeping)


def numbers_in(layer: keras.Layer) -> dict[str, np.ndarray]:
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


_KINDS = (random.Random, np.random.Generator, np.random.RandomState)
# The words of a Mersenne Twister's state that come out as all zeros and as all ones.
LOWEST, HIGHEST = 0, 0x12DD9BB3
_FORCED_WORDS = 16


def _own_generators(layer: keras.Layer) -> list[Any]:
    """Find those in the attributes of the layers, and in the modules that define them."""
    values = [attribute.value for attribute in attributes_of(layer)]
    methods = [
        member
        for inner in flatten_layers(layer)
        for kind in type(inner).__mro__
        if not is_library(kind.__module__)
        for member in vars(kind).values()
    ]
    for function in filter(inspect.isfunction, [*values, *methods]):
        values += [function.__globals__.get(name) for name in function.__code__.co_names]
    found = (x for x in values if isinstance(x, _KINDS) and not isinstance(x, random.SystemRandom))
    return list({id(x): x for x in found}.values())


def python_generators(layer: keras.Layer) -> bytes:
    """Give the states of the global generators, and of any that `layer` has of its own."""
    return pickle.dumps([random.getstate(), np.random.get_state(), _own_generators(layer)])


def force_next_draws(word: int) -> None:
    """Have the next few uniform draws of the global generators give the `LOWEST` or `HIGHEST`."""
    version, state, _ = random.getstate()
    words = (word,) * _FORCED_WORDS + state[_FORCED_WORDS:-1]
    random.setstate((version, (*words, 0), None))
    np.random.set_state(("MT19937", np.array(words, "uint32"), 0, 0, 0.0))


HIDDEN_BY_PROFILER = "a profiler is running, and hides {} from the check"
_RNN_LOOP = inspect.unwrap(keras.layers.RNN.inner_loop).__code__
_OP_LOOPS = {
    id(inspect.unwrap(loop).__code__): f"`keras.ops.{loop.__name__}`"
    for loop in (ops.fori_loop, ops.map, ops.scan, ops.vectorized_map, ops.while_loop)
}


def is_profiler_active() -> bool:
    """Whether a profiler is running. One that is written in C could not be put back afterwards."""
    return sys.getprofile() is not None


@contextlib.contextmanager
def calls_to(
    functions: Iterable[Callable[..., Any]], read: Callable[[dict[str, Any]], Any] = dict
) -> Iterator[list[tuple[str, Any]]]:
    """Collect the name of each call and what `read` makes of its arguments."""
    # By id, since hashing a code object at every call is slow.
    watched = {id(inspect.unwrap(function).__code__) for function in functions}
    calls: list[tuple[str, Any]] = []

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and id(frame.f_code) in watched:
            calls.append((frame.f_code.co_name, read(frame.f_locals)))

    if is_profiler_active() or not watched:
        yield calls
        return
    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def stock_loop() -> str | None:
    """Name the loop of Keras's own that the caller is inside of, if there is one."""
    for frame in frames():
        if frame.f_code is _RNN_LOOP and not frame.f_locals["self"].unroll:
            return "an RNN cell"
        name, caller = _OP_LOOPS.get(id(frame.f_code)), frame.f_back
        if name and caller and module_of(caller).partition(".")[0] != "kerasutils":
            return f"the body of {name}"
    return None
