"""Moving elements about, at sizes and positions that are known only at run time."""

import math

import ml_dtypes
import numpy as np

from kerasutils.export._onnx.graphs import Builder, Value


def check(op: Builder, failed: Value, message: str) -> Value:
    """ONNX has no assertion, but a runtime refuses sizes that do not broadcast, and names the node.

    An index out of range would not do: on CUDA, onnxruntime's `Gather` gives zero for it.
    """
    other = op.Range(0, op.Add(2, op.cast(failed, "int64")), 1)
    zero = op.ReduceMin(op.Add(np.arange(2), other, name=message), keepdims=0)
    return op.Or(failed, op.cast(zero, "bool"))


def nonempty(op: Builder, x: Value, message: str) -> Value:
    """Give `x`, to an op that would crash if it were empty. Then this fails first."""
    failed = check(op, op.Equal(op.Size(x), 0), message)
    return op.Reshape(x, op.Add(op.Shape(x), op.cast(failed, "int64")))


def reshape(op: Builder, x: Value, *sizes: Value) -> Value:
    """A reshape in which 0 is a size. By default it means "whatever the input has there"."""
    return op.Reshape(x, op.vector(sizes), allowzero=1)


def one_per_step(op: Builder, x: Value, axis: int, step: int, offset: int) -> Value:
    """Give `n` zeros, for an axis of the size `step * n + offset`."""
    return op.ConstantOfShape(op.Div(op.Sub(op.Shape(x, start=axis, end=axis + 1), offset), step))


def sizes_differ(op: Builder, x: Value, y: Value, axis: int, other: int) -> Value:
    return op.Not(op.Equal(op.size(x, axis), op.size(y, other)))


def _fitted(op: Builder, x: Value, start: Value, sizes: Value) -> Value:
    """Move a window's start until it lies inside `x`, as XLA does."""
    return op.Max(op.Min(op.cast(start, "int64"), op.Sub(op.Shape(x), sizes)), 0)


def window(op: Builder, x: Value, *starts_and_sizes: Value) -> Value:
    rank = len(starts_and_sizes) // 2
    sizes = op.vector(starts_and_sizes[rank:])
    start = _fitted(op, x, op.vector(starts_and_sizes[:rank]), sizes)
    return op.Slice(x, start, op.Add(start, sizes))


def update_window(op: Builder, x: Value, update: Value, *starts: Value, depth: int) -> Value:
    """`starts` is one vector, or a scalar for each axis. From `depth` on, `update` spans `x`."""
    if not depth:
        return update
    start = op.Concat(*(op.Reshape(op.cast(part, "int64"), [-1]) for part in starts), axis=0)
    start = _fitted(op, x, start, op.Shape(update))
    places = op.Slice(start, [0], [depth])
    for axis in range(depth):
        offsets = op.Reshape(op.Range(0, op.size(update, axis), 1), [-1] + [1] * (depth - axis))
        places = op.Add(places, op.Mul(offsets, np.eye(depth, dtype="int64")[axis]))
    return op.ScatterND(x, places, update)


def one_hot(op: Builder, indices: Value, depth: Value, on: Value, off: Value, axis: int) -> Value:
    values = op.Concat(op.Reshape(off, [1]), op.Reshape(on, [1]), axis=0)
    return op.OneHot(indices, depth, values, axis=axis)


def scatter_sum(op: Builder, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = op.Expand(op.CastLike(0, updates), op.cast(shape, "int64"))
    return op.ScatterND(zeros, indices, updates, reduction="add")


def roll(op: Builder, x: Value, shifts: Value, axes: list[int]) -> Value:
    shifts = op.Reshape(op.cast(shifts, "int64"), [-1])
    for number, axis in enumerate(axes):
        size = op.size(x, axis)
        sources = op.Sub(op.Range(0, size, 1), op.Gather(shifts, number))
        x = op.Gather(x, op.Mod(sources, op.Max(size, 1)), axis=axis)
    return x


def sort(op: Builder, *tensors: Value, axis: int) -> list[Value]:
    """Sort all of `tensors` by the first, stably and with NaN last."""
    count = op.Reshape(op.size(tensors[0], axis), [1])

    def order_of(keys: Value) -> Value:
        return op.several(2, "TopK", keys, count, axis=axis, largest=0)[1]

    if "float" in op.dtype:
        op.dtype = "float64" if op.dtype == "float64" else "float32"
        keys = op.cast(tensors[0], op.dtype)
        is_nan = op.IsNaN(keys)
        order = order_of(op.Where(is_nan, math.inf, keys))
        nan_last = order_of(op.GatherElements(op.cast(is_nan, "int32"), order, axis=axis))
        order = op.GatherElements(order, nan_last, axis=axis)
    else:
        order = order_of(op.cast(tensors[0], "int64"))
    return [op.GatherElements(x, order, axis=axis) for x in tensors]


def largest(op: Builder, x: Value, count: Value, axis: int) -> list[Value]:
    """Take the largest elements and their positions. As in XLA, -0.0 is below 0.0."""
    keys = x
    if "float" in op.dtype:
        is_negative_zero = op.Equal(op.Reciprocal(x), -math.inf)
        keys = op.Where(is_negative_zero, -float(ml_dtypes.finfo(op.dtype).tiny), x)
    order = op.several(2, "TopK", keys, op.vector([count]), axis=axis)[1]
    return [op.GatherElements(x, order, axis=axis), op.cast(order, "int32")]


def tiles(op: Builder, x: Value, *repeats: Value) -> Value:
    return op.Tile(x, op.vector(repeats)) if repeats else x


def segments(op: Builder, data: Value, ids: Value, count: Value, reduction: str) -> Value:
    """Reduce the rows of `data` by id. A negative id drops its row, and one too large fails."""
    is_float = "float" in op.dtype
    limits = (ml_dtypes.finfo if is_float else np.iinfo)(op.dtype)
    neutral = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction]
    dtype = op.dtype if op.dtype not in ("float16", "bfloat16") else "float32"
    row_shape = op.Slice(op.Shape(data), op.Shape(op.Shape(ids)), [2**31])
    ids, count = op.Reshape(op.cast(ids, "int64"), [-1]), op.vector([count])
    width = op.ReduceProd(op.Concat([1], row_shape, axis=0))
    rows = op.Reshape(op.cast(data, dtype), op.Concat(op.Shape(ids), width, axis=0), allowzero=1)
    # Row 0 of the totals is a spare one, for the dropped rows.
    places = op.Expand(op.Unsqueeze(op.Max(op.Add(ids, 1), 0), [1]), op.Shape(rows))
    start = op.Expand(np.array(neutral, dtype), op.Concat(op.Add(count, 1), width, axis=0))
    totals = op.Slice(op.ScatterElements(start, places, rows, reduction=reduction), [1], [2**62])
    return op.cast(op.Reshape(totals, op.Concat(count, row_shape, axis=0), allowzero=1), op.dtype)
