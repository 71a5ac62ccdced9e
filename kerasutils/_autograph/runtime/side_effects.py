"""Noticing what a traced block does to Python objects. It does that whether or not it is taken."""

import collections
import contextlib
import copy
import functools
import itertools
import operator
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._autograph.rewrite.nodes import RUNTIME
from kerasutils._autograph.runtime.context import Call, ConversionError, current, running
from kerasutils._compat.frames import caller_place, is_library
from kerasutils._core import heap
from kerasutils.backends import owner_of

_MAX_ELEMENTS = 100_000  # A larger array holds data, and copying it for each block would be slow.
_SIZED: tuple[Any, ...] = ([], (), range(0), {}, {}.values(), {}.items(), set(), "")
_COUNTED_ITERATORS = tuple({type(iter(x)) for x in _SIZED})
_FIXED = (keras.Layer, type, types.ModuleType, types.FunctionType, *heap.RANDOM_STATES)


class Change(NamedTuple):
    name: str
    target: Any
    before: Any  # What `contents_of` gave.


def reach(roots: Iterable[heap.Named], package: str) -> Iterator[heap.Named]:
    def held_by(name: str, x: Any) -> list[heap.Named]:
        return [] if name == RUNTIME else heap.held_by_code(package, name, x)

    return heap.walk(roots, held_by)


def outliving(call: Call, package: str) -> Iterator[heap.Named]:
    """Give the objects that outlive `call`, but for the containers that are its arguments."""
    given = heap.walk(call.arguments, heap.held_as_values)
    objects = [(name, x) for name, x in given if not (_is_container(x) or owner_of(x).is_tensor(x))]
    return reach([*(("", f) for f in call.functions.values()), *objects], package)


def _is_container(x: Any) -> bool:
    return isinstance(x, list | tuple | dict) or hasattr(type(x), "__dataclass_fields__")


class Snapshot:
    """The contents of all that some blocks can reach, from before they first ran."""

    def __init__(self, blocks: list[Any], own_cells: Iterable[Any], place: str) -> None:
        self.place, self.is_strict = place, False
        self._package = heap.package_of(blocks[0].__globals__)
        found = list(reach((("", block) for block in blocks), self._package))
        self.seen = {id(x): x for _, x in found}
        functions = (x for _, x in found if isinstance(x, types.FunctionType))
        modules = {id(f.__globals__): f.__globals__ for f in functions}
        found += [("", x) for x in modules.values() if heap.is_users(x, self._package)]
        own = set(map(id, own_cells))
        snapshots = (Change(name, x, contents_of(x)) for name, x in found if id(x) not in own)
        self._snapshots = [each for each in snapshots if each.before is not None]
        self._unbuilt = {id(x) for _, x in found if isinstance(x, keras.Layer) and not x.built}

    def changes(self) -> list[Change]:
        # A layer sets its attributes as it is built.
        built = [x for key in self._unbuilt if (x := self.seen[key]).built]
        if built:
            self._unbuilt -= set(map(id, built))
            new = {id(x) for _, x in heap.walk((("", x) for x in built), heap.held_by_objects)}
            self._snapshots = [each for each in self._snapshots if id(each.target) not in new]
        return [each for each in self._snapshots if _changed_keys(each)]

    @functools.cached_property
    def _outliving(self) -> set[int]:
        return {id(x) for _, x in outliving(current(), self._package)}

    def can_carry(self, change: Change) -> bool:
        """Whether the object is the call's own, so that it may end up with run-time contents."""
        x, now = change.target, contents_of(change.target)
        is_plain = isinstance(x, list | dict | types.CellType) or (
            isinstance(now, dict) and not isinstance(x, _FIXED)
        )
        if not (is_plain and change.name) or id(x) in self._outliving:
            return False
        if not any(y is x for _, y in heap.walk(current().arguments, heap.held_as_values)):
            return True
        # The caller is not converted, so it can be left only a tensor in place of a tensor.
        keys = _changed_keys(change)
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


def check_objects(has_kept_a_value: bool = False) -> None:
    """Follows each statement that may change an object, so that a refusal can name its line."""
    if call := running():
        if has_kept_a_value:
            call.kept = None
        if call.snapshot is not None and call.snapshot.is_strict:
            for change in call.snapshot.changes():
                if not call.snapshot.can_carry(change):
                    raise call.snapshot.refusal_of(change)


def check_iterator(x: Any) -> None:
    """Refuse to advance an iterator from outside the block. Most show no state to compare."""
    snapshot = current().snapshot
    is_old = snapshot is not None and isinstance(x, Iterator) and id(x) in snapshot.seen
    if is_old and is_library(type(x).__module__):
        raise snapshot.refusal("takes from an iterator that was made outside")


def contents_of(x: Any) -> Any:
    """Copy what `x` holds into a list or a dict, or give None if it is not watched."""
    if isinstance(x, list | collections.deque):
        return list(x)
    if isinstance(x, dict):
        return dict(x)
    if isinstance(x, types.CellType):
        with contextlib.suppress(ValueError):  # The name is not bound yet.
            return [x.cell_contents]
        return []
    if isinstance(x, set | bytearray):
        return [copy.copy(x)]
    if isinstance(x, np.ndarray):
        return [x.tobytes()] if x.size <= _MAX_ELEMENTS and x.dtype != object else None
    if isinstance(x, _COUNTED_ITERATORS):
        return [operator.length_hint(x)]
    if isinstance(x, itertools.count):
        return [repr(x)]
    if isinstance(x, heap.RANDOM_STATES):
        return None if isinstance(x, random.SystemRandom) else [hash(_random_state(x))]
    if isinstance(x, keras.Layer | types.FunctionType | types.SimpleNamespace):
        return heap.attributes_of(x)
    module = x.__name__ if isinstance(x, types.ModuleType) else type(x).__module__
    is_ours = is_library(x.__module__ if isinstance(x, type) else module)
    return None if is_ours else heap.attributes_of(x)


def _random_state(x: Any) -> Any:
    if isinstance(x, random.Random):
        return x.getstate()
    return repr(x.get_state() if isinstance(x, np.random.RandomState) else x.bit_generator.state)


def _as_dict(contents: Any) -> dict:
    return contents if isinstance(contents, dict) else dict(enumerate(contents))


def _changed_keys(change: Change) -> list[Any]:
    before, now = change.before, contents_of(change.target)
    values: Callable[[Any], Any] = dict.values if isinstance(now, dict) else iter
    is_same = len(before) == len(now) and all(map(operator.is_, values(before), values(now)))
    if is_same and (not isinstance(now, dict) or list(before) == list(now)):
        return []
    before, now = _as_dict(before), _as_dict(now)
    keys = [key for key in before | now if not _is_same(before.get(key, before), now.get(key, now))]
    if change.name and not isinstance(change.target, types.ModuleType):
        return keys
    # Python itself adds to a module, when it warns or imports.
    return [k for k in keys if not k.startswith("__") and type(now.get(k)) is not types.ModuleType]


def _is_same(a: Any, b: Any) -> bool:
    kinds = (int, float, str, bytes, set, bytearray)
    return a is b or (type(a) is type(b) and isinstance(a, kinds) and a == b)


def undo(change: Change) -> None:
    """Put back what can be. An iterator or a random generator stays where it is."""
    x, before = change.target, change.before
    if isinstance(x, list | collections.deque | set | bytearray):
        x.clear()
        fill: Any = x.update if isinstance(x, set) else x.extend
        fill(before[0] if isinstance(x, set | bytearray) else before)
    elif isinstance(x, types.CellType):
        setattr(x, "cell_contents", *before) if before else delattr(x, "cell_contents")
    elif isinstance(x, np.ndarray):
        x[...] = np.frombuffer(before[0], x.dtype).reshape(x.shape)
    elif isinstance(x, dict) and change.name:
        x.clear()
        x.update(before)
    elif isinstance(before, dict):
        put, drop = (operator.setitem, operator.delitem) if type(x) is dict else (setattr, delattr)
        for key in _changed_keys(change):
            put(x, key, before[key]) if key in before else drop(x, key)
