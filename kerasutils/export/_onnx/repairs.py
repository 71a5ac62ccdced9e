"""The passes that make a converter's graph standard ONNX, and right in onnxruntime.

Each fault has a strict xfail on the bare converter in tests/export/test_converter_faults.py.
"""

from collections.abc import Collection
from typing import Any

from kerasutils.backends.onnx_ops import DOMAIN
from kerasutils.export._onnx import arithmetic, indexing, nonfinite, recurrent
from kerasutils.export._onnx.einsum import einsum
from kerasutils.export._onnx.graphs import (
    Builder,
    Model,
    Rule,
    Value,
    dtype_of,
    infer_types,
    onnx_type,
    origin,
    passes,
    rewrite,
)


def repair(model: Model, weights: Collection[Value] = ()) -> None:
    """Lower our own operators and mend the standard ones. `weights` are inputs only for now."""
    lower(model)
    passes().OutputFixPass()(model)
    passes().RemoveUnusedNodesPass()(model)
    infer_types(model)
    nonfinite.keep_nan(model, weights)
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
    return op.again(indexing.nonempty(op, x, "A transposed convolution has no input."), *weights)


def _with_wide_indices(
    op: Builder, x: Value, indices: Value, *others: Value, **_: Any
) -> list[Value]:
    """torch's converter leaves the indices in int32, where ONNX needs int64."""
    return op.again(x, op.cast(indices, "int64"), *others)


_LOWERINGS: dict[str, Rule] = {
    "BitCast": lambda op, x, to: op.BitCast(x, to=onnx_type(to)),
    "Check": indexing.check,
    "Convolution": lambda op, x, kernel, **options: op.Conv(x, kernel, **options),
    "CumulativeProduct": arithmetic.cumulative_product,
    "Erfc": arithmetic.erfc,
    "ExactReshape": indexing.reshape,
    "Expm1": arithmetic.expm1,
    "FloorDiv": arithmetic.floor_div,
    "FloorMod": arithmetic.floor_mod,
    "Largest": indexing.largest,
    "Log1p": arithmetic.log1p,
    "OneHot": indexing.one_hot,
    "OnePerStep": indexing.one_per_step,
    "Recurrent": recurrent.recurrent,
    "Remainder": arithmetic.remainder,
    "Rfft": arithmetic.rfft,
    "Roll": indexing.roll,
    "SaturatingCast": arithmetic.saturating_cast,
    "ScatterSum": indexing.scatter_sum,
    "Segments": indexing.segments,
    "SignBit": arithmetic.sign_bit,
    "SizesDiffer": indexing.sizes_differ,
    "Sort": indexing.sort,
    "SparseCrossentropy": arithmetic.sparse_crossentropy,
    "Tiles": indexing.tiles,
    "Unchanged": lambda op, x: x,
    "UpdateWindow": indexing.update_window,
    "Window": indexing.window,
}
_REPAIRS: dict[str, Rule] = {
    "ConvTranspose": _conv_transpose,
    "Div": arithmetic.divide,
    "Einsum": einsum,
    "Log": arithmetic.log,
    "Mod": arithmetic.divide,
    "ReduceSum": arithmetic.reduce_sum,
    "Sigmoid": arithmetic.sigmoid,
    "Loop": _hoist_loop_invariants,
    "OneHot": _one_hot,
    "GatherND": _with_wide_indices,
    "ScatterND": _with_wide_indices,
    "Where": _where,
}
