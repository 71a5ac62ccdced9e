"""Walking the attributes of a layer and of all the layers inside it."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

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
