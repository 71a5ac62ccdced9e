"""The nested state of a loop, and the effects that travel with it from step to step."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._core.arguments import as_tensor, dtype_of, path_text, summarize
from kerasutils._core.structures import Layout, by_path
from kerasutils._trace import recording
from kerasutils._trace.effect import (
    Effect,
    Mask,
    Region,
    Write,
    abstract_evaluation,
    masks_of,
    masks_restored,
)
from kerasutils.backends import backend, owner_of
from kerasutils.backends.portable.loops import Flat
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


class StateSpec:
    """A nested structure of tensors, which all later values must match."""

    def __init__(self, first: Any, name: str, rule: str) -> None:
        self.layout, self._name, self._rule = Layout(first), name, rule
        leaves = by_path(first)
        self.tensors = [read_tensor(x, f"{name}{path_text(p)}") for p, x in leaves.items()]
        # A Python number has no dtype of its own, so it may take the one that the first step gives.
        self._numbers = {i: x for i, x in enumerate(leaves.values()) if type(x) in _NUMBERS}
        self._is_at_start = True  # Whether the state that `call` is given is still the first.
        self._adopted: dict[int, str] = {}

    def call(self, function: Callable[[Any], Any], state: list[Tensor]) -> Any:
        """Call the user's `function` on the structure that holds `state`."""
        if backend.control.promotes_dtypes or not (self._is_at_start and self._numbers):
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
            and (leaf.shape == first.shape or may_be_equal(first.shape, leaf.shape))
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

    def settle(self) -> None:
        """Note that a step has run, so that the state is no longer the first."""
        self._is_at_start = False
        self.adopt_dtypes()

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


class PureStep:
    """Turns a body with effects into a pure step over flat tensors: the state, then the effects."""

    def __init__(
        self, spec: StateSpec, state: Flat, body: Callable[[Flat, Flat], Flat], user: Any
    ) -> None:
        """`body(state, slices)` gives the next state, and then any further outputs."""
        self._spec, self._state, self._body, self._user = spec, state, body, user
        self.outputs: list[Any] = []  # The description of each further output, once planned.
        self._first: dict[Effect, Tensor] = masks_of(state)

    def plan(self, slices: Flat) -> Flat:
        """Find the effects to carry, and give the first carry."""
        while True:
            found = self._abstract_eval(slices)
            recording.initialize_variables()
            if self._spec.adopt_dtypes():
                self._state = self._spec.tensors
                continue
            new = [effect for effect in found.effects if effect not in self._first]
            start = Outcome(self._state, self._first)
            self._first |= dict(zip(new, start.carried(new, found), strict=True))
            # A mask that is new in the state may change what the body does.
            if not any(isinstance(effect, Mask) for effect in new):
                self._spec.settle()
                return [*self._state, *self._first.values()]

    def _abstract_eval(self, slices: Flat) -> Outcome:
        found = []

        def look(values: Flat) -> None:
            (state, carried), outputs, _ = self._run(values)
            for write in carried:
                if isinstance(write, Write) and backend.control.misses_writes_to(write.subject):
                    raise ValueError(
                        f"The body of a loop {write}, and calls a `tf.function` that uses it too, "
                        "where the write would be missed. Pass its value as an argument."
                    )
            self.outputs = [owner_of(y).describe(y) for y in outputs]
            # Only the shapes are kept: a traced value must not outlive its trace.
            shapes = [SimpleNamespace(shape=x.shape) for x in state]
            found.append(
                Outcome(shapes, {e: SimpleNamespace(shape=x.shape) for e, x in carried.items()})
            )

        with abstract_evaluation():
            backend.loops.abstract_eval(look, [*self._state, *self._first.values(), *slices])
        return found[0]

    def _run(self, values: Flat) -> tuple[Outcome, Flat, dict[Effect, Tensor]]:
        count, end = len(self._state), len(self._state) + len(self._first)
        state, before = values[:count], dict(zip(self._first, values[count:end], strict=True))
        with masks_restored(self._user):
            outcome = recording.record(lambda: self._body(state, values[end:]), before, state)
        carried = {
            effect: value
            for effect, value in outcome.effects.items()
            if not isinstance(effect, Mask) or effect.subject < count
        }
        return Outcome(outcome.result[:count], carried), outcome.result[count:], before

    def step(self, values: Flat) -> Flat:
        outcome, outputs, before = self._run(values)
        if late := [effect for effect in outcome.effects if effect not in before]:
            raise ValueError(
                f"The body of a loop did something new when it was traced again: it {late[0]}. Its "
                "Python runs only a few times, so it must do the same each time."
            )
        carried = [effect.after_step(outcome, Outcome(values, before)) for effect in before]
        return [*outcome.result, *carried, *outputs]

    def endings(self, carry: Flat) -> Flat:
        """Give a bool for each carried effect that may end the loop."""
        pairs = zip(self._first, carry[len(self._state) :], strict=True)
        return [x for effect, value in pairs if (x := effect.ends_loop(value)) is not None]

    def finish(self, results: Flat) -> Flat:
        """Apply the effects in the last carry. Give its state, then any stacks that follow it."""
        count, end = len(self._state), len(self._state) + len(self._first)
        values = dict(zip(self._first, results[count:end], strict=True))
        return recording.apply(Outcome(results[:count] + results[end:], values))
