"""Editing a function's graph once it has been traced, for which TensorFlow has no public API.

tests/compat/test_trainer_hook.py fails if a name moves.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils._compat.upstream import private_name


def _private(name: str) -> Any:
    return private_name(f"tensorflow.python.{name}", ">=2.20,<2.23")


_resource_inputs = _private("framework.auto_control_deps_utils:get_read_write_resource_inputs")
_XLAContext = _private("ops.control_flow_ops:XLAControlFlowContext")
_ResourceVariable = _private("ops.resource_variable_ops:ResourceVariable")
_handle_data = _private("ops.resource_variable_ops:get_eager_safe_handle_data")
is_saving = _private("saved_model.save_context:in_save_context")
_custom_gradient = _private("ops:custom_gradient")
_PFor = _private("ops.parallel_for.pfor:PFor")


def enclosing_graphs() -> list[Any]:
    """Give the graphs that are being traced, innermost first, and then the global one."""
    graphs = [tf.compat.v1.get_default_graph()]
    while graphs[-1].building_function:
        graphs.append(graphs[-1].outer_graph)
    return graphs


def has_xla_context(graph: Any) -> bool:
    """Whether `jit_compile` has marked `graph`: the compiled function's own, or its caller's."""
    return isinstance(graph._get_control_flow_context(), _XLAContext)


@contextlib.contextmanager
def retracing_functions() -> Iterator[object]:
    """Have each `tf.function` traced anew. The traces are keyed by the `id` of what this gives."""
    context = _XLAContext()
    context.RequiresUniqueFunctionRetracing = lambda: True
    context.Enter()
    try:
        yield context
    finally:
        context.Exit()


def when_traced(graph: Any, callback: Callable[[], None]) -> None:
    """Call `callback` when the function's Python has returned, while `graph` is still open."""
    if graph._scope_exit_callbacks is not None and callback not in graph._scope_exit_callbacks:
        graph._add_scope_exit_callback(callback)


def when_called(graph: Any, callback: Callable[[], Any]) -> None:
    """Call `callback` before each call of this trace, at which its Python does not run again."""
    graph.capture_call_time_value(list, [], key="kerasutils")  # A capture of no tensors.
    graph.function_captures.by_ref_external["kerasutils"] = lambda: callback() or []
    del graph.function_captures.by_ref_internal["kerasutils"]  # Or it would count as one input.


def sort_inputs(graph: Any) -> None:
    """Move new captures before those whose values come at call time, as the caller passes them."""
    deferred = {id(x) for x in tf.nest.flatten(graph.deferred_internal_captures, True)}
    graph.inputs = sorted(graph.inputs, key=lambda x: id(x) in deferred)


def run_after(op: tf.Operation, earlier: Iterable[tf.Operation]) -> None:
    op._add_control_inputs([each for each in earlier if each not in op.control_inputs])


def out_of_program_order(op: tf.Operation) -> tf.Operation:
    """Keep TensorFlow from ordering `op` after the ops that were made before it."""
    if (dependencies := getattr(op.graph, "experimental_acd_manager", None)) is not None:
        dependencies.run_independently(op)
    return op


def written_handles(op: tf.Operation) -> list[tf.Tensor]:
    """Give the resources that `op` writes, or that the functions which it calls write."""
    return list(_resource_inputs(op)[1])


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """Give the dtype of the variable behind `handle`, or None for a resource such as a table."""
    contents: Any = getattr(_handle_data(handle), "shape_and_type", ())
    return tf.as_dtype(contents[0].dtype) if len(contents) == 1 else None


def plain_variable(value: Any, dtype: tf.DType, device: str = "") -> tf.Variable:
    """Make a variable of any shape, which no trace owns and no strategy replicates."""
    with tf.init_scope(), tf.device(device) if device else contextlib.nullcontext():
        return _ResourceVariable(value, trainable=False, dtype=dtype, shape=tf.TensorShape(None))


def nodes_under(op: tf.Operation) -> Iterator[Any]:
    """Give the `NodeDef` of `op`, and of each op in its branches, loop bodies and functions."""
    pending, seen = [op.node_def], set[str]()
    while pending:
        yield (node := pending.pop())
        for attribute in node.attr.values():
            for name in {each.name for each in (attribute.func, *attribute.list.func)} - seen:
                seen.add(name)
                if name and (function := op.graph._get_function(name)) is not None:
                    pending += function.cached_definition.node_def


def assign_minimum(handle: tf.Tensor, values: tf.Tensor, name: str | None = None) -> tf.Operation:
    """Lower a variable of one element to the least of `values`, also in `tf.vectorized_map`."""
    least = tf.reshape(tf.reduce_min(values), [1])
    op = tf.raw_ops.ResourceScatterMin(resource=handle, indices=[0], updates=least, name=name)
    # TensorFlow's fallback for an op that it cannot vectorize fails on one that has no outputs.
    op.pfor_converter = lambda rows: assign_minimum(rows.input(0)[0], rows.input(2)[0])
    return op


def vectorize_when_unused(graph: Any, is_needed: Callable[[tf.Operation], bool]) -> None:
    """Until `graph` is traced, have `tf.vectorized_map` vectorize each op that `is_needed`.

    By itself, it leaves an op that no output depends on to run for the first row alone.
    """

    def wrap(convert: Callable) -> Callable:
        def convert_all(rows: Any, y: Any) -> Any:
            if not hasattr(rows, "kerasutils_has_all"):
                rows.kerasutils_has_all = True
                for op in sorted(filter(is_needed, rows._pfor_ops), key=lambda op: op._id):
                    convert(rows, op.outputs[0] if op.outputs else op)
            return convert(rows, y)

        return convert_all

    if graph._scope_exit_callbacks is not None:
        patch = contextlib.ExitStack()
        patch.enter_context(wrapped([Wrapping(_PFor, "_convert_helper", wrap)]))
        graph._scope_exit_callbacks.insert(0, patch.close)  # First, in case another one raises.


def custom_gradients(wrap: Callable[[Callable], Callable]) -> Wrapping:
    """Wrap what calls a `tf.custom_gradient` function in a graph, as `(function, args, kwargs)`."""
    return Wrapping(_custom_gradient, "_graph_mode_decorator", wrap)
