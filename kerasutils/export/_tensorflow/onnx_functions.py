"""Freezing a graph, with only the functions that tf2onnx converts: branches and loop bodies."""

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
