"""Ops on groups of rows on JAX. Its own `ragged_dot` does every group's work on a CPU."""

import functools

import jax

from kerasutils._experts import tiling
from kerasutils._experts.tiling import Groups, Schedule, TileOp
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Tensor


@functools.partial(jax.jit, static_argnums=(0, 1, 4))  # Or each eager call would compile its loops.
def _compiled(schedule: Schedule, op: TileOp, groups: Groups, inputs: Flat, saves: bool) -> Flat:
    return schedule(op, groups, inputs, saves)


class Grouped(tiling.Grouped):
    def is_on_cpu(self, x: Tensor) -> bool:
        return jax.default_backend() == "cpu"

    def run(self, op: TileOp, groups: Groups, inputs: Flat) -> Flat | None:
        is_open = any(jax.export.is_symbolic_dim(n) for x in inputs for n in x.shape)
        if is_open or backend.runtime.is_for_converter():
            return None
        # On a GPU, XLA asks the host whether to go on after each step of a loop.
        tiles = tiling.looped if self.is_on_cpu(inputs[0]) else tiling.batched
        schedule = functools.partial(_compiled, tiles)
        if not backend.loops.records_gradients():
            return schedule(op, groups, inputs, False)
        return tiling.with_gradient(schedule, op, groups, inputs)

    def product(self, a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False) -> Tensor:
        summed, stacked = ((a.ndim - 1 - flip_a,), (b.ndim - 2 + flip_b,)), (*range(a.ndim - 2),)
        return jax.lax.dot_general(a, b, (summed, (stacked, stacked)))

    def add_at(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        if not positions.ndim:
            values += backend.ops.take(total, positions)
            return jax.lax.dynamic_update_index_in_dim(total, values, positions, 0)
        return total.at[positions].add(values, mode="promise_in_bounds")
