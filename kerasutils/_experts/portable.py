"""What a grouped product needs from a framework."""

from typing import TYPE_CHECKING

from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, Step
from kerasutils.backends.types import Tensor

if TYPE_CHECKING:
    from kerasutils._experts.tiling import Groups, TileOp


class Grouped:
    def is_on_cpu(self, x: Tensor) -> bool:
        """Whether a CPU computes with `x`. Any other device must not be made to wait for it."""
        return True

    def run(self, op: "TileOp", groups: "Groups", inputs: Flat) -> Flat | None:
        """Give what `op` writes, with gradients, or None where only plain ops can be used."""
        return None

    def vjp(self, function: Step, inputs: Flat, upstream: Flat) -> tuple[Flat, Flat]:
        """Give the outputs of `function`, and from their gradients those of `inputs`."""
        return backend.loops.vjp(function, inputs, upstream)

    def product(self, a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False) -> Tensor:
        """Multiply matrices or stacks of them, of which the flipped ones are transposed first."""
        a, b = (ops.swapaxes(x, -1, -2) if flip else x for x, flip in ((a, flip_a), (b, flip_b)))
        return a @ b

    def add_at(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        """Give `total` with `values` added at one position of axis 0, or at a vector of them."""
        raise NotImplementedError

    def add_in_place(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        """Like `add_at`, where sizes follow data, so that no compiler spares the copy."""
        return self.add_at(total, positions, values)


def total_along(x: Tensor, axis: int) -> Tensor:
    """Sum over one axis, and keep the dtype, which Keras's op would narrow or widen."""
    return backend.ops.reduce(x, (axis,), "sum")
