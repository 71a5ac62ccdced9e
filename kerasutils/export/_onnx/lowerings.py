"""Each of our own operators, in standard ONNX. `FloorMod` is lowered by `floor_mod`, and so on.

A lowering takes a `Builder`, the operator's inputs and its attributes. The elementwise ones are
accurate to rounding over their whole domains.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from kerasutils.backends.trace import current_target
from kerasutils.export._onnx.graphs import (
    Builder,
    Node,
    Value,
    constant,
    dtype_of,
    onnx_type,
)

# For each of ONNX's gates, its position among Keras's.
_GATES = {"RNN": [0], "GRU": [0, 1, 2], "LSTM": [0, 3, 1, 2]}


def _in_full_precision(lowering: Callable[..., Value]) -> Callable[..., Value]:
    """Compute a function of half-precision inputs in float32, as the frameworks do."""

    @functools.wraps(lowering)
    def widened(op: Builder, *inputs: Value) -> Value:
        if (dtype := op.dtype) not in ("float16", "bfloat16"):
            return lowering(op, *inputs)
        op.dtype = "float32"
        return op.cast(lowering(op, *(op.cast(x, "float32") for x in inputs)), dtype)

    return widened


@functools.cache
def _erfc_polynomial(dtype: str) -> np.polynomial.Polynomial:
    """Fit `erfc(x) * exp(x**2) / t` by a polynomial in `t = 2 / (2 + x)`, until `erfc` is zero."""
    degree, end = (22, 26.5) if dtype == "float64" else (9, 10.5)

    def scaled(ts: np.ndarray) -> np.ndarray:
        return np.array([math.erfc(x) * math.exp(x * x) for x in 2 / ts - 2]) / ts

    fit = np.polynomial.Chebyshev.interpolate(scaled, degree, domain=(2 / (2 + end), 1))
    return fit.convert(kind=np.polynomial.Polynomial, domain=fit.domain)


@_in_full_precision
def erfc(op: Builder, x: Value) -> Value:
    """`1 - erf(x)` is far quicker, but zero from 4 on. That is lost in a sum with others."""
    if op.dtype != "float64" and _is_hidden_gelu(op.node):
        return op.Sub(1.0, op.Erf(x))
    polynomial = _erfc_polynomial(op.dtype)
    offset, scale = map(float, polynomial.mapparms())
    t = op.Div(2.0, op.Add(op.Abs(x), 2.0))
    centred = op.Add(op.Mul(t, scale), offset)
    total, *lower = reversed(polynomial.coef.tolist())
    for coefficient in lower:
        total = op.Add(op.Mul(centred, total), coefficient)
    tail = op.Mul(op.Mul(total, t), op.Exp(op.Neg(op.Mul(x, x))))
    tail = op.Where(op.Less(tail, np.finfo(op.dtype).tiny), 0.0, tail)  # As XLA and TensorFlow do.
    return op.Where(op.Less(x, 0.0), op.Sub(2.0, tail), tail)


def _is_hidden_gelu(node: Node) -> bool:
    """Whether this `erfc` is part of a `gelu` that only a layer's weights read, as in an MLP."""
    (y,), factors = node.outputs, list[Value]()
    while (
        len(readers := [x for x in y.consumers() if x.op_type != "Shape"]) == 1
        and not y.is_graph_output()
    ):
        if readers[0].op_type in ("MatMul", "Gemm", "Einsum", "Conv"):
            return factors == [_unscaled(node.inputs[0])]
        if readers[0].op_type == "Mul":
            factors += [
                _unscaled(x) for x in readers[0].inputs if x is not y and constant(x) is None
            ]
        elif readers[0].op_type not in ("Identity", "Reshape", "Transpose", "Unsqueeze"):
            break
        y = readers[0].outputs[0]
    return False


def _unscaled(x: Value) -> Value:
    while (node := x.producer()) is not None and node.op_type in ("Identity", "Neg", "Mul", "Div"):
        variables = [operand for operand in node.inputs if constant(operand) is None]
        if len(variables) != 1:
            break
        (x,) = variables
    return x


@_in_full_precision
def expm1(op: Builder, x: Value) -> Value:
    """`tanh(x / 2) * (exp(x) + 1)` keeps the digits that `exp(x) - 1` loses near zero."""
    general = op.Mul(op.Tanh(op.Mul(x, 0.5)), op.Add(op.Exp(x), 1.0))
    return op.Where(op.Less(op.Abs(x), 1e-20), x, general)  # Its `tanh` would underflow.


@_in_full_precision
def log1p(op: Builder, x: Value) -> Value:
    """Near zero, `log(1 + x)` is corrected by how far the sum was rounded."""
    total = op.Add(x, 1.0)
    kept, plain = op.Sub(total, 1.0), op.Log(total)
    near = op.Where(op.Equal(total, 1.0), x, op.Mul(plain, op.Div(x, kept)))
    return op.Where(op.Less(op.Abs(x), 0.5), near, plain)


@_in_full_precision
def remainder(op: Builder, x: Value, divisor: Value) -> Value:
    """The remainder with the sign of `x`."""
    if "float" in op.dtype:
        return op.Mod(x, divisor, fmod=1)
    # `fmod` would round int64 to a float. XLA's remainder by zero is `x`, as it is here.
    is_zero = op.cast(op.Equal(divisor, np.zeros((), op.dtype)), op.dtype)
    return op.Sub(x, op.Mul(op.Div(x, op.Add(divisor, is_zero)), divisor))


@_in_full_precision
def floor_mod(op: Builder, x: Value, divisor: Value) -> Value:
    """Python's `%`, which has the sign of `divisor`."""
    if "float" not in op.dtype:
        return op.Mod(x, divisor)
    rest = remainder(op, x, divisor)
    has_other_sign = op.Less(op.Mul(op.Sign(rest), op.Sign(divisor)), 0.0)
    return op.Where(has_other_sign, op.Add(rest, divisor), rest)


def sign_bit(op: Builder, x: Value) -> Value:
    """Whether a number that is not NaN has a minus sign. Only its reciprocal shows that of zero."""
    op.dtype = "float64" if op.dtype == "float64" else "float32"
    x = op.cast(x, op.dtype)
    return op.Less(op.Add(x, op.Reciprocal(x)), 0.0)


def saturating_cast(op: Builder, x: Value, to: str) -> Value:
    """XLA's cast to an integer, which stops at its limits and makes 0 of a NaN."""
    x, limits = op.cast(x, "float64"), np.iinfo(to)
    inside = op.Clip(x, np.float64(limits.min), np.float64(limits.max))
    return op.cast(op.Where(op.IsNaN(x), np.float64(0), inside), to)


def floor_div(op: Builder, x: Value, divisor: Value) -> Value:
    """Python's `//` on integers. `Div` rounds toward zero, and `x - x % divisor` may overflow."""
    quotient = op.Div(x, divisor)
    is_exact_or_positive = op.Equal(op.Sub(x, op.Mul(quotient, divisor)), op.Mod(x, divisor))
    return op.Sub(quotient, op.cast(op.Not(is_exact_or_positive), op.dtype))


def rfft(op: Builder, x: Value, length: int) -> list[Value]:
    """Give the real and the imaginary part. A `length` of 0 stands for that of `x`."""
    leading = op.Shape(x, end=-1)
    rows = op.Reshape(x, op.Concat([-1], op.Shape(x, start=-1), [1], axis=0))
    if length.bit_count() != 1:  # onnxruntime loses three digits, unless it is a power of two.
        rows = op.cast(rows, "float64")
    spectra = op.cast(op.DFT(rows, length or None, onesided=1), op.dtype)
    shape = op.Concat(leading, op.Shape(spectra, start=1, end=2), axis=0)
    return [op.Reshape(op.Gather(spectra, part, axis=2), shape, allowzero=1) for part in (0, 1)]


def cumulative_product(op: Builder, x: Value, axis: int) -> Value:
    """Hillis and Steele's scan: step `k` multiplies in what lies `2**k` places before."""
    size = op.size(x, axis)

    def step(number: Value, products: Value) -> Value:
        distance = op.Reshape(op.Min(op.Pow(2, number), size), [1])
        earlier = op.Slice(products, [0], op.Sub(size, distance), [axis])
        head, tail = (
            op.Slice(products, [0], distance, [axis]),
            op.Slice(products, distance, [2**62], [axis]),
        )
        return op.Concat(head, op.Mul(tail, earlier), axis=axis)

    return op.loop(
        op.ReduceSum(op.cast(op.Less(2 ** np.arange(31), size), "int64"), keepdims=0), step, x
    )


def sparse_crossentropy(op: Builder, logits: Value, labels: Value) -> list[Value]:
    """Give each row's loss, and its gradient."""
    logs, labels = op.LogSoftmax(logits), op.Unsqueeze(op.cast(labels, "int64"), [1])
    is_label = op.cast(op.Equal(op.Range(0, op.size(logits, 1), 1), labels), op.dtype)
    loss = op.Neg(op.Squeeze(op.GatherElements(logs, labels, axis=1), [1]))
    return [loss, op.Sub(op.Exp(logs), is_label)]


def check(op: Builder, failed: Value, message: str) -> Value:
    """ONNX has no assertion, but a runtime refuses sizes that do not broadcast, and names the node.

    An index out of range would not do: on CUDA, onnxruntime's `Gather` gives zero for it.
    """
    size = op.Add(2, op.cast(failed, "int64"))
    if _is_foldable(failed):  # A runtime would fail as it loads the file.
        if not current_target().has_run_time_sizes:
            return failed  # OpenVINO folds even a random op. The outputs are still spoiled.
        size = op.Add(size, op.cast(op.RandomUniformLike(np.float32(0), high=0.5), "int64"))
    other = op.Range(0, size, 1)
    zero = op.ReduceMin(op.Add(np.arange(2), other, name=message), keepdims=0)
    return op.Or(failed, op.cast(zero, "bool"))


def after(op: Builder, y: Value, failed: Value) -> Value:
    """Give `y`, computed from a check, which can then not be dropped."""
    return op.Or(y, failed) if dtype_of(y) == "bool" else op.Sub(y, op.CastLike(failed, y))


def fail_at_the_end(op: Builder, failed: Value) -> None:
    """Hang a check on the graph's outputs, where it cannot break up a runtime's blocked layout."""
    graph, end = op.node.graph, Builder(op.node, op.dtype, op.numbers)
    for position, y in enumerate(list(graph.outputs)):
        graph.outputs[position] = checked = after(end, y, failed)
        checked.type, checked.shape = y.type, y.shape
    graph.extend(end.nodes)


def _is_foldable(x: Value, depth: int = 8) -> bool:
    """Whether a few ops compute `x` from constants, as for a `raise` in a branch."""
    if constant(x) is not None or (node := x.producer()) is None or not depth:
        return constant(x) is not None
    operands = filter(None, node.inputs)
    return node.op_type != "If" and all(_is_foldable(y, depth - 1) for y in operands)


def exact_reshape(op: Builder, x: Value, *sizes: Value) -> Value:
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


def nearest_resize(op: Builder, images: Value, sizes: Value) -> Value:
    """Pick pixels by TensorFlow's own float32 steps, since a rounding decides between two."""
    for axis in (1, 2):
        old, new = op.size(images, axis), op.cast(op.Gather(sizes, axis - 1), "int64")
        total, parts = op.cast(old, "float32"), op.cast(new, "float32")
        scale = op.Div(total, parts)
        if not current_target().has_run_time_sizes:  # OpenVINO's quotient can be a rounding off.
            coarse = op.Mul(op.Floor(op.Mul(scale, np.float32(512))), np.float32(1 / 512))
            scale = op.Add(coarse, op.Div(op.Sub(total, op.Mul(coarse, parts)), parts))
        centres = op.Add(op.cast(op.Range(0, new, 1), "float32"), np.float32(0.5))
        sources = op.Min(op.cast(op.Floor(op.Mul(centres, scale)), "int64"), op.Sub(old, 1))
        images = op.Gather(images, sources, axis=axis)
    return images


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


def bit_cast(op: Builder, x: Value, to: str) -> Value:
    return op.BitCast(x, to=onnx_type(to))


def convolution(op: Builder, x: Value, kernel: Value, **options: Any) -> Value:
    return op.Conv(x, kernel, **options)


def unchanged(op: Builder, x: Value) -> Value:
    return x


def recurrent(op: Builder, x: Value, *others: Value, **options: Any) -> list[Value]:
    """Keras's three stock cells, as ONNX's `RNN`, `GRU` and `LSTM`.

    onnxruntime's kernels abort the process on an empty input. So with no step this fails, as Keras
    does, and an empty batch is given a row of zeros.
    """
    rows = op.Shape(op.Gather(x, 0, axis=1, name="A recurrent layer needs a step."), end=1)
    missing = op.Max(op.Sub(1, rows), 0)

    def filled(tensor: Value) -> Value:
        zeros = op.Expand(0.0, op.Concat(missing, op.Shape(tensor, start=1), axis=0))
        return op.Concat(op.cast(tensor, op.dtype), zeros, axis=0)

    weights, states_and_mask = others[:3], map(filled, others[3:])
    results = _recurrent(op, filled(x), *weights, *states_and_mask, **options)
    return [op.Slice(result, [0], rows, [0]) for result in results]


def _recurrent(
    op: Builder,
    x: Value,
    kernel: Value,
    recurrent_kernel: Value,
    bias: Value,
    *states_and_mask: Value,
    kind: str,
    units: int,
    activations: str,
    resets_after: int,
    backwards: int,
    masked: str,
) -> list[Value]:
    """Give the outputs in the order of the steps, the last of them, and the last states.

    Args:
        x: `(batch, time, features)`. The weights are laid out as in Keras.
        masked: What a masked step gives: "zeros", the "output" before it, the "state" before it,
            or "none" if no mask follows the states.
    """
    first = list(states_and_mask[: 2 if kind == "LSTM" else 1])
    weights = _cell_weights(op, kernel, recurrent_kernel, bias, _GATES[kind], units, resets_after)
    options: dict[str, Any] = {"hidden_size": units, "activations": activations.split()}
    options |= {"linear_before_reset": resets_after} if kind == "GRU" else {}

    def in_order(sequences: Value) -> Value:
        return op.Slice(sequences, [-1], [-(2**62)], [1], [-1]) if backwards else sequences

    def run(x: Value, lengths: Value) -> list[Value]:
        starts = [op.Unsqueeze(state, [0]) for state in first]
        x = op.Transpose(x, perm=[1, 0, 2])
        ys, *last = op.several(1 + len(first), kind, x, *weights, lengths, *starts, **options)
        ys = op.Transpose(op.Squeeze(ys, [1]), perm=[1, 0, 2])
        return [ys, *(op.Squeeze(state, [0]) for state in last)]

    if masked == "none":
        ys, *last = run(in_order(x), None)
        return [ys, last[0], *last]

    # ONNX knows only padding at the end, so each row's live steps are moved to its front.
    is_live = op.cast(in_order(states_and_mask[-1]), "int64")
    length = op.size(x, 1)
    ranks = op.Sub(op.Range(0, length, 1), op.Mul(is_live, length))
    order = op.several(2, "TopK", ranks, op.Reshape(length, [1]), axis=1, largest=0)[1]
    counts = op.ReduceSum(is_live, [1])
    # A row with no live step takes one anyway, since runtimes differ on what none would give.
    lengths = op.cast(op.Max(op.Squeeze(counts, [1]), 1), "int32")
    ys, *last = run(_pick(op, in_order(x), order), lengths)
    last = [op.Where(op.Greater(counts, 0), *pair) for pair in zip(last, first, strict=True)]

    # Each step shows the output of the latest live one, counted from 1. At 0 lies `blank`.
    latest = op.CumSum(is_live, 1)
    latest = op.Mul(latest, is_live) if masked == "zeros" else latest
    blank = first[0] if masked == "state" else op.Expand(0.0, op.Shape(first[0]))
    ys = _pick(op, op.Concat(op.Unsqueeze(blank, [1]), ys, axis=1), latest)
    is_shown = op.Greater(op.Gather(latest, [-1], axis=1), 0)
    return [ys, op.Where(is_shown, last[0], blank), *last]


def _pick(op: Builder, sequences: Value, steps: Value) -> Value:
    return op.GatherND(sequences, op.Unsqueeze(steps, [2]), batch_dims=1)


def _cell_weights(
    op: Builder,
    kernel: Value,
    recurrent_kernel: Value,
    bias: Value,
    gates: list[int],
    units: int,
    has_two_biases: int,
) -> list[Value]:
    """Lay the weights out for ONNX. A runtime does this once, when it loads the file."""

    def reordered(x: Value) -> Value:
        if gates == sorted(gates):
            return x
        return op.Gather(x, [gate * units + i for gate in gates for i in range(units)])

    matrices = [reordered(op.Transpose(x, perm=[1, 0])) for x in (kernel, recurrent_kernel)]
    if not has_two_biases:
        bias = op.Pad(reordered(bias), [0, len(gates) * units])
    return [*(op.Unsqueeze(x, [0]) for x in matrices), op.Reshape(bias, [1, -1])]
