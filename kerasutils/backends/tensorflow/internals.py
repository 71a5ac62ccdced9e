"""Every use of TensorFlow's private API. tests/compat/test_private_apis.py fails if one moves."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from kerasutils._compat.upstream import private_name, private_names_of
from kerasutils.backends.trace import Slot

_TRIED = ">=2.20,<2.23"

# The public way to this class, `type(tf.constant(0))`, would start the runtime at import.
EagerTensor = private_name("tensorflow:__internal__.EagerTensor", _TRIED)
# `tf.init_scope` stays in graph mode inside a `tf.Graph`, where it would add ops.
eager_mode = private_name("tensorflow:__internal__.eager_context.eager_mode", _TRIED)
_enclosing_xla_context = private_name("tensorflow:__internal__.get_enclosing_xla_context", _TRIED)
# A tape around a compiled function traces the backward pass outside the context of the forward one.
resumed_xla_context = Slot[Any](None)


def xla_context() -> Any:
    """Give None unless the function being traced is for XLA, which nothing public tells."""
    return _enclosing_xla_context() or resumed_xla_context.get()


def is_branch_or_step(graph: Any) -> bool:
    """Whether `graph` is a branch of one of TensorFlow's conditionals, or the body of a loop."""
    return getattr(graph, "is_control_flow_graph", False)


def called_graph(op: tf.Operation, attr: str, position: int | None = None) -> Any:
    """Return the graph of the function that `op` names in `attr`, or None if it is not at hand.

    `position` picks from a list of functions. The public route serialises the whole graph first.
    """
    named = op.get_attr(attr)
    graph, name = op.graph, (named if position is None else named[position]).name
    while graph is not None:
        if (function := graph._get_function(name)) is not None:
            return function.graph
        graph = getattr(graph, "outer_graph", None)
    return None


def variable_name(graph: Any, handle: tf.Tensor) -> str | None:
    """Name the variable behind a captured handle. `graph.variables` is empty until tracing ends."""
    for variable in graph._watched_variables:
        if getattr(variable, "_handle", None) is handle:
            return variable.name.removesuffix(":0").rpartition("/")[2]
    return None


def add_branch_outputs(graph: Any, tensors: list[tf.Tensor]) -> None:
    """Append to the last list that a branch returned, before `tf.cond` has made its op.

    The public route, a concrete function for each branch, makes tracing a gradient quadratic in
    the nesting depth.
    """
    graph.outputs.extend(tensors)
    graph.structured_outputs[-1].extend(tensors)
    graph.inputs = list(graph.internal_captures)


def share_functions(source: Any, target: Any) -> None:
    """Let the graph `target` hold the branches, loop bodies and functions that `source` holds."""
    for function in source._functions.values():
        target._add_function_recursive(function)


def _xla() -> Any:
    """Give XLA's own ops, which `tf.raw_ops` leaves out."""
    with private_names_of("tensorflow", _TRIED):
        from tensorflow.compiler.tf2xla.python import xla
    return xla


def opaque(x: tf.Tensor) -> tf.Tensor:
    """Give `x` through an op that XLA does not look past."""
    (y,) = _xla().optimization_barrier(x)
    y.set_shape(x.shape)
    return y


def update_block(x: tf.Tensor, start: tf.Tensor, block: tf.Tensor) -> tf.Tensor:
    """Give `x` with `block` from `start` on, with the one op that XLA is sure to do in place."""
    updated = _xla().dynamic_update_slice(x, block, start)
    updated.set_shape(x.shape)
    return updated


def update_slice(stack: tf.Tensor, index: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return update_block(stack, tf.stack([index, *[0] * value.shape.rank]), value[None])


# Nothing public tells which outer tensor a placeholder of a function stands for.
_FuncGraph = private_name("tensorflow:__internal__.FuncGraph", _TRIED)
_captures = private_name("tensorflow:__internal__.FuncGraph.captures.fget", _TRIED)


def captures_of(graph: tf.Graph) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Give each outer tensor that `graph` reads, with the placeholder that stands for it."""
    return _captures(graph) if isinstance(graph, _FuncGraph) else []


# Whether a `GradientTape` or a `ForwardAccumulator` is open.
is_tape_recording = private_name("tensorflow.python.eager.record:could_possibly_record", _TRIED)
# How many tapes would record an op on these tensors: 0, 1, or 2 for more or a persistent one.
tapes_watching = private_name(
    "tensorflow.python.ops.gradients_util:PossibleTapeGradientTypes", _TRIED
)
_pack_tangents = private_name("tensorflow.python.eager.forwardprop_util:pack_tangents", _TRIED)


def record_read(variable: tf.Variable, read: tf.Tensor) -> None:
    """Have the open tapes take `read` for a read of `variable`."""
    with private_names_of("tensorflow", _TRIED):
        from tensorflow.python.eager.record import record_operation_backprop_only
        from tensorflow.python.eager.tape import variable_accessed
    variable_accessed(variable)
    record_operation_backprop_only("ReadVariableOp", [read], [variable.handle], lambda x: [x])


def as_read(variable: tf.Variable, value: tf.Tensor) -> tf.Tensor:
    record_read(variable, read := tf.identity(value))
    read.handle = variable.handle  # A tape asks Keras's variable for it, which asks its value.
    return read


def has_tangents(tensors: Iterable[Any]) -> bool:
    """Whether a `ForwardAccumulator` follows any of `tensors`."""
    dense = (x for x in tensors if isinstance(x, tf.Tensor))
    return is_tape_recording() and bool(_pack_tangents(list(dense)).tangents)


def refuse_tangents(tensors: Iterable[Any]) -> None:
    """Keep forward mode out of an op where TensorFlow would fail, or lose the tangent."""
    if has_tangents(tensors):
        raise ValueError(
            "A `ForwardAccumulator` cannot follow this loop, conditional or route while it is "
            "being traced. Open the accumulator outside the `tf.function`, or run eagerly."
        )


def _graphs_being_traced() -> Iterator[tf.Graph]:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield graph
        graph = graph.outer_graph


def is_being_vectorized() -> bool:
    """Whether `tf.vectorized_map` is tracing. Only the name of its scope tells."""
    scopes = (graph.get_name_scope() for graph in _graphs_being_traced())
    return any(re.search(r"(^|/)loop_body(_\d+)?(/|$)", scope) for scope in scopes)


def is_higher_order() -> bool:
    """Whether several tapes or accumulators follow the code being traced."""
    operations = (op for graph in _graphs_being_traced() for op in graph.get_operations())
    return is_tape_recording() and tapes_watching([y for op in operations for y in op.outputs]) > 1
