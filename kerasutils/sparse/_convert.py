"""Making sparse tensors, and converting them: dense arrays, SciPy, ONNX and native types."""

import math
import random as python_random
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.upstream import require
from kerasutils._core.arguments import as_int, as_probability, summarize, to_numpy
from kerasutils._core.sizes import product
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor
from kerasutils.sparse._tensor import INT32_MAX, SparseTensor, canonical, pattern_of, read_shape
from kerasutils.sparse.entries import host_entries, is_sparse, merge_positions
from kerasutils.sparse.portable import Sparse, segment_sum


def convert_to_sparse(x: Any) -> SparseTensor:
    """Return `x` as a canonical `SparseTensor`: sorted, duplicates summed, stored zeros kept.

    >>> a = sparse.convert_to_sparse(np.array([[0, 5], [7, 0]], "float32"))
    >>> ku.constant_value(a.indices).tolist()
    [[0, 1], [1, 0]]

    In compiled code, where the indices are not known, duplicates are sorted but not merged.

    Args:
        x: A SciPy array or matrix in any format, a `tf.SparseTensor`, a JAX BCOO or BCSR, a sparse
            torch tensor, a `SparseTensor`, or a dense array or tensor.
    """
    if isinstance(x, SparseTensor):
        return canonical(x)
    if isinstance(x, keras.Variable):
        x = x.value
    if owner_of(x) is backend.values and backend.values.is_tensor(x):  # Gradients must reach it.
        if is_sparse(x):
            return canonical(SparseTensor(*backend.part(Sparse).from_native(x)))
        indices, _, shape = host_entries(x)
        flat = ops.convert_to_tensor(np.ravel_multi_index(tuple(indices.T), shape))
        return SparseTensor(indices, backend.ops.take(ops.reshape(x, (-1,)), flat), shape)
    return SparseTensor(*host_entries(x))


def to_dense(a: SparseTensor) -> Tensor:
    """Return `a` as a dense backend tensor, of at most 2^31 - 1 elements.

    >>> ku.constant_value(sparse.to_dense(sparse.SparseTensor([[2]], [1.5], (3,)))).tolist()
    [0.0, 0.0, 1.5]
    """
    pattern = pattern_of(a)
    if math.prod(filter(backend.ops.is_fixed, a.shape)) > INT32_MAX:
        raise ValueError(
            f"A dense tensor of shape {a.shape} would have more than {INT32_MAX:,} elements. Keep "
            "it sparse, or use `to_scipy` and slice that."
        )
    flat = ops.cast(pattern.coordinates(0), "int32")
    for axis, size in list(enumerate(a.shape))[1:]:
        flat = flat * size + ops.cast(pattern.coordinates(axis), "int32")
    return backend.ops.reshape(segment_sum(a.values, flat, product(list(a.shape))), list(a.shape))


def to_scipy(a: SparseTensor) -> Any:
    """Return `a` as a canonical `scipy.sparse.coo_array`. Half precision becomes float32.

    >>> sparse.to_scipy(sparse.convert_to_sparse(np.eye(3))).nnz
    3
    """
    pattern_of(a)
    indices, values, shape = host_entries(a)
    if "float" in values.dtype.name and values.itemsize < 4:
        values = values.astype("float32")
    return require("scipy.sparse", "sparse").coo_array((values, tuple(indices.T)), shape, copy=True)


def to_native(a: SparseTensor) -> Any:
    """Return `a` as the backend's own type: `tf.SparseTensor`, JAX's BCOO, or torch's COO.

    >>> tuple(sparse.to_native(sparse.convert_to_sparse(np.eye(3))).shape)
    (3, 3)
    """
    pattern = pattern_of(a := canonical(a))
    return backend.part(Sparse).to_native(pattern, a.values, is_canonical=pattern.is_known)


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


_MAX_ENTRIES = 10**9


def random(shape: Sequence[int], density: float, seed: Any = None) -> SparseTensor:
    """Return a canonical tensor with `round(density * size)` entries, uniform in (0, 1].

    >>> sparse.random((10**6, 10**6), density=1e-10, seed=0).values.shape[0]
    100

    It is drawn on the host, with memory for its entries only, so inside compiled code it is a
    constant.

    Args:
        shape: The dense shape.
        density: The share of positions that hold an entry, from 0 to 1. At most 10^9 may.
        seed: An int or a `keras.random.SeedGenerator`. None follows `keras.utils.set_random_seed`.
    """
    sizes = tuple(as_int(size, "shape") for size in read_shape(shape))
    total = math.prod(sizes)
    count = round(as_probability(density, "density") * total)
    if count > _MAX_ENTRIES:
        raise ValueError(
            f"That is {count:,} entries, and the limit is {_MAX_ENTRIES:,}. Lower `density`."
        )
    if isinstance(seed, keras.random.SeedGenerator):
        rng = np.random.default_rng(to_numpy(seed.next()).astype("uint32"))
    else:
        rng = np.random.default_rng(
            python_random.getrandbits(64) if seed is None else as_int(seed, "seed", 0)
        )

    if 0 < total < 2**63:
        flat = np.sort(rng.choice(total, count, replace=False, shuffle=False))
        indices = np.stack(np.unravel_index(flat, sizes), 1)
    else:  # Too many positions to number, and so too many for draws to collide often.
        indices = np.zeros((0, len(sizes)), "int64")
        while len(indices) < count:
            drawn = rng.integers(0, sizes, (count - len(indices), len(sizes)))
            indices, _ = merge_positions(np.concatenate([indices, drawn]))
    return SparseTensor(indices, (1 - rng.random(count)).astype(keras.config.floatx()), sizes)
