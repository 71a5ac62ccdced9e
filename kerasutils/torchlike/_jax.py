"""What only `kerasutils.torchlike` needs from JAX."""

import functools

import jax

from kerasutils.backends import backend
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor
from kerasutils.torchlike import portable


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _locate_extreme(x: Tensor, axis: int, keepdims: bool, largest: bool) -> tuple[Tensor, Tensor]:
    positions = (jax.numpy.argmax if largest else jax.numpy.argmin)(x, axis, keepdims=True)
    found = jax.numpy.take_along_axis(x, positions, axis), positions
    return found if keepdims else (found[0].squeeze(axis), found[1].squeeze(axis))


class Torchlike(portable.Torchlike):
    def locate_extreme(
        self, x: Tensor, axis: int, keepdims: bool, largest: bool
    ) -> tuple[Tensor, Tensor]:
        locate = super().locate_extreme if current_target().is_export else _locate_extreme
        return locate(x, axis, keepdims, largest)

    def freezes_state(self) -> bool:
        return backend.loops.is_tracing()
