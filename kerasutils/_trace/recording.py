"""Running code with its effects held back, and making them happen afterwards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kerasutils._compat.keras_internals import (
    call_context_restored,
    current_scope,
    forget_loss,
    in_shape_inference,
    knows_loss,
    no_autocast,
    no_scope,
    stored_value,
)
from kerasutils._trace.effect import (
    Effect,
    NestedScope,
    Region,
    exact_value,
    hold_loss,
    initialize_deferred_variables,
    masks_of,
    masks_restored,
    write_to,
)
from kerasutils.backends import backend
from kerasutils.backends.trace import Slot, current_target, tracing
from kerasutils.backends.types import Outcome, Tensor

# Whether an enclosing call already sees to the effects of a second run.
is_repeatable = Slot(False)


class RecordingScope(NestedScope):
    """Hands Keras's writes and losses to a region.

    Args:
        region: Where the effects go. By default a new one, of code that may not run.
        holds_writes: Whether to hold back even a write that the framework could make conditional.
    """

    def __init__(self, region: Region | None = None, holds_writes: bool = False) -> None:
        outer = current_scope()
        self.region = region or Region()
        is_counted = outer is None or outer.collect_losses or bool(self.region.routed_as)
        super().__init__(collect_losses=is_counted, initialize_variables=False)
        self.state_mapping = self.region.values
        is_nested = isinstance(outer, RecordingScope)
        # Whether a scope of Keras's or the user's own lies around all the enclosing regions.
        self._is_stateless: bool = outer._is_stateless if is_nested else outer is not None
        self._holds_writes: bool = holds_writes or (
            outer._holds_writes if is_nested else outer is not None
        )
        self._new_losses: list[tuple[keras.Layer, Tensor]] = []
        self._tracing = tracing(region=self.region)

    def __enter__(self) -> "RecordingScope":
        self._tracing.__enter__()
        return super().__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        self._tracing.__exit__(None, None, None)
        # A layer knows its losses by `id`, which a later tensor may take once these are freed.
        for layer, loss in self._new_losses:
            forget_loss(layer, loss)
        if isinstance(error, ValueError) and "while in a stateless scope" in str(error):
            error.add_note(
                "A variable was made from a value in a branch that is chosen at run time. Build "
                "the layer or the optimizer before the conditional, or give `add_weight` an "
                "initializer."
            )

    def add_loss(self, loss: Tensor) -> None:
        if not knows_loss(layer := hold_loss(self.region, loss), loss):
            self._new_losses.append((layer, loss))

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable, value = update
        self.region.admit(write := write_to(variable))
        if not self._holds_writes and backend.control.writes_inside_branch(variable):
            self._initialize(variable)
            with no_scope():
                variable.assign(value)
            return
        if keras.backend.is_float_dtype(variable.dtype):
            with no_autocast():
                value = ops.cast(value, variable.dtype)
            if self._is_like_a_variable() and not current_target().is_export:
                value = ops.stop_gradient(value)
                if variable.trainable:  # Each later read adds to the variable's own gradient.
                    zero = (old := exact_value(variable)) - ops.stop_gradient(old)
                    value = value + backend.ops.where(zero == 0, zero, 0)  # It is NaN at infinity.
        self.state_mapping[id(variable)] = value
        if not in_shape_inference():  # Keras throws away the writes made while it infers shapes.
            self.region.hold(write, value)

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        if variable.overwrite_with_gradient:
            action = f"uses `{variable.path}`, a float8 scale that training overwrites"
            self.region.refuse_if_routed(action)
        self.region.read[id(variable)] = variable
        value = super().get_current_value(variable)
        if value is None and not self._is_stateless:
            self._initialize(variable)
        if value is None and stored_value(variable) is not None:
            value = backend.control.read_before_trace(variable)
        is_trained = value is not None and variable.trainable and "float" in variable.dtype
        is_traced = self.region.may_not_run and not is_repeatable.get()  # Remat passes its weights.
        if is_trained and is_traced and self._is_like_a_variable():
            return backend.control.as_read(variable, value)
        return value

    def _is_like_a_variable(self) -> bool:
        """Whether, but for this scope, the code would use the framework's own variables."""
        is_real = not (self._is_stateless or in_shape_inference())
        return is_real and backend.control.has_mutable_variables

    def _initialize(self, variable: keras.Variable) -> None:
        # Keras defers the weights of a layer that is built inside a scope. Until they exist, each
        # read gives a fresh initial value, which the trace would keep in place of the weight.
        if stored_value(variable) is None:
            initialize_deferred_variables()


def record(
    function: Callable[[], Any],
    carried: Mapping[Effect, Tensor] | None = None,
    inputs: Sequence[Tensor] = (),
    region: Region | None = None,
) -> Outcome:
    """Run `function`, which is being traced, and hold back its effects.

    A loop passes what earlier steps have `carried` here, with the step's flat `inputs`. With that
    given, no write is made in place.
    """
    scope = RecordingScope(region, holds_writes=carried is not None)
    for effect, value in (carried or {}).items():
        effect.resume(value, scope.region, list(inputs))
    with scope, masks_restored(function), call_context_restored():
        result = function()
        leaves = keras.tree.flatten(result)
        masks = masks_of(leaves)
        outputs = [None if x is None else backend.control.branch_output(x) for x in leaves]
    return Outcome(keras.tree.pack_sequence_as(result, outputs), masks | scope.region.held)


def apply(outcome: Outcome) -> Any:
    """Make the effects of `outcome` happen, and give its result."""
    initialize_variables()
    if not outcome.effects:
        return outcome.result
    outputs = keras.tree.flatten(outcome.result)
    for effect, value in outcome.effects.items():
        effect.apply(value, outputs)
    return keras.tree.pack_sequence_as(outcome.result, outputs)


def initialize_variables() -> None:
    """Give values to the weights of the layers that recorded code has built."""
    if current_scope() is None or not in_shape_inference():
        initialize_deferred_variables()
