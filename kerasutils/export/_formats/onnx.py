"""ONNX, for which each backend has its own writer, and OpenVINO's format, which is made from it."""

import functools
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from kerasutils._compat.upstream import require
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportJob, SizeTest, Writer
from kerasutils.export._formats.runtimes import DIGEST_KEY, METADATA_KEY, digest, openvino_weights
from kerasutils.export._onnx.graphs import onnx_ir
from kerasutils.export._onnx.repairs import repair_for_openvino


def attach(path: Path, metadata: str) -> None:
    entry = {"key": METADATA_KEY, "value": metadata}
    addition = require("onnx", "onnx").ModelProto(metadata_props=[entry])
    with path.open("ab") as file:  # Protobuf reads two messages in a row as one.
        file.write(addition.SerializeToString())


def weights_file(path: Path) -> Path:
    """Give the file for weights past 2 GB. The model holds its name."""
    return path.with_name(f"{path.name}.data")


def owns_weights(path: Path) -> bool:
    return weights_file(path).name.encode() in path.read_bytes()


def to_openvino(writers: tuple[Writer, ...]) -> tuple[Writer, ...]:
    return tuple(
        each._replace(name=f"{each.name} and OpenVINO", write=functools.partial(_convert, each))
        for each in writers
    )


def _convert(writer: Writer, job: ExportJob) -> Sequence[SizeTest] | None:
    openvino, source = require("openvino", "openvino"), job.path.with_suffix(".onnx")
    # OpenVINO loses the rank of a run-time size in a conditional, and narrows 64-bit types.
    with targeting(has_run_time_sizes=False, has_64_bits=False):
        tests = writer.write(job._replace(path=source))
    model = onnx_ir().from_proto(require("onnx", "onnx").load(source, load_external_data=False))
    repair_for_openvino(model)
    source.write_bytes(onnx_ir().to_proto(model).SerializeToString())
    del model
    converted = openvino.Core().read_model(source)
    for node in converted.get_ops():
        if node.get_type_name() == "TopK":  # As in ONNX, the first of equal elements comes first.
            node.set_attribute("stable", True)
    openvino.save_model(converted, job.path, compress_to_fp16=False)
    _keep_precision(job.path)
    return tests


def _keep_precision(path: Path) -> None:
    """Mark every op as precise. OpenVINO would compute in bfloat16 on a processor that has it."""
    tree = ElementTree.parse(path)
    for layer in tree.iter("layer"):
        if (facts := layer.find("rt_info")) is None:
            facts = ElementTree.SubElement(layer, "rt_info")
        if facts.find("attribute[@name='precise']") is None:
            ElementTree.SubElement(facts, "attribute", name="precise", version="0")
    tree.write(path, "utf-8", xml_declaration=True)


def attach_to_openvino(path: Path, metadata: str) -> None:
    tree = ElementTree.parse(path)
    (facts,) = tree.findall("rt_info")
    ElementTree.SubElement(facts, METADATA_KEY, value=metadata)
    ElementTree.SubElement(facts, DIGEST_KEY, value=digest(openvino_weights(path)))
    tree.write(path, "utf-8", xml_declaration=True)


def openvino_owns_weights(path: Path) -> bool:
    """Whether the weights beside `path` are its own. Earlier releases recorded no digest."""
    try:
        recorded = ElementTree.parse(path).find(f"rt_info/{DIGEST_KEY}")
    except ElementTree.ParseError:
        return False
    return recorded is None or recorded.get("value") == digest(openvino_weights(path))
