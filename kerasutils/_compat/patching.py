"""Replacing an attribute of another package's object for a while. Nothing stays patched."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

_INHERITED = object()

# Attributes belong to every thread, and threads leave in any order. So each attribute has a list:
# its original value, then one for each swap that is in force. Each is boxed, to be found again.
_values: dict[tuple[int, str], list[list[Any]]] = {}
_lock = threading.RLock()


def is_anything_patched() -> bool:
    return bool(_values)


@contextlib.contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a module, a class or an instance, and put the old one back afterwards."""
    key, box = (id(owner), name), [value]
    with _lock:
        boxes = _values.get(key) or [[_own_value(owner, name)]]
        _set(owner, name, value)
        _values[key] = [*boxes, box]
    try:
        yield
    finally:
        with _lock:
            boxes = [other for other in _values.pop(key) if other is not box]
            _set(owner, name, boxes[-1][0])
            if len(boxes) > 1:
                _values[key] = boxes


@contextlib.contextmanager
def swapped_on(owners: Iterable[Any], name: str, value: Any) -> Iterator[None]:
    """Like `swapped`, for the same attribute of several objects."""
    with contextlib.ExitStack() as stack:
        for owner in owners:
            stack.enter_context(swapped(owner, name, value))
        yield


class Wrapping(NamedTuple):
    owner: Any
    name: str
    wrap: Callable[[Callable], Callable]  # From the method that is there to its replacement.


@contextlib.contextmanager
def wrapped(wrappings: Iterable[Wrapping]) -> Iterator[None]:
    """Wrap each method, once however many threads ask, until all of them have left."""
    with contextlib.ExitStack() as stack:
        with _lock:
            for owner, name, wrap in wrappings:
                method = getattr(owner, name)
                if (id(owner), name) not in _values:
                    method = functools.wraps(method, updated=())(wrap(method))
                stack.enter_context(swapped(owner, name, method))
        yield


def _own_value(owner: Any, name: str) -> Any:
    value = getattr(owner, name)
    is_property = isinstance(getattr(type(owner), name, None), property)
    return value if is_property else vars(owner).get(name, _INHERITED)


def _set(owner: Any, name: str, value: Any) -> None:
    # A layer's own `__setattr__` would track the value, and `object`'s does not take a class.
    base: Any = type if isinstance(owner, type) else object
    if value is _INHERITED:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)
