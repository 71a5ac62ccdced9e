"""Sparse tensors that work inside a layer on every backend, compiled and exported."""

from kerasutils.sparse._convert import (
    convert_to_sparse,
    from_onnx,
    random,
    to_dense,
    to_native,
    to_onnx,
    to_scipy,
)
from kerasutils.sparse._matrix import normalize_adjacency, sampling_dot, softmax, spmm, transpose
from kerasutils.sparse._structured import (
    map_values,
    structured_add,
    structured_exp,
    structured_log,
    structured_maximum,
    structured_minimum,
    structured_multiply,
    structured_pow,
    structured_sigmoid,
)
from kerasutils.sparse._tensor import SparseTensor

__all__ = [
    "SparseTensor",
    "convert_to_sparse",
    "from_onnx",
    "map_values",
    "normalize_adjacency",
    "random",
    "sampling_dot",
    "softmax",
    "spmm",
    "structured_add",
    "structured_exp",
    "structured_log",
    "structured_maximum",
    "structured_minimum",
    "structured_multiply",
    "structured_pow",
    "structured_sigmoid",
    "to_dense",
    "to_native",
    "to_onnx",
    "to_scipy",
    "transpose",
]
