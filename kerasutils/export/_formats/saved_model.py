"""TensorFlow's SavedModel, which the TensorFlow and JAX backends both write."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasutils.backends.types import ExportInput, ExportJob
from kerasutils.export._formats import Unsafe, packed
from kerasutils.export._formats.runtimes import METADATA_FILE, Arrays, Artifact

_METADATA = Path("assets.extra", METADATA_FILE)
# TensorFlow marks the ops with side effects as stateful. These keep theirs inside the model, or
# only fill one of its tables from a vocabulary.
_CONTAINED = re.compile(
    r"(Read|Assign(Add|Sub)?)VariableOp|Var(Handle|IsInitialized)Op|VariableShape"
    r"|Resource(Gather|Scatter|StridedSliceAssign)\w*|If|Case|While|StatefulPartitionedCall"
    r"|Assert|PrintV2|CheckNumerics(V2)?|XlaCallModule|(Stateful)?Random(Uniform|Standard)\w*"
    r"|(Anonymous)?(Mutable)?(Dense)?HashTable\w*|LookupTable\w+|InitializeTable\w*"
    r"|Tensor(Array|List)\w*|TruncatedNormal|Multinomial|RandomShuffle"
)
# These reach Python or the file system, whether or not they are marked.
_UNMARKED = re.compile(r"\w*(PyFunc|File|Debug|Dataset)\w*|ImmutableConst|GenerateVocabRemapping")


def signature(inputs: list[ExportInput]) -> list[Any]:
    """Make one `tf.TensorSpec` for each input."""
    import tensorflow as tf

    return [
        tf.TensorSpec([None if isinstance(s, str) else s for s in x.shape], x.example.dtype, x.name)
        for x in inputs
    ]


def write(job: ExportJob, **options: Any) -> None:
    archive = keras.export.ExportArchive()
    archive.track(job.model)
    specs = list(job.arguments(signature(job.inputs)))
    archive.add_endpoint("serve", lambda *args: job.run(*args), specs, **options)
    archive.write_out(str(job.path), verbose=False)


def attach(path: Path, metadata: str) -> None:
    (path / _METADATA).parent.mkdir(exist_ok=True)
    (path / _METADATA).write_text(metadata)


def load(path: Path) -> Artifact:
    import tensorflow as tf

    with tf.device("cpu:0"):
        loaded = tf.saved_model.load(str(path))
        function = loaded.serve.concrete_functions[0]
        # These copy nothing: a tensor shares its variable's memory until that is written.
        initial = [(variable, variable.read_value()) for variable in function.variables]
    specs, _ = function.structured_input_signature

    def run(arrays: Arrays, _: Sequence[str]) -> list[np.ndarray]:
        with tf.device("cpu:0"):  # This holds `loaded`, without which the weights would be freed.
            outputs = loaded.serve(*packed(specs, arrays))
        return [np.asarray(y) for y in tf.nest.flatten(outputs) if y is not None]

    def reset() -> None:
        for variable, value in initial:
            variable.assign(value, read_value=False)

    inputs = {spec.name: tuple(spec.shape) for spec in keras.tree.flatten(specs)}
    metadata = (path / _METADATA).read_text() if (path / _METADATA).exists() else None
    return Artifact(run, inputs, (), metadata, reset=reset)


def load_safely(path: Path) -> Artifact:
    """Load a SavedModel none of whose ops can reach outside it."""
    import tensorflow as tf
    from google.protobuf import empty_pb2, unknown_fields  # type: ignore[import-untyped]

    definition_of = tf.Graph().op_def_for_type
    # The file's own message has no public class. Its field 2 holds the graphs.
    message = empty_pb2.Empty.FromString((path / "saved_model.pb").read_bytes())
    fields = (each for each in unknown_fields.UnknownFieldSet(message) if each.field_number == 2)
    for graph in (tf.compat.v1.MetaGraphDef.FromString(field.data) for field in fields):
        if not graph.HasField("object_graph_def"):
            raise Unsafe("a graph in TensorFlow 1's form")
        functions = graph.graph_def.library.function
        # The two functions that save and restore the weights serve other loaders. Ours can run
        # only those that an object or another function names.
        nodes = (node for function in functions for node in function.node_def)
        mentions = b"".join(part.SerializeToString() for part in (graph.object_graph_def, *nodes))
        named = (each for each in functions if each.signature.name.encode() in mentions)
        calls = {function.signature.name for function in functions}
        for op in {node.op for function in named for node in function.node_def} - calls:
            is_contained = _CONTAINED.fullmatch(op)
            if not is_contained and (_UNMARKED.fullmatch(op) or definition_of(op).is_stateful):
                raise Unsafe(f"the op `{op}`")
    return load(path)
