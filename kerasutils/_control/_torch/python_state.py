"""Showing a step that is run again the Python values that it first saw, and undoing its changes."""

import collections
import contextlib
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import keras
import torch
from torch import Tensor

from kerasutils._compat.frames import is_library
from kerasutils._compat.keras_internals import own_attributes, sublayers
from kerasutils._core import contents, heap
from kerasutils._core.contents import Change, contents_of
from kerasutils._core.heap import held_as_values, walk
from kerasutils.backends.torch.internals import write_count

_CANNOT_UNDO = (
    "With `checkpoints`, the gradient runs steps of a loop again, and they change `{}`, which "
    "cannot be put back. Do that outside the loop, or leave `checkpoints` out."
)
_UNBOUND = types.CellType()
# At each checkpoint, this many of the nearest objects are compared, if they are small. All the
# others are compared only after the first step and the last.
_NEAR, _SMALL = 1000, 4096
_DATA = (Tensor, torch.Generator)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_NOT_COPIED = (*_DATA, types.CellType, keras.Variable, keras.Layer)


class Names:
    """The variables that a function reads from enclosing scopes.

    By the time of the backward pass they may be bound anew, as `x` is by
    `x = smart_while(test, lambda state: state * x, x)`.
    """

    def __init__(self, function: Callable) -> None:
        self.cells, self._globals = list[types.CellType](), list[tuple[MutableMapping, str]]()
        for _, x in walk([("", function)], held_as_values):
            if isinstance(x, types.FunctionType):
                self.cells += [cell for cell in x.__closure__ or () if cell != _UNBOUND]
                names = x.__globals__.keys() & x.__code__.co_names
                self._globals += [(x.__globals__, name) for name in names]
        self._first = self._read()
        # A counter may be changed in place. One that has a gradient just stays in the graph.
        tensors = ((i, x) for i, x in enumerate(self._first) if isinstance(x, Tensor))
        self._counters = {i: write_count(x) for i, x in tensors if not x.is_inference()}

    def _read(self) -> list[Any]:
        cells = [cell.cell_contents if cell != _UNBOUND else None for cell in self.cells]
        return cells + [scope.get(name) for scope, name in self._globals]

    def changes(self) -> dict[int, Any]:
        now = self._read()
        changed = list(map(operator.is_not, now, self._first))
        for i, count in self._counters.items():
            changed[i] = changed[i] or not (now[i].requires_grad or write_count(now[i]) == count)
        return dict(itertools.compress(enumerate(now), changed))

    def bind(self, values: dict[int, Any]) -> None:
        for position, value in values.items():
            if position < len(self.cells):
                self.cells[position].cell_contents = value
            else:
                scope, name = self._globals[position - len(self.cells)]
                scope[name] = value

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        now, first, counters = self._read(), self._first, self._counters
        self._first, self._counters = list(first), dict(counters)
        for i in (i for i, count in counters.items() if write_count(first[i]) != count):
            # The steps add to it in place, so now they get a copy.
            self._first[i] = _fresh(_Detached(first[i])) if first[i].grad_fn else first[i].clone()
            self._counters[i] = write_count(self._first[i])
        self.bind(dict(enumerate(self._first)))
        try:
            yield
        finally:
            self._first, self._counters = first, counters
            self.bind(dict(enumerate(now)))


class Objects:
    """All that a step can reach, but for Keras's variables and the names in closures."""

    def __init__(self, step: Callable) -> None:
        functions = (x for _, x in walk([("", step)], held_as_values) if callable(x))
        packages = (x for x in map(heap.package_of_value, functions) if not is_library(x))
        self._step, self._package = step, next(packages, "")
        self.first: dict[int, Change] = {}  # As each was first seen.
        self._changing: set[int] = set()  # Those that steps are known to change.
        self._near: list[Change] = []
        self._of_layers: set[int] = set()  # Their dicts, which lead to the whole model.
        self.note_changes()

    def note_changes(self, looks_again: bool = True) -> None:
        """Find what has changed since it was first seen, and with `looks_again`, what is new."""
        known = self.first.values() if looks_again else self._near
        self._changing.update(id(x.target) for x in known if _has_changed(x))
        if not looks_again:
            return
        found = [x for x in walk([("", self._step)], self._held_by) if id(x[1]) not in self.first]
        data = (_first_copy(Change(name, x, None)) for name, x in found if _holds_data(x))
        objects = (x for x in found if not isinstance(x[1], _NOT_COPIED))
        new = {id(x.target): x for x in (*contents.snapshot(objects, self._package), *data)}
        self._changing.update(new.keys() - self.first.keys() if self.first else ())  # Just made.
        self.first |= {key: x for key, x in new.items() if key not in self.first}
        self._near = list(itertools.islice(filter(_is_small, self.first.values()), _NEAR))

    def _held_by(self, name: str, x: Any) -> list[heap.Named]:
        package = heap.package_of_value(x)
        if isinstance(x, types.FunctionType) and package == "kerasutils":
            return held_as_values(name, x)
        if contents.is_for_logging(x) or isinstance(x, Tensor | keras.Variable):
            return []
        if isinstance(x, keras.Layer):
            modules = (y for y in x.children() if not isinstance(y, torch.nn.ParameterDict))
            hooks = (y for y in vars(x).values() if type(y) is collections.OrderedDict and y)
            own = {f"{name}.{key}": y for key, y in own_attributes(x, with_private=True).items()}
            self._of_layers.add(id(vars(x)))
            inner = vars(x), type(x), *sublayers(x), *modules, *hooks
            return [*own.items(), *((name, y) for y in inner)]
        held = [] if id(x) in self._of_layers else heap.held_by_code(self._package, name, x)
        is_frameworks = package in ("keras", "torch") and not isinstance(x, _CODE)
        return [*held, (name, getattr(x, "__dict__", None))] if is_frameworks else held

    def now(self) -> list[Change]:
        self.note_changes(looks_again=False)
        return [_copy(self.first[key]) for key in self._changing]

    def changed_since(self) -> list[Change]:
        """Give the first contents of what the steps or any later code have changed."""
        copies = (x for x in self.first.values() if x.name and type(x.before) is not _Fingerprint)
        changed = list(filter(_has_changed, copies))
        for name, x, _ in changed:
            if id(x) in self._changing and contents.is_opaque(x):
                raise ValueError(_CANNOT_UNDO.format(name))
        return changed

    @contextlib.contextmanager
    def restored(self, earlier: list[Change]) -> Iterator[None]:
        """Give objects their `earlier` contents for a while. The last for each object holds."""
        given = {id(x.target): x for x in earlier if not self._would_unbuild(x)}
        keys = self._changing.union(given, (id(x.target) for x in self._near))
        present = [_copy(self.first[key]) for key in keys]
        try:
            for x in given.values():
                _put(x._replace(before=_mapped(_fresh, x.before)))
            yield
        finally:
            list(map(_put, present))

    def _would_unbuild(self, old: Change) -> bool:
        return id(old.target) in self._of_layers and old.target["built"] > old.before["built"]


class _Fingerprint(NamedTuple):
    """Stands for a tensor that is too large to copy."""

    writes: int
    total: str  # Batch normalization and `x.data` leave the count of writes as it is.


class _Detached(NamedTuple):
    """Stands for a tensor that had a graph."""

    value: Tensor


def _holds_data(x: Any) -> bool:
    """Whether `x` is a generator, or a tensor that a step may change in place, such as a buffer."""
    if not isinstance(x, Tensor):
        return isinstance(x, torch.Generator)
    return x.layout == torch.strided and not (x.requires_grad or x.is_inference() or x.is_meta)


def _is_small(old: Change) -> bool:
    """Whether it is quick to compare. A tensor on an accelerator would make the host wait."""
    if isinstance(x := old.target, Tensor):
        return x.is_cpu and x.numel() <= _SMALL
    return getattr(x, "nbytes", 0) <= _SMALL and (isinstance(x, _DATA) or len(old.before) <= _SMALL)


def _first_copy(old: Change) -> Change:
    if isinstance(x := old.target, Tensor) and x.numel() > _SMALL:
        return old._replace(before=_Fingerprint(write_count(x), repr(x.sum().item())))
    return _copy(old)


def _has_changed(old: Change) -> bool:
    if not isinstance(old.target, _DATA):
        return bool(old.changed_keys())
    now = _first_copy(old).before
    return now != old.before if type(now) is _Fingerprint else not torch.equal(now, old.before)


def _copy(old: Change) -> Change:
    if isinstance(x := old.target, _DATA):
        return old._replace(before=x.detach().clone() if isinstance(x, Tensor) else x.get_state())
    return old._replace(before=contents_of(x))


def _put(old: Change) -> None:
    if isinstance(x := old.target, torch.Generator):
        x.set_state(old.before)
    elif isinstance(x, Tensor):
        # A broadcast tensor cannot be written to, but for one entry along those axes.
        own = tuple(slice(None if stride else 1) for stride in x.stride())
        x.data[own].copy_(old.before[own])
    elif old.changed_keys():
        contents.undo(old)


def _mapped(function: Callable, before: Any) -> Any:
    """Apply `function` to each value of a dict, and to the items of those that are tuples."""

    def each(x: Any) -> Any:
        if type(x) is tuple and any(isinstance(y, Tensor | _Detached) for y in x):
            return tuple(map(function, x))
        return function(x)

    return {key: each(x) for key, x in before.items()} if isinstance(before, dict) else before


def _fresh(x: Any) -> Any:
    """A step may add to it in place, as to a total, so it can be neither shared nor a leaf."""
    if type(x) is not _Detached:
        return x
    with torch.enable_grad():
        return x.value.detach().requires_grad_().clone()


def drop_graphs(changes: Iterable[Change], is_needed: Callable[[Tensor], bool]) -> None:
    """Detach the attributes in these copies. One may hold a result, and so all that led to it."""

    def dropped(x: Any) -> Any:
        has_graph = isinstance(x, Tensor) and x.grad_fn
        return _Detached(x.detach().clone()) if has_graph and not is_needed(x) else x

    for before in (x.before for x in changes if isinstance(x.before, dict)):
        before.update(_mapped(dropped, before))
