"""Sums and softmaxes over the rows of a tensor that share a segment number."""

from keras import ops

from kerasutils._core.arguments import as_dtype, dtype_of, widened
from kerasutils.backends import backend
from kerasutils.backends.types import Size, Tensor
from kerasutils.sparse.portable import Sparse


def segment_sum(values: Tensor, segments: Tensor, count: Size) -> Tensor:
    return as_dtype(
        backend.part(Sparse).segment_sum(widened(values), segments, count), dtype_of(values)
    )


def segment_softmax(logits: Tensor, segments: Tensor, count: Size) -> Tensor:
    wide, kernels = widened(logits), backend.part(Sparse)
    largest = kernels.segment_max(ops.stop_gradient(wide), segments, count)
    weights = ops.exp(wide - kernels.take(largest, segments))
    totals = kernels.segment_sum(weights, segments, count)
    return as_dtype(weights / kernels.take(totals, segments), dtype_of(logits))
