"""Moving rows on JAX."""

import jax
import jax.numpy as jnp

from kerasutils.backends.portable import routing
from kerasutils.backends.target import current_target
from kerasutils.backends.types import Tensor


class Routing(routing.Routing):
    def sorting(self, index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
        if not current_target().is_onnx:
            return super().sorting(index, bound)
        # jax2onnx sorts only a fixed length, so count the rows that come before each one.
        places, start = 0 * index, 0
        for number in range(bound + 1):
            is_own = (index == number).astype("int32")
            places += is_own * (start + jax.lax.cumsum(is_own) - 1)
            start += is_own.sum()
        return (0 * index).at[places].add(jax.lax.iota("int32", index.shape[0])), places

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return jnp.take(x, positions, axis=0, mode="clip")  # The default checks every element.
