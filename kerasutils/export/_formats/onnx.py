"""ONNX. Each backend has its own writer, and `_onnx/` finishes what that gives."""

from pathlib import Path

from kerasutils._compat.upstream import require
from kerasutils.export._formats import METADATA_KEY, Artifact, static_sizes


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


def load(path: Path) -> Artifact:
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Errors arrive as exceptions, so they need no log.
    options.add_session_config_entry("session.load_model_format", "ONNX")  # Whatever the suffix.
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    calls = [runtime.RunOptions()]

    def cancel() -> None:
        calls.append(runtime.RunOptions())
        calls.pop(0).terminate = True

    return Artifact(
        lambda arrays, outputs: session.run(list(outputs), arrays, calls[-1]),
        {port.name: static_sizes(port.shape) for port in session.get_inputs()},
        [port.name for port in session.get_outputs()],
        session.get_modelmeta().custom_metadata_map.get(METADATA_KEY),
        is_reentrant=True,
        cancel=cancel,
    )
