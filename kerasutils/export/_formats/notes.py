"""Attaching a note to a finished export, in the place that its format has for such things.

None of these loads the weights, and no runtime is affected by the note.
"""

import zipfile
from pathlib import Path
from xml.etree import ElementTree

from kerasutils._core.extras import require

KEY = "kerasutils"
_FILE = f"{KEY}.json"


def attach_to_onnx(path: Path, note: str) -> None:
    addition = require("onnx", "onnx").ModelProto(metadata_props=[{"key": KEY, "value": note}])
    with path.open("ab") as file:  # Protobuf reads two messages in a row as one.
        file.write(addition.SerializeToString())


def attach_to_openvino(path: Path, note: str) -> None:
    tree = ElementTree.parse(path)
    (facts,) = tree.findall("rt_info")
    ElementTree.SubElement(facts, KEY, value=note)
    tree.write(path, "utf-8", xml_declaration=True)


def attach_to_saved_model(path: Path, note: str) -> None:
    (path / "assets.extra").mkdir(exist_ok=True)
    (path / "assets.extra" / _FILE).write_text(note)


def read_from_saved_model(path: Path) -> str | None:
    file = path / "assets.extra" / _FILE
    return file.read_text() if file.exists() else None


def attach_to_zip(path: Path, note: str) -> None:
    """A `.pt2` file is a zip archive, and a LiteRT model carries its files in one at its end."""
    with zipfile.ZipFile(path, "a") as archive:
        # torch wants everything inside the archive's one top folder.
        top = [name.partition("/")[0] for name in archive.namelist()[:1]]
        archive.writestr(f"{top[0]}/extra/{_FILE}" if top else _FILE, note)


def read_from_zip(path: Path) -> str | None:
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(_FILE)]
        return archive.read(names[0]).decode() if names else None
