"""Sparse products on TensorFlow. On a CPU, none needs a buffer of entries by columns.

XLA does not compile the compressed-row kernel, so there the entries are taken a block at a time.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kerasutils.backends import backend
from kerasutils.backends.keras_internals import in_shape_inference
from kerasutils.backends.pattern import Pattern
from kerasutils.backends.sparse import SparseKernels
from kerasutils.backends.target import target
from kerasutils.backends.tensorflow.internals import xla_context
from kerasutils.backends.types import Size, Tensor

# With fewer entries than this, the kernels save less than their set-up costs.
MIN_NATIVE_ENTRIES = 20_000
BLOCK = 2048  # Entries whose gathered rows still fit the cache.


def _spmm(pattern: Pattern, values: Tensor, x: Tensor, transpose: bool, xla: bool) -> Tensor:
    @tf.custom_gradient
    def product(values: Tensor, x: Tensor) -> tuple[Tensor, Callable]:
        def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
            grad = tf.convert_to_tensor(grad)
            left, right = (x, grad) if transpose else (grad, x)
            by_values = _sampled(pattern, left, right, xla)
            return by_values, _spmm(pattern, values, grad, not transpose, xla)

        multiply = _multiply_in_blocks if xla else _multiply_compressed
        return multiply(pattern, values, x, transpose), backward

    return product(values, x)


def _sampled(pattern: Pattern, x: Tensor, y: Tensor, xla: bool) -> Tensor:
    @tf.custom_gradient
    def product(x: Tensor, y: Tensor) -> tuple[Tensor, Callable]:
        def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
            grad = tf.convert_to_tensor(grad)
            return _spmm(pattern, grad, y, False, xla), _spmm(pattern, grad, x, True, xla)

        def dots(at: list[Tensor]) -> Tensor:
            terms = tf.gather(x, at[0]) * tf.gather(y, at[1])
            return tf.linalg.matvec(terms, tf.ones(x.shape[1], x.dtype))  # Faster than a sum.

        blocks, rest = _blocks([pattern.coordinates(0), pattern.coordinates(1)])
        whole = tf.map_fn(dots, blocks, fn_output_signature=x.dtype)
        return tf.concat([tf.reshape(whole, [-1]), dots(rest)], 0), backward

    return product(x, y)


def _blocks(vectors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Cut each vector into a matrix of whole blocks, and the rest."""
    count = vectors[0].shape[0] // BLOCK
    blocks = [tf.reshape(vector[: count * BLOCK], (count, BLOCK)) for vector in vectors]
    return blocks, [vector[count * BLOCK :] for vector in vectors]


def _multiply_in_blocks(pattern: Pattern, values: Tensor, x: Tensor, transpose: bool) -> Tensor:
    def add(total: Tensor, entries: list[Tensor]) -> Tensor:
        rows, columns, values = entries
        terms = tf.gather(x, columns) * values[:, None]
        return tf.tensor_scatter_nd_add(total, rows[:, None], terms)

    rows, columns = pattern.coordinates(int(transpose)), pattern.coordinates(1 - transpose)
    blocks, rest = _blocks([rows, columns, values])
    return add(
        tf.foldl(add, blocks, tf.zeros((pattern.shape[transpose], x.shape[1]), x.dtype)), rest
    )


def _multiply_compressed(pattern: Pattern, values: Tensor, x: Tensor, transpose: bool) -> Tensor:
    # The kernel checks the range of the indices, but takes their order by row on trust.
    indices = pattern.cached("int64", lambda: tf.cast(pattern.indices, tf.int64))

    def reordered(order: Tensor) -> tuple[Tensor, Tensor]:
        return tf.gather(indices, order), tf.gather(values, order)

    if pattern.is_known:
        order = pattern.row_form().order
        entries = (indices, values) if order is None else reordered(order)
    else:
        rows = pattern.coordinates(0)
        is_sorted = tf.reduce_all(rows[1:] >= rows[:-1])
        entries = tf.cond(is_sorted, lambda: (indices, values), lambda: reordered(tf.argsort(rows)))
    matrix = tf.raw_ops.SparseTensorToCSRSparseMatrix(
        indices=entries[0], values=entries[1], dense_shape=pattern.shape
    )
    product = tf.raw_ops.SparseMatrixMatMul(a=matrix, b=x, transpose_a=transpose)
    return tf.ensure_shape(product, (pattern.shape[transpose], x.shape[1]))


def _goes_native(pattern: Pattern, *operands: Tensor) -> bool:
    if target.is_export or in_shape_inference() or backend.is_gpu_available():
        return False
    sizes = [
        *pattern.shape,
        *(size for x in operands for size in x.shape),
        pattern.indices.shape[0],
    ]
    if not all(type(size) is int and size for size in sizes):
        return False
    return sizes[-1] >= MIN_NATIVE_ENTRIES and operands[0].dtype in (tf.float32, tf.float64)


class TensorFlowKernels(SparseKernels):
    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return tf.gather(x, positions)  # `ops.take` would let a negative index wrap around.

    def segment_sum(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        return tf.math.unsorted_segment_sum(x, segments, count)

    def segment_max(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        return tf.math.unsorted_segment_max(x, segments, count)

    def spmm(self, pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
        if _goes_native(pattern, values, x):
            return _spmm(pattern, values, x, False, xla=xla_context() is not None)
        return super().spmm(pattern, values, x)

    def sampled(self, pattern: Pattern, x: Tensor, y: Tensor) -> Tensor:
        if _goes_native(pattern, x, y):
            return _sampled(pattern, x, y, xla=xla_context() is not None)
        return super().sampled(pattern, x, y)

    def to_native(self, pattern: Pattern, values: Tensor, is_canonical: bool) -> Any:
        shape = [tf.cast(size, tf.int64) if tf.is_tensor(size) else size for size in pattern.shape]
        return tf.SparseTensor(tf.cast(pattern.indices, tf.int64), values, shape)

    def from_native(self, x: Any) -> tuple[Tensor, Tensor, tuple[Size, ...]]:
        sizes = enumerate(x.shape)
        shape = tuple(tf.cast(x.dense_shape[i], tf.int32) if n is None else n for i, n in sizes)
        return x.indices, x.values, shape


PART = TensorFlowKernels()
