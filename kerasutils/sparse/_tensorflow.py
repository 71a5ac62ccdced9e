"""Sparse products on TensorFlow. On a CPU, none needs a buffer of entries by columns.

XLA does not compile the compressed-row kernel, so there the entries are taken a block at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils.backends import backend
from kerasutils.backends.tensorflow.internals import xla_context
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Size, Tensor
from kerasutils.sparse import portable
from kerasutils.sparse.portable import Pattern

# With fewer entries than this, the kernels save less than their set-up costs.
MIN_NATIVE_ENTRIES = 20_000
BLOCK = 2048  # Entries whose gathered rows still fit the cache.


class _Matrix(NamedTuple):
    """All that the kernels read of a pattern, made before a gradient can ask for it."""

    shape: tuple[Size, ...]
    rows: Tensor
    columns: Tensor
    # The entries' order by row, or None if they have it, and their indices in it. Not under XLA.
    by_row: tuple[Tensor | None, Tensor] | None

    @classmethod
    def of(cls, pattern: Pattern) -> "_Matrix":
        by_row = None if xla_context() else pattern.cached("by_row", lambda: _sort(pattern))
        return cls(pattern.shape, *_here((pattern.coordinates(0), pattern.coordinates(1), by_row)))


def _here(tensors: Any) -> Any:
    """Capture eager tensors into the graph: the gradient of a branch or a loop cannot do so."""
    if tf.executing_eagerly():
        return tensors
    return tf.nest.map_structure(lambda x: None if x is None else tf.identity(x), tensors)


def _sort(pattern: Pattern) -> tuple[Tensor | None, Tensor]:
    rows = pattern.coordinates(0)
    if pattern.is_known:
        order = pattern.row_form().order
    else:
        is_sorted = tf.reduce_all(rows[1:] >= rows[:-1])
        order = tf.cond(is_sorted, lambda: tf.range(rows.shape[0]), lambda: tf.argsort(rows))
    indices = pattern.indices if order is None else tf.gather(pattern.indices, order)
    return order, tf.cast(indices, tf.int64)


def _spmm(a: _Matrix, values: Tensor, x: Tensor, transpose: bool = False) -> Tensor:
    @tf.custom_gradient
    def product(values: Tensor, x: Tensor) -> tuple[Tensor, Callable]:
        def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
            grad = tf.convert_to_tensor(grad)
            left, right = (x, grad) if transpose else (grad, x)
            return _sampled(a, left, right), _spmm(a, values, grad, not transpose)

        multiply = _multiply_compressed if a.by_row else _multiply_in_blocks
        return multiply(a, values, x, transpose), backward

    return product(values, x)


def _sampled(a: _Matrix, x: Tensor, y: Tensor) -> Tensor:
    @tf.custom_gradient
    def product(x: Tensor, y: Tensor) -> tuple[Tensor, Callable]:
        def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
            grad = tf.convert_to_tensor(grad)
            return _spmm(a, grad, y), _spmm(a, grad, x, transpose=True)

        def dots(at: list[Tensor]) -> Tensor:
            terms = tf.gather(x, at[0]) * tf.gather(y, at[1])
            return tf.linalg.matvec(terms, tf.ones(x.shape[1], x.dtype))  # Faster than a sum.

        blocks, rest = _blocks([a.rows, a.columns])
        whole = tf.map_fn(dots, blocks, fn_output_signature=x.dtype)
        return tf.concat([tf.reshape(whole, [-1]), dots(rest)], 0), backward

    return product(x, y)


def _blocks(vectors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Cut each vector into a matrix of whole blocks, and a rest that is never empty."""
    count = (vectors[0].shape[0] - 1) // BLOCK
    blocks = [tf.reshape(vector[: count * BLOCK], (count, BLOCK)) for vector in vectors]
    return blocks, [vector[count * BLOCK :] for vector in vectors]


def _multiply_in_blocks(a: _Matrix, values: Tensor, x: Tensor, transpose: bool) -> Tensor:
    def add(total: Tensor, entries: list[Tensor]) -> Tensor:
        rows, columns, values = entries
        terms = tf.gather(x, columns) * values[:, None]
        return tf.tensor_scatter_nd_add(total, rows[:, None], terms)

    rows, columns = (a.columns, a.rows) if transpose else (a.rows, a.columns)
    blocks, rest = _blocks([rows, columns, values])
    zeros = tf.zeros((a.shape[transpose], x.shape[1]), x.dtype)
    return add(tf.foldl(add, blocks, zeros), rest)


def _multiply_compressed(a: _Matrix, values: Tensor, x: Tensor, transpose: bool) -> Tensor:
    # The kernel checks the range of the indices, but takes their order by row on trust.
    assert a.by_row is not None
    order, indices = a.by_row
    values = values if order is None else tf.gather(values, order)
    matrix = tf.raw_ops.SparseTensorToCSRSparseMatrix(
        indices=indices, values=values, dense_shape=a.shape
    )
    product = tf.raw_ops.SparseMatrixMatMul(a=matrix, b=x, transpose_a=transpose)
    return tf.ensure_shape(product, (a.shape[transpose], x.shape[1]))


def _goes_native(pattern: Pattern, *operands: Tensor) -> bool:
    if current_target().is_export or in_shape_inference() or backend.runtime.is_gpu_available():
        return False
    sizes = [
        *pattern.shape,
        *(size for x in operands for size in x.shape),
        pattern.indices.shape[0],
    ]
    if not all(type(size) is int and size for size in sizes):
        return False
    return sizes[-1] >= MIN_NATIVE_ENTRIES and operands[0].dtype in (tf.float32, tf.float64)


class Sparse(portable.Sparse):
    def segment_sum(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        sums = tf.math.unsorted_segment_sum(x, segments, count)
        # A reshape keeps the second derivative dense. That of `tanh` refuses a sparse one.
        return backend.ops.reshape(sums, backend.ops.shape(sums))

    def segment_max(self, x: Tensor, segments: Tensor, count: Size) -> Tensor:
        return tf.math.unsorted_segment_max(x, segments, count)

    def spmm(self, pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
        if _goes_native(pattern, values, x):
            return _spmm(_Matrix.of(pattern), *_here((values, x)))
        return super().spmm(pattern, values, x)

    def sampled(self, pattern: Pattern, x: Tensor, y: Tensor) -> Tensor:
        if _goes_native(pattern, x, y):
            return _sampled(_Matrix.of(pattern), *_here((x, y)))
        return super().sampled(pattern, x, y)

    def to_native(self, pattern: Pattern, values: Tensor, is_canonical: bool) -> Any:
        shape = [tf.cast(size, tf.int64) if tf.is_tensor(size) else size for size in pattern.shape]
        return tf.SparseTensor(tf.cast(pattern.indices, tf.int64), values, shape)

    def from_native(self, x: Any) -> tuple[Tensor, Tensor, tuple[Size, ...]]:
        sizes = enumerate(x.shape)
        shape = tuple(tf.cast(x.dense_shape[i], tf.int32) if n is None else n for i, n in sizes)
        return x.indices, x.values, shape
