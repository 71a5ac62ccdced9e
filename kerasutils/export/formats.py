"""The export formats: naming them, telling their files apart, and putting one in its place.

Internal: this is not public API.
"""

import mmap
import os
import re
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import keras

from kerasutils._compat.upstream import require
from kerasutils.backends import backend
from kerasutils.backends.types import Writer
from kerasutils.export._formats import litert, onnx, pt2, runtimes, saved_model
from kerasutils.export._formats.runtimes import Artifact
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
    keeps_nan: bool = True  # Whether a NaN that arises inside surely reaches the outputs.
    is_checked: bool = True  # Whether the checker's "export" tries it. Some lack many common ops.

    def open(self, path: Path, safe_mode: bool, is_isolated: bool = False) -> Artifact:
        """With `is_isolated`, a runtime that is no framework gets a process of its own."""
        if self.needs is None:
            return (self.load_safely if safe_mode and self.load_safely else self.load)(path)
        require(*self.needs)
        return runtimes.load_isolated(self.load, path) if is_isolated else self.load(path)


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
        load=runtimes.load_onnx,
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
        load=runtimes.load_litert,
        signature=(4, b"TFL3"),
        needs=("ai_edge_litert.interpreter", "litert"),
        keeps_nan=False,
        is_checked=False,
    ),
    Format(
        "openvino",
        title="an OpenVINO model",
        backends="all three",
        writers=lambda: onnx.to_openvino(backend.part(Export).onnx),
        suffix=".xml",
        attach=onnx.attach_to_openvino,
        load=runtimes.load_openvino,
        signature=(0, b"<?xml"),
        needs=("openvino", "openvino"),
        is_from_onnx=True,
        sidecar=Sidecar(runtimes.openvino_weights, onnx.openvino_owns_weights),
        keeps_nan=False,
        is_checked=False,
    ),
)

_KERAS = "Open it with `keras.saving.load_model`"
# What else people mistake for an export: by a member of a zip archive, and by the first bytes.
_ARCHIVES = {
    "config.json": f"a saved Keras model. {_KERAS}",
    "data.pkl": "a checkpoint of `torch.save` or TorchScript",
}
# In a zip archive, an ONNX file and OpenVINO's XML. Others' exports may name this package too.
_METADATA_START = re.compile(rb'(?s)kerasutils(\.json|\x12.{1,5}\{"inputs"| value=")')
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


def check_replaceable(path: Path, format: Format) -> None:
    """Raise unless all that an export would overwrite was written by an earlier one at `path`."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    is_folder = format.signature is None
    if path.is_dir() and not (is_folder and (_is_empty(path) or _format_at(path))):
        raise ValueError(
            f"{str(path)!r} is a folder that holds no earlier export in this format, and "
            "exporting would replace it whole. Choose another path."
        )
    if path.is_file() and not (_is_empty(path) or _format_at(path)):
        raise _in_the_way(path, path)


def _is_empty(path: Path) -> bool:
    return not (any(path.iterdir()) if path.is_dir() else path.stat().st_size)


def _format_at(path: Path) -> Format | None:
    """Give the format of an export of ours. Each has our metadata."""
    try:
        format = format_of(path)
    except (ValueError, FileNotFoundError):
        return None
    if path.is_dir():
        return format if any(path.glob(f"*/{runtimes.METADATA_FILE}")) else None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return format if _METADATA_START.search(content) else None


def _in_the_way(target: Path, path: Path) -> ValueError:
    return ValueError(
        f"Exporting to {str(path)!r} would overwrite {str(target)!r}, which no earlier export to "
        "that path wrote. Choose another path, or remove the file."
    )


def _earlier_sidecar(path: Path) -> Path | None:
    """Give the file that holds the weights of the export at `path`, if there is one."""
    if (format := _format_at(path)) is None or format.sidecar is None:
        return None
    weights = format.sidecar.path(path)
    return weights if weights.is_file() and format.sidecar.is_own(path) else None


def draft_name(path: Path, format: Format) -> str:
    """A file that names its weights needs its final name. The other writers mind the suffix."""
    return path.name if format.sidecar and format.sidecar.is_named else f"model{format.suffix}"


def put_in_place(draft: Path, path: Path, format: Format) -> None:
    """Move each file of `draft` to its place. If one fails, all the old ones come back."""
    check_replaceable(path, format)  # Again, since an export takes a while.
    moves: dict[Path, Path | None] = {}  # From each target to its new file, or None to remove it.
    if draft.is_dir() and path.is_dir():
        moves |= dict.fromkeys(path.glob("variables/variables.*"))  # There may be fewer shards now.
        moves |= {path / new.relative_to(draft): new for new in draft.rglob("*") if new.is_file()}
    else:
        moves |= dict.fromkeys(filter(None, [_earlier_sidecar(path)]))
        if format.sidecar and (weights := format.sidecar.path(draft)).exists():
            if os.path.lexists(target := format.sidecar.path(path)) and target not in moves:
                raise _in_the_way(target, path)
            moves[target] = weights
        moves[path] = draft
    backups: dict[Path, Path | None] = {}  # Where the old contents of each target are kept.
    try:
        for number, (target, new) in enumerate(moves.items()):
            backup = draft.with_name(f"{draft.name}.{number}") if target.exists() else None
            if backup and new and new.is_file():  # It is replaced in one step, for any reader.
                shutil.copymode(target, new)
                shutil.copy2(target, backup)
            elif backup:
                target.replace(backup)
            backups[target] = backup
            if new:
                target.parent.mkdir(exist_ok=True)
                os.replace(new, target)
    except BaseException:
        for target, backup in backups.items():
            if backup is None:
                target.unlink(missing_ok=True)
            else:
                backup.replace(target)
        raise
