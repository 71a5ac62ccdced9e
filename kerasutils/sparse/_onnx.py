"""To and from ONNX's `SparseTensorProto`."""

from typing import Any

import numpy as np

from kerasutils._core.arguments import summarize
from kerasutils._core.extras import require
from kerasutils.sparse._tensor import SparseTensor, pattern_of
from kerasutils.sparse.entries import host_entries


def to_onnx(a: SparseTensor, name: str) -> Any:
    """Return `a` as an `onnx.SparseTensorProto`, in canonical form.

    >>> proto = sparse.to_onnx(sparse.random((4, 3), density=0.5), "weights")
    >>> list(proto.dims)
    [4, 3]

    Put it in a graph as the `sparse_value` of a `Constant` node. A sparse initializer that feeds
    a dense op fails ONNX's full check.

    Args:
        a: A sparse tensor with no axis of size 0.
        name: The name of the tensor in the graph.
    """
    onnx = require("onnx", "onnx")
    pattern_of(a)
    if not isinstance(name, str):
        raise TypeError(f"`name` must be a string. Received: {summarize(name)}.")
    if not name:
        raise ValueError("`name` is empty, and ONNX finds a sparse tensor by its name.")
    indices, values, shape = host_entries(a)
    if 0 in shape:
        raise ValueError(f"ONNX has no sparse tensor with an axis of size 0. Received: {shape}.")
    proto = onnx.helper.make_sparse_tensor(
        onnx.numpy_helper.from_array(values, name),
        onnx.numpy_helper.from_array(indices.astype("int64"), f"{name}_indices"),
        shape,
    )
    _check(proto)
    return proto


def from_onnx(proto: Any) -> SparseTensor:
    """Return an `onnx.SparseTensorProto`, in either index layout, as a `SparseTensor`.

    >>> sparse.from_onnx(sparse.to_onnx(sparse.random((4, 3), density=0.5), "weights")).shape
    (4, 3)

    Raises:
        ValueError: If the proto is invalid, or keeps its data in another file.
    """
    onnx = require("onnx", "onnx")
    if not isinstance(proto, onnx.SparseTensorProto):
        raise TypeError(
            f"`proto` must be an `onnx.SparseTensorProto`. Received: {summarize(proto)}."
        )
    if onnx.TensorProto.EXTERNAL in (proto.values.data_location, proto.indices.data_location):
        raise ValueError("The proto keeps its data in another file. Load that into it first.")
    _check(proto)
    shape, values = tuple(proto.dims), onnx.numpy_helper.to_array(proto.values)
    if values.dtype.kind in "OSU":
        raise ValueError("The proto holds strings, and a `SparseTensor` holds numbers.")
    if not len(values):
        return SparseTensor([], values.copy(), shape)
    indices = onnx.numpy_helper.to_array(proto.indices)
    if indices.ndim == 1:  # Positions in the flattened tensor.
        rest, axes = indices, []
        for size in shape[:0:-1]:
            rest, position = np.divmod(rest, size)
            axes.append(position)
        indices = np.stack([rest, *axes[::-1]], 1)
    return SparseTensor(indices, values.copy(), shape)


def _check(proto: Any) -> None:
    onnx = require("onnx", "onnx")
    try:
        onnx.checker.check_sparse_tensor(proto)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"The sparse tensor is not valid ONNX: {error}") from error
