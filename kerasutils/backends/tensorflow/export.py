"""Exporting from TensorFlow."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from kerasutils.backends import litert, saved_model
from kerasutils.backends.portable import export
from kerasutils.backends.tensorflow.onnx_writer import write_onnx
from kerasutils.backends.types import ExportJob, Writer


def write_litert(job: ExportJob) -> None:
    litert.write(job, job.run_flat)


class Export(export.Export):
    saved_model = (Writer("TensorFlow", saved_model.write, keeps_state=True),)
    onnx = (Writer("tf2onnx", write_onnx),)
    litert = (Writer("TensorFlow's LiteRT converter", write_litert),)

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
