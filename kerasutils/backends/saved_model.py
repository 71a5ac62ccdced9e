"""TensorFlow's SavedModel, which the TensorFlow and JAX backends both write."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from kerasutils.backends.types import ExportInput, ExportJob


def signature(inputs: list[ExportInput]) -> list[Any]:
    """Make one `tf.TensorSpec` for each input."""
    import tensorflow as tf

    return [
        tf.TensorSpec([None if isinstance(s, str) else s for s in x.shape], x.example.dtype, x.name)
        for x in inputs
    ]


def write(job: ExportJob, **options: Any) -> None:
    archive = keras.export.ExportArchive()
    archive.track_and_add_endpoint("serve", job.model, [job.pack(signature(job.inputs))], **options)
    archive.write_out(str(job.path), verbose=False)


def load(path: Path) -> Callable[[Any], Any]:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    # The closure keeps `loaded`, and so the variables, alive.
    return lambda inputs: tf.nest.map_structure(lambda y: y.numpy(), loaded.serve(inputs))
