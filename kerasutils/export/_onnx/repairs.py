"""The passes that make a converter's graph standard ONNX, and right in onnxruntime and OpenVINO.

Each fault has a strict xfail on the bare converter or runtime, in tests/export/.
"""

import functools
import inspect
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from kerasutils.backends.onnx_ops import DOMAIN
from kerasutils.backends.trace import current_target
from kerasutils.export._onnx import graphs, lowerings, nonfinite
from kerasutils.export._onnx.graphs import (
    Builder,
    Model,
    Node,
    Value,
    constant,
    dtype_of,
    passes,
    rewrite,
)

_WINDOWS = ("Conv", "MaxPool", "AveragePool")


def repair(model: Model, weights: Collection[Value] = ()) -> None:
    """Lower our own operators and mend the standard ones. `weights` are inputs only for now."""
    lower(model)
    passes().OutputFixPass()(model)
    passes().RemoveUnusedNodesPass()(model)
    graphs.infer_types(model)
    rewrite(model, dict.fromkeys(_WINDOWS, functools.partial(_window, model.graph)))
    nonfinite.keep_nan(model, weights)
    rewrite(model, _REPAIRS)
    passes().RemoveUnusedNodesPass()(model)


def lower(model: Model) -> None:
    """Replace each operator of `onnx_ops` by standard ones, of opset 18 or later."""
    functions = inspect.getmembers(lowerings, inspect.isfunction)
    rules = {"".join(map(str.capitalize, name.split("_"))): rule for name, rule in functions}
    rewrite(model, rules, DOMAIN)
    model.opset_imports.pop(DOMAIN, None)


def _hoist_loop_invariants(
    op: Builder, count: Value, condition: Value, *state: Value, body: Value
) -> list[Value] | None:
    """Have a loop read from outside what it would carry unchanged.

    The converters carry each tensor that a body reads. OpenVINO refuses that, and onnxruntime can
    then neither fold a weight nor spare its copies.
    """
    # A body takes the step and the condition before the state, and gives only the latter back.
    unchanged = [
        i for i in range(len(state)) if graphs.origin(body.outputs[i + 1]) is body.inputs[i + 2]
    ]
    if not unchanged:
        return None
    if len(unchanged) == len(op.node.outputs):
        return list(state)
    for i in reversed(unchanged):
        body.outputs.pop(i + 1)
        body.inputs.pop(i + 2).replace_all_uses_with(state[i])
    carried = [x for i, x in enumerate(state) if i not in unchanged]
    outputs = op.several(len(body.outputs) - 1, "Loop", count, condition, *carried, body=body)
    for i in unchanged:
        outputs.insert(i, state[i])
    return outputs


def _where(op: Builder, condition: Value, x: Value, y: Value) -> Value | None:
    """onnxruntime has no kernel for bools."""
    if dtype_of(x) != "bool":
        return None
    return op.Or(op.And(condition, x), op.And(op.Not(condition), y))


def _one_hot(op: Builder, indices: Value, depth: Value, values: Value, axis: int = -1) -> Value:
    """ONNX counts a negative index from the end, and onnxruntime has kernels for few dtypes."""
    indices = op.cast(indices, "int64")
    indices = op.Where(op.Less(indices, 0), 2**31 - 1, indices)
    depth = op.cast(depth, "int64")
    if dtype_of(values) == "float32":
        return op.again(indices, depth, values)[0]
    return op.Gather(values, op.again(indices, depth, [0, 1])[0])


def _conv_transpose(op: Builder, x: Value, *weights: Value, **_: Any) -> list[Value] | None:
    """In three dimensions, onnxruntime reads past the end of an empty input."""
    if x.shape is not None and len(x.shape) < 5:
        return None
    return op.again(_nonempty(op, x, "A transposed convolution has no input."), *weights)


def _window(
    main_graph: Any, op: Builder, x: Value, *weights: Value, **options: Any
) -> list[Value] | None:
    """Fail on an input shorter than the window. OpenVINO answers, and so does a strided pooling."""
    is_pooled_anyway = not weights and max(options.get("strides", [1])) > 1
    if current_target().has_run_time_sizes and not is_pooled_anyway:
        return None
    is_fixed = x.shape is not None and all(type(size) is int for size in x.shape[2:])
    if (least := _least_input(op.node, 1)) is None or is_fixed or (least <= 1).all():
        return None
    (y, *others), axes = op.again(x, *weights), list(range(2, 2 + len(least)))
    # Even the shape of a convolution's output would cost a copy, so an earlier one is read.
    while (node := x.producer()) is not None and node.graph is op.node.graph:
        is_spatial = axes == list(range(2, 2 + len(axes)))
        if node.op_type == "Transpose" and "perm" in node.attributes:
            axes = [node.attributes["perm"].value[axis] for axis in axes]
        elif is_spatial and (earlier := _least_input(node, least)) is not None:
            least = earlier
        elif not _keeps_sizes(node, axes):
            break
        x = node.inputs[0]
    is_short = op.cast(op.Less(op.Gather(op.Shape(x), axes), least), "int64")
    is_short = op.Greater(op.ReduceSum(is_short, keepdims=0), 0)
    failed = lowerings.check(
        op, is_short, f"The input is too short for the window of {op.node.op_type}."
    )
    if op.node.graph is not main_graph:
        return [lowerings.after(op, y, failed), *others]
    lowerings.fail_at_the_end(op, failed)
    return [y, *others]


def _least_input(node: Node, outputs: Any) -> np.ndarray | None:
    """Give the sizes from which a convolution or a pooling makes so many outputs, if known."""
    options = {name: attribute.value for name, attribute in node.attributes.items()}
    kernel = options.get("kernel_shape")
    if node.op_type == "Conv" and node.inputs[1].shape is not None:
        kernel = node.inputs[1].shape[2:]
    is_plain = options.get("auto_pad", "VALID") in ("VALID", "NOTSET") and not options.get(
        "ceil_mode"
    )
    if node.op_type not in _WINDOWS or not kernel or not is_plain:
        return None
    window = (np.array(kernel) - 1) * options.get("dilations", 1) + 1
    padding = np.reshape(options.get("pads", [0, 0]), (2, -1)).sum(0)
    return (outputs - 1) * np.array(options.get("strides", 1)) + window - padding


def _keeps_sizes(node: Node, axes: list[int]) -> bool:
    """Whether it is an activation, or adds or multiplies by what has size 1 on `axes`."""
    if node.op_type not in ("Add", "Sub", "Mul"):
        return node.op_type in ("Identity", "Relu", "LeakyRelu", "Clip", "Elu", "Tanh", "Sigmoid")
    own, other = (x.shape for x in node.inputs)
    if own is None or other is None or len(other) > len(own):
        return False
    return all([*[1] * (len(own) - len(other)), *other][axis] == 1 for axis in axes)


def _with_wide_indices(
    op: Builder, x: Value, indices: Value, *others: Value, **_: Any
) -> list[Value]:
    """torch's converter leaves the indices in int32, where ONNX needs int64."""
    return op.again(x, op.cast(indices, "int64"), *others)


def _divide(op: Builder, x: Value, divisor: Value, **_: int) -> Value | None:
    """The processor traps on the lowest integer divided by -1, and takes the process with it."""
    known = constant(divisor)
    if op.dtype not in ("int32", "int64") or (known is not None and (known != -1).all()):
        return None
    one = np.ones((), op.dtype)
    sign = op.Where(op.Equal(divisor, -one), -one, one)
    (y,) = op.again(x, op.Mul(divisor, sign))
    return op.Mul(y, sign)


def _sigmoid(op: Builder, x: Value) -> Value | None:
    """onnxruntime's has no digits below 1e-7, which only `silu` can do without."""
    (y,) = op.node.outputs
    is_silu = all(node.op_type == "Mul" and x in node.inputs for node in y.consumers())
    if is_silu and not y.is_graph_output():
        return None
    return op.Reciprocal(op.Add(op.Exp(op.Neg(x)), 1.0))


def _reduce_sum(op: Builder, x: Value, *axes: Value, **_: int) -> Value | None:
    """onnxruntime sums no small integers, and stops at the largest int32 in place of wrapping."""
    if "int" not in op.dtype or "64" in op.dtype:
        return None
    return op.cast(op.again(op.cast(x, "int64"), *axes)[0], op.dtype)


def _log(op: Builder, x: Value) -> Value | None:
    """The converters split `log_sigmoid` in two, and the first half underflows."""
    if (node := graphs.origin(x).producer()) is None or node.op_type != "Sigmoid":
        return None
    return op.Neg(op.Softplus(op.Neg(node.inputs[0])))


def _nonempty(op: Builder, x: Value, message: str) -> Value:
    """Give `x`, to an op that would crash if it were empty. Then this fails first."""
    failed = lowerings.check(op, op.Equal(op.Size(x), 0), message)
    return op.Reshape(x, op.Add(op.Shape(x), op.cast(failed, "int64")))


def _einsum(op: Builder, *operands: Value, equation: str) -> Value | None:
    """onnxruntime's divides by zero on an empty input, and takes the process with it."""
    terms, wanted = _subscripts(equation, operands)
    if wanted is None or any(len(set(term)) < len(term) for term in terms):
        return op.again(
            *(_nonempty(op, x, "This einsum cannot take an empty tensor.") for x in operands)
        )[0]
    (x, labels), *others = zip(operands, terms, strict=True)
    for number, (y, term) in enumerate(others):
        kept = wanted + "".join(terms[number + 2 :])
        x, labels = _contract(
            op, *_summed(op, x, labels, kept + term), *_summed(op, y, term, kept + labels), kept
        )
    return _transposed(op, *_summed(op, x, labels, wanted), wanted)


def _subscripts(equation: str, operands: Sequence[Value]) -> tuple[list[str], str | None]:
    """Label each axis, with digits for "...". Give None for the output if it is not known."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or ("..." in inputs and any(x.shape is None for x in operands)):
        return [], None
    terms, digits, most = inputs.split(","), "9876543210", 0
    for number, (term, x) in enumerate(zip(terms, operands, strict=True)):
        if "..." in term:
            most = max(most, count := len(x.shape) - len(term) + 3)
            terms[number] = term.replace("...", digits[len(digits) - count :])
    return terms, output.replace("...", digits[len(digits) - most :])


def _summed(op: Builder, x: Value, labels: str, kept: str) -> tuple[Value, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    x = op.ReduceSum(x, axes, keepdims=0) if axes else x
    return x, "".join(label for label in labels if label in kept)


def _transposed(op: Builder, x: Value, labels: str, order: str) -> Value:
    return x if labels == order else op.Transpose(x, perm=list(map(labels.index, order)))


def _contract(
    op: Builder, x: Value, of_x: str, y: Value, of_y: str, kept: str
) -> tuple[Value, str]:
    batch = "".join(label for label in of_x if label in of_y and label in kept)
    inner = "".join(label for label in of_x if label in of_y and label not in kept)
    rows = "".join(label for label in of_x if label not in of_y)
    columns = "".join(label for label in of_y if label not in of_x)

    def sizes(tensor: Value, labels: str, group: str) -> list[Value]:
        return [op.Gather(op.Shape(tensor), [labels.index(label)]) for label in group]

    def matrices(tensor: Value, labels: str, *groups: str) -> Value:
        moved = _transposed(op, tensor, labels, batch + "".join(groups))
        if all(len(group) == 1 for group in groups):
            return moved
        merged = [functools.reduce(op.Mul, sizes(tensor, labels, g) or [[1]]) for g in groups]
        return reshaped(moved, *sizes(tensor, labels, batch), *merged)

    def reshaped(tensor: Value, *shape: Value) -> Value:
        if not shape:
            return op.Squeeze(tensor)
        return op.Reshape(tensor, op.Concat(*shape, axis=0), allowzero=1)

    product = op.MatMul(matrices(x, of_x, rows, inner), matrices(y, of_y, inner, columns))
    if not len(rows) == len(columns) == 1:
        leading = sizes(product, batch, batch)
        product = reshaped(product, *leading, *sizes(x, of_x, rows), *sizes(y, of_y, columns))
    return product, batch + rows + columns


_REPAIRS: dict[str, graphs.Rule] = {
    "ConvTranspose": _conv_transpose,
    "Div": _divide,
    "Einsum": _einsum,
    "Log": _log,
    "Mod": _divide,
    "ReduceSum": _reduce_sum,
    "Sigmoid": _sigmoid,
    "Loop": _hoist_loop_invariants,
    "OneHot": _one_hot,
    "GatherND": _with_wide_indices,
    "ScatterND": _with_wide_indices,
    "Where": _where,
}


def repair_for_openvino(model: Model) -> None:
    """Change a finished graph so that OpenVINO answers as onnxruntime does."""
    graphs.infer_types(model)
    divide = functools.partial(_divide_exactly, _made_from_data(model))
    rewrite(model, {"Div": divide, "Mod": divide, "Gather": _checked_gather})


def _checked_gather(op: Builder, x: Value, indices: Value, axis: int = 0) -> list[Value] | None:
    """Make an index out of range fail. OpenVINO would give zeros for it."""
    if constant(indices) is not None:
        return None
    wide = op.cast(indices, "int64")
    # A negative index counts from the end, so it reaches as far as `-1 - index` does.
    largest = op.ReduceMax(op.Max(wide, op.Sub(-1, wide)), keepdims=0)
    excess = op.cast(op.GreaterOrEqual(largest, op.size(x, axis)), "int64")
    # Two vectors that can be added only with no excess. OpenVINO would drop a reshape's check.
    pair = op.Add(op.Range(0, 2, 1), op.Range(0, op.Add(2, excess), 1))
    return op.again(x, op.Add(wide, op.ReduceMin(pair, keepdims=0)))


def _divide_exactly(
    from_data: set[Value], op: Builder, a: Value, b: Value, fmod: int = 0
) -> Value | None:
    """OpenVINO divides integers in float32. Past 2**24 that is wrong, for only some of them."""
    if op.dtype not in ("int32", "int64") or from_data.isdisjoint((a, b)):
        return None  # Sizes are left for OpenVINO's shape inference.
    is_mod = op.node.op_type == "Mod"
    quotient, remainder = _divmod(op, a, b, is_floored=is_mod and not fmod)
    return remainder if is_mod else quotient


def _divmod(op: Builder, a: Value, b: Value, is_floored: bool) -> tuple[Value, Value]:
    """Use only what is exact there: sums, products, and comparisons with zero."""

    def sign(x: Value) -> Value:
        zero = np.zeros((), op.dtype)
        return op.Sub(op.cast(op.Greater(x, zero), op.dtype), op.cast(op.Less(x, zero), op.dtype))

    def left_by(quotient: Value) -> Value:
        return op.Sub(a, op.Mul(quotient, b))

    # What the first guess leaves is small enough to divide, but may be of the wrong sign.
    guess = op.Div(a, b)
    quotient = op.Add(guess, op.Div(left_by(guess), b))
    found, wanted = sign(left_by(quotient)), sign(b if is_floored else a)
    is_wrong = op.cast(op.Less(op.Mul(found, wanted), np.zeros((), op.dtype)), op.dtype)
    quotient = op.Add(quotient, op.Mul(is_wrong, op.Mul(found, sign(b))))
    return quotient, left_by(quotient)


def _made_from_data(model: Model) -> set[Value]:
    """Find the tensors that may depend on the values of an input, and not just on its sizes."""
    found = {x for graph in model.graphs() for x in graph.inputs}
    for node in model.graph.all_nodes():
        reads_values = node.op_type not in ("Shape", "Size")
        if node.op_type in ("If", "Loop") or (reads_values and not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found
