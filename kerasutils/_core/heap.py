"""Finding the objects that some code can reach."""

import collections
import contextlib
import dataclasses
import dis
import functools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasutils._compat.frames import is_library
from kerasutils._compat.keras_internals import own_attributes
from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor

Named = tuple[str, Any]  # An object, and how the user's code would spell it.

RANDOM_STATES = (random.Random, np.random.RandomState, np.random.Generator)
_MAX_ITEMS = 1000  # A longer container holds data, not a layer's inputs or state.
_PLAIN = {bool, int, float, str, type(None)}


def walk(roots: Iterable[Named], held_by: Callable[[str, Any], list[Named]]) -> Iterator[Named]:
    """Give each object once, the nearest first. `held_by` is one of the functions below."""
    pending, seen = collections.deque(roots), dict[int, Any]()
    while pending:
        name, x = pending.popleft()
        if type(x) not in _PLAIN and id(x) not in seen:
            seen[id(x)] = x
            yield name, x
            pending += held_by(name, x)


def tensors_among(found: Iterable[Named]) -> Iterator[Named]:
    tensors = ((name, x) for name, x in found if owner_of(x).is_tensor(x))
    return ((name, x) for name, x in tensors if not isinstance(x, keras.Variable))


def reachable_tensors(function: Callable[..., Any]) -> Iterator[Tensor]:
    return (x for _, x in tensors_among(walk([("", function)], held_as_values)))


def held_as_values(name: str, x: Any) -> list[Named]:
    """Look into containers and closures."""
    if isinstance(x, list | tuple | dict | collections.deque):
        items = x.items() if isinstance(x, dict) else enumerate(x)
        if len(x) > _MAX_ITEMS:
            return []
        return [(f"{name}[{_shown(key)}]", v) for key, v in items if type(v) not in _PLAIN]
    if isinstance(x, functools.partial):
        return [(name, part) for part in (x.func, x.args, x.keywords)]
    if isinstance(x, types.FunctionType):
        return [*cells_of(x).items(), (name, x.__defaults__), (name, x.__kwdefaults__)]
    if isinstance(x, types.CellType):
        with contextlib.suppress(ValueError):  # The name is not bound yet.
            return [(name, x.cell_contents)]
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return [(f"{name}.{f.name}", getattr(x, f.name, None)) for f in dataclasses.fields(x)]
    return []


def held_by_objects(name: str, x: Any) -> list[Named]:
    """Look into the attributes of layers and of the user's own objects too."""
    if isinstance(x, types.MethodType | types.BuiltinMethodType):
        return [(name, x.__self__), (name, getattr(x, "__func__", None))]
    if isinstance(x, types.ModuleType | type):
        return []
    return held_as_values(name, x) + [(f"{name}.{k}", v) for k, v in attributes_of(x).items()]


def held_by_code(package: str, name: str, x: Any) -> list[Named]:
    """Look into the user's classes and modules, and the globals that their functions name, too."""
    if isinstance(x, types.FunctionType):
        if not is_users(x.__globals__, package):
            return [(name, x.__dict__.get("__wrapped__"))]
        return held_by_objects(name, x) + _globals_named_by(x)
    if isinstance(x, types.ModuleType | type):
        own = attributes_of(x).items() if is_users(_module_names(x), package) else ()
        return [(f"{name}.{k}", v) for k, v in own] + [
            (name, b) for b in getattr(x, "__bases__", ())
        ]
    if isinstance(x, staticmethod | classmethod | property):
        return [(name, x.fget if isinstance(x, property) else x.__func__)]
    return [*held_by_objects(name, x), (type(x).__name__, type(x))]


def cells_of(function: Any) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def attributes_of(x: Any) -> dict[str, Any]:
    """Give the attributes that the user's code may have set."""
    if isinstance(x, keras.Layer):
        return own_attributes(x)
    if isinstance(x, types.FunctionType | types.SimpleNamespace):
        return dict(vars(x))
    if is_library(_module_names(x).get("__name__")):
        return {}
    slots = {} if isinstance(x, type) else getattr(type(x), "__slots__", ())
    own = {key: getattr(x, key) for key in slots if hasattr(x, key)} | dict(
        getattr(x, "__dict__", {})
    )
    return {k: v for k, v in own.items() if not k.startswith("__") or type(v) is types.FunctionType}


def is_users(module_names: dict, package: str) -> bool:
    """Whether a module is the user's. Of the installed packages, only `package` counts as that."""
    name, file = module_names.get("__name__") or "", module_names.get("__file__") or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_library(name) and (not is_installed or name.partition(".")[0] == package)


def package_of(module_names: dict) -> str:
    return (module_names.get("__name__") or "").partition(".")[0]


def _module_names(x: Any) -> dict:
    if isinstance(x, types.ModuleType):
        return vars(x)
    name = getattr(x if isinstance(x, type) else type(x), "__module__", "")
    return vars(sys.modules[name]) if name in sys.modules else {"__name__": name}


def _globals_named_by(function: types.FunctionType) -> list[Named]:
    outer, attributes = _names_in(function.__code__)
    found = [(name, function.__globals__[name]) for name in outer if name in function.__globals__]
    # Of a library, only the random state behind a function such as `np.random.rand` matters.
    modules = [(name, x) for name, x in found if x is random]
    modules += [("np.random", np.random) for _, x in found if x is np and "random" in attributes]
    methods = ((name, vars(module).get(a)) for name, module in modules for a in attributes)
    states = ((name, getattr(method, "__self__", None)) for name, method in methods)
    return found + [(name, x) for name, x in states if isinstance(x, RANDOM_STATES)]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Give the globals that `code` names, and all the other names."""
    outer = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return (
        frozenset(outer).union(*(x[0] for x in inner)),
        frozenset(code.co_names).union(*(x[1] for x in inner)),
    )


def _shown(key: Any) -> str:
    return repr(key) if type(key) in _PLAIN else "..."
