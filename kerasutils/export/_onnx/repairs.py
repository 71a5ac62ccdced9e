"""Mending faults that more than one converter's files have.

Each fault has a strict xfail on the bare converter in tests/export/test_converter_faults.py.
"""

from typing import Any

from kerasutils._core.extras import require
from kerasutils.export._onnx.graphs import Steps, graphs_in, options_of, rename, replace_nodes


def repair(model: Any) -> None:
    """Change an `onnx.ModelProto` in place."""
    replace_nodes(model, _without_unchanged_values)
    replace_nodes(model, lambda node: _no_negative_class(node) or _wide_indices(node))
    choose_bools_by_logic(model)
    for graph in list(graphs_in(model.graph))[1:]:
        _give_outputs_their_own_nodes(graph)


def choose_bools_by_logic(model: Any) -> None:
    """jax2onnx and torch write a `Where` between bools, for which onnxruntime has no kernel."""
    values = [x for graph in graphs_in(model.graph) for x in (*graph.value_info, *graph.output)]
    wanted = require("onnx", "onnx").TensorProto.BOOL
    bools = {x.name for x in values if x.type.tensor_type.elem_type == wanted}

    def steps_for(node: Any) -> list[Any]:
        if node.op_type != "Where" or node.output[0] not in bools:
            return []
        op, (condition, x, y) = Steps(node), node.input
        return op.giving(op.Or(op.And(condition, x), op.And(op.Not(condition), y)))

    replace_nodes(model, steps_for)


def _without_unchanged_values(node: Any) -> list[Any]:
    """Have a loop read from outside what it would carry unchanged.

    The converters carry each tensor that a body reads. OpenVINO refuses that, and onnxruntime can
    then neither fold a weight nor spare its copies.
    """
    if node.op_type != "Loop":
        return []
    make_node, body, copies = require("onnx", "onnx").helper.make_node, node.attribute[0].g, []
    sources = {step.output[0]: step.input[0] for step in body.node if step.op_type == "Identity"}
    # A loop's first inputs are its count and its condition; the body returns only the latter.
    positions = range(len(node.input) - 2)
    unchanged = [i for i in positions if body.input[i + 2].name == _source(body, i + 1, sources)]
    if len(unchanged) == len(node.output):  # A loop needs an output. Nothing reads this one now.
        unchanged.pop()
    names = {body.input[i + 2].name: node.input[i + 2] for i in unchanged}
    for i in reversed(unchanged):
        copies.append(make_node("Identity", [node.input[i + 2]], [node.output[i]]))
        del body.input[i + 2], body.output[i + 1], node.input[i + 2], node.output[i]
    for position, value in reversed(list(enumerate(body.value_info))):
        if value.name in names:
            del body.value_info[position]
    rename(body, names)
    return [node, *copies] if copies else []


def _source(graph: Any, position: int, sources: dict[str, str]) -> str:
    name = graph.output[position].name
    while name in sources:
        name = sources[name]
    return name


def _give_outputs_their_own_nodes(graph: Any) -> None:
    """A body may now return a name twice, or one from outside, and ONNX allows neither."""
    make_node = require("onnx", "onnx").helper.make_node
    unclaimed = {name for node in graph.node for name in node.output}
    unclaimed |= {port.name for port in graph.input}
    for position, port in enumerate(graph.output):
        if port.name not in unclaimed:
            name = f"{port.name}/{graph.name}/output_{position}"
            graph.node.append(make_node("Identity", [port.name], [name]))
            port.name = name
        unclaimed.discard(port.name)


def _no_negative_class(node: Any) -> list[Any]:
    """tf2onnx and jax2onnx let `OneHot` count a negative index from the end. It marks no class."""
    if node.op_type != "OneHot":
        return []
    op, (indices, *others) = Steps(node), node.input
    indices = op.cast(indices, "int64")
    indices = op.Where(op.Less(indices, 0), 2**31 - 1, indices)
    return op.giving(op.OneHot(indices, *others, **options_of(node)))


def _wide_indices(node: Any) -> list[Any]:
    """torch's converter leaves the indices of `ScatterND` in int32, where ONNX needs int64."""
    if node.op_type != "ScatterND":
        return []
    op, (x, indices, updates) = Steps(node), node.input
    return op.giving(op.ScatterND(x, op.cast(indices, "int64"), updates, **options_of(node)))
