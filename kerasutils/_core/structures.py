"""Nested structures of tensors, as flat lists and back."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasutils.backends.types import Tensor

_leaf_types: set[type] = set()


def _is_leaf(x: Any) -> bool:
    if type(x) not in _leaf_types and x is not None and not keras.tree.is_nested(x):
        _leaf_types.add(type(x))
    return type(x) in _leaf_types


def _is_flat(structure: Any) -> bool:
    """Whether it is a plain sequence of leaves, for which `keras.tree` is needlessly slow."""
    return type(structure) in (tuple, list) and all(map(_is_leaf, structure))


def by_path(structure: Any) -> dict[tuple, Any]:
    """Give each leaf that is not None, under the keys and positions that lead to it."""
    if _is_flat(structure):
        return {(i,): x for i, x in enumerate(structure)}
    if structure is None or _is_leaf(structure):
        return {} if structure is None else {(): structure}
    return {tuple(p): x for p, x in keras.tree.flatten_with_path(structure) if x is not None}


class _Leaf:
    position = 0


def _blank(x: Any) -> _Leaf | None:
    return None if x is None else _Leaf()


class Layout:
    """Where the tensors of a nested structure are. None stays None, and a dict keeps its order."""

    def __init__(self, structure: Any) -> None:
        self._sequence = type(structure) if _is_flat(structure) else None
        if self._sequence:
            self.paths: list[tuple] = [(i,) for i in range(len(structure))]
            return
        # On torch, `keras.tree.pack_sequence_as` would sort the keys of each dict.
        self._skeleton = (
            _Leaf() if _is_leaf(structure) else keras.tree.map_structure(_blank, structure)
        )
        leaves = by_path(self._skeleton)
        for position, leaf in enumerate(leaves.values()):
            leaf.position = position
        self.paths = list(leaves)

    def pack(self, tensors: Sequence[Tensor]) -> Any:
        """Put one tensor at each of `paths`."""
        if self._sequence:
            return self._sequence(tensors[: len(self.paths)])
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
