"""The one way in which writes, masks and losses cross the framework's control flow.

Traced code may not touch anything outside it, or the change would happen whether or not the code
runs. `record` therefore runs it with its effects held back, as one tensor each. A conditional, a
loop or a router passes those tensors through its own op, and `apply` then makes them happen.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kerasutils._control.closures import masks_restored
from kerasutils._control.losses import report_loss, total_loss
from kerasutils._control.scope import RecordingScope, exact_value, initialize_deferred_variables
from kerasutils.backends import backend
from kerasutils.backends.keras_internals import (
    call_context_restored,
    current_scope,
    get_mask,
    in_shape_inference,
    no_autocast,
    set_mask,
)
from kerasutils.backends.types import Effect, Outcome, Tensor


class Write:
    """The new value of a variable."""

    def __init__(self, variable: keras.Variable) -> None:
        self.variable = variable

    # By identity, since `==` on two variables compares their elements.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Write) and other.variable is self.variable

    def __hash__(self) -> int:
        return id(self.variable)

    def __repr__(self) -> str:
        return f"a write to `{self.variable.path}`"

    def neutral(self, outcome: Outcome, other: Outcome) -> Tensor:
        return exact_value(self.variable)

    def after_step(self, outcome: Outcome, before: Outcome) -> Tensor:
        return outcome.effects.get(self, before.effects[self])

    def apply(self, value: Tensor, outputs: list[Tensor]) -> None:
        if current_scope() is None:  # Inside a scope, the write is only recorded once more.
            old = exact_value(self.variable)
            value = backend.control.agree_across_replicas(self.variable, old, value)
        with no_autocast():
            self.variable.assign(value)


@dataclasses.dataclass(frozen=True)
class Mask:
    """The Keras mask of one of the flat outputs."""

    position: int

    def neutral(self, outcome: Outcome, other: Outcome) -> Tensor:
        """Make an all-true mask that covers the same axes of this output as the other's does."""
        output, other_output = (
            keras.tree.flatten(o.result)[self.position] for o in (outcome, other)
        )
        own_sizes = ops.shape(ops.convert_to_tensor(output))
        sizes = list(other.effects[self].shape)
        for axis, (own, theirs) in enumerate(zip(own_sizes, other_output.shape, strict=False)):
            if axis < len(sizes) and (
                sizes[axis] is None or theirs is None or sizes[axis] == theirs
            ):
                sizes[axis] = own
        return ops.ones(sizes, "bool")

    def after_step(self, outcome: Outcome, before: Outcome) -> Tensor:
        return outcome.carried([self], before)[0]

    def apply(self, value: Tensor, outputs: list[Tensor]) -> None:
        set_mask(outputs[self.position], value)


@dataclasses.dataclass(frozen=True)
class Loss:
    """The sum of all that was passed to `add_loss`."""

    def neutral(self, outcome: Outcome, other: Outcome) -> Tensor:
        return ops.zeros((), keras.config.floatx())

    def after_step(self, outcome: Outcome, before: Outcome) -> Tensor:
        return before.effects[self] + outcome.carried([self], before)[0]

    def apply(self, value: Tensor, outputs: list[Tensor]) -> None:
        report_loss(value)


def record(
    function: Callable[[], Any],
    carried: Mapping[Effect, Tensor] | None = None,
    inputs: Sequence[Tensor] = (),
    scope: RecordingScope | None = None,
) -> Outcome:
    """Run `function`, which is being traced, and hold back its effects.

    A loop passes what earlier steps have `carried` here: the variables' values, and the masks of
    the flat `inputs`. With that given, no write is made in place.
    """
    scope = scope or RecordingScope(holds_writes=carried is not None)
    for effect, value in (carried or {}).items():
        if isinstance(effect, Write):
            scope.state_mapping[id(effect.variable)] = value
        elif isinstance(effect, Mask):
            effect.apply(value, list(inputs))
    with scope, masks_restored(function), call_context_restored():
        result = function()
        leaves = keras.tree.flatten(result)
        masks = list(map(get_mask, leaves))
        outputs = [None if x is None else backend.control.branch_output(x) for x in leaves]
    effects: dict[Effect, Tensor] = {
        Mask(position): ops.cast(mask, "bool")
        for position, mask in enumerate(masks)
        if mask is not None
    }
    if not in_shape_inference():  # Keras throws away the writes made while it infers shapes.
        effects |= {Write(v): scope.state_mapping[key] for key, v in scope.written.items()}
    if scope.losses:
        effects[Loss()] = total_loss(scope)
    return Outcome(keras.tree.pack_sequence_as(result, outputs), effects)


def apply(outcome: Outcome) -> Any:
    """Make the effects of `outcome` happen, and give its result."""
    initialize_variables()
    outputs = keras.tree.flatten(outcome.result)
    for effect, value in outcome.effects.items():
        effect.apply(value, outputs)
    return outcome.result


def initialize_variables() -> None:
    """Give values to the weights of the layers that recorded code has built."""
    if current_scope() is None or not in_shape_inference():
        initialize_deferred_variables()
