"""What a name holds after two paths through the code have met again."""

import dataclasses
import math
from collections.abc import Container
from typing import Any

from kerasutils._autograph.numbers import INT32, KINDS, Range
from kerasutils._autograph.values import (
    UNBOUND,
    UNUSED,
    Made,
    Node,
    Slot,
    Undefined,
    children_of,
    is_zero,
    node_for,
    slot_for,
)
from kerasutils._control.state import kind_of, may_be_equal
from kerasutils._core.arguments import path_text, summarize


class Conflict(Exception):
    """Says how two values differ, in words that follow their name and come before "through"."""


@dataclasses.dataclass
class Merging:
    changed: Container[int] = ()  # The containers whose contents are carried apart from any name.
    is_loop: bool = False
    zero_has_any_shape: bool = True

    def merged(self, a: Any, b: Any, path: tuple = ()) -> Any:
        """Give one outline for two, or raise `Conflict`."""
        part = f"holds at {path_text(path)}" if path else "is"
        for x in (a, b):
            if type(x) is Made:
                raise Conflict(f"{part} a {x.kind.__name__} that holds the tensors of a path")
            if type(x) is Undefined and x.reason and x is not UNUSED:
                return x
        if a is UNUSED or b is UNUSED:
            a = b = b if a is UNUSED else a
            if type(a) is not Node:
                return a
        if type(a) is not Node and (a is b or _are_equal_constants(a, b)):
            return a
        if a is UNBOUND or b is UNBOUND:
            raise Conflict("is bound on only one path")
        left, right = map(self._as_node, (a, b))
        if left and right and left.children.keys() == right.children.keys():
            pairs = ((key, x, right.children[key]) for key, x in left.children.items())
            children = {key: self.merged(x, y, (*path, key)) for key, x, y in pairs}
            memories = [x.memory for x in (left, right) if x.memory]
            return Node(left.make, children, memories[0].joined(memories[-1]) if memories else None)
        if left or right or (slot := self._common_slot(a, b)) is None:
            raise Conflict(f"{part} {_shown(a)} on one path and {_shown(b)} on another")
        return slot

    def _as_node(self, x: Any) -> Node | None:
        if type(x) in (Node, Slot):
            return x if type(x) is Node else None
        if id(x) in self.changed:
            raise Conflict(
                f"is another {type(x).__name__} than the one changed in place, on a path"
            )
        return None if (children := children_of(x)) is None else node_for(x, children)

    def _common_slot(self, x: Any, y: Any) -> Slot | None:
        a, b = slot_for(x), slot_for(y)
        if a is None or b is None:
            return None
        if a.memory and b.memory:
            is_alike = a.dtype == b.dtype and may_be_equal(a.shape, b.shape)
            return Slot(a.shape, a.dtype, a.memory.joined(b.memory)) if is_alike else None
        if a.memory or b.memory:  # A number takes the dtype of the tensor, if that can hold it.
            tensor, number, value = (a, b, y) if a.memory else (b, a, x)
            fits = not len(tensor.shape) or (self.zero_has_any_shape and is_zero(value))
            return tensor if fits and kind_of(number.dtype) <= kind_of(tensor.dtype) else None
        both = min(a.range[0], b.range[0]), max(a.range[1], b.range[1])
        dtype = max(a.dtype, b.dtype, key=kind_of)
        is_widened = self.is_loop and dtype != "bool"
        return Slot((), dtype, None, a.kinds | b.kinds, _widened(both) if is_widened else both)


def _are_equal_constants(a: Any, b: Any) -> bool:
    return type(a) is type(b) and type(a) in (int, float, str, bytes) and repr(a) == repr(b)


def _widened(both: Range) -> Range:
    """Give one of a few ranges, so that a loop's is found in a few passes."""
    low = next(x for x in (0, INT32[0], -math.inf) if x <= both[0])
    return low, next(x for x in (0, INT32[1], math.inf) if x >= both[1])


def _shown(x: Any) -> str:
    children = x.children if type(x) is Node else None if type(x) is Slot else children_of(x)
    if children is not None:
        return f"[{', '.join(map(_shown, children.values()))}]"
    if x is None or type(x) in KINDS or (slot := slot_for(x)) is None:
        return summarize(x)
    return f"{slot.dtype} of shape {tuple(slot.shape)}"


def refused(subject: str, conflict: Conflict, where: str) -> Undefined:
    return Undefined(
        f"{subject} {conflict} through {where}, which is decided only at run time. Give it one "
        "structure, shape and dtype on every path."
    )
