"""The random generators of Python and NumPy that a layer can reach."""

import inspect
import pickle
import random
from typing import Any

import keras
import numpy as np

from kerasutils._compat.frames import is_library
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils.testing._attributes import attributes_of

_KINDS = (random.Random, np.random.Generator, np.random.RandomState)
# The words of a Mersenne Twister's state that come out as all zeros and as all ones.
LOWEST, HIGHEST = 0, 0x12DD9BB3
_RIGGED_WORDS = 16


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


def rig_next_draws(word: int) -> None:
    """Have the next few uniform draws of the global generators give the `LOWEST` or `HIGHEST`."""
    version, state, _ = random.getstate()
    words = (word,) * _RIGGED_WORDS + state[_RIGGED_WORDS:-1]
    random.setstate((version, (*words, 0), None))
    np.random.set_state(("MT19937", np.array(words, "uint32"), 0, 0, 0.0))
