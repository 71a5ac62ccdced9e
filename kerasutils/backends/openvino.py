"""Writing OpenVINO's format, which every backend reaches through ONNX."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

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
    _check_indices(source)
    converted = openvino.Core().read_model(source)
    openvino.save_model(converted, job.path, compress_to_fp16=False)
    _keep_precision(job.path)
    return tests


def _keep_precision(path: Path) -> None:
    """Mark every op as precise. OpenVINO would compute in bfloat16 on a processor that has it."""
    tree = ElementTree.parse(path)
    for layer in tree.iter("layer"):
        facts = next(iter(layer.findall("rt_info")), None)
        facts = ElementTree.SubElement(layer, "rt_info") if facts is None else facts
        if facts.find("attribute[@name='precise']") is None:
            ElementTree.SubElement(facts, "attribute", name="precise", version="0")
    tree.write(path, "utf-8", xml_declaration=True)


def _check_indices(path: Path) -> None:
    """Make an index out of range fail, as in onnxruntime. OpenVINO would give zeros for it."""
    onnx = require("onnx", "onnx")
    model = onnx.load(path, load_external_data=False)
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
        zero, one, two = (op("Constant", value_int=n) for n in range(3))
        wide = op("Cast", indices, to=onnx.TensorProto.INT64)
        # A negative index counts from the end, so it reaches as far as `-1 - index` does.
        largest = op("ReduceMax", op("Max", wide, op("Sub", op("Neg", one), wide)), keepdims=0)
        excess = op("Cast", op("GreaterOrEqual", largest, size), to=onnx.TensorProto.INT64)
        # Two vectors that can be added only with no excess. OpenVINO would drop a reshape's check.
        pair = op(
            "Add", op("Range", zero, two, one), op("Range", zero, op("Add", two, excess), one)
        )
        checked = op("Add", wide, op("ReduceMin", pair, keepdims=0))
        return [*steps, node_of("Gather", [x, checked], node.output, axis=axis)]

    replace_nodes(model, steps_for)
    path.write_bytes(model.SerializeToString())
