"""Moving rows on JAX."""

import jax
import jax.numpy as jnp

from kerasutils.backends.portable import routing
from kerasutils.backends.types import Size, Tensor


class Routing(routing.Routing):
    def range(self, size: Size) -> Tensor:
        return jax.lax.iota("int32", size)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return jnp.take(x, positions, axis=0, mode="clip")  # The default checks every element.
