"""Nested structures of tensors, as flat lists and back."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasutils.backends.types import Tensor


def by_path(structure: Any) -> dict[tuple, Any]:
    """Give each leaf that is not None, under the keys and positions that lead to it."""
    if not keras.tree.is_nested(structure):
        return {} if structure is None else {(): structure}
    return {tuple(p): x for p, x in keras.tree.flatten_with_path(structure) if x is not None}


class _Leaf:
    position = 0


class Layout:
    """Where the tensors of a nested structure are. None stays None, and a dict keeps its order."""

    def __init__(self, structure: Any) -> None:
        # On torch, `keras.tree.pack_sequence_as` would sort the keys of each dict.
        self._skeleton = keras.tree.map_structure(lambda x: x if x is None else _Leaf(), structure)
        leaves = by_path(self._skeleton)
        for position, leaf in enumerate(leaves.values()):
            leaf.position = position
        self.paths = list(leaves)

    def pack(self, tensors: Sequence[Tensor]) -> Any:
        """Put one tensor at each of `paths`."""
        if type(self._skeleton) is _Leaf:
            return tensors[0]
        if self._skeleton is None:
            return None
        return keras.tree.map_structure(lambda x: x and tensors[x.position], self._skeleton)

    def rearranged(self, structure: Any) -> Any:
        """Lay `structure` out like this one, if the two differ only in the order of some keys."""
        leaves = by_path(structure)
        if set(leaves) != set(self.paths):
            return structure
        return self.pack([leaves[path] for path in self.paths])


def map_flat(function: Callable[[list[Any]], Sequence[Any]], structure: Any) -> Any:
    """Replace all the leaves of `structure` that are not None, in one call."""
    return Layout(structure).pack(function(list(by_path(structure).values())))
