"""Telling the branches and loop bodies of a frozen graph what their inputs are.

tf2onnx converts each branch alone. It gives an input of unknown shape that of its neighbour, and
cannot see that a weight is a constant, which convolutions and LSTMs need.
"""

from typing import Any

import tensorflow as tf

from kerasutils.export._tensorflow.onnx_functions import BRANCH_KEYS
from kerasutils.export._tensorflow.onnx_internals import graph_of_function


def describe_branch_inputs(frozen: tf.compat.v1.GraphDef) -> None:
    """Write the shapes and constants that each `If` or `While` passes in, in place.

    No two of them may share a function.
    """
    functions = {function.signature.name: function for function in frozen.library.function}
    if not functions:  # Importing the graph would be work for nothing.
        return

    def visit(graph: tf.Graph) -> None:
        for op in graph.get_operations():
            if not op.type.endswith(("If", "While")):
                continue
            if op.type.endswith("If"):
                keys, inputs = BRANCH_KEYS[:2], [(x.shape, x) for x in op.inputs[1:]]
            else:  # A carried value is a constant only if the body passes it on unchanged.
                kept = _unchanged(functions[op.get_attr("body").name])
                keys, pairs = BRANCH_KEYS[2:], enumerate(zip(op.inputs, op.outputs, strict=True))
                inputs = [(y.shape, x if position in kept else None) for position, (x, y) in pairs]
            for name in (op.get_attr(key).name for key in keys):
                for position, (shape, x) in enumerate(inputs):
                    _describe(functions[name], position, shape, x)
                visit(graph_of_function(functions[name]))

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        visit(graph)


def _unchanged(body: Any) -> set[int]:
    """Find the positions at which a loop's body returns its own argument."""
    copies = {f"{n.name}:output:0": n.input[0] for n in body.node_def if n.op == "Identity"}
    signature, found = body.signature, set()
    for position, output in enumerate(signature.output_arg):
        source = body.ret[output.name]
        while source in copies:
            source = copies[source]
        if source == signature.input_arg[position].name:
            found.add(position)
    return found


def _describe(function: Any, position: int, shape: tf.TensorShape, x: tf.Tensor | None) -> None:
    if shape.rank is not None:
        shapes = function.arg_attr[position].attr["_output_shapes"].list.shape
        del shapes[:]
        shapes.append(shape.as_proto())
    while x is not None and x.op.type == "Identity":
        x = x.op.inputs[0]
    if x is None or x.op.type != "Const":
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
