"""Freezing a graph, with only the functions that tf2onnx converts: branches and loop bodies."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kerasutils.backends.extras import require

BRANCH_KEYS = ("then_branch", "else_branch", "body", "cond")


def nodes_in(frozen: tf.compat.v1.GraphDef) -> Iterator[Any]:
    """Go through the nodes of the graph and of every function in its library."""
    yield from frozen.node
    for function in frozen.library.function:
        yield from function.node_def


def freeze(concrete: Any, inputs: list[str], outputs: list[str]) -> tf.compat.v1.GraphDef:
    """Turn the variables of a concrete function into constants, and inline every call."""
    loader = require("tf2onnx", "onnx").tf_loader
    # The usual way registers the frozen functions for the whole process, under names that the next
    # export may use again. The way for large models only gives the graph.
    frozen = loader.from_function(concrete, inputs, outputs, large_model=True)
    frozen = loader.fix_freezing_errors_part2(loader.fix_freezing_errors(frozen))
    # A function that XLA compiles is never inlined. Keras has one for each grouped convolution.
    for marked in (*nodes_in(frozen), *frozen.library.function):
        for key in ("_XlaMustCompile", "_noinline"):
            marked.attr.pop(key, None)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        frozen = loader.tf_optimize(inputs, outputs, graph.as_graph_def(add_shapes=True))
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
