"""Telling the branches of a frozen graph what their inputs are.

tf2onnx converts each branch alone. It gives an input of unknown shape that of its neighbour, and
cannot see that a weight is a constant, which convolutions and LSTMs need.
"""

from collections import Counter
from typing import Any

import tensorflow as tf

from kerasutils.backends.extras import require

_BRANCHES = ("then_branch", "else_branch")


def describe_branch_inputs(frozen: tf.compat.v1.GraphDef) -> None:
    """Write the shapes and constants that each `If` passes into its branches, in place."""
    as_graph = require("tf2onnx", "onnx").tf_loader.function_def_to_graph
    functions = {function.signature.name: function for function in frozen.library.function}
    nodes = [*frozen.node, *(node for f in functions.values() for node in f.node_def)]
    callers = Counter(n.attr[key].func.name for n in nodes for key in _BRANCHES if key in n.attr)
    if not callers:  # Importing the graph would copy every weight for nothing.
        return

    def visit(graph: tf.Graph) -> None:
        for op in graph.get_operations():
            if op.type not in ("If", "StatelessIf"):
                continue
            for name in (op.get_attr(key).name for key in _BRANCHES):
                if callers[name] == 1:  # A second `If` could pass it other shapes and constants.
                    for position, x in enumerate(op.inputs[1:]):
                        _describe(functions[name], position, x)
                    visit(as_graph(functions[name]))

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        visit(graph)


def _describe(function: Any, position: int, x: tf.Tensor) -> None:
    if x.shape.rank is not None:
        shapes = function.arg_attr[position].attr["_output_shapes"].list.shape
        del shapes[:]
        shapes.append(x.shape.as_proto())
    while x.op.type == "Identity":
        x = x.op.inputs[0]
    if x.op.type != "Const":
        return
    argument = function.signature.input_arg[position].name
    reads = [
        (n, i) for n in function.node_def for i, name in enumerate(n.input) if name == argument
    ]
    if reads:
        constant = function.node_def.add(name=f"{argument}/known", op="Const")
        for key in ("dtype", "value"):
            constant.attr[key].CopyFrom(x.op.node_def.attr[key])
        for node, i in reads:
            node.input[i] = f"{constant.name}:output:0"
