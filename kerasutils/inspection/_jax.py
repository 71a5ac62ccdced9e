"""Real values and their gradients, on JAX."""

import contextlib
import functools
from collections.abc import Callable

import jax
import keras
import numpy as np
from jax.core import Tracer

from kerasutils._compat.keras_internals import sublayers
from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor
from kerasutils.inspection import portable


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(note: Callable[[Tensor], None], x: Tensor) -> Tensor:
    return x


def _tap_backward(note: Callable[[Tensor], None], _: None, gradient: Tensor) -> tuple[Tensor]:
    note(gradient)
    return (gradient,)


_tap.defvjp(lambda note, x: (x, None), _tap_backward)


class Inspection(portable.Inspection):
    def stepwise(self, layer: keras.Layer) -> contextlib.AbstractContextManager:
        # Without `jit`, each `jnp` function is several times slower. So it stays on in those of
        # Keras's own layers that call no other layer and none of the user's functions.
        is_stock = type(layer).__module__.startswith("keras.src.layers.")
        is_closed = is_stock and not (sublayers(layer) or type(layer) is keras.layers.Lambda)
        return jax.disable_jit(not is_closed)

    def stored_values(self, x: Tensor) -> np.ndarray | None:
        if not isinstance(x, jax.Array | np.ndarray | np.generic):
            form = owner_of(x).describe(x)
            x = x.data if form and form.sparse else owner_of(x).to_numpy(x)
        # While it is differentiated, a tracer carries its value along.
        value = x.to_concrete_value() if isinstance(x, Tracer) else x
        return None if value is None else np.asarray(value)

    def gradients(
        self, loss: Callable[[list[Tensor]], Tensor], weights: list[keras.Variable], inputs: list
    ) -> list[Tensor | None]:
        def stateless_loss(values: list[Tensor], inputs: list[Tensor]) -> Tensor:
            with keras.StatelessScope(list(zip(weights, values, strict=True)), collect_losses=True):
                return loss(inputs)

        values = [weight.value for weight in weights]
        by_weight, by_input = jax.grad(stateless_loss, (0, 1))(values, inputs)
        return by_weight + by_input

    def tapped(self, x: Tensor, note: Callable[[Tensor], None], is_output: bool) -> Tensor:
        return _tap(note, x) if isinstance(x, Tracer) else x
