"""TensorFlow's SavedModel, which the TensorFlow and JAX backends both write."""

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
    archive.track(job.model)
    specs = list(job.arguments(signature(job.inputs)))
    archive.add_endpoint("serve", lambda *args: job.run(*args), specs, **options)
    archive.write_out(str(job.path), verbose=False)
