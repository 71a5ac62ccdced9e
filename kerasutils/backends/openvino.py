"""Writing OpenVINO's format, which every backend reaches through ONNX."""

import functools
from collections.abc import Sequence
from typing import Any

from kerasutils.backends.extras import require
from kerasutils.backends.onnx_graphs import graphs_in, replace_nodes
from kerasutils.backends.target import targeting
from kerasutils.backends.types import ExportJob, SizeTest, Writer


def through_onnx(writers: tuple[Writer, ...]) -> tuple[Writer, ...]:
    return tuple(
        each._replace(name=f"{each.name} and OpenVINO", write=functools.partial(_write, each))
        for each in writers
    )


def _write(onnx_writer: Writer, job: ExportJob) -> Sequence[SizeTest] | None:
    openvino, source = require("openvino", "openvino"), job.path.with_suffix(".onnx")
    with targeting(has_run_time_sizes=False):  # OpenVINO loses their rank in a conditional.
        tests = onnx_writer.write(job._replace(path=source))
    model = require("onnx", "onnx").load(source)
    _check_indices(model)
    converted = openvino.Core().read_model(model.SerializeToString())
    openvino.save_model(converted, job.path, compress_to_fp16=False)
    return tests


def _check_indices(model: Any) -> None:
    """Make an index past the end fail, as in onnxruntime. OpenVINO would give zeros for it."""
    onnx = require("onnx", "onnx")
    graphs, node_of = list(graphs_in(model.graph)), onnx.helper.make_node
    constants = {x.name for graph in graphs for x in graph.initializer}
    constants |= {n.output[0] for graph in graphs for n in graph.node if n.op_type == "Constant"}

    def steps_for(node: Any) -> list[Any]:
        if node.op_type != "Gather" or node.input[1] in constants:
            return []
        (x, indices), steps = node.input, list[Any]()
        axis = next((field.i for field in node.attribute if field.name == "axis"), 0)

        def op(kind: str, *inputs: str, **attributes: Any) -> str:
            steps.append(
                node_of(kind, inputs, [f"{node.output[0]}_check{len(steps)}"], **attributes)
            )
            return steps[-1].output[0]

        size = op("Gather", op("Shape", x), op("Constant", value_int=axis))
        largest = op("ReduceMax", op("Cast", indices, to=onnx.TensorProto.INT64), keepdims=0)
        excess = op("Cast", op("GreaterOrEqual", largest, size), to=onnx.TensorProto.INT64)
        # Two vectors that can be added only with no excess. OpenVINO would drop a reshape's check.
        zero, one, two = (op("Constant", value_int=n) for n in range(3))
        pair = op(
            "Add", op("Range", zero, two, one), op("Range", zero, op("Add", two, excess), one)
        )
        checked = op(
            "Add", op("Cast", indices, to=onnx.TensorProto.INT64), op("ReduceMin", pair, keepdims=0)
        )
        return [*steps, node_of("Gather", [x, checked], node.output, axis=axis)]

    replace_nodes(model, steps_for)
