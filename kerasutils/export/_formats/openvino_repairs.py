"""Changing an ONNX graph so that OpenVINO answers as onnxruntime does.

Each fault has a strict xfail on the bare runtime in tests/export/test_openvino_repairs.py.
"""

from typing import Any

import numpy as np

from kerasutils._core.extras import require
from kerasutils.export._onnx.graphs import (
    Steps,
    graphs_in,
    graphs_of,
    nodes_in,
    options_of,
    replace_nodes,
)


def repair(model: Any) -> None:
    """Change an `onnx.ModelProto` in place."""
    _divide_exactly(model)
    _check_indices(model)


def _check_indices(model: Any) -> None:
    """Make an index out of range fail. OpenVINO would give zeros for it."""
    constants = {x.name for graph in graphs_in(model.graph) for x in graph.initializer}
    constants |= {node.output[0] for node in nodes_in(model.graph) if node.op_type == "Constant"}

    def steps_for(node: Any) -> list[Any]:
        if node.op_type != "Gather" or node.input[1] in constants:
            return []
        op, (x, indices), axis = Steps(node), node.input, options_of(node).get("axis", 0)
        wide = op.cast(indices, "int64")
        # A negative index counts from the end, so it reaches as far as `-1 - index` does.
        largest = op.ReduceMax(op.Max(wide, op.Sub(-1, wide)), keepdims=0)
        excess = op.cast(op.GreaterOrEqual(largest, op.size(x, axis)), "int64")
        # Two vectors that can be added only with no excess. OpenVINO would drop a reshape's check.
        pair = op.Add(op.Range(0, 2, 1), op.Range(0, op.Add(2, excess), 1))
        return op.giving(op.Gather(x, op.Add(wide, op.ReduceMin(pair, keepdims=0)), axis=axis))

    replace_nodes(model, steps_for)


def _divide_exactly(model: Any) -> None:
    """OpenVINO divides integers in float32. Past 2**24 that is wrong, for only some of them."""
    from_data = _made_from_data(model.graph)  # Sizes are left for OpenVINO's shape inference.

    def divides_data(node: Any) -> bool:
        return node.op_type in ("Div", "Mod") and not from_data.isdisjoint(node.input)

    def steps_for(node: Any) -> list[Any]:
        if not divides_data(node) or (dtype := integers.get(node.output[0])) is None:
            return []
        op, is_floored = Steps(node), node.op_type == "Mod" and not options_of(node).get("fmod")
        quotient, remainder = _divmod(op, node.input[0], node.input[1], dtype, is_floored)
        return op.giving(quotient if node.op_type == "Div" else remainder)

    if any(map(divides_data, nodes_in(model.graph))):
        integers = _wide_integers(model)
        replace_nodes(model, steps_for)


def _divmod(op: Steps, a: str, b: str, dtype: str, is_floored: bool) -> tuple[str, str]:
    """Use only what is exact there: sums, products, and comparisons with zero."""

    def sign(x: str) -> str:
        zero = np.zeros((), dtype)
        return op.Sub(op.cast(op.Greater(x, zero), dtype), op.cast(op.Less(x, zero), dtype))

    def left_by(quotient: str) -> str:
        return op.Sub(a, op.Mul(quotient, b))

    # What the first guess leaves is small enough to divide, but may be of the wrong sign.
    guess = op.Div(a, b)
    quotient = op.Add(guess, op.Div(left_by(guess), b))
    found, wanted = sign(left_by(quotient)), sign(b if is_floored else a)
    is_wrong = op.cast(op.Less(op.Mul(found, wanted), np.zeros((), dtype)), dtype)
    quotient = op.Add(quotient, op.Mul(is_wrong, op.Mul(found, sign(b))))
    return quotient, left_by(quotient)


def _made_from_data(outermost: Any) -> set[str]:
    """Name the tensors that may depend on the values of an input, and not just on its sizes."""
    names = set()
    for graph in graphs_in(outermost):
        names |= {x.name for x in graph.input}
        for node in graph.node:
            reads_values = node.op_type not in ("Shape", "Size")
            if graphs_of(node) or (reads_values and not names.isdisjoint(node.input)):
                names |= set(node.output)
    return names


def _wide_integers(model: Any) -> dict[str, str]:
    """Give the dtype of each tensor that is an int32 or an int64."""
    onnx = require("onnx", "onnx")
    wide = {onnx.TensorProto.INT32: "int32", onnx.TensorProto.INT64: "int64"}
    graphs = graphs_in(onnx.shape_inference.infer_shapes(model).graph)
    kinds = {
        x.name: x.type.tensor_type.elem_type for g in graphs for x in (*g.value_info, *g.output)
    }
    return {name: wide[kind] for name, kind in kinds.items() if kind in wide}
