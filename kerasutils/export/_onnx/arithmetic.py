"""Elementwise functions that ONNX lacks, accurate to rounding over their whole domains."""

import functools
import math
from collections.abc import Callable

import numpy as np

from kerasutils.export._onnx.graphs import Builder, Node, Value, constant, producer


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


def divide(op: Builder, x: Value, divisor: Value, **_: int) -> Value | None:
    """The processor traps on the lowest integer divided by -1, and takes the process with it."""
    known = constant(divisor)
    if op.dtype not in ("int32", "int64") or (known is not None and (known != -1).all()):
        return None
    one = np.ones((), op.dtype)
    sign = op.Where(op.Equal(divisor, -one), -one, one)
    (y,) = op.again(x, op.Mul(divisor, sign))
    return op.Mul(y, sign)


def sigmoid(op: Builder, x: Value) -> Value | None:
    """onnxruntime's has no digits below 1e-7, which only `silu` can do without."""
    (y,) = op.node.outputs
    is_silu = all(node.op_type == "Mul" and x in node.inputs for node in y.consumers())
    if is_silu and not y.is_graph_output():
        return None
    return op.Reciprocal(op.Add(op.Exp(op.Neg(x)), 1.0))


def reduce_sum(op: Builder, x: Value, *axes: Value, **_: int) -> Value | None:
    """onnxruntime stops at the largest int32, where the frameworks wrap around."""
    if op.dtype != "int32":
        return None
    return op.cast(op.again(op.cast(x, "int64"), *axes)[0], "int32")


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


def log(op: Builder, x: Value) -> Value | None:
    """The converters split `log_sigmoid` in two, and the first half underflows."""
    node = producer(x, "Sigmoid")
    return None if node is None else op.Neg(op.Softplus(op.Neg(node.inputs[0])))
