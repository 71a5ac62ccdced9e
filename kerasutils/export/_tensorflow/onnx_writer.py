"""Writing ONNX from TensorFlow, with tf2onnx."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils._compat.upstream import require
from kerasutils.backends import onnx_ops
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportJob
from kerasutils.export._formats import saved_model
from kerasutils.export._onnx import files
from kerasutils.export._onnx.graphs import onnx_ir
from kerasutils.export._tensorflow import internals, onnx_rewrites

_BRANCH_KEYS = ("then_branch", "else_branch", "body", "cond")
_WAS_DIVISION = "_kerasutils_division"


def write_onnx(job: ExportJob) -> None:
    conversion = files.Conversion(job)
    signature = saved_model.signature(job.inputs)
    # Grappler makes up a value for each input. It would keep the memory for those of the weights.
    shapes = [tuple(x.variable.shape) for x in conversion.weights]
    signature += [tf.TensorSpec([None] * x.variable.ndim, x.dtype) for x in conversion.weights]

    @tf.function(autograph=False)
    def function(*tensors: tf.Tensor) -> list[tf.Tensor]:
        count = len(job.inputs)
        return conversion.run(*tensors[:count], *map(tf.ensure_shape, tensors[count:], shapes))

    with (
        targeting(is_onnx=True, has_assertions=False),
        onnx_ops.recorded_by(onnx_rewrites.record),
        wrapped([Wrapping(tf, "tensordot", _as_one_product)]),
    ):
        concrete = function.get_concrete_function(*signature)
    inputs = [x.name for x in concrete.inputs[: len(signature)]]
    outputs = [y.name for y in concrete.outputs]
    with tf.device("cpu:0"):
        model = _converted(_frozen(concrete, inputs, outputs), inputs, outputs, job)
    for port, shape in zip(model.graph.inputs[len(job.inputs) :], shapes, strict=True):
        port.shape = onnx_ir().Shape(shape)
    files.save(model, conversion)


def _as_one_product(tensordot: Callable) -> Callable:
    """Keras's `Dense` takes sequences by `tensordot`, which is a dozen ops on sizes in a graph."""

    def product(a: Any, b: Any, axes: Any, name: str | None = None) -> Any:
        is_plain = onnx_ops.can_record() and isinstance(axes, list) and axes == [[-1], [0]]
        is_matmul = is_plain and len(b.shape) == 2 < len(a.shape)
        return tf.matmul(a, b) if is_matmul else tensordot(a, b, axes, name)

    return product


def _tf2onnx_graph(frozen: Any, inputs: list[str], outputs: list[str], job: ExportJob) -> Any:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        kind = internals.node_class()
        with files.naming_the_op("tf2onnx", job, kind, lambda ops: (ops[-1].type, ops[-1].name)):
            return require("tf2onnx", "onnx").tfonnx.process_tf_graph(
                graph,
                opset=18,
                custom_rewriter=[onnx_rewrites.rewrite_graph],
                input_names=inputs,
                output_names=outputs,
            )


def _converted(frozen: Any, inputs: list[str], outputs: list[str], job: ExportJob) -> Any:
    onnx, graph = require("onnx", "onnx"), _tf2onnx_graph(frozen, inputs, outputs, job)
    try:
        graph = internals.optimized(graph)
    except ImportError:
        raise
    except Exception:  # An optimizer gave up halfway. The graph is as right without them.
        graph = _tf2onnx_graph(frozen, inputs, outputs, job)
    model = onnx_ir().from_proto(graph.make_model(job.model.name))
    for node in model.graph.all_nodes():
        onnx_rewrites.restore_domain(node)
        # It leaves an op that it lacks as it is.
        if node.domain != onnx_ops.DOMAIN and not onnx.defs.has(node.op_type, node.domain):
            raise files.unsupported_op("tf2onnx", node.op_type, node.name, job.model)
    return model


def _nodes_in(frozen: tf.compat.v1.GraphDef) -> Iterator[Any]:
    """Go through the nodes of the graph and of every function in its library."""
    yield from frozen.node
    for function in frozen.library.function:
        yield from function.node_def


def _frozen(concrete: Any, inputs: list[str], outputs: list[str]) -> tf.compat.v1.GraphDef:
    """Turn the variables of a concrete function into constants, and inline every call."""
    frozen = internals.with_constant_variables(concrete, inputs, outputs)
    # A function that XLA compiles is never inlined. Keras has one for each grouped convolution.
    for marked in (*_nodes_in(frozen), *frozen.library.function):
        for key in ("_XlaMustCompile", "_noinline"):
            marked.attr.pop(key, None)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        frozen = internals.inlined(
            _divisions_hidden(graph.as_graph_def(add_shapes=True)), inputs, outputs
        )
    for node in _nodes_in(frozen):
        if _WAS_DIVISION in node.attr and node.op == "DivNoNan":
            node.op = "RealDiv"
        node.attr.pop(_WAS_DIVISION, None)
    _unshare_branches(frozen)
    _describe_branch_inputs(frozen)
    for node in _nodes_in(frozen):
        onnx_rewrites.prepare(node)
    return frozen


def _divisions_hidden(frozen: tf.compat.v1.GraphDef) -> tf.compat.v1.GraphDef:
    """Grappler multiplies by the reciprocal of a constant, after which `floor(41 / 41)` is 0."""
    for nodes in (frozen.node, *(function.node_def for function in frozen.library.function)):
        constants = {x.name: x.attr["value"].tensor for x in nodes if x.op == "Const"}
        for node in nodes:
            divisor = constants.get(node.input[1].split(":")[0]) if node.op == "RealDiv" else None
            if divisor is not None and tf.make_ndarray(divisor).all():
                node.op, node.attr[_WAS_DIVISION].b = "DivNoNan", True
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
        for reference in (node.attr[key].func for key in _BRANCH_KEYS if key in node.attr):
            function = functions[reference.name]
            if reference.name in used:
                function = frozen.library.function.add()
                function.CopyFrom(functions[reference.name])
                reference.name = function.signature.name = f"{reference.name}_copy_{len(used)}"
                functions[reference.name] = function
            used.add(reference.name)
            pending += function.node_def


def _describe_branch_inputs(frozen: tf.compat.v1.GraphDef) -> None:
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
                keys, inputs = _BRANCH_KEYS[:2], [(x.shape, x) for x in op.inputs[1:]]
            else:  # A carried value is a constant only if the body passes it on unchanged.
                kept = _unchanged(functions[op.get_attr("body").name])
                keys, pairs = _BRANCH_KEYS[2:], enumerate(zip(op.inputs, op.outputs, strict=True))
                inputs = [(y.shape, x if position in kept else None) for position, (x, y) in pairs]
            for name in (op.get_attr(key).name for key in keys):
                for position, (shape, x) in enumerate(inputs):
                    _describe(functions[name], position, shape, x)
                visit(internals.graph_of_function(functions[name]))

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
