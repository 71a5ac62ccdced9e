"""Exporting from TensorFlow."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from kerasutils.backends import litert, onnx_graphs, saved_model
from kerasutils.backends.extras import require
from kerasutils.backends.portable import export
from kerasutils.backends.target import targeting
from kerasutils.backends.tensorflow.onnx_branches import describe_branch_inputs
from kerasutils.backends.tensorflow.onnx_functions import freeze, nodes_in
from kerasutils.backends.tensorflow.onnx_spellings import respell
from kerasutils.backends.types import ExportJob, Writer

# tf2onnx's one-call converter also runs its reshape optimizer, which turns two reshapes in a row
# into a wrong one. onnxruntime optimizes the file again when it loads it.
_OPTIMIZERS = (
    "TransposeOptimizer",
    "ConstFoldOptimizer",
    "LoopOptimizer",
    "MergeDuplicatedNodesOptimizer",
    "IdentityOptimizer",
)


def write_onnx(job: ExportJob) -> None:
    tf2onnx = require("tf2onnx", "onnx")

    function = tf.function(lambda *inputs: job.run_flat(*inputs), autograph=False)
    with targeting(is_onnx=True, has_assertions=False):
        concrete = function.get_concrete_function(*saved_model.signature(job.inputs))
    inputs = {t.name: x.name for t, x in zip(concrete.inputs, job.inputs, strict=False)}
    outputs = {t.name: f"output_{i}" for i, t in enumerate(concrete.outputs)}
    with tf.device("cpu:0"):
        frozen = freeze(concrete, list(inputs), list(outputs))
        describe_branch_inputs(frozen)
        _keep_defaults(frozen)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(frozen, name="")
            converted = tf2onnx.tfonnx.process_tf_graph(
                graph,
                opset=18,
                custom_rewriter=[respell],
                input_names=list(inputs),
                output_names=list(outputs),
                tensors_to_rename=inputs | outputs,
            )
        optimizers = {name: getattr(tf2onnx.optimizer, name) for name in _OPTIMIZERS}
        converted = tf2onnx.optimizer.optimize_graph(converted, optimizers=optimizers)
    model = converted.make_model(job.model.name)
    onnx_graphs.drop_unchanged_loop_values(model)
    onnx_graphs.unmark_negative_classes(model)
    onnx_graphs.save(model, job)


def _keep_defaults(frozen: tf.compat.v1.GraphDef) -> None:
    """tf2onnx would make an input of each placeholder that only hides the size of a blank."""
    for node in nodes_in(frozen):
        if node.op == "PlaceholderWithDefault":
            node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
            del node.attr["dtype"], node.attr["shape"]


def write_litert(job: ExportJob) -> None:
    litert.write(job, job.run_flat)


class Export(export.Export):
    saved_model = (Writer("TensorFlow", saved_model.write, keeps_state=True),)
    onnx = (Writer("tf2onnx", write_onnx),)
    litert = (Writer("TensorFlow's LiteRT converter", write_litert),)

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
