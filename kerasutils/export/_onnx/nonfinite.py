"""Keeping a NaN through the ops in which onnxruntime turns it into an ordinary number.

Each such op is followed by an `If`, and only an input that may hold a NaN takes the branch that
finds the spoiled elements. The test is one sum. After a convolution that sum would be large, and
would break up the runtime's blocked layout, so there the test is a bound from earlier tensors.
Where even the `If` costs too much, the file fails instead, unless the model may fill the NaN.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from kerasutils.backends.trace import current_target
from kerasutils.export._onnx.graphs import (
    UNORDERED,
    Builder,
    Model,
    Node,
    Value,
    constant,
    dtype_of,
    rewrite,
)
from kerasutils.export._onnx.lowerings import after, check, fail_at_the_end

# No element that one of these gives is larger than the sum of the largest that it is given.
_SUMS = {
    *("Add", "Sub", "Neg", "Max", "Min", "Clip", "Cast", "MaxPool", "AveragePool", "Pad"),
    *("Relu", "LeakyRelu", "Elu", "Gelu", "HardSwish"),
    *("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Concat", "Gather"),
}
_PRODUCTS = {"Conv", "MatMul", "Mul"}  # Of the first two inputs, plus any bias.
_SATURATING = {"Sigmoid", "HardSigmoid", "Tanh", "Erf"}
_MAX_FACTORS = 6  # A bound with more could overflow for ordinary input.
_FINITE = np.float32(1e38)  # Far enough below the largest float32 for any rounding.


def keep_nan(model: Model, weights: Collection[Value]) -> None:
    """Change a model in place. `weights` are its inputs that will be constants in the file."""
    rules = {
        **dict.fromkeys(("MaxPool", "GlobalMaxPool", "ReduceMax"), _maximum),
        "ReduceMin": _minimum,
        **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
        **dict.fromkeys(("ArgMax", "ArgMin"), _position),
        **dict.fromkeys(("TopK", "Unique")),  # Where a NaN ranks depends on the runtime's version.
    }
    may_fail = {node for node in model.graph if node.op_type in rules and not _may_be_filled(node)}
    guard = functools.partial(_guard, _Bounds(model, weights), may_fail)
    rewrite(model, {name: functools.partial(guard, mend) for name, mend in rules.items()})


class _Bounds:
    """Bounds a tensor by the sizes of the weights and of one tensor before a few convolutions."""

    def __init__(self, model: Model, weights: Collection[Value]) -> None:
        self._varying = set(model.graph.inputs) - set(weights)  # The rest is folded on loading.
        self._factors: dict[Value, int] = {}  # How many sums a tensor's bound multiplies.
        self._roots: dict[Value, set[Value]] = {}  # Those that it has to sum at each call.
        self._convolved: set[Value] = set()
        self.checked: set[Value] = set()  # The file already fails if one of these is not finite.
        for node in model.graph:
            if node.op_type in ("If", "Loop") or not self._varying.isdisjoint(node.inputs):
                self._varying.update(node.outputs)
            if operands := self._operands(y := node.outputs[0]):
                factors = [self._factors.get(x, 1) for x in operands]
                count = sum(factors[:2]) if node.op_type in _PRODUCTS else max(factors)
                self._factors[y] = 0 if node.op_type in _SATURATING else count
                roots = (self._roots.get(x, {x} & self._varying) for x in operands)
                self._roots[y] = set().union(*roots)
                if node.op_type == "Conv" or not self._convolved.isdisjoint(operands):
                    self._convolved.add(y)

    def _operands(self, y: Value) -> list[Value]:
        """Give the floats whose bounds give that of `y`, or none if it has to be measured."""
        if (node := y.producer()) is None or dtype_of(y) != "float32":
            return []
        operands = [x for x in node.inputs if x is not None and "int" not in dtype_of(x)]
        if node.op_type == "Div":
            is_known = (by := constant(operands[-1])) is not None and bool((abs(by) >= 1).all())
        elif node.op_type in _PRODUCTS:
            is_known = y in self._varying
        else:
            slope = abs(node.attributes.get_float("alpha", 1.0))
            is_known = node.op_type in _SUMS | _SATURATING and slope <= 1
        is_modest = all(self._factors.get(x, 1) <= _MAX_FACTORS for x in operands)
        return operands if is_known and is_modest else []

    def is_cheap(self, x: Value) -> bool:
        """Whether the bound of `x` costs less than a sum over `x` itself."""
        if self._factors.get(x, math.inf) > _MAX_FACTORS:
            return False
        return len(self._roots[x]) <= (x in self._convolved)

    def of(self, op: Builder, x: Value) -> tuple[Value, set[Value]]:
        """Give a scalar that no element of `x` exceeds in size, and that is NaN if one may be.

        The tensors that come with it are finite too, if it is.
        """
        covered = set()

        @functools.cache
        def bound(y: Value) -> Value:
            covered.add(y)
            if not (parts := list(map(bound, self._operands(y)))):
                return op.Identity(np.float32(0)) if _is_padding(y) else _total(op, y)
            if (kind := y.producer().op_type) in _SATURATING:
                return op.Add(op.Sub(parts[0], parts[0]), np.float32(1))
            parts = [op.Mul(*parts[:2]), *parts[2:]] if kind in _PRODUCTS else parts
            return op.Sum(*parts) if len(parts) > 1 else parts[0]

        return bound(x) if self.is_cheap(x) else _total(op, x), covered


def _is_padding(x: Value) -> bool:
    """Whether it is a constant that stands for infinity, such as a pooling is padded with."""
    known = constant(x)
    is_extreme = known is not None and bool((abs(known) > _FINITE).all())
    return is_extreme and all(node.op_type not in _PRODUCTS for node in x.consumers())


def _total(op: Builder, x: Value) -> Value:
    if (node := x.producer()) is not None and node.op_type == "Transpose":
        x = node.inputs[0]  # A runtime may cancel a transpose, but not if this reads it too.
    return op.ReduceL1(x if dtype_of(x) == "float32" else op.cast(x, "float32"), keepdims=0)


def _guard(
    bounds: _Bounds,
    may_fail: set[Node],
    mend: Callable | None,
    op: Builder,
    x: Value,
    *others: Value,
    **attributes: Any,
) -> list[Value] | None:
    """Run the node as it is. If its input calls for it, `mend` its outputs, or with None, fail."""
    node, is_for_openvino = op.node, not current_target().has_run_time_sizes
    if "float" not in op.dtype or x in bounds.checked:
        return None
    message = f"The input of {node.op_type} may hold a NaN, which that op would hide."
    size, covered = bounds.of(op, x)
    if mend is _recurrent:  # Its own product with the kernel, or a state, may not be finite.
        kernel, _, _, lengths, *states = (*others, None, None)
        size = op.Sum(op.Mul(size, _total(op, kernel)), *(_total(op, y) for y in states if y))
        if lengths is None and states[0] and not _has_relu(attributes) and node in may_fail:
            failed = check(op, _may_overflow(op, size), message)
            return op.again(x, *others[:4], after(op, states[0], failed), *others[5:])
    outputs, used = op.again(x, *others), [y.is_graph_output() or y.uses() for y in node.outputs]
    if _has_relu(attributes):
        size = op.Add(size, _total(op, outputs[0]))
    is_bound = mend is _recurrent or bounds.is_cheap(x)
    is_suspect = _may_overflow(op, size) if is_bound else op.IsNaN(size)
    if mend in (_maximum, _minimum) and is_bound and node in may_fail:
        bounds.checked |= covered
        fail_at_the_end(op, check(op, is_suspect, message))
        return outputs
    if mend is None or is_for_openvino:  # It gets such conditionals wrong.
        failed = check(op, is_suspect, message)
        return [after(op, y, failed) if u else y for y, u in zip(outputs, used, strict=True)]

    def mended() -> list[Value]:
        return list(itertools.compress(mend(op, outputs, x, *others, **attributes), used))

    chosen = iter(op.cond(is_suspect, mended, lambda: list(itertools.compress(outputs, used))))
    return [next(chosen) if is_used else y for y, is_used in zip(outputs, used, strict=True)]


def _may_overflow(op: Builder, bound: Value) -> Value:
    return op.Not(op.Less(bound, _FINITE))


def _may_be_filled(start: Node) -> bool:
    """Whether some later op may put a number in the place of a NaN that `start` gives."""
    later, pending = set(), [start]
    while pending:
        if (node := pending.pop()) not in later and node.op_type not in ("Shape", "Size"):
            later.add(node)
            pending += node.successors()

    def fills(node: Node) -> bool:
        follows = [x is not None and x.producer() in later for x in node.inputs]
        if node.op_type == "Where":  # By a mask that comes from elsewhere.
            return not follows[0] and not all(follows[1:])
        if node.op_type == "Equal":
            return node.inputs[0] is node.inputs[1]
        return node.op_type in ("IsNaN", "IsInf", "If", "Loop") or node.graph is not start.graph

    return any(map(fills, later))


def _extreme(
    sign: int, op: Builder, outputs: list[Value], x: Value, *axes: Value, **_: Any
) -> list:
    marks = op.again(op.Mul(op.cast(op.IsNaN(x), op.dtype), float(sign)), *axes)[0]
    return [op.Where(op.Equal(marks, float(sign)), math.nan, outputs[0]), *outputs[1:]]


_maximum, _minimum = functools.partial(_extreme, 1), functools.partial(_extreme, -1)


def _position(op: Builder, outputs: list[Value], x: Value, **attributes: int) -> list[Value]:
    """The first NaN is both the largest element and the smallest, as in NumPy."""
    if op.node.meta.get(UNORDERED):
        worst = -math.inf if op.node.op_type == "ArgMax" else math.inf
        return op.again(op.Where(op.IsNaN(x), worst, x))
    axis, keepdims = attributes.get("axis", 0), attributes.get("keepdims", 1)
    marks = op.cast(op.IsNaN(x), "int32")
    has_nan = op.cast(op.ReduceMax(marks, [axis], keepdims=keepdims), "bool")
    return [op.Where(has_nan, op.ArgMax(marks, axis=axis, keepdims=keepdims), outputs[0])]


def _has_relu(attributes: dict[str, Any]) -> bool:
    return "Relu" in attributes.get("activations", ())


def _recurrent(
    op: Builder, outputs: list[Value], x: Value, kernel: Value, *others: Value, **attributes: Any
) -> list[Value]:
    """A row is NaN from the step on at which a gate is. The axes are `(time, way, batch, unit)`."""
    lengths, states = (*others, None, None)[2], list(filter(None, others[3:5]))
    gates = op.MatMul(kernel, op.Unsqueeze(op.Transpose(x, perm=[0, 2, 1]), [1]))
    if _has_relu(attributes):  # The others give a number for an infinity, and never overflow.
        gates, states = op.Sub(gates, gates), [*states, outputs[0]]
    is_lost = op.Unsqueeze(op.IsNaN(op.ReduceL1(gates, [2], keepdims=0)), [3])
    if lengths is not None:
        steps = op.Reshape(op.Range(0, op.size(x, 0), 1), [-1, 1, 1, 1])
        is_lost = op.And(is_lost, op.Less(steps, op.Unsqueeze(op.cast(lengths, "int64"), [1])))
    for state in states:
        is_lost = op.Or(is_lost, op.IsNaN(op.ReduceL1(op.Sub(state, state), [-1])))
    counts = op.cast(is_lost, "int32")
    total = op.ReduceSum(counts, [0], keepdims=0)
    so_far = op.CumSum(counts, 0) if attributes.get("direction", "forward") == "forward" else total
    pairs = zip(outputs, (so_far, total, total), strict=False)
    return [op.Where(op.cast(count, "bool"), math.nan, y) for y, count in pairs]
