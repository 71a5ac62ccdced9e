"""Tasks on groups of rows on TensorFlow."""

from collections.abc import Callable

import tensorflow as tf

from kerasutils._experts import portable, tiling
from kerasutils._experts.tiling import Groups, Task, gradients_of
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.tensorflow import internals, programs
from kerasutils.backends.types import Size, Tensor


class Grouped(portable.Grouped):
    def is_on_cpu(self, x: Tensor) -> bool:
        return not backend.runtime.is_gpu_available()

    def run(self, task: Task, groups: Groups, inputs: Flat) -> Flat:
        if backend.runtime.is_for_converter():
            return super().run(task, groups, inputs)
        # An eager op cannot add to a tensor in place, so a loop would copy it at each step.
        if tf.executing_eagerly() or not self.is_on_cpu(inputs[0]):
            walk = tiling.all_at_once
        else:
            walk = tiling.in_tiles if internals.xla_context() else tiling.group_by_group

        def forward(inputs: Flat) -> tuple[Flat, Flat]:
            outputs = walk(task, groups, inputs, True)  # A graph drops what no gradient reads.
            return outputs[: len(task.writes)], outputs[len(task.writes) :]

        def backward(inputs: Flat, kept: Flat, upstream: Flat) -> Flat:
            known = [*inputs, *map(tf.stop_gradient, kept)]
            return gradients_of(task, groups, known, upstream, [True] * len(inputs))

        return tf.nest.flatten(programs.with_gradient(forward, backward, inputs))

    def pull_back(
        self, function: Callable[[Flat], Flat], inputs: Flat, upstream: Flat
    ) -> tuple[Flat, Flat]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            outputs = function(inputs)
        return outputs, list(map(programs.dense, tape.gradient(outputs, inputs, upstream), inputs))

    def product(self, a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False) -> Tensor:
        return tf.matmul(a, b, flip_a, flip_b)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        if positions.shape.rank or internals.xla_context():
            return tf.gather(x, positions)
        return x[positions]  # A slice shares its memory with `x`.

    def add_at(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        is_xla = internals.xla_context() is not None
        if not positions.shape.rank:
            if is_xla:
                return backend.ops.put(total, positions, self.take(total, positions) + values)
            positions, values = positions[None], values[None]
        if is_xla:
            return tf.tensor_scatter_nd_add(total, positions[:, None], values)
        # Unlike that op, this one does not copy `total` if nothing else reads it.
        return tf.raw_ops.ScatterNdNonAliasingAdd(
            input=total, indices=positions[:, None], updates=values
        )

    def zeros(self, sizes: list[Size], dtype: str, beside: Tensor) -> Tensor:
        return backend.ops.zeros(sizes, tf.TensorSpec((), dtype))
