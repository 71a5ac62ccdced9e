"""OpenVINO's format, which every backend reaches through ONNX."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from kerasutils._compat.upstream import require
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportJob, SizeTest, Writer
from kerasutils.export._formats import METADATA_KEY, Artifact
from kerasutils.export._onnx import repairs
from kerasutils.export._onnx.graphs import onnx_ir

_DIGEST_KEY = f"{METADATA_KEY}_weights"
_PRECISION = "INFERENCE_PRECISION_HINT"


def through_onnx(writers: tuple[Writer, ...]) -> tuple[Writer, ...]:
    return tuple(
        each._replace(name=f"{each.name} and OpenVINO", write=functools.partial(_write, each))
        for each in writers
    )


def _write(onnx_writer: Writer, job: ExportJob) -> Sequence[SizeTest] | None:
    openvino, source = require("openvino", "openvino"), job.path.with_suffix(".onnx")
    # OpenVINO loses the rank of a run-time size in a conditional, and narrows 64-bit types.
    with targeting(has_run_time_sizes=False, has_64_bits=False):
        tests = onnx_writer.write(job._replace(path=source))
    _repair(source)
    converted = openvino.Core().read_model(source)
    for node in converted.get_ops():
        if node.get_type_name() == "TopK":  # As in ONNX, the first of equal elements comes first.
            node.set_attribute("stable", True)
    openvino.save_model(converted, job.path, compress_to_fp16=False)
    _keep_precision(job.path)
    return tests


def _repair(path: Path) -> None:
    ir = onnx_ir()
    model = ir.from_proto(require("onnx", "onnx").load(path, load_external_data=False))
    repairs.repair_for_openvino(model)
    path.write_bytes(ir.to_proto(model).SerializeToString())


def _keep_precision(path: Path) -> None:
    """Mark every op as precise. OpenVINO would compute in bfloat16 on a processor that has it."""
    tree = ElementTree.parse(path)
    for layer in tree.iter("layer"):
        facts = next(iter(layer.findall("rt_info")), None)
        facts = ElementTree.SubElement(layer, "rt_info") if facts is None else facts
        if facts.find("attribute[@name='precise']") is None:
            ElementTree.SubElement(facts, "attribute", name="precise", version="0")
    tree.write(path, "utf-8", xml_declaration=True)


def attach(path: Path, metadata: str) -> None:
    tree = ElementTree.parse(path)
    (facts,) = tree.findall("rt_info")
    ElementTree.SubElement(facts, METADATA_KEY, value=metadata)
    ElementTree.SubElement(facts, _DIGEST_KEY, value=_digest(weights_file(path)))
    tree.write(path, "utf-8", xml_declaration=True)


def weights_file(path: Path) -> Path:
    """Give the file beside `path`. Only ".xml" is replaced, or `m.v1` and `m.v2` would share it."""
    return path.with_name(f"{path.name.removesuffix('.xml')}.bin")


def owns_weights(path: Path) -> bool:
    """Whether the weights beside `path` are its own. Earlier releases recorded no digest."""
    try:
        recorded = ElementTree.parse(path).find(f"rt_info/{_DIGEST_KEY}")
    except ElementTree.ParseError:
        return False
    return recorded is None or recorded.get("value") == _digest(weights_file(path))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load(path: Path, is_exact: bool = True) -> Artifact:
    openvino, weights = require("openvino", "openvino"), weights_file(path)
    if not weights.exists():
        weights = path.with_suffix(".bin")  # Where earlier releases put them.
    core = openvino.Core()
    model = core.read_model(path, weights)

    def fact(key: str) -> str | None:
        return model.get_rt_info(key).astype(str) if model.has_rt_info(key) else None

    if fact(_DIGEST_KEY) and fact(_DIGEST_KEY) != _digest(weights):
        raise ValueError(f"{str(weights)!r} does not hold the weights that were exported with it.")
    compiled = core.compile_model(model, "CPU", {_PRECISION: "f32"} if is_exact else {})
    may_round = is_exact and core.get_property("CPU", _PRECISION) != openvino.Type.f32
    return Artifact(
        # By position, since OpenVINO merges the names of an input and an output that are equal.
        lambda arrays, _: list(compiled(list(arrays.values())).to_tuple()),
        {
            port.any_name: tuple(
                n.get_length() if n.is_static else None for n in port.partial_shape
            )
            for port in model.inputs
        },
        (),
        fact(METADATA_KEY),
        with_defaults=functools.partial(load, path, False) if may_round else None,
    )
