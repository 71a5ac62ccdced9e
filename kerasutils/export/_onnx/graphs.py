"""Walking and editing an ONNX graph, whichever converter wrote it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kerasutils._core.extras import require


def graphs_in(graph: Any) -> Iterator[Any]:
    """Give `graph`, and the branches and loop bodies inside it at any depth."""
    yield graph
    for node in graph.node:
        for inner in graphs_of(node):
            yield from graphs_in(inner)


def graphs_of(node: Any) -> list[Any]:
    """Give the branches of an `If`, or the body of a `Loop`."""
    return [field.g for field in node.attribute if field.HasField("g")]


def nodes_in(graph: Any) -> Iterator[Any]:
    return (node for each in graphs_in(graph) for node in each.node)


def options_of(node: Any) -> dict[str, Any]:
    read = require("onnx", "onnx").helper.get_attribute_value
    values = {field.name: read(field) for field in node.attribute}
    return {name: x.decode() if isinstance(x, bytes) else x for name, x in values.items()}


def replace_nodes(model: Any, steps_for: Callable[[Any], list[Any]]) -> None:
    """Replace each node, at any depth, by `steps_for(node)`, unless that is empty."""
    # Inner graphs go first, since inserting a node copies the graphs that it holds.
    for graph in reversed(list(graphs_in(model.graph))):
        for position, node in reversed(list(enumerate(graph.node))):
            if steps := steps_for(node):
                del graph.node[position]
                for step in reversed(steps):
                    graph.node.insert(position, step)


def rename(outermost: Any, names: dict[str, str]) -> None:
    for graph in graphs_in(outermost):
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = names.get(value.name, value.name)
        for node in graph.node:
            for tensors in (node.input, node.output):
                if any(name in names for name in tensors):
                    tensors[:] = [names.get(name, name) for name in tensors]


def drop_unread(graph: Any) -> set[str]:
    """Remove the nodes and constants that no output needs. Give the names that are needed."""
    needed = {output.name for output in graph.output}
    for position, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(node.output):
            del graph.node[position]
        else:
            needed.update(filter(None, node.input), *map(drop_unread, graphs_of(node)))
    for values in (graph.initializer, graph.value_info):
        for position, value in reversed(list(enumerate(values))):
            if value.name not in needed:
                del values[position]
    return needed


class Steps:
    """Writes the nodes that stand for one node. `op.Add(x, 1.0)` adds one and names its result.

    An input may be a tensor's name, an array, a float (which gets `dtype`), or an int or a list of
    them (which get int64, as sizes and axes must).
    """

    def __init__(self, replaced: Any, dtype: str = "float32") -> None:
        self.dtype = dtype
        self.nodes: list[Any] = []
        self._outputs = list(replaced.output)
        self._onnx = require("onnx", "onnx")

    def __getattr__(self, kind: str) -> Callable[..., str]:
        return functools.partial(self._one, kind)

    def _one(self, kind: str, *inputs: Any, **options: Any) -> str:
        return self.several(1, kind, *inputs, **options)[0]

    def several(self, count: int, kind: str, *inputs: Any, **options: Any) -> list[str]:
        """Add a node that has `count` outputs."""
        names = list(map(self._named, inputs))
        outputs = [f"{self._outputs[0]}/{kind}_{len(self.nodes)}_{i}" for i in range(count)]
        self.nodes.append(self._onnx.helper.make_node(kind, names, outputs, **options))
        return outputs

    def _named(self, x: Any) -> str:
        if isinstance(x, str):
            return x
        dtype = getattr(x, "dtype", self.dtype if isinstance(x, float) else "int64")
        return self.Constant(value=self._onnx.numpy_helper.from_array(np.asarray(x, dtype)))

    def cast(self, x: str, dtype: str) -> str:
        return self.Cast(x, to=self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def size(self, x: str, axis: int) -> str:
        return self.Gather(self.Shape(x), axis)

    def vector(self, scalars: Any) -> str:
        """Join integer scalars into an int64 vector."""
        return self.Concat(*(self.Reshape(self.cast(x, "int64"), [1]) for x in scalars), axis=0)

    def giving(self, *results: str) -> list[Any]:
        """Give the nodes, with `results` as the outputs of the node that they replace."""
        make, pairs = self._onnx.helper.make_node, zip(results, self._outputs, strict=True)
        return [*self.nodes, *(make("Identity", [result], [name]) for result, name in pairs)]
