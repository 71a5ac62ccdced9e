"""One file for each format: how it is written and loaded, and where it keeps our metadata.

A loader imports nothing but its own runtime, and runs it on the CPU. The metadata goes where the
format has room for such things, so no runtime is affected by it.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils.backends.types import Shape

Arrays = dict[str, np.ndarray]

METADATA_KEY = "kerasutils"
METADATA_FILE = f"{METADATA_KEY}.json"


class Artifact(NamedTuple):
    """An export that its runtime has opened."""

    # Takes the inputs by name and in order, and the names of all the outputs. Gives flat outputs.
    run: Callable[[Arrays, Sequence[str]], list[np.ndarray]]
    inputs: dict[str, Shape]  # With None for a dynamic size.
    outputs: Sequence[str]  # Empty if the format does not name them.
    metadata: str | None
    is_reentrant: bool = False  # Whether several threads may be in `run` at once.
    reset: Callable[[], None] = lambda: None  # Puts back the state that the file keeps inside.
    cancel: Callable[[], None] = lambda: None  # Makes the call that is running raise an error.
    # Opens the file again as the runtime would by default, if on this machine that may differ.
    with_defaults: "Callable[[], Artifact] | None" = None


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


def static_sizes(sizes: Sequence[Any]) -> Shape:
    """Read a runtime's shape, in which a dynamic size is -1, None, a name or a symbol."""
    return tuple(size if type(size) is int and size >= 0 else None for size in sizes)
