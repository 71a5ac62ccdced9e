"""Writing OpenVINO's format, which every backend reaches through ONNX."""

import functools
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from kerasutils._core.extras import require
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportJob, SizeTest, Writer
from kerasutils.export._formats import openvino_repairs


def through_onnx(writers: tuple[Writer, ...]) -> tuple[Writer, ...]:
    return tuple(
        each._replace(name=f"{each.name} and OpenVINO", write=functools.partial(_write, each))
        for each in writers
    )


def _write(onnx_writer: Writer, job: ExportJob) -> Sequence[SizeTest] | None:
    openvino, source = require("openvino", "openvino"), job.path.with_suffix(".onnx")
    with targeting(has_run_time_sizes=False):  # OpenVINO loses their rank in a conditional.
        tests = onnx_writer.write(job._replace(path=source))
    _repair(source)
    converted = openvino.Core().read_model(source)
    openvino.save_model(converted, job.path, compress_to_fp16=False)
    _keep_precision(job.path)
    return tests


def _repair(path: Path) -> None:
    model = require("onnx", "onnx").load(path, load_external_data=False)
    openvino_repairs.repair(model)
    path.write_bytes(model.SerializeToString())


def _keep_precision(path: Path) -> None:
    """Mark every op as precise. OpenVINO would compute in bfloat16 on a processor that has it."""
    tree = ElementTree.parse(path)
    for layer in tree.iter("layer"):
        facts = next(iter(layer.findall("rt_info")), None)
        facts = ElementTree.SubElement(layer, "rt_info") if facts is None else facts
        if facts.find("attribute[@name='precise']") is None:
            ElementTree.SubElement(facts, "attribute", name="precise", version="0")
    tree.write(path, "utf-8", xml_declaration=True)
