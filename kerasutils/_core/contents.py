"""Copying what a Python object holds, to tell later if that has changed and to put it back."""

import array
import collections
import contextlib
import gc
import inspect
import io
import itertools
import logging
import operator
import pickle
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.frames import is_library
from kerasutils._core import heap

_BUFFERS = (bytearray, memoryview, array.array)
COPIED = (list, dict, set, collections.deque, np.ndarray, *_BUFFERS, *heap.RANDOM_STATES)
_VIEWS = (collections.abc.MappingView, types.MappingProxyType, types.CellType, slice)
_READABLE = (*COPIED, *_VIEWS, tuple, BaseException, types.ModuleType, types.SimpleNamespace)
# What a layer, a variable or a logger has beside the attributes that `heap` lists.
_SETTINGS = ("trainable", "dtype_policy", "supports_masking", "level", "disabled")
LOGGING = ("logging", "unittest", "warnings", "_warnings", "_py_warnings")
IS_WRITTEN_IN_C = 1 << 8  # `Py_TPFLAGS_IMMUTABLETYPE`, which no class statement sets.


class Change(NamedTuple):
    name: str
    target: Any
    before: Any  # What `contents_of` gave.

    def changed_keys(self) -> list[Any]:
        """Give the keys, attributes or positions that are not as they were."""
        if self.before is None:
            return []
        before, now = self.before, contents_of(self.target) or type(self.before)()
        is_reordered = isinstance(now, dict) and list(before) != list(now)
        parts = (x.values() if isinstance(x, dict) else x for x in (before, now))
        if not is_reordered and len(before) == len(now) and all(map(operator.is_, *parts)):
            return []
        before, now = as_dict(before), as_dict(now)
        keys = [k for k in before | now if not _is_same(before.get(k, before), now.get(k, now))]
        if self.name and not isinstance(self.target, types.ModuleType):
            return keys or (list(now) if is_reordered and isinstance(self.target, dict) else [])
        # Python itself adds to a module, when it warns or imports.
        return [k for k in keys if not (k.startswith("__") or inspect.ismodule(now.get(k)))]


def snapshot(found: Iterable[heap.Named], package: str) -> list[Change]:
    """Copy the contents of these objects, and the globals of the user's functions among them."""
    own = [Change(name, x, contents_of(x)) for name, x in found]
    functions = (x for _, x, _ in own if type(x) is types.FunctionType)
    scopes = {id(x.__globals__): x.__globals__ for x in functions}
    users = (Change("", x, contents_of(x)) for x in scopes.values() if heap.is_users(x, package))
    return [each for each in (*own, *users) if each.before is not None]


def is_stream(x: Any) -> bool:
    return any(x is y for y in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) if y)


def is_for_logging(x: Any) -> bool:
    """Whether `x` only records that something happened. A mock does that too."""
    return is_stream(x) or heap.package_of_value(x) in LOGGING


def is_opaque(x: Any) -> bool:
    """Whether `x` may have state, in C, that `contents_of` cannot copy and put back."""
    if isinstance(x, _READABLE) or x is None or x is ... or callable(x) or heap.is_immutable(x):
        return False
    is_in_c = any(base.__flags__ & IS_WRITTEN_IN_C for base in type(x).__mro__[:-1])
    package = heap.package_of_value(x)
    is_frameworks = is_library(package) and package not in sys.stdlib_module_names
    return is_in_c and not is_frameworks and not is_for_logging(x)


def contents_of(x: Any) -> Any:
    """Copy what `x` holds into a list or a dict, or give None if it has nothing that can change."""
    if isinstance(x, list | collections.deque):
        return list(x)
    if isinstance(x, dict):
        return dict(heap.items_of(x))
    if isinstance(x, types.CellType):
        with contextlib.suppress(ValueError):  # The name is not bound yet.
            return [x.cell_contents]
        return []
    if isinstance(x, set):
        return [set(x)]
    if isinstance(x, np.ndarray):
        is_fixed = not x.flags.writeable
        return None if is_fixed else list(x.flat) if x.dtype == object else [x.tobytes()]
    if isinstance(x, _BUFFERS):
        return [bytes(x)]
    if isinstance(x, heap.RANDOM_STATES) and not isinstance(x, random.SystemRandom):
        return [pickle.dumps(getattr(x, "bit_generator", x).__getstate__())]
    if isinstance(x, keras.Layer | keras.Variable | logging.Logger):
        settings = {name: getattr(x, name) for name in _SETTINGS if hasattr(x, name)}
        return settings if is_for_logging(x) else settings | heap.attributes_of(x)
    if is_for_logging(x):
        return None
    if is_opaque(x):
        return _traces_of(x)
    if not hasattr(x, "__qualname__") and heap.package_of_value(x) == "keras":  # An optimizer, say.
        public = ((k, v) for k, v in getattr(x, "__dict__", {}).items() if k[0] != "_")
        return {k: v for k, v in public if type(v) in heap.PLAIN and k != "built"}
    return heap.attributes_of(x) if heap.has_attributes(x) else None


def _traces_of(x: Any) -> list[Any]:
    """Give what changes when an opaque object is used. It cannot be put back."""
    found = gc.get_referents(x) if isinstance(x, Iterator) else []
    found += getattr(x, "__dict__", {}).values()  # As a `threading.local` has.
    if isinstance(x, types.GeneratorType):
        place = x.gi_frame and x.gi_frame.f_lasti
        return [place, *(y for y in found if type(y) is not types.FrameType)]
    if isinstance(x, io.IOBase):
        with contextlib.suppress(OSError, ValueError):  # It is closed, or a pipe.
            return [x.tell()]
        return []
    return [repr(x)] if isinstance(x, itertools.count) else [operator.length_hint(x), *found]


def as_dict(contents: Any) -> dict:
    return contents if isinstance(contents, dict) else dict(enumerate(contents))


def _is_same(a: Any, b: Any) -> bool:
    kinds = (int, float, str, bytes, set)
    return a is b or (type(a) is type(b) and isinstance(a, kinds) and a == b)


def undo(change: Change) -> None:
    """Put back what was there, if that can be done."""
    x, before = change.target, change.before
    if isinstance(x, types.CellType):
        setattr(x, "cell_contents", *before) if before else delattr(x, "cell_contents")
    elif isinstance(x, np.ndarray):
        old = np.fromiter(before, "O") if x.dtype == object else np.frombuffer(before[0], x.dtype)
        x[...] = old.reshape(x.shape)
    elif isinstance(x, _BUFFERS) and len(bytes(x)) == len(before[0]):
        memoryview(x).cast("B")[:] = before[0]
    elif isinstance(x, heap.RANDOM_STATES):
        getattr(x, "bit_generator", x).__setstate__(pickle.loads(before[0]))  # type: ignore[union-attr]
    elif isinstance(x, list | collections.deque):
        x.clear()
        x.extend(before)
    elif isinstance(x, dict) and change.name and list(x) == list(before):
        for key in change.changed_keys():  # Another thread must not find it empty.
            x[key] = before[key]
    elif isinstance(x, set) or (isinstance(x, dict) and change.name):
        x.clear()
        x.update(before[0] if isinstance(x, set) else before)
    elif isinstance(before, dict):
        put, drop = (operator.setitem, operator.delitem) if type(x) is dict else (setattr, delattr)
        for key in change.changed_keys():
            put(x, key, before[key]) if key in before else drop(x, key)
