"""How each format is written and loaded, and where it keeps our metadata.

A loader imports nothing but its own runtime, and runs it on the CPU. The metadata goes where the
format has room for such things, so no runtime is affected by it.
"""

import itertools
from typing import Any

import keras


class Unsafe(ValueError):
    """A file holds something that could run code, or touch other files."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"The file holds {what}, which could run code of its author's choosing. If you trust "
            "it, pass `safe_mode=False`."
        )


def packed(structure: Any, leaves: dict[str, Any]) -> Any:
    """Lay `leaves` out like `structure`, whose dicts keep their order, as torch demands."""
    count = itertools.count()
    numbered = keras.tree.map_structure(lambda _: next(count), structure)
    by_number = dict(zip(keras.tree.flatten(numbered), leaves.values(), strict=True))
    return keras.tree.map_structure(by_number.__getitem__, numbered)
