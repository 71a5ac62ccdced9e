"""The export formats, each named here and nowhere else. Internal: this is not public API."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import keras

from kerasutils.backends import backend
from kerasutils.backends.types import Writer
from kerasutils.export._formats import Artifact, litert, onnx, openvino, pt2, saved_model
from kerasutils.export.portable import Export

FormatName = Literal["onnx", "openvino", "tf_saved_model", "litert", "torch"]


class Sidecar(NamedTuple):
    """A second file, which holds an export's weights. Both take the path of the first."""

    path: Callable[[Path], Path]
    is_own: Callable[[Path], bool]  # Whether the file that lies there belongs to that export.
    is_named: bool = False  # Whether the first file holds its name.


class Format(NamedTuple):
    name: FormatName
    title: str  # What errors call such a file.
    backends: str  # Which backends write it, in words.
    # The active backend's ways to write it, best first. The first that verifies is kept.
    writers: Callable[[], tuple[Writer, ...]]
    suffix: str
    attach: Callable[[Path, str], None]  # Puts metadata into a finished artifact, for `load`.
    load: Callable[[Path], Artifact]
    load_safely: Callable[[Path], Artifact] | None = None  # For a format that can hold code.
    signature: tuple[int, bytes] | None = None  # Where its files differ from the others, and how.
    needs: tuple[str, str] | None = None  # The runtime's module and its extra, if no framework.
    sidecar: Sidecar | None = None
    is_from_onnx: bool = False
    is_checked: bool = True  # Whether the checker's "export" tries it. Some lack many common ops.


FORMATS = (
    Format(
        "tf_saved_model",
        title="a SavedModel",
        backends="TensorFlow and JAX",
        writers=lambda: backend.part(Export).saved_model,
        suffix="",
        attach=saved_model.attach,
        load=saved_model.load,
        load_safely=saved_model.load_safely,
    ),
    Format(
        "torch",
        title="a program of `torch.export`",
        backends="torch",
        writers=lambda: backend.part(Export).torch_program,
        suffix=".pt2",
        attach=pt2.attach,
        load=pt2.load,
        load_safely=pt2.load_safely,
        signature=(0, b"PK\x03\x04"),
    ),
    Format(
        "onnx",
        title="an ONNX model",
        backends="all three",
        writers=lambda: backend.part(Export).onnx,
        suffix=".onnx",
        attach=onnx.attach,
        load=onnx.load,
        signature=(0, b"\x08"),  # The tag of its first field, the IR version.
        needs=("onnxruntime", "onnx"),
        is_from_onnx=True,
        sidecar=Sidecar(onnx.weights_file, onnx.owns_weights, is_named=True),
    ),
    Format(
        "litert",
        title="a LiteRT model",
        backends="TensorFlow and JAX",
        writers=lambda: backend.part(Export).litert,
        suffix=".tflite",
        attach=litert.attach,
        load=litert.load,
        signature=(4, b"TFL3"),
        needs=("ai_edge_litert.interpreter", "litert"),
        is_checked=False,
    ),
    Format(
        "openvino",
        title="an OpenVINO model",
        backends="all three",
        writers=lambda: openvino.through_onnx(backend.part(Export).onnx),
        suffix=".xml",
        attach=openvino.attach,
        load=openvino.load,
        signature=(0, b"<?xml"),
        needs=("openvino", "openvino"),
        is_from_onnx=True,
        sidecar=Sidecar(openvino.weights_file, openvino.owns_weights),
        is_checked=False,
    ),
)

_KERAS = "Open it with `keras.saving.load_model`"
# What else people mistake for an export: by a member of a zip archive, and by the first bytes.
_ARCHIVES = {
    "config.json": f"a saved Keras model. {_KERAS}",
    "data.pkl": "a checkpoint of `torch.save` or TorchScript",
}
_STARTS = {
    b"\x89HDF": f"an HDF5 file. If it holds a Keras model: {_KERAS.lower()}",
    b"\x80": "a pickle",
    b"\x93NUMPY": "a NumPy array",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself",
}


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
    """Tell the format of an export from its contents, since it may have any name.

    Raises:
        ValueError: If it is no export. The error says what it is.
    """
    if path.is_dir():
        if not (path / "saved_model.pb").exists():
            raise ValueError(f"The folder {str(path)!r} holds no SavedModel.")
        return next(format for format in FORMATS if format.signature is None)
    with path.open("rb") as file:
        start = file.read(256)
    # The longest first, since ONNX's one byte says the least.
    signed = sorted(((f.signature, f) for f in FORMATS if f.signature), key=lambda x: -len(x[0][1]))
    format = next((f for (offset, mark), f in signed if start.startswith(mark, offset)), None)
    if format is None:
        known = (kind for mark, kind in _STARTS.items() if start.startswith(mark))
        kind = next(known, f"in no known format, and begins with {start[:16]!r}")
    elif format.name == "torch":
        kind = _kind_of_archive(path)
    else:
        kind = "some other XML" if format.name == "openvino" and b"<net" not in start else ""
    if format is None or kind:
        raise ValueError(f"{str(path)!r} is no export. It is {kind if start else 'empty'}.")
    return format


def _kind_of_archive(path: Path) -> str:
    """Say what a zip archive is, unless it is an exported program."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except zipfile.BadZipFile:
        entries = []
    if not entries or entries[0].header_offset:  # What is left may end in an archive of its own.
        return "a zip archive that is cut short or damaged"
    members = {entry.filename.rpartition("/")[2] for entry in entries}
    known = (kind for member, kind in _ARCHIVES.items() if member in members)
    return "" if "archive_format" in members else next(known, "a zip archive of other files")
