"""Compiling and differentiating a layer under test, on JAX."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

from kerasutils.backends.portable import harness
from kerasutils.backends.portable.harness import Compiled, Compiler, FlatFunction
from kerasutils.backends.types import Tensor


def _scope(variables: list[keras.Variable], values: list[Tensor]) -> keras.StatelessScope:
    return keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True)


def _compile(function: FlatFunction, variables: list[keras.Variable]) -> Compiled:
    @jax.jit
    def step(values: list[Tensor], inputs: list[Tensor]) -> Any:
        with _scope(variables, values) as scope:
            outputs = function(inputs)
        return outputs, [scope.get_current_value(variable) for variable in variables]

    def run(inputs: list[Tensor]) -> list[Tensor]:
        outputs, values = step([variable.value for variable in variables], inputs)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        return outputs

    return Compiled(run)


class Harness(harness.Harness):
    has_gradients = True
    compilers = (Compiler("`jax.jit`", True, _compile),)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        # The checks compile hundreds of tiny programs that run once or twice, so tuning their
        # machine code is wasted. The level keeps those programs apart from the caller's own.
        settings = {"jax_disable_most_optimizations": True, "jax_optimization_level": "O0"}
        before = {name: jax.config.values[name] for name in settings}
        try:
            for name, value in settings.items():
                jax.config.update(name, value)
            yield
        finally:
            for name, value in before.items():
                jax.config.update(name, value)

    def uncompiled(self, function: FlatFunction) -> FlatFunction:
        return jax.disable_jit()(function)  # Otherwise `lax.cond` traces both branches.

    def gradients(
        self, loss: Callable[[list[Tensor]], Tensor], weights: list[keras.Variable], inputs: list
    ) -> list[Tensor | None]:
        def stateless_loss(values: list[Tensor], inputs: list[Tensor]) -> Tensor:
            with _scope(weights, values):
                return loss(inputs)

        values = [weight.value for weight in weights]
        by_weight, by_input = jax.grad(stateless_loss, (0, 1))(values, inputs)
        return by_weight + by_input
