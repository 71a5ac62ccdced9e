"""Leaving a frozen graph only the functions that tf2onnx converts: branches and loop bodies."""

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


def inline_compiled_calls(
    frozen: tf.compat.v1.GraphDef, inputs: list[str], outputs: list[str]
) -> tf.compat.v1.GraphDef:
    """Replace each call of a function that XLA compiles with the function's own ops.

    Freezing inlines every other call. Keras makes such a call for a grouped or channels-first
    convolution.
    """
    if not any(node.op.endswith("PartitionedCall") for node in nodes_in(frozen)):
        return frozen
    for marked in (*nodes_in(frozen), *frozen.library.function):
        for key in ("_XlaMustCompile", "_noinline"):
            marked.attr.pop(key, None)
    with tf.Graph().as_default():
        return require("tf2onnx", "onnx").tf_loader.tf_optimize(inputs, outputs, frozen)


def unshare_branches(frozen: tf.compat.v1.GraphDef) -> None:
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
