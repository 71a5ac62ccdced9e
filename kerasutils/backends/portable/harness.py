"""What the layer checker needs from a framework: compilers, gradients and its random state."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import keras

from kerasutils.backends.types import ExportInput, Tensor

FlatFunction = Callable[[list[Tensor]], list[Tensor]]


class Compiled(NamedTuple):
    run: FlatFunction  # Updates the variables, as the eager function does.
    # Whether what has run so far draws other random numbers than it would eagerly.
    draws_differently: Callable[[], bool] = lambda: False


class Compiler(NamedTuple):
    name: str
    is_jit: bool  # What `jit_compile=True` turns on.
    compile: Callable[[FlatFunction, list[keras.Variable]], Compiled]


class Harness:
    has_gradients = False
    # What `fit` and `predict` use unless told not to, and what they use only when told to.
    compilers: tuple[Compiler, ...] = ()
    optional_compilers: tuple[Compiler, ...] = ()

    def uncompiled(self, function: FlatFunction) -> FlatFunction:
        """Run `function` with the framework's control flow as plain Python."""
        return function

    def with_open_sizes(self, function: FlatFunction, inputs: list[ExportInput]) -> FlatFunction:
        """Run `function` as `fit` does when it has seen several sizes on each dynamic axis."""
        return function

    def gradients(
        self, loss: Callable[[list[Tensor]], Tensor], weights: list[keras.Variable], inputs: list
    ) -> list[Tensor | None]:
        """Differentiate `loss(inputs)` by each weight, then by each input. None stands for zero."""
        raise NotImplementedError(f"The {keras.backend.backend()} backend has no gradients.")

    def seeded(self, seed: int) -> contextlib.AbstractContextManager:
        """Make a context that seeds the framework's own generator and turns its gradients on."""
        return contextlib.nullcontext()

    def checking(self) -> contextlib.AbstractContextManager:
        """Make a context that suits the framework to the checks, which compile again and again."""
        return contextlib.nullcontext()
