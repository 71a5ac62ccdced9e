"""What a name holds once two paths have met again.

A spec is a value with a `Leaf` for each tensor or number that a conditional or a loop carries.
"""

import dataclasses
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._autograph.runtime import numbers, values
from kerasutils._autograph.runtime.numbers import TYPES, Number, as_number
from kerasutils._autograph.runtime.values import UNBOUND, UNUSED, Mixed, Storage, Undefined
from kerasutils._control.state import kind_of, may_be_equal, read_tensor
from kerasutils._core import heap
from kerasutils._core.arguments import dtype_of, path_text, summarize
from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor


@dataclasses.dataclass
class Leaf:
    shape: Any
    dtype: str
    storage: Storage | None = None  # Of a tensor.
    kinds: frozenset[type] = frozenset()  # Of a number.
    range: numbers.Range = numbers.ANY

    def tensor(self, x: Any) -> Tensor:
        if (number := as_number(x)) is None:
            return read_tensor(x, "a value")
        return (numbers.in_dtype if self.storage else numbers.stored)(number, self.dtype)

    def value(self, tensor: Tensor) -> Any:
        if self.storage is None:
            return Number(tensor, self.kinds, self.range)
        values.set_storage(tensor, self.storage)
        return tensor

    def lacks(self, x: Any) -> bool:
        """Whether `x` can fill this only with zeros, of sizes that it may not know."""
        return x is UNUSED or bool(len(self.shape) and _is_zero(x))


class Node(NamedTuple):
    """A container that must be made anew, like `example`."""

    example: Any
    children: dict
    storage: Storage | None = None


class _Escaped(NamedTuple):
    """An object that holds the tensors of a trace which has ended."""

    kind: type


def _is_zero(x: Any) -> bool:
    return type(x) in TYPES and x == 0


def is_mixed(x: Any) -> bool:
    return type(x.example if type(x) is Node else x) is Mixed


def _number_leaf(kinds: frozenset[type], range: numbers.Range) -> Leaf:
    return Leaf((), numbers.dtype_for(numbers.base_kind(kinds), range), None, kinds, range)


def leaf_for(x: Any) -> Leaf | None:
    if type(x) is Leaf:
        return x
    if (number := as_number(x)) is not None:
        return _number_leaf(numbers.kinds_of(number), numbers.range_of(number))
    if not owner_of(x).is_tensor(x):
        return None
    dtype = dtype_of(tensor := read_tensor(x, "a value"))
    is_narrowed = isinstance(x, np.ndarray) and x.dtype.name != dtype
    return None if is_narrowed else Leaf(tensor.shape, dtype, values.storage_of(x))


def _node_for(x: Any) -> Node | None:
    if type(x) in (Node, Leaf) or (children := values.children_of(x)) is None:
        return x if type(x) is Node else None
    return Node(x, children, None if isinstance(x, tuple | Mixed) else values.storage_of(x))


def spec_of(x: Any, outside: Container[int]) -> Any:
    """Put a leaf for each tensor and traced number that is not from `outside` the block."""
    if id(x) in outside or x is None or type(x) in (*TYPES, str, Undefined):
        return x
    if node := _node_for(x):
        return node._replace(children={k: spec_of(y, outside) for k, y in node.children.items()})
    if (leaf := leaf_for(x)) is not None or isinstance(x, keras.Layer | np.ndarray):
        return leaf or x
    new = [
        each for each in heap.walk([("", x)], heap.held_by_objects) if id(each[1]) not in outside
    ]
    is_traced = any(heap.tensors_among(new)) or any(type(y) is Number for _, y in new)
    return _Escaped(type(x)) if is_traced else x


def _as_mixed(x: Any, origin: str = "") -> dict:
    """Give the fields of a `Mixed` for `x`, which may also be a number, a tensor or a spec."""
    if is_mixed(x):
        return x.children if type(x) is Node else vars(x)
    is_number = x.storage is None if type(x) is Leaf else as_number(x) is not None
    return {
        "tensor": x,
        "is_number": is_number,
        "number": x if is_number else UNUSED,
        "origin": origin,
    }


def leaves_of(spec: Any, x: Any = UNUSED) -> Iterator[tuple[Leaf, Any]]:
    """Give each leaf of `spec`, with what `x`, a value or another spec, has in its place."""
    if type(spec) is Leaf:
        yield spec, x
    elif type(spec) is Node:
        own: Any = {}
        if x is not UNUSED:
            own = _as_mixed(x) if is_mixed(spec) else _node_for(values.read(x)).children  # type: ignore[union-attr]
        for key, child in spec.children.items():
            yield from leaves_of(child, own.get(key, UNUSED))


def filled(spec: Any, tensors: Iterator[Tensor]) -> Any:
    if type(spec) is not Node:
        return spec.value(next(tensors)) if type(spec) is Leaf else spec
    new = values.rebuilt(spec.example, {k: filled(x, tensors) for k, x in spec.children.items()})
    if spec.storage:
        values.set_storage(new, spec.storage)
    return new


def form_of(spec: Any) -> Any:
    """Give something that is equal for two specs if a loop can use either."""
    if type(spec) is Node:
        return tuple((key, form_of(x)) for key, x in spec.children.items())
    if type(spec) is Leaf:
        is_whole = spec.storage and spec.storage.region is values.WHOLE
        return spec.dtype, len(spec.shape), spec.kinds, spec.range, is_whole
    return spec is UNUSED or (type(spec) is Undefined and "undefined")


def leaves_only(spec: Any) -> Any:
    """Give the part of a spec that holds for another run of the same code, `UNUSED` elsewhere."""
    if type(spec) is Node and not is_mixed(spec):
        return spec._replace(children={key: leaves_only(x) for key, x in spec.children.items()})
    return spec if type(spec) in (Leaf, Node) else UNUSED


class _Conflict(Exception):
    """Says how two values differ, in words that follow their name and come before "through"."""


class Meeting(NamedTuple):
    """A statement after which two paths meet."""

    text: str
    is_loop: bool = False
    is_by_sizes: bool = False  # Whether sizes alone decide the number of a loop's steps.
    changed: Container[int] = ()  # The containers whose contents are carried apart from any name.
    broadcasts_zero: bool = False  # Whether a 0 may meet a tensor of any shape.

    def merged(self, a: Any, b: Any, subject: str = "The value") -> Any:
        """Give one spec for two. A conflict becomes a value that raises when it is read."""
        try:
            return self._merged(a, b, ())
        except _Conflict as conflict:
            return Undefined(
                f"{subject} {conflict} through {self.text}, which is decided only at run time. "
                "Give it one type, structure, shape and dtype, and one order of keys, on all paths."
            )

    def _merged(self, a: Any, b: Any, path: tuple) -> Any:
        part = f"holds at {path_text(path)}" if path else "is"
        for x in (a, b):
            if type(x) is _Escaped:
                raise _Conflict(f"{part} a {x.kind.__name__} that holds the tensors of a path")
            if values.is_conflict(x):
                return x
        if a is UNUSED or b is UNUSED:
            a = b = b if a is UNUSED else a
        is_constant = type(a) is type(b) and type(a) in (*TYPES, str, bytes)
        if type(a) is not Node and (a is b or (is_constant and repr(a) == repr(b))):
            return a
        if a is UNBOUND or b is UNBOUND:
            raise _Conflict("is bound on only one path")
        spec: Any = (
            None if is_mixed(a) or is_mixed(b) else self._node(a, b, path) or self._leaf(a, b)
        )
        if (spec := spec or self._mixed(a, b)) is None:
            raise _Conflict(f"{part} {_shown(a)} on one path and {_shown(b)} on another")
        return spec

    def _node(self, a: Any, b: Any, path: tuple) -> Node | None:
        for x in (a, b):
            if id(x) in self.changed:
                raise _Conflict(
                    f"is another {type(x).__name__} than the one changed in place, on a path"
                )
        left, right = _node_for(a), _node_for(b)
        if not (left and right and _kind(left) == _kind(right)):
            return None
        pairs = ((key, x, right.children[key]) for key, x in left.children.items())
        children = {key: self._merged(x, y, (*path, key)) for key, x, y in pairs}
        return Node(left.example, children, left.storage and left.storage.joined(right.storage))  # type: ignore[arg-type]

    def _leaf(self, x: Any, y: Any) -> Leaf | None:
        a, b = leaf_for(x), leaf_for(y)
        if a is None or b is None or (a.storage is None) != (b.storage is None):
            return None
        if a.storage and b.storage:
            is_alike = a.dtype == b.dtype and may_be_equal(a.shape, b.shape)
            return Leaf(a.shape, a.dtype, a.storage.joined(b.storage)) if is_alike else None
        kinds, span = a.kinds | b.kinds, numbers.joined(a.range, b.range)
        if self.is_loop and (kind := numbers.base_kind(kinds)) is not bool:
            span = numbers.widened(span, kind)
        return _number_leaf(kinds, span)

    def _mixed(self, a: Any, b: Any) -> Node | None:
        """Merge a tensor with a number, which takes its dtype if that can hold it."""
        left, right = (_as_mixed(x, "" if self.is_by_sizes else self.text) for x in (a, b))
        if left["is_number"] is True:
            left, right = right, left
        x, y = left["tensor"], right["tensor"]
        leaf, other = self._leaf(x, x if right["is_number"] is True else y), leaf_for(y)
        if leaf is None or other is None:
            return None
        origins = [_as_mixed(x)["origin"] for x in (a, b) if is_mixed(x)]
        if other.storage is None:
            fits = not len(leaf.shape) or (_is_zero(y) and (self.broadcasts_zero or origins))
            if not (
                fits
                and kind_of(other.dtype) <= kind_of(leaf.dtype)
                and numbers.can_hold(leaf.dtype, y)
            ):
                return None
        children = {
            "tensor": leaf,
            "is_number": self._merged(left["is_number"], right["is_number"], ()),
            "number": 0 if len(leaf.shape) else self._merged(left["number"], right["number"], ()),
            "origin": max(origins or [left["origin"]]),
        }
        return Node(Mixed(**children), children)


def _kind(node: Node) -> tuple:
    """Give what two containers must have in common, to stand for each other."""
    settings = {
        x: getattr(node.example, x, None) for x in {"maxlen", "default_factory"} - {*node.children}
    }
    return values.container_type(node.example), list(node.children), settings


def _shown(x: Any) -> str:
    if is_mixed(x):
        return f"a number or {_shown(_as_mixed(x)['tensor'])}"
    if node := _node_for(x):
        kind, _, settings = _kind(node)
        parts = [f"{k!r}: " * issubclass(kind, dict) + _shown(y) for k, y in node.children.items()]
        return f"{kind.__name__} [{', '.join(parts)}]" + "".join(
            f" with {k}={y}" for k, y in settings.items() if y
        )
    if x is None or type(x) in TYPES or (leaf := leaf_for(x)) is None:
        is_narrowed = isinstance(x, np.ndarray)
        return summarize(x) + " (which a tensor would narrow, so cast it first)" * is_narrowed
    return f"{leaf.dtype} of shape {tuple(leaf.shape)}"
