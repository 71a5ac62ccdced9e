"""torch's exported program: a zip archive of a graph in JSON, and its tensors.

`torch.export.load` unpickles some members, and pastes strings of the graph into Python source. So
`load_safely` gives it only an archive that it has built from members of known, harmless forms.
"""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import keras
import numpy as np

from kerasutils._compat.upstream import require
from kerasutils.backends import owner_of
from kerasutils.export._formats import Unsafe, packed
from kerasutils.export._formats.runtimes import METADATA_FILE, Arrays, Artifact, static_sizes

_GRAPH, _SAMPLE_INPUTS = "models/model.json", "data/sample_inputs/model.pt"
_TENSOR = r"(weight|tensor)_\d+"
_TENSOR_INDEX = r"data/(weights|constants)/model_\1_config\.json"
_PLAIN_DATA = (
    rf"data/(weights|constants)/{_TENSOR}|archive_format|archive_version|byteorder"
    r"|\.data/(version|serialization_id)|extra/[\w.]+"
)
_FUNCTIONS = (
    r"torch\.ops\.(aten|prims)\.(?!from_file\.|save\.)\w+\.[A-Za-z]\w*"
    r"|torch\.ops\.higher_order\.(cond|while_loop|scan|map_impl|wrap_with_set_grad_enabled)"
    r"|torch\._?sym_(not|int|float|ite|max|min|sqrt|sum)|math\.(trunc|floor|ceil)"
    r"|_operator\.(getitem|add|sub|mul|mod|pow|neg|pos|abs|(floor|true)div|[lr]shift|and_|or_"
    r"|eq|ne|[lg][te])"
)
# All the names that an expression of sizes may use, in SymPy's spelling and in Python's.
_SIZE_WORDS = (
    r"L|size|stride|storage_offset|math|torch|_?sym_(not|int|float|ite|max|min|sqrt)"
    r"|max|min|abs|int|float|round|floor|ceil|ceiling|trunc|inf|and|or|not|if|else|True|False"
    r"|Symbol|integer|real|positive|nonnegative|precision|true|false|(int_)?oo|[su]\d+"
    r"|Integer|Rational|Float|Add|Mul|Pow|Abs|Max|Min|And|Or|Not|Piecewise|ExprCondPair|Identity"
    r"|Equality|Unequality|(Strict)?(Less|Greater)Than|(Python)?Mod|(Floor|Ceil|Clean)Div|Where"
    r"|(Int|Float)TrueDiv|(Floor|Ceil|Trunc|Round)ToInt|(Trunc)?ToFloat|PowByNatural|FloatPow"
)
_CONTAINERS = r"builtins\.(tuple|list|dict)|collections\.(OrderedDict|namedtuple)|keras\.[\w.]+"
# These mark a node's metadata, which only debuggers read.
_DEBUG_FIELDS = {
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "torch_fn",
    "custom",
    "from_node",
}
_KEY = r"[^'\"\\\r\n]*"  # Nothing that could end a string literal.


def write(program: Any, path: Path) -> None:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if hasattr(module, "graph") else ():
            node.meta.pop("stack_trace", None)  # It holds the paths of this machine.
    require("torch", "torch").export.save(program, path)


def attach(path: Path, metadata: str) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        top = archive.namelist()[0].partition("/")[0]  # torch wants everything inside this folder.
        archive.writestr(zipfile.ZipInfo(f"{top}/extra/{METADATA_FILE}"), metadata)


def load(path: Path) -> Artifact:
    with path.open("rb") as file:  # Given a path, torch minds its suffix.
        return _load(file)


def load_safely(path: Path) -> Artifact:
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy := io.BytesIO(), "w") as vetted:
        for name, member in {name.partition("/")[2]: name for name in archive.namelist()}.items():
            vetted.writestr(f"model/{name}", _vetted(name, archive.read(member)))
    return _load(copy)


def _load(file: IO[bytes]) -> Artifact:
    torch = require("torch", "torch")
    with zipfile.ZipFile(file) as archive:
        found = [name for name in archive.namelist() if name.endswith(f"/{METADATA_FILE}")]
        metadata = archive.read(found[0]).decode() if found else None
    file.seek(0)
    program = torch.export.load(file)
    module, layout = program.module(), program.call_spec.in_spec
    names = [f"input_{position}" for position in range(layout.num_leaves)]
    arguments, _ = layout.unflatten(names)

    def run(arrays: Arrays, _: Sequence[str]) -> list[np.ndarray]:
        tensors = {name: torch.tensor(x) for name, x in arrays.items()}
        with torch.no_grad():
            outputs = keras.tree.flatten(module(*packed(arguments, tensors)))
        return [owner_of(y).to_numpy(y) for y in outputs if y is not None]

    own = program.graph_signature.user_inputs
    nodes = [node for node in program.graph.find_nodes(op="placeholder") if node.name in own]
    shapes = {name: static_sizes(x.meta["val"].shape) for name, x in zip(names, nodes, strict=True)}
    # torch flattens a dict in its own order, and Keras in that of the sorted keys.
    return Artifact(run, {n: shapes[n] for n in keras.tree.flatten(arguments)}, (), metadata)


def _vetted(name: str, data: bytes) -> bytes:
    if name == _GRAPH:
        return json.dumps(json.loads(data, object_hook=_vetted_record)).encode()
    if name == _SAMPLE_INPUTS:
        _vet_sample_inputs(data)
    elif re.fullmatch(_TENSOR_INDEX, name):
        for entry in json.loads(data, object_hook=_vetted_record)["config"].values():
            if entry["use_pickle"] is not False or not re.fullmatch(_TENSOR, entry["path_name"]):
                raise Unsafe("a pickled object")
    elif not re.fullmatch(_PLAIN_DATA, name):
        raise Unsafe(f"the member {name!r}")
    return data


def _vet_sample_inputs(data: bytes) -> None:
    """torch unpickles these in full if its restricted unpickler fails."""
    try:
        inputs = require("torch", "torch").load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError as error:
        raise Unsafe("a pickled object") from error
    for path, _ in keras.tree.flatten_with_path(inputs):
        for key in path:
            _demand(_KEY, str(key))


def _vetted_record(record: dict[str, Any]) -> dict[str, Any]:
    """Check the strings of one object of the JSON. Those inside it have been checked."""
    if not _DEBUG_FIELDS.isdisjoint(record):
        return {}
    if "constant_input" in record:  # Its value would go into the source of a guard.
        raise Unsafe("an input that is no tensor")
    for field, value in record.items():
        _demand(r"[\w.]*", field)
        for text in _strings_in(value):
            if field in ("target", "as_operator"):
                _demand(_FUNCTIONS, text)
            elif field in ("expr_str", "guards_code"):
                _vet_expression(text)
            elif field in ("in_spec", "out_spec"):
                json.loads(text, object_hook=_vet_container)
            elif field not in ("as_string", "torch_version"):  # torch quotes a string argument.
                _demand(r"[\w.]*|-Infinity", text)
    return record


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value if isinstance(value, list) else ():
        yield from _strings_in(item)


def _vet_expression(text: str) -> None:
    # A string is a key of the inputs, the name of a symbol or the digits of a float.
    bare = re.sub(rf"(?<=\[)'{_KEY}'(?=\])|(?<=Symbol\()'\w+'|(?<=Float\()'[\d.e+-]+'", "", text)
    _demand(r"[\w ()\[\],.+*/%<>=!&|-]*", bare)
    for word in re.findall(r"[A-Za-z_]\w*", re.sub(r"\b\d[\d.]*(e[+-]?\d+)?", "", bare)):
        _demand(_SIZE_WORDS, word)


def _vet_container(spec: dict[str, Any]) -> None:
    if spec["type"] is not None:
        _demand(_CONTAINERS, spec["type"])
        # The context is null, the name of a named tuple, or the keys of a dict in JSON.
        is_name = re.fullmatch(r"[\w.]+", spec["context"])
        for key in () if is_name else json.loads(spec["context"]):
            _demand(_KEY, str(key))


def _demand(pattern: str, text: str) -> None:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise Unsafe(f"{text[:80]!r} in its graph")
