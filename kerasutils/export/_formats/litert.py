"""LiteRT's format, which TensorFlow's converter writes."""

import contextlib
import io
import re
import zipfile
from pathlib import Path
from typing import Any

from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportJob
from kerasutils.export._formats import saved_model
from kerasutils.export._formats.runtimes import METADATA_FILE


def write(job: ExportJob, flat_model: Any) -> None:
    """Convert a TensorFlow function from flat inputs to flat outputs, with built-in ops only."""
    import tensorflow as tf

    def serve(*inputs: Any) -> dict[str, Any]:
        return dict(zip(job.output_names, flat_model(*inputs), strict=True))

    signature = saved_model.signature(job.inputs)
    # LiteRT has lists only of fixed-size elements, and fails on an idle branch's empty tensors.
    with targeting(
        has_assertions=False, has_tensor_lists=False, has_run_time_sizes=False, has_64_bits=False
    ):
        concrete = tf.function(serve, autograph=False).get_concrete_function(*signature)
    # The converter names inputs and outputs only if it is given an object that owns the variables.
    module = tf.Module()
    module.weights = list(concrete.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], module)
    converter.canonicalizing_inf_as_min_max_float = False  # A wholly masked row would be finite.
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            job.path.write_bytes(converter.convert())
        return
    except Exception as error:
        if not (missing := sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))):
            raise
    # Out here, since the converter's error is a dump of the graph.
    raise ValueError(f"LiteRT has no built-in op for {', '.join(missing)}.")


def attach(path: Path, metadata: str) -> None:
    with zipfile.ZipFile(path, "a") as archive:  # A model carries its files in one at its end.
        archive.writestr(zipfile.ZipInfo(METADATA_FILE), metadata)
