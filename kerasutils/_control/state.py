"""The nested state of a loop: reading it, and holding each step to its form."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._core.arguments import as_tensor, dtype_of, path_text, summarize
from kerasutils._core.structures import Layout, by_path
from kerasutils._trace import recording
from kerasutils._trace.effect import Region
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Outcome, Tensor

_NUMBERS = (bool, int, float)
_KINDS = ("bool", "int", "float")


def read_tensor(leaf: Any, name: str) -> Tensor:
    """Give a number, an array or a variable as a backend tensor that later writes leave alone."""
    if isinstance(leaf, keras.KerasTensor):
        raise TypeError(
            f"`{name}` is a `KerasTensor`, and a functional model can only loop or route through a "
            "layer. Use `kerasutils.layers.Repeat` or `Route`, or move this into a layer's `call`."
        )
    owner = owner_of(leaf)
    if owner.is_variable(leaf):
        return ops.copy(leaf)
    if owner.is_symbolic_size(leaf):
        return backend.ops.to_scalar(leaf)
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype == np.float64:
        leaf = leaf.astype(keras.config.floatx())  # As a layer reads NumPy's default floats.
    return as_tensor(leaf, name)


class Form:
    """A nested structure of tensors, which all later values must match."""

    def __init__(self, first: Any, name: str, rule: str) -> None:
        self.layout, self._name, self._rule = Layout(first), name, rule
        leaves = by_path(first)
        self.tensors = [read_tensor(x, f"{name}{path_text(p)}") for p, x in leaves.items()]
        # A Python number has no dtype of its own, so it may take the one that the first step gives.
        self._numbers = {i: x for i, x in enumerate(leaves.values()) if type(x) in _NUMBERS}
        self.is_at_start = True  # Whether the state that `call` is given is still the first.
        self._adopted: dict[int, str] = {}

    def call(self, function: Callable[[Any], Any], state: list[Tensor]) -> Any:
        """Call the user's `function` on the structure that holds `state`."""
        if backend.control.promotes_dtypes or not (self.is_at_start and self._numbers):
            return function(self.layout.pack(state))
        # Here the int32 that stands for a Python 0 cannot be added to a float, but the 0 itself
        # can. The first try holds its effects back, so that they do not happen twice.
        try:
            with recording.RecordingScope(region := Region(may_not_run=False), holds_writes=True):
                result = function(self.layout.pack(state))
        except Exception:
            plain = {i: x for i, x in self._numbers.items() if type(x) is not bool}
            with contextlib.suppress(Exception):
                return function(self.layout.pack([plain.get(i, x) for i, x in enumerate(state)]))
            raise
        recording.apply(Outcome([], region.held))
        return result

    def matched(self, value: Any, adapt: bool = False) -> list[Tensor]:
        """Give the flat tensors of `value`, or raise. With `adapt`, numbers take its dtypes."""
        leaves = by_path(value)
        if list(leaves) != self.layout.paths and set(leaves) != set(self.layout.paths):
            before, after = (
                keras.tree.map_structure(summarize, x)
                for x in (self.layout.pack(self.tensors), value)
            )
            odd = min(set(leaves) ^ set(self.layout.paths), key=repr)
            raise ValueError(
                f"The structure of `{self._name}` changes at `{self._name}{path_text(odd)}`: it "
                f"was {before}, and is now {after}. {self._rule}"
            )
        return [self._leaf(i, leaves[path], adapt) for i, path in enumerate(self.layout.paths)]

    def _leaf(self, position: int, leaf: Any, adapt: bool) -> Tensor:
        first = self.tensors[position]
        if (
            type(leaf) is type(first)
            and leaf.dtype == first.dtype
            and may_be_equal(first.shape, leaf.shape)
        ):
            return leaf
        name, dtype = self._name + path_text(self.layout.paths[position]), dtype_of(first)
        if type(leaf) in _NUMBERS and kind_of(type(leaf).__name__) <= kind_of(dtype):
            leaf = backend.runtime.to_tensor(leaf, dtype)
        x = read_tensor(leaf, name)
        if (
            adapt
            and position in self._numbers
            and dtype != dtype_of(x)
            and kind_of(dtype) <= kind_of(dtype_of(x))
        ):
            self._adopted[position] = dtype = dtype_of(x)
        if dtype != dtype_of(x) or not may_be_equal(first.shape, x.shape):
            raise ValueError(f"`{name}` changes from {_form(first)} to {_form(x)}. {self._rule}")
        return x

    def adopt_dtypes(self) -> bool:
        """Cast the numbers that `matched` let change their dtype, and say if there were any."""
        adopted, self._adopted = self._adopted, {}
        for position, dtype in adopted.items():
            self.tensors[position] = ops.cast(self.tensors[position], dtype)
            del self._numbers[position]
        return bool(adopted)


def kind_of(dtype: str) -> int:
    return next((i for i, kind in enumerate(_KINDS) if kind in dtype), len(_KINDS))


def may_be_equal(a: Any, b: Any) -> bool:
    if getattr(b, "rank", 0) is None:  # TensorFlow has lost the rank.
        return True
    return len(a) == len(b) and all(
        x is None or y is None or x == y for x, y in zip(a, b, strict=True)
    )


def _form(x: Tensor) -> str:
    return f"{dtype_of(x)} of shape {tuple(x.shape)}"
