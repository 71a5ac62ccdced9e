"""Recording what traced code does to Keras's state."""

from typing import Any

import keras

from kerasutils.backends import backend
from kerasutils.backends.keras_internals import current_scope, no_autocast, no_scope, stored_value
from kerasutils.backends.types import Tensor

_CREATED_IN_SCOPE = "create a variable while in a stateless scope"  # From Keras's error.


class RecordingScope(keras.StatelessScope):
    """Holds back traced code's writes and losses, while reads see the enclosing scope's values."""

    may_not_run = True  # Whether the code in it is only being traced or looked at.

    def __init__(self, holds_writes: bool = False) -> None:
        outer = current_scope()
        collect_losses = outer is None or outer.collect_losses
        super().__init__(collect_losses=collect_losses, initialize_variables=False)
        self._outer = outer
        # The scope of Keras's or the user's own that all the enclosing branches lie in, if any.
        self.root: Any = outer.root if isinstance(outer, RecordingScope) else outer
        # Whether even a write that the framework could make conditional by itself is held back.
        self.holds_writes: bool = holds_writes or getattr(outer, "holds_writes", outer is not None)
        self.written: dict[int, keras.Variable] = {}

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable, value = update
        if not self.holds_writes and backend.control.writes_inside_branch(variable):
            self._initialize(variable)
            with no_scope():
                variable.assign(value)
        else:
            self.written[id(variable)] = variable
            if keras.backend.is_float_dtype(variable.dtype):
                with no_autocast():
                    value = keras.ops.cast(value, variable.dtype)
            super().add_update((variable, value))

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if isinstance(error, ValueError) and _CREATED_IN_SCOPE in str(error):
            raise ValueError(
                "A variable was made from a value in a branch that is chosen at run time. Build "
                "the layer or the optimizer before the conditional, or give `add_weight` an "
                "initializer."
            ) from error

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        value = super().get_current_value(variable)
        if value is None and self._outer is not None:
            value = self._outer.get_current_value(variable)
        if value is None and self.root is None:
            self._initialize(variable)
        if value is None and stored_value(variable) is not None:
            value = backend.control.read_before_trace(variable)
        return value

    def _initialize(self, variable: keras.Variable) -> None:
        # Keras defers the weights of a layer that is built inside a scope. Until they exist, each
        # read gives a fresh initial value, which the trace would keep in place of the weight.
        if stored_value(variable) is None:
            initialize_deferred_variables()


def initialize_deferred_variables() -> None:
    # Keras initializes them when its outermost scope ends, and has no public call for it.
    with no_scope(), backend.runtime.outside_trace(), keras.StatelessScope():
        pass


def exact_value(variable: keras.Variable) -> Tensor:
    """Read `variable` in the current scope, without the rounding of mixed precision."""
    scope = current_scope()
    value = None if scope is None else scope.get_current_value(variable)
    if value is None:
        value = stored_value(variable)
        if value is not None and (read := backend.control.read_before_trace(variable)) is not None:
            return read
    return keras.ops.convert_to_tensor(variable if value is None else value)
