"""The private parts of TensorFlow and tf2onnx that an export needs.

tf2onnx's documented call runs an optimizer that gives wrong files, and takes no mended graph.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

from kerasutils._compat.upstream import private_name, private_names_of
from kerasutils.export._onnx.files import SUPPORTED, require_converter

_op_callbacks = private_name("tensorflow.python.framework.op_callbacks", ">=2.18,<2.23")
# All but those that change reshapes, since one turns two in a row into a wrong one. onnxruntime
# optimizes the file again when it loads it.
_OPTIMIZERS = ("Transpose", "ConstFold", "Loop", "MergeDuplicatedNodes", "Identity")


@contextlib.contextmanager
def after_each_op(callback: Callable[[Any], None]) -> Iterator[None]:
    """Call back with the outputs of each eager op of this thread."""

    def hear(op: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        callback(outputs)

    _op_callbacks.add_op_callback(hear)
    try:
        yield
    finally:
        _op_callbacks.remove_op_callback(hear)


def _tf2onnx(path: str) -> Any:
    package = require_converter("tf2onnx")
    with private_names_of("tf2onnx", SUPPORTED["tf2onnx"]):
        return operator.attrgetter(path)(package)


def with_constant_variables(concrete: Any, inputs: list[str], outputs: list[str]) -> Any:
    """Give the `GraphDef` of a concrete function, with a constant for each variable."""
    # The usual way registers the frozen functions for the whole process, under names that the next
    # export may use again. The way for large models only gives the graph.
    frozen = _tf2onnx("tf_loader.from_function")(concrete, inputs, outputs, large_model=True)
    frozen = _tf2onnx("tf_loader.fix_freezing_errors")(frozen)
    return _tf2onnx("tf_loader.fix_freezing_errors_part2")(frozen)


def inlined(graph_def: Any, inputs: list[str], outputs: list[str]) -> Any:
    """Inline the calls in a `GraphDef`, and fold its constants."""
    return _tf2onnx("tf_loader.tf_optimize")(inputs, outputs, graph_def)


def graph_of_function(function_def: Any) -> Any:
    """Import a `FunctionDef` with the shapes that tf2onnx will see."""
    return _tf2onnx("tf_loader.function_def_to_graph")(function_def)


def optimized(graph: Any) -> Any:
    """Run the sound optimizers on one of tf2onnx's graphs, which is used up."""
    optimizers = {name: _tf2onnx(f"optimizer.{name}Optimizer") for name in _OPTIMIZERS}
    # To catch errors, it would copy the whole graph before each optimizer.
    return _tf2onnx("optimizer.optimize_graph")(graph, catch_errors=False, optimizers=optimizers)


def node_class() -> type:
    return _tf2onnx("graph.Node")
