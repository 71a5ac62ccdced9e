"""Turning what a converter gave into the finished ONNX file, alike from every backend."""

from typing import Any

from kerasutils._core.extras import require
from kerasutils.export._onnx import recipes, repairs
from kerasutils.export._onnx import weights as onnx_weights
from kerasutils.export._onnx.graphs import drop_unread, rename
from kerasutils.export._onnx.weights import Conversion


def save(model: Any, conversion: Conversion) -> None:
    """Finish an `onnx.ModelProto`, which is used up, and write it if ONNX's checker passes it."""
    onnx = require("onnx", "onnx")
    recipes.expand(model)
    repairs.repair(model)
    _name_ports(model.graph, conversion)
    needed = drop_unread(model.graph)
    # A converter may write an IR version that is older than its own opset.
    oldest = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, oldest)
    # The weights are still inputs, of the same types, so the checker makes no copy of them.
    onnx.checker.check_model(model, full_check=True)
    del model.graph.input[len(conversion.job.inputs) :]
    weights = [weight for weight in conversion.weights if weight.name in needed]
    onnx_weights.write(model, weights, conversion.job.path)


def _name_ports(graph: Any, conversion: Conversion) -> None:
    """Give the inputs and outputs the job's names, and the inputs its dtypes."""
    helper, job = require("onnx", "onnx").helper, conversion.job
    rename(graph, {name: f"{name}/inner" for name in (*conversion.input_names, *job.output_names)})
    dtypes = [*(x.example.dtype for x in job.inputs), *(x.dtype for x in conversion.weights)]
    names = {}
    for port, name, dtype in zip(graph.input, conversion.input_names, dtypes, strict=True):
        # JAX narrows 64-bit inputs, so the file converts what its caller gives.
        tensor_type, given = port.type.tensor_type, helper.np_dtype_to_tensor_dtype(dtype)
        if given == tensor_type.elem_type:
            names[port.name] = name
        else:
            cast = helper.make_node("Cast", [name], [port.name], to=tensor_type.elem_type)
            graph.node.insert(0, cast)
            port.name, tensor_type.elem_type = name, given
    rename(graph, names)
    for port, name in zip(graph.output, job.output_names, strict=True):
        graph.node.append(helper.make_node("Identity", [port.name], [name]))
        port.name = name
