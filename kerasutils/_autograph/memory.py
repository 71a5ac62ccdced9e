"""Which tensors would be one piece of memory, or views of one, if they were NumPy's arrays.

A list or a dict that a run-time path has rebuilt counts as one with those that it stands for.
"""

import weakref
from typing import Any, NamedTuple

from kerasutils._autograph.running import current

WHOLE, SOMEWHERE = "whole", "somewhere"


class Memory(NamedTuple):
    tokens: frozenset[object]  # One for each piece that it may be.
    region: Any = WHOLE  # Or `SOMEWHERE`, or the tuple that indexes it in the whole.

    def joined(self, other: "Memory") -> "Memory":
        is_whole = self.region is WHOLE and other.region is WHOLE
        return Memory(self.tokens | other.tokens, WHOLE if is_whole else SOMEWHERE)

    def part(self, index: Any = SOMEWHERE) -> "Memory":
        return Memory(self.tokens, index if self.region is WHOLE else SOMEWHERE)


def noted_memory(x: Any) -> Memory | None:
    entry = current().memories.get(id(x))
    return entry[1] if entry and entry[0]() is x else None


def memory_of(x: Any) -> Memory:
    return noted_memory(x) or note_memory(x, Memory(frozenset([object()])))


def note_memory(x: Any, memory: Memory) -> Memory:
    try:
        reference: Any = weakref.ref(x)
    except TypeError:  # A list or a dict.
        reference = lambda: x  # noqa: E731
    current().memories[id(x)] = reference, memory
    return memory
