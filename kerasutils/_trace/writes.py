"""Writes to variables, and the random draws that are writes to a seed generator's state."""

from typing import Any

import keras
from keras import ops

from kerasutils._compat.keras_internals import (
    current_scope,
    is_seed_state,
    no_autocast,
    no_scope,
    stored_value,
)
from kerasutils._trace.effect import Effect, Region
from kerasutils.backends import backend
from kerasutils.backends.types import Outcome, Tensor


class NestedScope(keras.StatelessScope):
    """A `StatelessScope` whose reads fall back on the enclosing one, which Keras's would hide."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.outer = current_scope()

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        value = super().get_current_value(variable)
        if value is None and self.outer is not None:
            return self.outer.get_current_value(variable)
        return value


class Write(Effect):
    """The new value of a variable."""

    def __str__(self) -> str:
        return f"writes to the variable `{self.subject.path}`"

    def neutral(self, outcome: Outcome, other: Outcome) -> Tensor:
        return exact_value(self.subject)

    def resume(self, value: Tensor, region: Region, inputs: list[Tensor]) -> None:
        region.values[id(self.subject)] = value

    def apply(self, value: Tensor, outputs: list[Tensor]) -> None:
        if current_scope() is None:  # Inside a scope, the write is only recorded once more.
            old = exact_value(self.subject)
            value = backend.control.agree_across_replicas(self.subject, old, value)
        with no_autocast():
            self.subject.assign(value)


class Draw(Write):
    """The state of a seed generator, after its draws."""

    is_allowed_in_route = True


def write_to(variable: keras.Variable) -> Write:
    return Draw(variable) if is_seed_state(variable) else Write(variable)


def exact_value(variable: keras.Variable) -> Tensor:
    """Read `variable` in the current scope, without the rounding of mixed precision."""
    scope = current_scope()
    value = None if scope is None else scope.get_current_value(variable)
    if value is None:
        value = stored_value(variable)
        if value is not None and (read := backend.control.read_before_trace(variable)) is not None:
            return read
    return ops.convert_to_tensor(variable if value is None else value)


def initialize_deferred_variables() -> None:
    """Give values to the weights of the layers that were built inside a scope."""
    # Keras does so when its outermost scope ends, and has no public call for it.
    with no_scope(), backend.runtime.outside_trace(), keras.StatelessScope():
        pass
