"""Refusing what Python would do once, while tracing, where it should do it only at run time."""

import collections
import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasutils.backends.frames import caller_place, is_library
from kerasutils.backends.keras_internals import own_attributes

_MAX_ELEMENTS = 100_000  # A larger array holds data, and copying it at each line would be slow.
_ESCAPED = "_left_a_run_time_branch"


class Refusal(ValueError):
    """Code that cannot be run under a run-time condition."""


class _Watch:
    """The contents of every container and object that some functions can reach."""

    def __init__(self, functions: Iterable[Any], own_names: Iterable[str]) -> None:
        pending: list[tuple[str, Any]] = []
        seen: dict[int, Any] = {}
        for function in functions:
            for name, cell in _cells(function):
                if name in own_names or name == "ag__":  # The block's own names may be rebound.
                    seen[id(cell)] = cell
                    pending += [(name, x) for x in _contents(cell).values() if name != "ag__"]
            names = _global_names(function.__code__) & function.__globals__.keys()
            pending += [("", function), *((name, function.__globals__[name]) for name in names)]
        self._objects = []
        while pending:
            name, x = pending.pop()
            if id(x) not in seen:
                seen[id(x)] = x
                if (contents := _contents(x)) is not None:
                    self._objects.append((name, x, contents, getattr(x, "built", None)))
                pending += _reachable(name, x, contents)

    def undo_changes(self) -> list[str]:
        """Put back whatever has changed, and name it."""
        changed = []
        for name, x, old, was_built in self._objects:
            if was_built is False and x.built:  # A layer sets its attributes as it is built.
                continue
            new = _contents(x)
            keys = [key for key in old | new if not _is_same(old.get(key, old), new.get(key, new))]
            if keys:
                is_object = isinstance(keys[0], str) and not isinstance(x, dict | set)
                changed.append(f"{name}.{keys[0]}" if is_object else name)
                _restore(x, old, keys)
        return changed


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and a == b)


def _cells(function: Any) -> Iterable[tuple[str, Any]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _global_names(code: types.CodeType) -> set[str]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*map(_global_names, inner))


def _contents(x: Any) -> Any:
    """Copy what `x` holds into a dict, or give None if it is not watched."""
    if isinstance(x, list | collections.deque):
        return dict(enumerate(x))
    if isinstance(x, dict | set):
        return dict(x) if isinstance(x, dict) else dict.fromkeys(x)
    if isinstance(x, types.CellType):
        with contextlib.suppress(ValueError):  # The name is not bound yet.
            return {0: x.cell_contents}
        return {}
    if isinstance(x, np.ndarray):
        return {0: x.tobytes()} if x.size <= _MAX_ELEMENTS and x.dtype != object else None
    if isinstance(x, keras.Layer):
        return own_attributes(x)
    kind = x if isinstance(x, type) else type(x)
    if not hasattr(x, "__dict__") or (is_library(kind.__module__) and kind.__module__ != "types"):
        return None
    return {key: value for key, value in vars(x).items() if not key.startswith("__")}


def _reachable(name: str, x: Any, contents: dict | None) -> list[tuple[str, Any]]:
    if isinstance(x, types.FunctionType):
        is_users = not is_library(x.__module__)
        return list(_cells(x)) if is_users else []
    if isinstance(x, types.MethodType | types.BuiltinMethodType):
        return [(name, x.__self__)]
    if isinstance(x, functools.partial):
        return [(name, part) for part in (x.func, *x.args)]
    if isinstance(x, types.CellType):
        return [(name, value) for value in (contents or {}).values()]
    if isinstance(x, tuple | list | dict | collections.deque):
        items = enumerate(x) if contents is None else contents.items()
        return [(f"{name}[{key!r}]", value) for key, value in items]
    return [] if isinstance(x, type) else [(f"{name}.{k}", v) for k, v in (contents or {}).items()]


def _restore(x: Any, old: dict, keys: list) -> None:
    if isinstance(x, list | collections.deque):
        x.clear()
        x.extend(old.values())
    elif isinstance(x, dict | set):
        x.clear()
        x.update(old)
    elif isinstance(x, types.CellType):
        x.cell_contents = old.get(0)
    elif isinstance(x, np.ndarray):
        x[...] = np.frombuffer(old[0], x.dtype).reshape(x.shape)
    else:
        for key in keys:
            setattr(x, key, old[key]) if key in old else delattr(x, key)


class _Running(threading.local):
    watch: _Watch | None = None
    condition = ""  # Where the innermost run-time condition is.


_running = _Running()


@contextlib.contextmanager
def under_condition(place: str, functions: list[Callable], names: Iterable[str]) -> Iterator[None]:
    """Trace `functions`, which may bind `names`, under the run-time condition at `place`."""
    outer = _running.watch, _running.condition
    _running.watch, _running.condition = _Watch(functions, set(names)), place
    try:
        yield
        check()
    except Exception as error:
        _running.watch.undo_changes()
        setattr(error, _ESCAPED, True)
        raise
    finally:
        _running.watch, _running.condition = outer


def check() -> None:
    if _running.watch is not None and (changed := _running.watch.undo_changes()):
        refuse(f"changes the Python object `{changed[0]}`")


def refuse(deed: str) -> None:
    if _running.watch is not None:
        raise Refusal(
            f"The line {caller_place()} {deed}, under a condition that is known only at run time "
            f"({_running.condition}). Compiled code runs its Python once, whichever way the "
            "condition goes. Bind a local name there and act on it afterwards, or keep the state "
            "in a `keras.Variable`."
        )


def handling() -> None:
    """Keep an `except` from catching what a run-time branch raised while it was being traced."""
    if getattr(error := sys.exception(), _ESCAPED, False):
        raise error  # type: ignore[misc]
