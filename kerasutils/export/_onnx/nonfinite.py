"""Keeping a NaN through the ops in which onnxruntime turns it into an ordinary number.

Each such op is followed by an `If`. Its test is one sum, and only an input that holds a NaN takes
the branch that finds the spoiled elements. Between two convolutions even that sum costs too much,
since it breaks up the runtime's blocked layout. There the input of the first one is checked.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from kerasutils.backends.portable.checks import extreme_of
from kerasutils.backends.trace import current_target
from kerasutils.export._onnx.graphs import Builder, Model, Node, Value, constant, dtype_of, rewrite
from kerasutils.export._onnx.indexing import check

# In a node's `meta`: its framework skips a NaN in `argmax`, and sorts it into no particular place.
UNORDERED = "nan_is_unordered"
# These give finite outputs for finite inputs, short of an overflow, and fill in no missing value.
_FINITE_OPS = frozenset((
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "BatchNormalization", "MaxPool", "AveragePool"),
    *("Add", "Sub", "Mul", "Neg", "Max", "Min", "Clip", "Relu", "LeakyRelu", "PRelu", "Elu"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu", "Identity", "Transpose"),
    *("Reshape", "Squeeze", "Unsqueeze", "Expand", "Concat", "Pad", "Resize"),
))  # fmt: skip


def keep_nan(model: Model, weights: Collection[Value]) -> None:
    """Change a model in place. `weights` are its inputs that will be constants in the file."""
    _check_before_convolutions(model, weights)
    rules = {
        **dict.fromkeys(("MaxPool", "GlobalMaxPool", "ReduceMax"), functools.partial(_extreme, 1)),
        **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
        **dict.fromkeys(("ArgMax", "ArgMin"), _position),
        "ReduceMin": functools.partial(_extreme, -1),
        **dict.fromkeys(("TopK", "Unique")),
    }
    rewrite(model, {name: functools.partial(_guard, rule, weights) for name, rule in rules.items()})


def _guard(
    mend: Callable | None,
    weights: Collection[Value],
    op: Builder,
    *inputs: Value,
    **attributes: Any,
) -> list[Value] | None:
    """Run the node as it is. If its input calls for it, `mend` its outputs, or with None, fail."""
    is_for_openvino = not current_target().has_run_time_sizes  # It gets such conditionals wrong.
    # onnxruntime ranks a NaN above every number, as JAX and torch do.
    is_right = mend is None and not is_for_openvino and not op.node.meta.get(UNORDERED)
    if is_right or "float" not in op.dtype or op.node.meta.get("is_checked"):
        return None
    outputs, (sources, has_convolution) = op.again(*inputs), _sources(inputs[:1], weights)
    # The runtime sums a weight as it loads the file, and a convolution's input is small beside it.
    is_cheaper = sum(x not in weights for x in sources) <= has_convolution
    if mend is _recurrent:  # It makes a NaN of two infinities, and also reads the first states.
        states = filter(None, inputs[5:7])
        is_suspect = _is_not_finite(op, [*(sources if is_cheaper else inputs[:1]), *states])
    elif is_cheaper:
        is_suspect = _is_not_finite(op, sources)
    else:
        is_suspect = op.IsNaN(op.ReduceL1(inputs[0], keepdims=0))
    used = [y.is_graph_output() or bool(y.uses()) for y in op.node.outputs]
    if mend is None or is_for_openvino:
        failed = check(op, is_suspect, f"A NaN has reached {op.node.op_type}, which would hide it.")
        pairs = zip(outputs, used, strict=True)
        return [op.Add(y, op.CastLike(failed, y)) if is_used else y for y, is_used in pairs]

    def mended() -> list[Value]:
        return list(itertools.compress(mend(op, outputs, *inputs, **attributes), used))

    chosen = iter(op.cond(is_suspect, mended, lambda: list(itertools.compress(outputs, used))))
    return [next(chosen) if is_used else y for y, is_used in zip(outputs, used, strict=True)]


def _is_not_finite(op: Builder, tensors: Sequence[Value]) -> Value:
    # OpenVINO cancels a transpose that only an RNN reads. One that stays may round to bfloat16.
    tensors = [
        node.inputs[0] if (node := x.producer()) is not None and node.op_type == "Transpose" else x
        for x in tensors
    ]
    wide = (x if dtype_of(x) == "float32" else op.cast(x, "float32") for x in tensors)
    total = op.Sum(np.float32(0), *(op.ReduceL1(x, keepdims=0) for x in wide))
    return op.Not(op.Less(total, np.float32(math.inf)))


def _extreme(
    sign: int, op: Builder, outputs: list[Value], x: Value, *axes: Value, **_: Any
) -> list:
    marks = op.again(op.Mul(op.cast(op.IsNaN(x), op.dtype), float(sign)), *axes)[0]
    return [op.Where(op.Equal(marks, float(sign)), math.nan, outputs[0]), *outputs[1:]]


def _position(op: Builder, outputs: list[Value], x: Value, **attributes: int) -> list[Value]:
    """The first NaN is both the largest element and the smallest, as in NumPy."""
    if op.node.meta.get(UNORDERED):
        worst = -math.inf if op.node.op_type == "ArgMax" else math.inf
        return op.again(op.Where(op.IsNaN(x), worst, x))
    axis, keepdims = attributes.get("axis", 0), attributes.get("keepdims", 1)
    marks = op.cast(op.IsNaN(x), "int32")
    has_nan = op.cast(op.ReduceMax(marks, [axis], keepdims=keepdims), "bool")
    return [op.Where(has_nan, op.ArgMax(marks, axis=axis, keepdims=keepdims), outputs[0])]


def _recurrent(
    op: Builder, outputs: list[Value], x: Value, kernel: Value, *others: Value, **attributes: Any
) -> list[Value]:
    """A row is NaN from the step on at which a gate is. The axes are `(time, way, batch, unit)`."""
    lengths, states = (*others, None, None)[2], filter(None, others[3:5])
    gates = op.MatMul(kernel, op.Unsqueeze(op.Transpose(x, perm=[0, 2, 1]), [1]))
    if "Relu" in attributes.get("activations", ()):  # The others give a number for an infinity.
        gates = op.Sub(gates, gates)
    is_lost = op.Unsqueeze(op.IsNaN(op.ReduceL1(gates, [2], keepdims=0)), [3])
    if lengths is not None:
        steps = op.Reshape(op.Range(0, op.size(x, 0), 1), [-1, 1, 1, 1])
        is_lost = op.And(is_lost, op.Less(steps, op.Unsqueeze(op.cast(lengths, "int64"), [1])))
    for state in states:
        is_lost = op.Or(is_lost, op.IsNaN(op.ReduceL1(op.Sub(state, state), [2])))
    counts = op.cast(is_lost, "int32")
    total = op.ReduceSum(counts, [0], keepdims=0)
    so_far = op.CumSum(counts, 0) if attributes.get("direction", "forward") == "forward" else total
    pairs = zip(outputs, (so_far, total, total), strict=False)
    return [op.Where(op.cast(count, "bool"), math.nan, y) for y, count in pairs]


def _check_before_convolutions(model: Model, weights: Collection[Value]) -> None:
    """Fail if what a pooled convolution reads is not finite, unless the model may fill that in."""
    pools = [node for node in model.graph if node.op_type == "MaxPool"]
    pools = [node for node in pools if _sources(node.inputs, weights)[1]]
    if not pools or _may_be_filled(pools):
        return
    for pool in pools:
        pool.meta["is_checked"] = True
    sources, _ = _sources([pool.inputs[0] for pool in pools], weights)
    op = Builder(pools[0], "float32", model.meta["numbers"])
    message = "The input of a convolution holds NaN or an infinity, which max pooling would hide."
    failed = check(op, _is_not_finite(op, sources), message)
    for position, y in enumerate(list(model.graph.outputs)):
        model.graph.outputs[position] = spoiled = _spoil(op, y, failed)
        spoiled.type, spoiled.shape = y.type, y.shape
    model.graph.extend(op.nodes)


def _spoil(op: Builder, y: Value, failed: Value) -> Value:
    """Do as `Checks.spoil` does. On a GPU, onnxruntime's check raises nothing."""
    if (dtype := dtype_of(y)) == "bool":
        return op.And(y, op.Not(failed))
    if "float" in dtype:
        return op.Mul(y, op.cast(op.Where(failed, math.nan, 1.0), dtype))
    return op.cond(
        failed, lambda: op.Expand(np.array(extreme_of(dtype), dtype), op.Shape(y)), lambda: y
    )[0]


def _sources(values: Sequence[Value], weights: Collection[Value]) -> tuple[list[Value], bool]:
    """Find tensors whose being finite shows that `values` are, and if a convolution is between."""
    sources, seen, pending, has_convolution = [], set(), list(values), False
    while pending:
        if (x := pending.pop()) in seen or x is None or dtype_of(x).startswith(("int", "bool")):
            continue
        seen.add(x)
        node = x.producer()
        if (known := constant(x)) is not None and not np.isnan(known).any():
            continue  # An infinity there is padding or a mask.
        if node is not None and (node.op_type in _FINITE_OPS or _is_lookup(node, weights)):
            has_convolution |= node.op_type == "Conv"
            pending += node.inputs
        else:
            sources.append(x)
    return sources, has_convolution


def _is_lookup(node: Node, weights: Collection[Value]) -> bool:
    """Whether it reads rows of a table, or divides by a constant."""
    if node.op_type == "Div":
        return (divisor := constant(node.inputs[1])) is not None and bool(divisor.all())
    table = node.inputs[0] if node.op_type == "Gather" else None
    return table is not None and (table in weights or constant(table) is not None)


def _may_be_filled(nodes: list[Node]) -> bool:
    """Whether some later op may put a number in the place of a NaN that these nodes give."""
    later, pending = set(), list(nodes)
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
        return node.op_type in ("IsNaN", "IsInf", "If", "Loop") or node.graph is not nodes[0].graph

    return any(map(fills, later))
