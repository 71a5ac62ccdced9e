"""The sparse tensor, its canonical form, and the checks on what goes into one."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._core.arguments import as_dtype, as_tensor, dtype_of, summarize, to_numpy
from kerasutils._core.sizes import are_fixed, read_size
from kerasutils._trace.checks import check, has_failed, spoiled
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Size, Tensor
from kerasutils.sparse.entries import CoordinateList, merge_positions, merged, sizes_seen
from kerasutils.sparse.portable import Pattern, segment_sum
from kerasutils.utils import constant_value, shape_list, split_dim

INT32_MAX = 2**31 - 1
_ABOUT_INDICES = (
    "Indices count from 0. If `fit` or `predict` cut a graph into batches, use `train_on_batch` or "
    "`predict_on_batch`."
)
_NEEDS_64_BITS = (
    "needs 64-bit integers, and Keras computes with 32-bit ones on this backend. Turn on its "
    "64-bit mode, or use TensorFlow."
)


class SparseTensor(CoordinateList):
    """An immutable sparse tensor of any rank: a list of positions and their values.

    >>> a = sparse.SparseTensor([[0, 1], [1, 0]], [2.0, 3.0], shape=(2, 2))
    >>> ku.constant_value(sparse.to_dense(a)).tolist()
    [[0.0, 2.0], [3.0, 0.0]]

    It lives inside a layer's `call`. Layers and models pass its `indices` and `values` as two
    plain tensors. The entries are kept as given, in any order, and duplicates add up;
    `convert_to_sparse` sorts and merges them. An index out of range fails as `error_if`
    does.

    Args:
        indices: Integers of shape `(nnz, rank)`.
        values: A tensor of shape `(nnz,)`, or a `keras.Variable`, which is read at each use.
        shape: The dense shape: ints, or run-time sizes from `shape_list`.
    """

    __slots__ = ("_pattern", "_values")

    def __init__(self, indices: Any, values: Any, shape: Sequence[Size]) -> None:
        sizes = read_shape(shape)
        self._pattern = Pattern(_read_indices(indices, sizes), sizes)
        self._values = _read_values(values, self._pattern)
        _refuse_narrowing(values, "values", self._pattern)
        if isinstance(values, keras.Variable):  # Read at each use, so that a kept tensor trains.
            self._values = values
        elif not all(backend.ops.is_fixed(x.shape[0]) for x in (self._values, self.indices)):
            # So that a wrong number of them fails at run time, where a single one would broadcast.
            self._values = split_dim(self._values, 0, backend.ops.shape(self.indices)[:1])
        if (seen := sizes_seen.get()) is not None:
            seen.append((*sizes, self.indices.shape[0]))
        if not self._pattern.is_known:
            self._check_at_run_time()

    def _check_at_run_time(self) -> None:
        indices = self.indices
        limits = ops.stack([ops.cast(backend.ops.to_scalar(n), indices.dtype) for n in self.shape])
        message = f"An index is out of range for the shape of its sparse tensor. {_ABOUT_INDICES}"
        if (failed := has_failed((indices < 0) | (indices >= limits), message)) is None:
            return
        (self._values,) = spoiled([self.values], failed)
        if backend.values.is_symbolic(indices):  # So that no kernel sees them before the check.
            self._pattern = Pattern(indices * ops.cast(~failed, indices.dtype), self.shape)

    @property
    def indices(self) -> Tensor:
        """The position of each entry, of shape `(nnz, rank)`."""
        return self._pattern.indices

    @property
    def values(self) -> Tensor:
        """The value of each entry, of shape `(nnz,)`."""
        return as_tensor(self._values, "values")

    @property
    def shape(self) -> tuple[Size, ...]:
        """The dense shape."""
        return self._pattern.shape

    @property
    def dtype(self) -> str:
        """The dtype of the values."""
        return dtype_of(self.values)

    def __repr__(self) -> str:
        return f"SparseTensor(shape={self.shape}, values={summarize(self._values)})"


def from_pattern(pattern: Pattern, values: Any) -> SparseTensor:
    """Make a tensor whose indices need no second check, and whose cache is shared."""
    tensor = object.__new__(SparseTensor)
    tensor._pattern, tensor._values = pattern, _read_values(values, pattern)
    return tensor


def pattern_of(a: Any, name: str = "a", rank: int | None = None) -> Pattern:
    if not isinstance(a, SparseTensor):
        raise TypeError(
            f"`{name}` must be a `SparseTensor`. Received: {summarize(a)}. Pass it through "
            "`convert_to_sparse` first."
        )
    if rank not in (None, len(a.shape)):
        raise ValueError(f"`{name}` must have rank {rank}. Received: shape {a.shape}.")
    return a._pattern


def dense_tensor(x: Any, name: str) -> Tensor:
    """Read an argument that must be a dense tensor inside a layer's `call`."""
    if isinstance(x, keras.KerasTensor):
        raise TypeError(
            f"`{name}` is a `KerasTensor`, but a `SparseTensor` lives inside a layer's `call`. "
            "Pass the indices and values to a layer, and make it there."
        )
    description = owner_of(x).describe(x)
    if description is not None and description.sparse:
        raise TypeError(f"`{name}` must be dense. Received: {summarize(x)}.")
    _refuse_narrowing(x, name)
    return backend.runtime.to_default_device(as_tensor(x, name))


def _keeps_int64() -> bool:
    """Whether Keras's ops leave 64-bit integers as they are. On JAX and torch that is a setting."""
    with backend.runtime.outside_trace():
        return dtype_of(ops.copy(np.zeros(1, "int64"))) == "int64"


def _refuse_narrowing(x: Any, name: str, pattern: Pattern | None = None) -> None:
    """Refuse known integers that would wrap around when this backend narrows them to 32 bits.

    With a `pattern`, the sums of its repeated entries must fit too.
    """
    x = np.array(x) if isinstance(x, list | tuple) and all(type(n) is int for n in x) else x
    description = owner_of(x).describe(x)
    if description is None or description.dtype not in ("int64", "uint64"):
        return
    if owner_of(x).is_symbolic(x) or _keeps_int64():
        return
    host = to_numpy(x)
    if pattern is not None and pattern.is_known and np.abs(host).sum(dtype=float) > INT32_MAX:
        host = merged(to_numpy(pattern.indices), host)[1]
    if (lost := host[host != host.astype(description.dtype.replace("64", "32"))]).size:
        raise ValueError(f"`{name}` comes to {lost[0]}, which {_NEEDS_64_BITS}")


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are known to differ."""
    return backend.ops.is_fixed(a) and backend.ops.is_fixed(b) and a != b


def with_rows(x: Tensor, count: Size) -> Tensor:
    """Give `x`, which must have `count` rows at run time: compiled code would clamp an index."""
    rows = shape_list(x)[0]
    if rows is count or are_fixed(rows, count):
        return x
    is_wrong = ops.not_equal(*map(backend.ops.to_scalar, (rows, count)))
    return check([x], is_wrong, "A dense operand does not fit the shape of the sparse one.")[0]


def read_shape(shape: Any) -> tuple[Size, ...]:
    if isinstance(shape, str) or not hasattr(shape, "__iter__"):
        raise TypeError(f"`shape` must be a tuple of sizes. Received: {summarize(shape)}.")
    sizes = [read_size(size, "shape") for size in shape]
    if not sizes:
        raise ValueError("`shape` is empty, but a sparse tensor needs at least one axis.")
    return tuple(sizes)


def _read_indices(indices: Any, shape: tuple[Size, ...]) -> Tensor:
    if isinstance(indices, list | tuple):
        indices = np.array(indices) if indices else np.zeros((0, len(shape)), "int32")
    elif isinstance(indices, keras.Variable):
        indices = dense_tensor(indices, "indices")
    owner = owner_of(indices)
    description = owner.describe(indices)
    if description is None or not description.dtype.startswith(("int", "uint")):
        raise TypeError(f"`indices` must hold integers. Received: {summarize(indices)}.")
    if description.shape is None or description.shape[1:] not in ((len(shape),), (None,)):
        raise ValueError(
            f"`indices` must have shape (nnz, {len(shape)}), one row for each entry of a tensor of "
            f"shape {shape}. Received: {description}."
        )
    if owner.is_symbolic(indices):
        indices = dense_tensor(indices, "indices")
        if (folded := constant_value(indices)) is not None:
            check_range(folded, shape)
        is_wide = dtype_of(indices) in ("int64", "uint32", "uint64") and _keeps_int64()
        return as_dtype(indices, "int64" if is_wide else "int32")
    host = to_numpy(indices)
    dtype = "int32" if check_range(host, shape) <= INT32_MAX else "int64"
    if dtype == "int64" and not _keeps_int64():
        raise ValueError(f"An index is above {INT32_MAX:,}, so it {_NEEDS_64_BITS}")
    with backend.runtime.outside_trace():  # So that they stay known inside a compiled function.
        # Copied: the cached forms would go stale if the caller wrote to the array.
        return ops.convert_to_tensor(host.astype(dtype), dtype)


def check_range(indices: np.ndarray, shape: tuple[Size, ...]) -> int:
    """Refuse an index that lies outside `shape`, and give the largest."""
    largest = 0
    for axis, size in enumerate(shape if len(indices) else ()):
        low, high = int(indices[:, axis].min()), int(indices[:, axis].max())
        if low < 0 or (backend.ops.is_fixed(size) and high >= size):
            raise ValueError(
                f"The index {low if low < 0 else high} is out of range for axis {axis} of a tensor "
                f"of shape {shape}. {_ABOUT_INDICES}"
            )
        largest = max(largest, high)
    return largest


def _read_values(values: Any, pattern: Pattern) -> Tensor:
    values = dense_tensor(values, "values")
    if len(values.shape) != 1 or differ(values.shape[0], pattern.indices.shape[0]):
        raise ValueError(
            f"`values` must have shape ({pattern.indices.shape[0]},), one for each row of "
            f"`indices`. Received: {summarize(values)}."
        )
    return values


def operand(x: Any, name: str, like: SparseTensor) -> Tensor:
    """Read a dense operand. NumPy's float64 takes the sparse one's float dtype, as a list would."""
    if isinstance(x, np.ndarray) and x.dtype == np.float64 and "float" in like.dtype:
        x = x.astype(like.dtype)
    return dense_tensor(x, name)


def canonical(a: SparseTensor) -> SparseTensor:
    """Sort the entries. Merging duplicates changes a size, so it needs known indices."""
    pattern = pattern_of(a)
    if backend.values.is_symbolic(a.indices):
        order = ops.argsort(a.indices[:, -1])
        for axis in reversed(range(len(a.shape) - 1)):  # Each sort is stable.
            order = backend.ops.take(
                order, ops.argsort(backend.ops.take(a.indices[:, axis], order))
            )
        indices, values = (backend.ops.take(x, order) for x in (a.indices, a.values))
        return from_pattern(Pattern(indices, pattern.shape), values)
    positions, places = merge_positions(backend.values.to_numpy(a.indices))
    if places is None:
        return a
    return SparseTensor(
        positions, segment_sum(a.values, ops.convert_to_tensor(places), len(positions)), a.shape
    )
