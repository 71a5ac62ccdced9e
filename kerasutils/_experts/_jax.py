"""Tasks on groups of rows on JAX. Its own `ragged_dot` does every group's work on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from kerasutils._experts import portable, tiling
from kerasutils._experts.tiling import Groups, Task, gradients_of
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Tensor


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # Or each eager call would compile its loops.
def _compiled(walk: Callable, task: Task, keeps: bool, groups: Groups, inputs: Flat) -> Flat:
    return walk(task, groups, inputs, keeps)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _run(walk: Callable, task: Task, keeps: bool, groups: Groups, inputs: Flat) -> Flat:
    return _compiled(walk, task, keeps, groups, inputs)


def _forward(walk: Callable, task: Task, keeps: bool, groups: Any, inputs: Any) -> tuple:
    # Held as the keys of a dict, since the values of what is saved must be arrays.
    is_wanted = {tuple(x.perturbed for x in inputs): None}
    groups, inputs = custom_vjp_primal_tree_values((groups, inputs))
    outputs, count = _run(walk, task, True, groups, inputs), len(task.writes)
    known = [*inputs, *jax.lax.stop_gradient(outputs[count:])]
    return outputs if keeps else outputs[:count], (groups, known, is_wanted)


def _backward(walk: Callable, task: Task, keeps: bool, saved: tuple, upstream: Flat) -> tuple:
    groups, known, (is_wanted,) = saved
    upstream = [
        jax.lax.full(y.shape, 0, y.dtype) if isinstance(y, SymbolicZero) else y
        for y in upstream[: len(task.writes)]
    ]
    return None, gradients_of(task, groups, known, upstream, list(is_wanted))


_run.defvjp(_forward, _backward, symbolic_zeros=True)


class Grouped(portable.Grouped):
    def is_on_cpu(self, x: Tensor) -> bool:
        return jax.default_backend() == "cpu"

    def run(self, task: Task, groups: Groups, inputs: Flat) -> Flat:
        is_open = any(jax.export.is_symbolic_dim(n) for x in inputs for n in x.shape)
        if is_open or backend.runtime.is_for_converter():
            return super().run(task, groups, inputs)
        # On a GPU, XLA asks the host whether to go on after each step of a loop.
        walk = tiling.in_tiles if self.is_on_cpu(inputs[0]) else tiling.all_at_once
        return _run(walk, task, False, groups, list(inputs))

    def pull_back(
        self, function: Callable[[Flat], Flat], inputs: Flat, upstream: Flat
    ) -> tuple[Flat, Flat]:
        outputs, backward = jax.vjp(function, inputs)
        return outputs, backward(upstream)[0]

    def product(self, a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False) -> Tensor:
        summed, stacked = ((a.ndim - 1 - flip_a,), (b.ndim - 2 + flip_b,)), (*range(a.ndim - 2),)
        return jax.lax.dot_general(a, b, (summed, (stacked, stacked)))

    def add_at(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        if not positions.ndim:
            values += self.take(total, positions)
            return jax.lax.dynamic_update_index_in_dim(total, values, positions, 0)
        return total.at[positions].add(values, mode="promise_in_bounds")
