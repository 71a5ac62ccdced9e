"""Freezing a graph into the form that tf2onnx converts, with functions only for control flow."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kerasutils.export._tensorflow import onnx_internals

BRANCH_KEYS = ("then_branch", "else_branch", "body", "cond")


def nodes_in(frozen: tf.compat.v1.GraphDef) -> Iterator[Any]:
    """Go through the nodes of the graph and of every function in its library."""
    yield from frozen.node
    for function in frozen.library.function:
        yield from function.node_def


def freeze(concrete: Any, inputs: list[str], outputs: list[str]) -> tf.compat.v1.GraphDef:
    """Turn the variables of a concrete function into constants, and inline every call."""
    frozen = onnx_internals.with_constant_variables(concrete, inputs, outputs)
    # A function that XLA compiles is never inlined. Keras has one for each grouped convolution.
    for marked in (*nodes_in(frozen), *frozen.library.function):
        for key in ("_XlaMustCompile", "_noinline"):
            marked.attr.pop(key, None)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        frozen = onnx_internals.inlined(graph.as_graph_def(add_shapes=True), inputs, outputs)
    _unshare_branches(frozen)
    return frozen


def _unshare_branches(frozen: tf.compat.v1.GraphDef) -> None:
    """Give each `If` and `While` functions of its own, in place.

    Two calls of one `tf.function` share its branches, and tf2onnx converts each for one caller.
    """
    functions = {function.signature.name: function for function in frozen.library.function}
    pending = list(frozen.node)
    used: set[str] = set()
    while pending:
        node = pending.pop()
        for reference in (node.attr[key].func for key in BRANCH_KEYS if key in node.attr):
            function = functions[reference.name]
            if reference.name in used:
                function = frozen.library.function.add()
                function.CopyFrom(functions[reference.name])
                reference.name = function.signature.name = f"{reference.name}_copy_{len(used)}"
                functions[reference.name] = function
            used.add(reference.name)
            pending += function.node_def


def describe_branch_inputs(frozen: tf.compat.v1.GraphDef) -> None:
    """Write the shapes and constants that each `If` or `While` passes in, in place.

    tf2onnx converts each branch alone. It gives an input of unknown shape that of its neighbour,
    and cannot see that a weight is a constant, which convolutions and LSTMs need. No two branches
    may share a function.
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
                visit(onnx_internals.graph_of_function(functions[name]))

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
