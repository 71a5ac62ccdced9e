"""Finding the objects that some code can reach."""

import collections
import contextlib
import dataclasses
import dis
import functools
import numbers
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
IMPORT = "__import__"  # The name that an `import` statement counts as.
PLAIN = {bool, int, float, str, type(None)}
_IMMUTABLE = (numbers.Number, str, bytes, frozenset, range)
_METHODS = (types.MethodType, types.BuiltinMethodType)


def walk(roots: Iterable[Named], held_by: Callable[[str, Any], list[Named]]) -> Iterator[Named]:
    """Give each object once, the nearest first. `held_by` is one of the functions below."""
    pending, seen = collections.deque(roots), dict[int, Any]()
    while pending:
        name, x = pending.popleft()
        if type(x) not in PLAIN and id(x) not in seen:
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
        items = items_of(x) if isinstance(x, dict) else enumerate(x)
        return [(f"{name}[{_shown(key)}]", v) for key, v in items if type(v) not in PLAIN]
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
    if isinstance(x, _METHODS):
        return [(name, x.__self__), (name, getattr(x, "__func__", None))]
    if isinstance(x, types.ModuleType | type):
        return []
    if isinstance(x, np.ndarray):
        return [(name, part) for part in (x.base, *(x.flat if x.dtype == object else ()))]
    held = held_as_values(name, x)
    if isinstance(x, set | frozenset | dict):
        keys = (key for key, _ in items_of(x)) if isinstance(x, dict) else x
        held += [(name, key) for key in keys if type(key) not in PLAIN]
    if isinstance(x, list | dict | set):  # The contents of a subclass do not show its attributes.
        return [*held, (name, vars(x))] if has_attributes(x) else held
    return held + [(f"{name}.{key}", value) for key, value in attributes_of(x).items()]


def held_by_code(package: str, name: str, x: Any) -> list[Named]:
    """Look into the user's classes and modules, and the globals that their functions name, too."""
    if isinstance(x, types.FunctionType):
        if not is_users(x.__globals__, package):
            return [(name, x.__dict__.get("__wrapped__"))]
        return held_by_objects(name, x) + _globals_named_by(x, package)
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


def items_of(x: dict) -> Iterable[tuple[Any, Any]]:
    """Give the items of a dict without running the code of a subclass, where that can be done."""
    is_plain = issubclass(type(x), dict) and not isinstance(x, collections.OrderedDict)
    return dict.items(x) if is_plain else x.items()


def is_immutable(x: Any) -> bool:
    """Whether `x` never changes. In a library, only such an object has a hash of its contents."""
    has_own_hash = type(x).__hash__ not in (None, object.__hash__)
    return isinstance(x, _IMMUTABLE) or (has_own_hash and is_library(type(x).__module__))


def has_attributes(x: Any) -> bool:
    """Whether `x` has attributes for the user's code to set. A framework's are its own."""
    if isinstance(x, keras.Layer | types.FunctionType):
        return True
    package = package_of_value(x)
    if isinstance(x, type | types.ModuleType):
        return not is_library(package)
    if is_library(package) and (package not in sys.stdlib_module_names or is_immutable(x)):
        return False
    return hasattr(x, "__dict__") or bool(_slots_of(type(x)))


def attributes_of(x: Any) -> dict[str, Any]:
    if isinstance(x, keras.Layer):
        return own_attributes(x)
    if not has_attributes(x):
        return {}
    own = dict(getattr(x, "__dict__", {}))
    for name, slot in _slots_of(type(x)).items():
        with contextlib.suppress(AttributeError):  # It is empty.
            own[name] = slot.__get__(x)
    return {k: v for k, v in own.items() if not k.startswith("__") or type(v) is types.FunctionType}


def _slots_of(kind: type) -> dict[str, Any]:
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items())
    return {name: x for name, x in members if isinstance(x, types.MemberDescriptorType)}


def is_users(module_names: dict, package: str) -> bool:
    """Whether a module is the user's. Of the installed packages, only `package` counts as that."""
    name, file = module_names.get("__name__") or "", module_names.get("__file__") or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_library(name) and (not is_installed or name.partition(".")[0] == package)


def package_of(module_names: dict) -> str:
    return (module_names.get("__name__") or "").partition(".")[0]


def is_users_value(x: Any, package: str) -> bool:
    return is_users(_module_names(x), package)


def package_of_value(x: Any) -> str:
    """Give the package that defines a function or a class, or else the type of `x`."""
    return package_of(_module_names(x))


def _module_names(x: Any) -> dict:
    if isinstance(x, types.ModuleType):
        return vars(x)
    is_code = callable(x) and hasattr(x, "__qualname__")
    name = getattr(x if is_code else type(x), "__module__", None) or "builtins"
    return vars(sys.modules[name]) if name in sys.modules else {"__name__": name}


def _globals_named_by(function: types.FunctionType, package: str) -> list[Named]:
    """Of a library, give only the objects that `function` may name, such as `os.environ`."""
    outer, attributes = names_in(function.__code__)
    found = [(name, function.__globals__[name]) for name in outer if name in function.__globals__]
    cells = [x for name, cell in cells_of(function).items() for x in held_as_values(name, cell)]

    def named_in(name: str, x: Any) -> list[Named]:
        if not isinstance(x, types.ModuleType) or is_users(vars(x), package):
            return []
        # A function such as `np.random.rand` is a method of the object that holds its state.
        keys = attributes | {"rand"} if x is np.random else attributes
        own = ((key, vars(x)[key]) for key in keys if key in vars(x))
        return [
            (name, v.__self__) if isinstance(v, _METHODS) else (f"{name}.{k}", v) for k, v in own
        ]

    return list(walk([*found, *cells], named_in))


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Give the globals that `code` names, and all the other names."""
    steps = list(dis.get_instructions(code))
    outer = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
    texts = [x for x in code.co_consts if type(x) is str]  # As in `getattr(sys, "path")`.
    texts += [IMPORT for step in steps if step.opname == "IMPORT_NAME"]
    inner = [names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return (
        frozenset(outer).union(*(x[0] for x in inner)),
        frozenset(code.co_names).union(texts, *(x[1] for x in inner)),
    )


def _shown(key: Any) -> str:
    return repr(key) if type(key) in PLAIN else "..."
