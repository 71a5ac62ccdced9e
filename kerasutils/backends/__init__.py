"""Everything that touches a framework. Internal: nothing here is public API.

`backend` serves the active Keras backend and is chosen once, at import. `owner_of` finds the
object that serves any value, whichever framework made it.
"""

import functools
import importlib
import sys
from typing import Any

import keras

from kerasutils.backends.portable import Backend

FRAMEWORKS = ("tensorflow", "jax", "torch")
_PORTABLE = Backend()


@functools.cache
def _load(name: str) -> Backend:
    if name not in FRAMEWORKS:
        return _PORTABLE
    return importlib.import_module(f"{__name__}.{name}").BACKEND


backend = _load(keras.backend.backend())
_owners: dict[type, Backend] = {}


def owner_of(value: object) -> Backend:
    """Return the backend whose framework defines `value`'s type, or else the portable one."""
    kind = type(value)
    if kind not in _owners:
        _owners[kind] = _find_owner(kind)
    return _owners[kind]


@functools.cache
def part(name: str, owner: Backend = backend) -> Any:
    """Import a larger part of the interface on first use: "harness" or "sparse".

    Each is a module with a `PART`, here for the portable backend and in each framework's folder.
    """
    package = __name__ if owner is _PORTABLE else type(owner).__module__
    return importlib.import_module(f"{package}.{name}").PART


def _find_owner(kind: type) -> Backend:
    # Keras's variables inherit from their framework's classes but do not behave like them.
    if issubclass(kind, keras.Variable):
        return _PORTABLE
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0].removesuffix("lib")  # jaxlib is JAX's
        if package in FRAMEWORKS and package in sys.modules:
            return _load(package)
    return _PORTABLE
