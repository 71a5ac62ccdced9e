"""TensorFlow's ops, which also serve `tf.data` while another backend is active."""

from typing import Any

import numpy as np
import tensorflow as tf

from kerasutils._compat.keras_internals import get_mask
from kerasutils.backends import backend
from kerasutils.backends.portable import ops
from kerasutils.backends.portable.ops import TOO_SHORT, Block, bounds_of
from kerasutils.backends.tensorflow.internals import EagerTensor, update_slice, xla_context
from kerasutils.backends.tensorflow.programs import follows_from_sizes
from kerasutils.backends.trace import Purpose, current_target, current_trace
from kerasutils.backends.types import Size, Tensor


class Ops(ops.Ops):
    promotes = False

    def shape(self, x: Tensor) -> list[Size]:
        sizes = x.shape.as_list()
        if type(x) is EagerTensor or None not in sizes:
            return sizes
        known_later = tf.shape(x)
        return [known_later[axis] if n is None else n for axis, n in enumerate(sizes)]

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        return tf.ensure_shape(x, [None] * rank) if x.shape.rank is None else x

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        if type(x) is EagerTensor and tf.executing_eagerly() and {*map(type, sizes)} <= {int}:
            # This takes a third of the time that `tf.reshape` does to read a list.
            return tf.raw_ops.Reshape(tensor=x, shape=np.array(sizes, "int64"))
        return tf.reshape(x, sizes)

    def split_axis(self, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
        if len(sizes) != 1:
            return super().split_axis(x, axis, sizes)
        # The graph optimizer drops a reshape that keeps the rank, and its check with it.
        return tf.squeeze(super().split_axis(x, axis, [*sizes, 1]), axis + 1)

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        is_compiled = xla_context() and current_trace().purpose is not Purpose.SHAPES
        if is_compiled and type(value) is int and not value and x.dtype.is_floating:
            # There the second gradient of `tf.pad` has none of its own, and this op's has.
            sizes = self.shape(x)
            shape = [*sizes[:axis], size, *sizes[axis + 1 :]]
            ones = [1] * len(sizes)
            padded = tf.raw_ops.StridedSliceGrad(
                shape=shape, begin=[0] * len(sizes), end=sizes, strides=ones, dy=x
            )
            padded.set_shape([n if type(n) is int else None for n in shape])
            return padded
        widths = [[0, 0] for _ in x.shape]
        widths[axis][1] = size - self.shape(x)[axis]
        # `tf.cast` would take a Python float through float32.
        value = value if tf.is_tensor(value) else np.array(value).astype(x.dtype.as_numpy_dtype)
        return tf.pad(x, widths, constant_values=tf.cast(value, x.dtype))

    def crop_axis(self, x: Tensor, axis: int, size: Size, start: Size = 0) -> Tensor:
        if current_target().is_onnx and not all(map(self.is_fixed, (start, size, x.shape[axis]))):
            # ONNX's slice stops quietly at the end of an axis. The sum keeps the check in use.
            failed = backend.checks.raise_if(start + size > self.shape(x)[axis], TOO_SHORT)
            return tf.gather(x, tf.range(size) + (start + tf.cast(failed, tf.int32)), axis=axis)
        if xla_context() and follows_from_sizes(size if tf.is_symbolic_tensor(size) else start):
            # There the gradient of `tf.slice` has none of its own, and can abort if it is empty.
            return self.split_axis(super().crop_axis(x, axis, size, start), axis, [size])
        kept = [-1 if old is None else old for old in x.shape]
        kept[axis] = size
        cropped = tf.slice(x, [start if i == axis else 0 for i in range(len(kept))], kept)
        cropped.set_shape([n if self.is_fixed(n) and n >= 0 else None for n in kept])
        return cropped

    def zeros(self, sizes: list[Size], like: Tensor) -> Tensor:
        zeros = tf.zeros(sizes, like.dtype)
        zeros.set_shape([size if self.is_fixed(size) else None for size in sizes])
        return zeros

    def range(self, size: Size) -> Tensor:
        return tf.range(size, dtype=tf.int32)

    def transpose(self, x: Tensor, order: list[int]) -> Tensor:
        return tf.transpose(x, order)

    def is_size(self, x: Any) -> bool:
        return tf.is_symbolic_tensor(x) and follows_from_sizes(x, without_op="StopGradient")

    def as_data(self, x: Any) -> Any:
        is_integer = tf.is_symbolic_tensor(x) and x.dtype.is_integer
        # An integer has no gradient to stop, so this op is only a mark.
        return tf.stop_gradient(x) if is_integer and tf.get_static_value(x) is None else x

    # Whole tensors and axes.

    def plain_shape(self, x: Any) -> tuple[int, ...] | None:
        is_fixed = isinstance(x, tf.Tensor) and x.shape.is_fully_defined()
        return tuple(x.shape.as_list()) if is_fixed and get_mask(x) is None else None

    def constant(self, array: np.ndarray, beside: Tensor) -> Tensor:
        return tf.constant(array)

    def alias(self, x: Tensor) -> Tensor:
        return tf.identity(x)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return tf.cast(x, dtype)

    def where(self, keep: Tensor, x: Tensor, filler: Any) -> Tensor:
        # TensorFlow caches the constants of Python numbers, and would give 0.0 for -0.0.
        return tf.where(keep, x, tf.constant(np.asarray(filler, x.dtype.as_numpy_dtype)))

    def reduce(self, x: Tensor, axes: tuple[int, ...], reduction: str) -> Tensor:
        # A bfloat16 sum would stop growing at 256.
        wide = tf.cast(x, tf.float32) if x.dtype in (tf.bfloat16, tf.float16) else x
        result = getattr(tf, f"reduce_{reduction}")(wide, axes)
        return result if wide is x else tf.cast(result, x.dtype)

    def repeat(self, x: Tensor, new: dict[int, Size]) -> Tensor:
        for axis in new:
            x = tf.expand_dims(x, axis)
        counts = [new.get(axis, 1) for axis in range(x.shape.rank)]
        # `tf.broadcast_to` has no kernel for as many axes as `tf.tile` has.
        return x if all(type(n) is int and n == 1 for n in counts) else tf.tile(x, counts)

    def append_axes(self, x: Tensor, count: int) -> Tensor:
        # LiteRT cannot index bools with None.
        return self.append_axes(tf.expand_dims(x, -1), count - 1) if count else x

    def concatenate(self, tensors: list[Tensor], axis: int = 0) -> Tensor:
        return tf.concat(tensors, axis)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return tf.gather(x, positions)

    def to_scalar(self, x: Tensor) -> Tensor:
        # Reshaping turns a predicate of the wrong size into an error; `tf.cond` would abort.
        x = tf.convert_to_tensor(x)
        return x if x.shape.rank == 0 else tf.reshape(x, [])

    def select(self, pred: Tensor, a: Tensor, b: Tensor) -> Tensor:
        is_plain = type(a) is type(b) is EagerTensor and a.dtype == b.dtype != tf.bool
        return tf.where(pred, a, b) if is_plain else super().select(pred, a, b)

    def put(self, stack: Tensor, index: Tensor, value: Tensor) -> Tensor:
        if xla_context():
            return update_slice(stack, index, value)
        if current_target().is_export:
            return tf.tensor_scatter_nd_update(stack, tf.reshape(index, (1, 1)), value[None])
        # A scatter copies the whole stack. A strided update does not, and is fast on a vector.
        start = tf.cast(index, tf.int64) * (size := tf.reduce_prod(tf.shape(stack, tf.int64)[1:]))
        updated = tf.raw_ops.TensorStridedSliceUpdate(
            input=tf.reshape(stack, [-1]),
            begin=[start],
            end=[start + size],
            strides=tf.ones(1, tf.int64),
            value=tf.reshape(value, [size]),
        )
        return tf.ensure_shape(tf.reshape(updated, tf.shape(stack)), stack.shape)

    # Reading and writing elements.

    minimum, maximum = staticmethod(tf.minimum), staticmethod(tf.maximum)

    def broadcast(self, x: Tensor, sizes: list[Size]) -> Tensor:
        shape = [size if type(size) is int else None for size in sizes]
        if None not in shape and x.shape.rank is not None and x.shape.as_list() == shape:
            return x
        x = tf.broadcast_to(x, sizes or tf.constant([], tf.int32))
        x.set_shape(shape)
        return x

    def gather(self, x: Tensor, positions: list[Tensor]) -> Tensor:
        if len(positions) == 1:  # Forward mode fails on `gather_nd` along one axis, in a graph.
            return tf.gather(x, positions[0])
        return tf.gather_nd(x, tf.stack(positions, -1))

    def scatter(self, x: Tensor, positions: list[Tensor], values: Tensor, mode: str) -> Tensor:
        rows = tf.stack(positions, -1)
        if rows.shape.rank == 1:
            rows, values = rows[None], values[None]
        if mode == "multiply":
            return x * _products(x, rows, values)
        result = _SCATTERS[mode](x, rows, values)
        result.set_shape(x.shape)
        return result

    def cumsum(self, x: Tensor) -> Tensor:
        return tf.cumsum(x, x.shape.rank - 1)

    def assign_eagerly(
        self, x: Tensor, block: Block, values: Tensor, combine: Any
    ) -> Tensor | None:
        if not tf.executing_eagerly():
            return None
        # As arrays: TensorFlow takes several times as long to read lists.
        begin, end, strides = np.array([*bounds_of(block), [1] * len(block)], "int32")
        dropped = sum(1 << axis for axis, x in enumerate(block) if not isinstance(x, range))
        index = {"begin": begin, "end": end, "strides": strides, "shrink_axis_mask": dropped}
        values = self.broadcast(values, [len(x) for x in block if isinstance(x, range)])
        if combine:
            values = combine(tf.raw_ops.StridedSlice(input=x, **index), values)
        return tf.raw_ops.TensorStridedSliceUpdate(input=x, value=values, **index)


_SCATTERS = {
    "set": tf.tensor_scatter_nd_update,
    "clear": tf.tensor_scatter_nd_update,
    "add": tf.tensor_scatter_nd_add,
    "min": tf.tensor_scatter_nd_min,
    "max": tf.tensor_scatter_nd_max,
}


def _products(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Give the product of the values at each position. TensorFlow has no scatter that does."""
    sizes, flat, count = backend.ops.shape(x), 0, 1
    for size, position in zip(sizes, tf.unstack(rows, axis=-1), strict=False):
        flat, count = flat * size + position, count * size
    if not current_target().is_onnx:
        return tf.reshape(tf.math.unsorted_segment_prod(values, flat, count), sizes)
    # tf2onnx has no segments of a run-time length, so each position looks at every value.
    flat, rest = tf.reshape(flat, [-1]), sizes[rows.shape[-1] :]
    is_own = tf.equal(tf.range(count)[:, None], flat)[(..., *[None] * len(rest))]
    factors = tf.where(is_own, tf.reshape(values, [tf.size(flat), *rest]), tf.ones((), x.dtype))
    return tf.reshape(tf.reduce_prod(factors, 1), sizes)
