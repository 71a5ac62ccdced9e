"""What `inspect_run` needs from a framework: real values, and a look at their gradients."""

import contextlib
from collections.abc import Callable

import keras
import numpy as np

from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor


class Inspection:
    def stepwise(self, layer: keras.Layer) -> contextlib.AbstractContextManager:
        """Make a context in which the framework's own loops in `layer` run on real values."""
        return contextlib.nullcontext()

    def python_methods(self, layer: keras.Layer) -> dict[str, Callable]:
        """Give the plain Python of each method of `layer` that a decorator has compiled."""
        return {}

    def stored_values(self, x: Tensor) -> np.ndarray | None:
        """Give the values that `x` stores, even if it is sparse, or None if it is being traced."""
        return owner_of(x).to_numpy(x)

    def version(self, x: Tensor) -> object:
        """Give something that is unequal to what it was, once `x` has been changed in place."""
        return None

    def gradients(
        self, loss: Callable[[list[Tensor]], Tensor], weights: list[keras.Variable], inputs: list
    ) -> list[Tensor | None]:
        """Differentiate `loss(inputs)` by each weight, then by each input. None stands for zero."""
        raise NotImplementedError(f"The {keras.backend.backend()} backend has no gradients.")

    def tapped(self, x: Tensor, note: Callable[[Tensor], None], is_output: bool) -> Tensor:
        """Give a tensor equal to the dense float `x`, whose gradient will be passed to `note`."""
        return x

    def own_state_restored(self, model: keras.Layer) -> contextlib.AbstractContextManager:
        """Make a context that puts back the state which the framework keeps outside of Keras."""
        return contextlib.nullcontext()
