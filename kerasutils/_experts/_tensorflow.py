"""Ops on groups of rows on TensorFlow."""

import tensorflow as tf

from kerasutils._experts import tiling
from kerasutils._experts.tiling import Groups, TileOp
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.tensorflow import internals
from kerasutils.backends.tensorflow.internals import has_tangents, is_being_vectorized
from kerasutils.backends.types import Tensor


class Grouped(tiling.Grouped):
    def is_on_cpu(self, x: Tensor) -> bool:
        return not backend.runtime.is_gpu_available()

    def takes_any_sizes(self, x: Tensor) -> bool:
        return tf.executing_eagerly() and self.is_on_cpu(x)

    split = staticmethod(tf.split)

    def run(self, op: TileOp, groups: Groups, inputs: Flat) -> Flat | None:
        # Neither forward mode nor `vectorized_map` follows a custom gradient.
        is_forward = has_tangents(map(tf.convert_to_tensor, inputs))  # Some are variables.
        if backend.runtime.is_for_converter() or is_forward or is_being_vectorized():
            return None
        # An eager op cannot add to a tensor in place, so a loop would copy it at each step.
        if tf.executing_eagerly() or not self.is_on_cpu(inputs[0]):
            return tiling.with_gradient(tiling.batched, op, groups, inputs)
        schedule = tiling.looped if internals.xla_context() else tiling.group_by_group
        return tiling.with_gradient(schedule, op, groups, inputs)

    def product(self, a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False) -> Tensor:
        return tf.matmul(a, b, flip_a, flip_b)

    def add_at(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        if positions.shape.rank:
            return tf.tensor_scatter_nd_add(total, positions[:, None], values)
        return backend.ops.put(total, positions, tf.gather(total, positions) + values)

    def add_in_place(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        if not positions.shape.rank:
            positions, values = positions[None], values[None]
        return tf.raw_ops.ScatterNdNonAliasingAdd(
            input=total, indices=positions[:, None], updates=values
        )
