"""The export formats, each named here and nowhere else. Internal: this is not public API."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras

from kerasutils.backends import backend
from kerasutils.backends.types import Writer
from kerasutils.export._formats import loaders, notes, openvino
from kerasutils.export.portable import Export


class Format(NamedTuple):
    name: str
    suffix: str
    is_folder: bool
    backends: str  # Which backends write it, in words.
    # The active backend's ways to write it, best first. The first that verifies is kept.
    writers: Callable[[], tuple[Writer, ...]]
    attach: Callable[[Path, str], None]  # Puts a note into a finished artifact, for `load`.
    load: Callable[[Path], loaders.Artifact]
    signature: tuple[int, bytes] | None = None  # Where its files differ from the others, and how.
    needs: tuple[str, str] | None = None  # The runtime's module, and the extra that brings it.
    companions: tuple[str, ...] = ()  # The suffixes of further files beside the first.
    overflow: str | None = None  # Added to the name, for the file that holds very large weights.
    is_checked: bool = True  # Whether the checker's "export" tries it. Some lack many common ops.


FORMATS = (
    Format(
        "tf_saved_model",
        suffix="",
        is_folder=True,
        backends="TensorFlow and JAX",
        writers=lambda: backend.part(Export).saved_model,
        attach=notes.attach_to_saved_model,
        load=loaders.load_saved_model,
    ),
    Format(
        "torch",
        suffix=".pt2",
        is_folder=False,
        backends="torch",
        writers=lambda: backend.part(Export).torch_program,
        attach=notes.attach_to_zip,
        load=loaders.load_torch_program,
        signature=(0, b"PK\x03\x04"),
    ),
    Format(
        "onnx",
        suffix=".onnx",
        is_folder=False,
        backends="all three",
        writers=lambda: backend.part(Export).onnx,
        attach=notes.attach_to_onnx,
        load=loaders.load_onnx,
        overflow=".data",
        needs=("onnxruntime", "onnx"),
    ),
    Format(
        "litert",
        suffix=".tflite",
        is_folder=False,
        backends="TensorFlow and JAX",
        writers=lambda: backend.part(Export).litert,
        attach=notes.attach_to_zip,
        load=loaders.load_litert,
        signature=(4, b"TFL3"),
        needs=("ai_edge_litert.interpreter", "litert"),
        is_checked=False,
    ),
    Format(
        "openvino",
        suffix=".xml",
        is_folder=False,
        backends="all three",
        writers=lambda: openvino.through_onnx(backend.part(Export).onnx),
        attach=notes.attach_to_openvino,
        load=loaders.load_openvino,
        signature=(0, b"<?xml"),
        needs=("openvino", "openvino"),
        companions=(".bin",),
        is_checked=False,
    ),
)


def available_formats() -> list[Format]:
    """List the formats that the active backend writes, its framework's own first."""
    return [format for format in FORMATS if format.writers()]


def find_format(name: str) -> Format:
    for format in available_formats():
        if format.name == name:
            return format
    pairs = ", ".join(f'"{format.name}" on {format.backends}' for format in FORMATS)
    raise ValueError(
        f"The format {name!r} cannot be exported on the {keras.backend.backend()} backend. "
        f"These work: {pairs}. A `.keras` file carries a model to another backend."
    )


def format_of(path: Path) -> Format:
    """Tell the format of an export from its contents, since it may have any name."""
    by_name = {format.name: format for format in FORMATS}
    if path.is_dir():
        if not (path / "saved_model.pb").exists():
            raise ValueError(f"The folder {str(path)!r} holds no SavedModel.")
        return by_name["tf_saved_model"]
    with path.open("rb") as file:
        start = file.read(16)
    known = (f for f in FORMATS if f.signature and start.startswith(f.signature[1], f.signature[0]))
    return next(known, by_name["onnx"])  # An ONNX file begins with no mark of its own.
