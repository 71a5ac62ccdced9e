"""Writing ONNX from TensorFlow, with tf2onnx."""

from typing import Any

import tensorflow as tf

from kerasutils._compat.upstream import require
from kerasutils.backends import onnx_ops
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportJob
from kerasutils.export._formats import saved_model
from kerasutils.export._onnx import files
from kerasutils.export._onnx.failures import nodes_in_traceback, unsupported_op
from kerasutils.export._onnx.files import Conversion
from kerasutils.export._onnx.graphs import onnx_ir
from kerasutils.export._tensorflow import onnx_internals, onnx_rewrites
from kerasutils.export._tensorflow.freezing import describe_branch_inputs, freeze, nodes_in


def write_onnx(job: ExportJob) -> None:
    conversion = Conversion(job)
    signature = saved_model.signature(job.inputs)
    signature += [tf.TensorSpec(x.variable.shape, x.dtype) for x in conversion.weights]
    function = tf.function(lambda *tensors: conversion.run(*tensors), autograph=False)
    with (
        targeting(is_onnx=True, has_assertions=False),
        onnx_ops.recorded_by(onnx_rewrites.record),
    ):
        concrete = function.get_concrete_function(*signature)
    inputs = [x.name for x in concrete.inputs[: len(signature)]]
    outputs = [y.name for y in concrete.outputs]
    with tf.device("cpu:0"):
        frozen = freeze(concrete, inputs, outputs)
        describe_branch_inputs(frozen)
        for node in nodes_in(frozen):
            onnx_rewrites.prepare(node)
        model = _converted(frozen, inputs, outputs, job)
    files.save(model, conversion)


def _tf2onnx_graph(frozen: Any, inputs: list[str], outputs: list[str], job: ExportJob) -> Any:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        try:
            return require("tf2onnx", "onnx").tfonnx.process_tf_graph(
                graph,
                opset=18,
                custom_rewriter=[onnx_rewrites.rewrite_graph],
                input_names=inputs,
                output_names=outputs,
            )
        except Exception as error:  # It has no class of its own.
            if not (nodes := nodes_in_traceback(error, onnx_internals.node_class())):
                raise
            raise unsupported_op("tf2onnx", nodes[-1].type, nodes[-1].name, job.model) from error


def _converted(frozen: Any, inputs: list[str], outputs: list[str], job: ExportJob) -> Any:
    onnx, graph = require("onnx", "onnx"), _tf2onnx_graph(frozen, inputs, outputs, job)
    try:
        graph = onnx_internals.optimized(graph)
    except ImportError:
        raise
    except Exception:  # An optimizer gave up halfway. The graph is as right without them.
        graph = _tf2onnx_graph(frozen, inputs, outputs, job)
    model = onnx_ir().from_proto(graph.make_model(job.model.name))
    for node in model.graph.all_nodes():
        onnx_rewrites.restore_domain(node)
        # It leaves an op that it lacks as it is.
        if node.domain != onnx_ops.DOMAIN and not onnx.defs.has(node.op_type, node.domain):
            raise unsupported_op("tf2onnx", node.op_type, node.name, job.model)
    return model
