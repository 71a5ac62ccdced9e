"""Noticing what a traced block does to Python objects. It does that whether or not it is taken.

Converted code announces each store before it makes it. For all other code, a snapshot holds the
contents of everything that the block can reach, of any size. A call whose effect the snapshot could
not show is refused, unless it is known to be harmless.
"""

import array
import collections
import contextlib
import functools
import gc
import io
import itertools
import operator
import pickle
import random
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._autograph.rewrite.nodes import RUNTIME
from kerasutils._autograph.runtime.context import Call, ConversionError, current, running
from kerasutils._compat.frames import caller_place, is_library
from kerasutils._core import heap
from kerasutils.backends import owner_of

# The modules of the standard library whose functions change nothing but their arguments.
_PURE_MODULES = {
    *("abc", "array", "ast", "base64", "binascii", "bisect", "builtins", "cmath", "collections"),
    *("contextlib", "copy", "dataclasses", "datetime", "enum", "fractions", "functools"),
    *("gc", "genericpath", "hashlib", "heapq", "importlib", "inspect", "itertools", "json", "math"),
    *("ntpath", "operator", "posixpath", "pprint", "re", "statistics", "string", "struct"),
    *("textwrap", "time", "traceback", "types", "typing", "unicodedata", "weakref"),
}
_QUERIES = re.compile("_?get.*|is.*|exists|exc_info|current_.*|cpu_count|fspath|joinpath|with_.*")
_REPORTS = re.compile("_*(assert|check|print).*|debug|info|warn(ing)?|error|critical|log|display")
_CARRIED = re.compile("_?(build|reset|add).*|set_weights|update_state|call")  # A layer's methods.
_READERS = {"getattr", "getvalue", "hasattr", "id", "isinstance", "len", "print", "repr", "str"}
_READERS |= {"locked", "tell", "type"}
_BUFFERS = (bytearray, memoryview, array.array)
_COPIED = (list, dict, set, collections.deque, np.ndarray, *_BUFFERS, *heap.RANDOM_STATES)
_FIXED = (keras.Layer, keras.Variable, type, types.ModuleType, types.FunctionType)
_SETTINGS = ("trainable", "dtype_policy", "supports_masking")  # Keras keeps them in private.
_IS_WRITTEN_IN_C = 1 << 8  # `Py_TPFLAGS_IMMUTABLETYPE`, which no class statement sets.


class Change(NamedTuple):
    name: str
    target: Any
    before: Any  # What `contents_of` gave.


def reach(roots: Iterable[heap.Named], package: str) -> Iterator[heap.Named]:
    def held_by(name: str, x: Any) -> list[heap.Named]:
        if name == RUNTIME or _is_for_logging(x):
            return []
        if isinstance(x, Iterator) and type(x).__flags__ & _IS_WRITTEN_IN_C:
            return [(name, inner) for inner in gc.get_referents(x)]
        if type(x) is types.FunctionType and x.__globals__.get("__package__") == __package__:
            # Ours only stands around the user's functions.
            held = [y for cell in x.__closure__ or () for y in heap.held_as_values("", cell)]
            held.append((name, getattr(x, "__wrapped__", None)))
            return [each for each in held if callable(each[1]) or type(each[1]) is tuple]
        return heap.held_by_code(package, name, x)

    return heap.walk(roots, held_by)


def outliving(call: Call) -> dict[int, heap.Named]:
    """Give the objects that outlive `call`, but for the containers that are its arguments."""
    given = heap.walk(call.arguments, heap.held_as_values)
    objects = [(name, x) for name, x in given if not (_is_container(x) or owner_of(x).is_tensor(x))]
    roots = [*(("", function) for function in call.functions.values()), *objects]
    return {id(x): (name, x) for name, x in reach(roots, _users_package(call))}


def _users_package(call: Call) -> str:
    return next((heap.package_of(function.__globals__) for function in call.functions.values()), "")


def _is_container(x: Any) -> bool:
    return isinstance(x, list | tuple | dict) or hasattr(type(x), "__dataclass_fields__")


def _is_for_logging(x: Any) -> bool:
    """Whether `x` only records that something happened. A mock does that too."""
    is_stream = id(x) in map(id, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    return is_stream or heap.package_of_value(x) in ("logging", "unittest", "warnings", "_warnings")


class Snapshot:
    """The contents of all that some blocks can reach, from before they first ran."""

    def __init__(self, blocks: list[Any], own_cells: Iterable[Any], place: str) -> None:
        self.place = place
        self.is_strict = False  # Whether to compare after each statement, to name the guilty line.
        self.runs, self.is_restored = 0, True
        self.seen: dict[int, heap.Named] = {}
        self._package = _users_package(current())
        self._own_cells = set(map(id, own_cells))
        self._contents: list[Change] = []
        self._unbuilt: set[int] = set()
        self._met: dict[int, tuple[Any, int]] = {}  # Other objects, and in which run.
        found = self._add(("", block) for block in blocks)
        functions = (x for _, x in found if type(x) is types.FunctionType)
        scopes = {id(x.__globals__): x.__globals__ for x in functions}
        users = (x for x in scopes.values() if heap.is_users(x, self._package))
        self._contents += [Change("", x, contents_of(x)) for x in users]

    def _add(self, roots: Iterable[heap.Named]) -> list[heap.Named]:
        found = [(name, x) for name, x in reach(roots, self._package) if id(x) not in self.seen]
        for name, x in found:
            self.seen[id(x)] = name, x
            if id(x) not in self._own_cells and (contents := contents_of(x)) is not None:
                self._contents.append(Change(name, x, contents))
            if isinstance(x, keras.Layer) and not x.built:
                self._unbuilt.add(id(x))
        return found

    def is_from_outside(self, x: Any) -> bool:
        """What only a library gives out is not in the snapshot, but every run meets it."""
        is_old = self._met.setdefault(id(x), (x, self.runs))[1] < self.runs
        if id(x) not in self.seen and (is_old or isinstance(x, keras.Variable)):
            self._outliving.update(id(y) for _, y in self._add([(type(x).__name__, x)]))
        return id(x) in self.seen

    @functools.cached_property
    def _outliving(self) -> set[int]:
        return set(outliving(current()))

    def changes(self) -> list[Change]:
        # A layer sets its attributes as it is built.
        if built := [self.seen[key] for key in self._unbuilt if self.seen[key][1].built]:
            self._unbuilt -= {id(x) for _, x in built}
            new = {id(x) for _, x in heap.walk(built, heap.held_by_objects)}
            self._contents = [
                each._replace(before=contents_of(each.target)) if id(each.target) in new else each
                for each in self._contents
            ]
        return [each for each in self._contents if _changed_keys(each)]

    def restore(self, changes: list[Change]) -> None:
        for change in changes:
            _undo(change)
            self.is_restored &= not _changed_keys(change)

    def is_own(self, x: Any) -> bool:
        """Whether `x` is the call's own, and of a kind that may end up with run-time contents."""
        is_record = heap.has_attributes(x) and not (
            isinstance(x, _FIXED + _COPIED) or _is_opaque(x)
        )
        is_carried = is_record or isinstance(x, list | dict | types.CellType)
        return is_carried and id(x) not in self._outliving

    def can_carry(self, change: Change) -> bool:
        if not (change.name and self.is_own(change.target)):
            return False
        given = heap.walk(current().arguments, heap.held_as_values)
        if all(x is not change.target for _, x in given):
            return True
        # The caller is not converted, so it can be left only a tensor in place of a tensor.
        keys, now = _changed_keys(change), contents_of(change.target)
        values = (_as_dict(c).get(key) for c in (change.before, now) for key in keys)
        return all(owner_of(value).is_tensor(value) for value in values)

    def refusal(self, deed: str) -> ConversionError:
        return ConversionError(
            f"The line {caller_place()} {deed}, under a condition that is known only at run time "
            f"({self.place}). Compiled code runs its Python while it is traced, whichever way the "
            "condition goes. Bind a local name there and act on it afterwards, or keep the state "
            "in a `keras.Variable`."
        )

    def refusal_of(self, change: Change) -> ConversionError:
        x, key = change.target, _changed_keys(change)[0]
        if not change.name:
            return self.refusal(f"assigns to the outer name `{key}`")
        is_attribute = isinstance(change.before, dict) and not isinstance(x, dict)
        return self.refusal(f"changes the Python object `{change.name}{f'.{key}' * is_attribute}`")

    def check_store(self, x: Any, attribute: str = "") -> None:
        if self.is_from_outside(x) and not (self.is_own(x) or id(x) in self._unbuilt):
            name = self.seen[id(x)][0] + f".{attribute}" * bool(attribute)
            raise self.refusal(f"changes the Python object `{name}`")

    def check_iterator(self, x: Any) -> None:
        is_unreadable = isinstance(x, Iterator) and (_is_opaque(x) or not heap.has_attributes(x))
        if is_unreadable and self.is_from_outside(x):
            raise self.refusal("takes from an iterator that was made outside")

    def check_call(
        self, function: Any, arguments: tuple, options: dict, is_statement: bool
    ) -> None:
        """Refuse a call of code that is not converted, if the snapshot might miss its effect."""
        name = getattr(function, "__name__", "")
        owner = getattr(function, "__self__", None if name else function)
        owner = None if isinstance(owner, types.ModuleType) else owner
        if _is_for_logging(function if owner is None else owner):
            return
        values = [owner, *arguments, *options.values()]
        for x in values if name not in _READERS else ():
            self.check_iterator(x)
            if _may_change(x) and self.is_from_outside(x) and _is_opaque(x):
                raise self.refusal(f"may change `{self.seen[id(x)][0]}`, whose state is hidden")
        for x in (owner if re.fullmatch("[^_].*_", name) else None, options.get("out")):
            if owner_of(x).is_tensor(x):  # torch would change it in place.
                self.check_store(x)
        is_users = heap.is_users_value(function, self._package)
        is_stock_method = bool(name) and isinstance(owner, keras.Layer)  # Such as `save`.
        if is_users or isinstance(function, type) or (_may_change(owner) and not is_stock_method):
            return
        defined = function if owner is None or is_stock_method else owner
        package = heap.package_of_value(defined).lstrip("_")
        if package in sys.stdlib_module_names:
            is_harmless: Any = package in _PURE_MODULES or _QUERIES.fullmatch(name)
        else:
            has_result = not (is_statement or name.startswith(("set_", "save", "seed")))
            is_known = _REPORTS.fullmatch(name) or (package == "keras" and _CARRIED.fullmatch(name))
            is_harmless = has_result or is_known or _is_op(values, options)
        if not is_harmless:
            raise self.refusal(f"calls `{name}`, which may change something outside the function")


def _is_op(values: list[Any], options: dict) -> bool:
    """Whether a call whose result is dropped acts on a tensor, or on an array that it takes."""
    held = (x for _, x in heap.walk((("", x) for x in values), heap.held_as_values))
    has_tensor = any(owner_of(x).is_tensor(x) and not isinstance(x, np.ndarray) for x in held)
    return has_tensor or any(isinstance(x, np.ndarray) for x in (*values[1:2], options.get("out")))


def _may_change(x: Any) -> bool:
    return isinstance(x, _COPIED) or _is_opaque(x) or heap.has_attributes(x)


def check_objects() -> None:
    """Follows each statement that may change an object, so that a refusal can name its line."""
    if (call := running()) and (snapshot := call.snapshot) is not None and snapshot.is_strict:
        for change in snapshot.changes():
            if not (is_only_cached(change) or snapshot.can_carry(change)):
                raise snapshot.refusal_of(change)


def check_iterator(x: Any) -> None:
    """Refuse to advance an iterator from outside the block."""
    if (snapshot := current().snapshot) is not None:
        snapshot.check_iterator(x)


def _is_opaque(x: Any) -> bool:
    """Whether `x` may have state, in C, that `contents_of` cannot copy and put back."""
    kind = type(x)
    is_readable = isinstance(
        x, (*_COPIED, tuple, types.SimpleNamespace, types.ModuleType, BaseException)
    )
    is_view = isinstance(
        x, collections.abc.MappingView | types.MappingProxyType | slice | types.CellType
    )
    if is_readable or is_view or x is None or x is ... or callable(x) or heap.is_immutable(x):
        return False
    is_in_c = any(base.__flags__ & _IS_WRITTEN_IN_C for base in kind.__mro__[:-1])
    package = heap.package_of_value(x)
    is_frameworks = is_library(package) and package not in sys.stdlib_module_names
    return is_in_c and not is_frameworks and not _is_for_logging(x)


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
    if isinstance(x, heap.RANDOM_STATES):
        return None if isinstance(x, random.SystemRandom) else [pickle.dumps(_random_state(x))]
    if _is_for_logging(x):
        return None
    if _is_opaque(x):
        return _traces_of(x)
    if isinstance(x, keras.Layer | keras.Variable):
        return {
            name: getattr(x, name) for name in _SETTINGS if hasattr(x, name)
        } | heap.attributes_of(x)
    return heap.attributes_of(x) if heap.has_attributes(x) else None


def _traces_of(x: Any) -> list[Any]:
    """Give what changes when an opaque object is used. It cannot be put back."""
    found = gc.get_referents(x) if isinstance(x, Iterator) else []
    if isinstance(x, types.GeneratorType):
        return [
            x.gi_frame and x.gi_frame.f_lasti,
            *(y for y in found if type(y) is not types.FrameType),
        ]
    if isinstance(x, io.IOBase):
        with contextlib.suppress(OSError, ValueError):  # It is closed, or a pipe.
            return [x.tell()]
        return []
    return [repr(x)] if isinstance(x, itertools.count) else [operator.length_hint(x), *found]


def _random_state(x: Any) -> Any:
    if isinstance(x, np.random.Generator):
        return x.bit_generator.state
    return x.getstate() if isinstance(x, random.Random) else x.get_state(legacy=False)


def _set_random_state(x: Any, state: Any) -> None:
    if isinstance(x, np.random.Generator):
        x.bit_generator.state = state
    else:
        x.setstate(state) if isinstance(x, random.Random) else x.set_state(state)


def _as_dict(contents: Any) -> dict:
    return contents if isinstance(contents, dict) else dict(enumerate(contents))


def _changed_keys(change: Change) -> list[Any]:
    before, now = change.before, contents_of(change.target) or type(change.before)()
    is_reordered = isinstance(now, dict) and list(before) != list(now)
    parts = (x.values() if isinstance(x, dict) else x for x in (before, now))
    if not is_reordered and len(before) == len(now) and all(map(operator.is_, *parts)):
        return []
    before, now = _as_dict(before), _as_dict(now)
    keys = [key for key in before | now if not _is_same(before.get(key, before), now.get(key, now))]
    if change.name and not isinstance(change.target, types.ModuleType):
        return keys or (list(now) if is_reordered and isinstance(change.target, dict) else [])
    # Python itself adds to a module, when it warns or imports.
    return [k for k in keys if not k.startswith("__") and type(now.get(k)) is not types.ModuleType]


def has_changed(x: Any, before: Any) -> bool:
    return before is not None and bool(_changed_keys(Change("x", x, before)))


def _is_same(a: Any, b: Any) -> bool:
    kinds = (int, float, str, bytes, set)
    return a is b or (type(a) is type(b) and isinstance(a, kinds) and a == b)


def is_only_cached(change: Change) -> bool:
    """Whether reading a `cached_property` has made the change, so that it can just be undone."""
    kind, keys = type(change.target), _changed_keys(change)
    return all(isinstance(getattr(kind, str(key), None), functools.cached_property) for key in keys)


def _undo(change: Change) -> None:
    """Put back what was there, if that can be done."""
    x, before = change.target, change.before
    if isinstance(x, types.CellType):
        setattr(x, "cell_contents", *before) if before else delattr(x, "cell_contents")
    elif isinstance(x, np.ndarray):
        old = (
            np.fromiter(before, object) if x.dtype == object else np.frombuffer(before[0], x.dtype)
        )
        x[...] = old.reshape(x.shape)
    elif isinstance(x, _BUFFERS) and len(bytes(x)) == len(before[0]):
        memoryview(x).cast("B")[:] = before[0]
    elif isinstance(x, heap.RANDOM_STATES):
        _set_random_state(x, pickle.loads(before[0]))
    elif isinstance(x, list | collections.deque):
        x.clear()
        x.extend(before)
    elif isinstance(x, set) or (isinstance(x, dict) and change.name):
        x.clear()
        x.update(before[0] if isinstance(x, set) else before)
    elif isinstance(before, dict):
        put, drop = (operator.setitem, operator.delitem) if type(x) is dict else (setattr, delattr)
        for key in _changed_keys(change):
            put(x, key, before[key]) if key in before else drop(x, key)
