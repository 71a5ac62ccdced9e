"""Seeing the gradient of each tensor that enters or leaves a call."""

import dataclasses
import math
from collections.abc import Iterable

import keras
import numpy as np

from kerasutils._compat.keras_internals import flatten_layers, keep_logits, own_weights
from kerasutils._core.masks import keep_mask
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.inspection._records import Call
from kerasutils.inspection._summaries import as_real_numbers, is_finite
from kerasutils.inspection.portable import Inspection


@dataclasses.dataclass(eq=False)
class Crossing:
    """A point where tensors pass into some code, whose backward pass makes their gradients."""

    call: Call | None  # Whose code that is. None stands for the loss.
    is_output: bool = False  # Whether the tensors come from a call that has ended.
    weights: list[keras.Variable] = dataclasses.field(default_factory=list)  # First used there.
    is_finite: bool = True

    def tapped(self, x: Tensor) -> Tensor:
        y = backend.part(Inspection).tapped(x, self._note, self.is_output)
        return x if y is x else keep_logits(keep_mask(y, x), x)

    def _note(self, gradient: Tensor) -> None:
        self.is_finite = self.is_finite and is_finite(gradient)


class Gradients:
    """The norm of each weight's gradient."""

    def __init__(self, weights: list[keras.Variable], gradients: Iterable[Tensor | None]) -> None:
        self._weights = weights
        self._norms = dict(zip(map(id, weights), map(_norm, gradients), strict=True))

    def are_finite(self) -> bool:
        return all(map(math.isfinite, self._norms.values()))

    def missing(self) -> list[str]:
        """Give the paths of the weights with no gradient. JAX cannot tell none from all zeros."""
        return [weight.path for weight in self._weights if self._norms[id(weight)] == 0]

    def norm_of(self, layer: keras.Layer) -> float | None:
        own = {id(weight) for inner in flatten_layers(layer) for weight in own_weights(inner)}
        norms = [self._norms[key] for key in own if key in self._norms]
        return math.hypot(*norms) if norms else None

    def first_fault(self, crossings: list[Crossing]) -> Crossing | None:
        """Go back from the loss. Past finite gradients only, the first bad one was made there."""
        for crossing in reversed(crossings):
            norms = (self._norms.get(id(weight), 0) for weight in crossing.weights)
            if not (crossing.is_finite and all(map(math.isfinite, norms))):
                return crossing
        return None


def _norm(gradient: Tensor | None) -> float:
    values = None if gradient is None else backend.part(Inspection).stored_values(gradient)
    if values is None or not values.size:
        return 0.0
    values = as_real_numbers(values).ravel()
    largest = float(np.abs(values).max())
    if not 0 < largest < math.inf:
        return largest
    return math.sqrt(np.square(values / largest).sum()) * largest  # The squares could overflow.
