"""What is passed to `add_loss`, by a layer's own code or by its activity regularizer."""

import keras
from keras import ops

from kerasutils._compat.frames import layer_methods
from kerasutils._trace.effect import Effect, Region
from kerasutils.backends.trace import current_trace
from kerasutils.backends.types import Outcome, Tensor


class Loss(Effect):
    """The sum of the losses of one layer."""

    def __str__(self) -> str:
        return f"adds a loss, with `add_loss` of the layer `{self.subject.name}`"

    def neutral(self, outcome: Outcome, other: Outcome) -> Tensor:
        return ops.zeros((), keras.config.floatx())

    def combine(self, earlier: Tensor, later: Tensor) -> Tensor:
        return earlier + later

    def apply(self, value: Tensor, outputs: list[Tensor]) -> None:
        self.subject.add_loss(value)


def hold_loss(region: Region, loss: Tensor) -> keras.Layer:
    """Hold back a loss, from inside `Layer.add_loss`, and give the layer that is adding it."""
    layer, _ = next(layer_methods())
    region.hold(Loss(layer), ops.sum(ops.cast(loss, keras.config.floatx())))
    return layer


def can_count_a_loss() -> bool:
    """Whether `add_loss` would work here, which is anywhere but in a routed branch."""
    region = current_trace().region
    return region is None or not region.routed_as
