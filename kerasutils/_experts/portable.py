"""Running a task on groups of rows, and the few ops that the walks and the tasks are made of."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import keras
from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Size, Tensor

if TYPE_CHECKING:
    from kerasutils._experts.tiling import Groups, Task


class Grouped:
    """Its ops keep 64-bit floats, which some of Keras's own would narrow."""

    def is_on_cpu(self, x: Tensor) -> bool:
        """Whether a CPU computes with `x`. Any other device must not be made to wait for it."""
        return True

    def run(self, task: "Task", groups: "Groups", inputs: Flat) -> Flat:
        """Give what `task` writes, by the walk that suits this place, with gradients."""
        from kerasutils._experts import tiling  # It imports this module.

        return tiling.all_at_once(task, groups, inputs, keeps=False)

    def pull_back(
        self, function: Callable[[Flat], Flat], inputs: Flat, upstream: Flat
    ) -> tuple[Flat, Flat]:
        """Give the outputs of `function`, and from their gradients those of `inputs`."""
        raise NotImplementedError

    def product(self, a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False) -> Tensor:
        """Multiply matrices or stacks of them, of which the flipped ones are transposed first."""
        a, b = (ops.swapaxes(x, -1, -2) if flip else x for x, flip in ((a, flip_a), (b, flip_b)))
        return a @ b

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        """Give `x[positions]`, for positions of any rank that are in range."""
        if not len(positions.shape):
            return backend.ops.take(x, positions)
        return backend.ops.take(x, positions)

    def add_at(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        """Give `total` with `values` added at one position of axis 0, or at a vector of them."""
        raise NotImplementedError

    def sum(self, x: Tensor, axis: int) -> Tensor:
        return ops.sum(x, axis)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if self.dtype_of(x) == dtype else ops.cast(x, dtype)

    def dtype_of(self, x: Tensor) -> str:
        return keras.backend.standardize_dtype(x.dtype)

    def zeros(self, sizes: list[Size], dtype: str, beside: Tensor) -> Tensor:
        """Make zeros on the device of `beside`."""
        return self.cast(backend.ops.zeros(sizes, beside), dtype)
