"""The passes that make a converter's graph standard ONNX, and right in onnxruntime.

Each fault has a strict xfail on the bare converter in tests/export/test_converter_faults.py.
"""

from kerasutils.backends.onnx_ops import DOMAIN
from kerasutils.export._onnx import arithmetic, indexing, recurrent
from kerasutils.export._onnx.graphs import (
    Builder,
    Model,
    Rule,
    Value,
    dtype_of,
    infer_types,
    origin,
    passes,
    rewrite,
)


def repair(model: Model) -> None:
    """Lower our own operators and mend the standard ones, in place."""
    lower(model)
    passes().OutputFixPass()(model)
    infer_types(model)
    rewrite(model, _REPAIRS)
    passes().RemoveUnusedNodesPass()(model)


def lower(model: Model) -> None:
    """Replace each operator of `onnx_ops` by standard ones, of opset 18 or later."""
    rewrite(model, _LOWERINGS, DOMAIN)
    model.opset_imports.pop(DOMAIN, None)


def _hoist_loop_invariants(
    op: Builder, count: Value, condition: Value, *state: Value, body: Value
) -> list[Value] | None:
    """Have a loop read from outside what it would carry unchanged.

    The converters carry each tensor that a body reads. OpenVINO refuses that, and onnxruntime can
    then neither fold a weight nor spare its copies.
    """
    # A body takes the step and the condition before the state, and gives only the latter back.
    unchanged = [i for i in range(len(state)) if origin(body.outputs[i + 1]) is body.inputs[i + 2]]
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


def _one_hot(op: Builder, indices: Value, *others: Value, axis: int = -1) -> list[Value]:
    """ONNX counts a negative index from the end. In Keras it marks no class."""
    indices = op.cast(indices, "int64")
    return op.again(op.Where(op.Less(indices, 0), 2**31 - 1, indices), *others)


def _scatter(op: Builder, x: Value, indices: Value, updates: Value, **_: str) -> list[Value]:
    """torch's converter leaves the indices in int32, where ONNX needs int64."""
    return op.again(x, op.cast(indices, "int64"), updates)


_LOWERINGS: dict[str, Rule] = {
    "Check": indexing.check,
    "Erfc": arithmetic.erfc,
    "ErfcOfGelu": arithmetic.erfc_of_gelu,
    "ExactReshape": indexing.reshape,
    "Expm1": arithmetic.expm1,
    "FloorDiv": arithmetic.floor_div,
    "FloorMod": arithmetic.floor_mod,
    "Largest": indexing.largest,
    "Log1p": arithmetic.log1p,
    "OnePerStep": indexing.one_per_step,
    "Recurrent": recurrent.recurrent,
    "Remainder": arithmetic.remainder,
    "Roll": indexing.roll,
    "Segments": indexing.segments,
    "SignBit": arithmetic.sign_bit,
    "SizesDiffer": indexing.sizes_differ,
    "Sort": indexing.sort,
    "Tiles": indexing.tiles,
    "Unchanged": lambda op, x: x,
    "UpdateWindow": indexing.update_window,
    "Window": indexing.window,
}
_REPAIRS: dict[str, Rule] = {
    "Loop": _hoist_loop_invariants,
    "OneHot": _one_hot,
    "ScatterND": _scatter,
    "Where": _where,
}
