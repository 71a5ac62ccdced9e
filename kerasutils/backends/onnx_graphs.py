"""Editing an ONNX file, whichever converter wrote it."""

from collections.abc import Callable, Iterator
from typing import Any

from kerasutils.backends.extras import require
from kerasutils.backends.types import ExportJob


def graphs_in(graph: Any) -> Iterator[Any]:
    """Give `graph`, and the branches and loop bodies inside it at any depth."""
    yield graph
    for node in graph.node:
        for field in node.attribute:
            if field.HasField("g"):
                yield from graphs_in(field.g)


def replace_nodes(model: Any, steps_for: Callable[[Any], list[Any]]) -> None:
    """Replace each node, at any depth, by `steps_for(node)`, unless that is empty."""
    # Inner graphs go first, since inserting a node copies the graphs that it holds.
    for graph in reversed(list(graphs_in(model.graph))):
        for position, node in reversed(list(enumerate(graph.node))):
            if steps := steps_for(node):
                del graph.node[position]
                for step in reversed(steps):
                    graph.node.insert(position, step)


def drop_unchanged_loop_values(model: Any) -> None:
    """Have each loop read from outside what it would carry unchanged. OpenVINO refuses those."""
    node_of = require("onnx", "onnx").helper.make_node

    def steps_for(node: Any) -> list[Any]:
        if node.op_type != "Loop":
            return []
        body, copies = node.attribute[0].g, []
        # A loop's first inputs are its count and its condition; the body returns only the latter.
        for i in reversed(range(len(node.input) - 2)):
            if body.input[i + 2].name == body.output[i + 1].name:
                _rename(body, {body.input[i + 2].name: node.input[i + 2]})
                copies.append(node_of("Identity", [node.input[i + 2]], [node.output[i]]))
                del body.input[i + 2], body.output[i + 1], node.input[i + 2], node.output[i]
        return [node, *(copy for copy in copies if copy.output[0] in read)] if copies else []

    read = _names_read(model.graph)
    replace_nodes(model, steps_for)
    read = _names_read(model.graph)
    for position, weight in reversed(list(enumerate(model.graph.initializer))):
        if weight.name not in read:
            del model.graph.initializer[position]


def unmark_negative_classes(model: Any) -> None:
    """Have `OneHot` mark no class for a negative index. ONNX would count it from the end."""
    onnx = require("onnx", "onnx")
    node_of = onnx.helper.make_node

    def steps_for(node: Any) -> list[Any]:
        if node.op_type != "OneHot":
            return []
        wide, zero, beyond, is_negative, kept = (f"{node.output[0]}_step{i}" for i in range(5))
        given, node.input[0] = node.input[0], kept
        return [
            node_of("Cast", [given], [wide], to=onnx.TensorProto.INT64),
            node_of("Constant", [], [zero], value_int=0),
            node_of("Constant", [], [beyond], value_int=2**31 - 1),
            node_of("Less", [wide, zero], [is_negative]),
            node_of("Where", [is_negative, beyond, wide], [kept]),
            node,
        ]

    replace_nodes(model, steps_for)


def widen_scatter_indices(model: Any) -> None:
    """Give each `ScatterND` the int64 indices that it needs. torch's converter keeps int32 ones."""
    onnx = require("onnx", "onnx")

    def steps_for(node: Any) -> list[Any]:
        if node.op_type != "ScatterND":
            return []
        given, node.input[1] = node.input[1], f"{node.output[0]}_indices"
        return [
            onnx.helper.make_node("Cast", [given], [node.input[1]], to=onnx.TensorProto.INT64),
            node,
        ]

    replace_nodes(model, steps_for)


def _names_read(outermost: Any) -> set[str]:
    graphs = list(graphs_in(outermost))
    by_nodes = {name for graph in graphs for node in graph.node for name in node.input}
    return by_nodes | {output.name for graph in graphs for output in graph.output}


def save(model: Any, job: ExportJob) -> None:
    """Write one file, with the job's names and input dtypes, so that every backend's is alike."""
    helper, graph = require("onnx", "onnx").helper, model.graph
    names = [*(x.name for x in job.inputs), *job.output_names]
    _rename(graph, {name: f"{name}/inner" for name in names})
    for port, x in zip(graph.input, job.inputs, strict=True):
        # JAX narrows 64-bit inputs, so the file converts what its caller gives.
        tensor_type = port.type.tensor_type
        given = helper.np_dtype_to_tensor_dtype(x.example.dtype)
        if given == tensor_type.elem_type:
            _rename(graph, {port.name: x.name})
        else:
            graph.node.insert(
                0, helper.make_node("Cast", [x.name], [port.name], to=tensor_type.elem_type)
            )
            port.name, tensor_type.elem_type = x.name, given
    for port, name in zip(graph.output, job.output_names, strict=True):
        graph.node.append(helper.make_node("Identity", [port.name], [name]))
        port.name = name
    # The converters' own writers would put large weights in a second file.
    job.path.write_bytes(model.SerializeToString())


def _rename(outermost: Any, names: dict[str, str]) -> None:
    for graph in graphs_in(outermost):
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = names.get(value.name, value.name)
        for node in graph.node:
            for tensors in (node.input, node.output):
                tensors[:] = [names.get(name, name) for name in tensors]
