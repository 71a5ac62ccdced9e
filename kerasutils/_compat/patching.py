"""What hearing of layer calls needs from Keras's private API.

Keras has no hook around a layer's call. So a few methods are wrapped for as long as anyone listens,
and put back when the last listener leaves. tests/compat/test_inspection_internals.py tests it.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras

from kerasutils._compat.frames import frames
from kerasutils._compat.upstream import private_names_of

with private_names_of("keras", ">=3.12,<3.17"):
    # The one step of `Layer.__call__` that builds. `build` itself is wrapped anew for each layer.
    BUILD = keras.Layer._maybe_build.__name__


class Wrapping(NamedTuple):
    owner: Any  # A class, or one layer.
    name: str
    wrap: Callable[[Callable], Callable]  # From the method that is there to its replacement.


# Methods belong to every thread, so the count of their users cannot live in one thread's trace.
_lock = threading.Lock()
_users: collections.Counter[tuple[int, str]] = collections.Counter()
_replaced: dict[tuple[int, str], Any] = {}  # None where the owner had only inherited the method.


def is_anything_wrapped() -> bool:
    return bool(_replaced)


@contextlib.contextmanager
def wrapped(wrappings: Iterable[Wrapping]) -> Iterator[None]:
    """Wrap each method, once however many threads ask, until all of them have left."""
    done = []
    try:
        with _lock:
            for owner, name, wrap in wrappings:
                if not _users[key := (id(owner), name)]:
                    method, own = getattr(owner, name), vars(owner).get(name)
                    _set(owner, name, functools.wraps(method, updated=())(wrap(method)))
                    _replaced[key] = own
                _users[key] += 1
                done.append((owner, name))
        yield
    finally:
        with _lock:
            for owner, name in done:
                _users[key := (id(owner), name)] -= 1
                if not _users[key]:
                    del _users[key]
                    _set(owner, name, _replaced.pop(key))


def _set(owner: Any, name: str, method: Callable | None) -> None:
    # A layer's own `__setattr__` would track the method, and `object`'s does not take a class.
    base: Any = type if isinstance(owner, type) else object
    if method is None:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, method)


def is_trial_step() -> bool:
    """Whether an RNN is calling its cell only for the shapes of its outputs, before any step.

    It does so on real values, so only the functions on the stack tell such a call from a step.
    """
    for frame in frames():
        name = frame.f_code.co_name
        if name in ("_step", "call"):
            break
        if name == "_maybe_config_dropout_masks":
            return True
        if name == "rnn":
            return not frame.f_locals.get("unroll", True)
    return False
