"""Every use of tf2onnx's undocumented parts.

Its documented call runs an optimizer that gives wrong files, and takes no graph that was mended.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from kerasutils._compat.upstream import private_names_of
from kerasutils.export._onnx.failures import SUPPORTED, require_converter

# All but those that change reshapes, since one turns two in a row into a wrong one. onnxruntime
# optimizes the file again when it loads it.
_OPTIMIZERS = (
    "TransposeOptimizer",
    "ConstFoldOptimizer",
    "LoopOptimizer",
    "MergeDuplicatedNodesOptimizer",
    "IdentityOptimizer",
)


@contextlib.contextmanager
def _tf2onnx() -> Iterator[Any]:
    package = require_converter("tf2onnx")
    with private_names_of("tf2onnx", SUPPORTED["tf2onnx"]):
        yield package


def with_constant_variables(concrete: Any, inputs: list[str], outputs: list[str]) -> Any:
    """Give the `GraphDef` of a concrete function, with a constant for each variable."""
    with _tf2onnx() as tf2onnx:
        loader = tf2onnx.tf_loader
        freeze, mends = loader.from_function, loader.fix_freezing_errors
        mends_more = loader.fix_freezing_errors_part2
    # The usual way registers the frozen functions for the whole process, under names that the next
    # export may use again. The way for large models only gives the graph.
    return mends_more(mends(freeze(concrete, inputs, outputs, large_model=True)))


def inlined(graph_def: Any, inputs: list[str], outputs: list[str]) -> Any:
    """Inline the calls in a `GraphDef`, and fold its constants."""
    with _tf2onnx() as tf2onnx:
        optimize = tf2onnx.tf_loader.tf_optimize
    return optimize(inputs, outputs, graph_def)


def graph_of_function(function_def: Any) -> Any:
    """Import a `FunctionDef` with the shapes that tf2onnx will see."""
    with _tf2onnx() as tf2onnx:
        to_graph = tf2onnx.tf_loader.function_def_to_graph
    return to_graph(function_def)


def optimized(graph: Any) -> Any:
    """Run the sound optimizers on one of tf2onnx's graphs, which is used up."""
    with _tf2onnx() as tf2onnx:
        optimizers = {name: getattr(tf2onnx.optimizer, name) for name in _OPTIMIZERS}
        optimize = tf2onnx.optimizer.optimize_graph
    # To catch errors, it would copy the whole graph before each optimizer.
    return optimize(graph, catch_errors=False, optimizers=optimizers)


def node_class() -> type:
    with _tf2onnx() as tf2onnx:
        return tf2onnx.graph.Node
