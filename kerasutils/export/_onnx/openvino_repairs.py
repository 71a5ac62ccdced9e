"""Changing an ONNX graph so that OpenVINO answers as onnxruntime does.

Each fault has a strict xfail on the bare runtime in tests/export/test_openvino_repairs.py.
"""

import functools

import numpy as np

from kerasutils.export._onnx.graphs import (
    Builder,
    Model,
    Value,
    constant,
    infer_types,
    rewrite,
)


def repair(model: Model) -> None:
    infer_types(model)
    divide = functools.partial(_divide, _made_from_data(model))
    rewrite(model, {"Div": divide, "Mod": divide, "Gather": _gather})


def _gather(op: Builder, x: Value, indices: Value, axis: int = 0) -> list[Value] | None:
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


def _divide(from_data: set[Value], op: Builder, a: Value, b: Value, fmod: int = 0) -> Value | None:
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
