"""Exporting from TensorFlow."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from kerasutils.backends.types import ExportInput, Writer
from kerasutils.export import portable
from kerasutils.export._formats import litert, saved_model
from kerasutils.export._tensorflow.internals import after_each_op
from kerasutils.export._tensorflow.onnx_writer import write_onnx


class Export(portable.Export):
    saved_model = (Writer("TensorFlow", saved_model.write, keeps_state=True),)
    onnx = (Writer("tf2onnx", write_onnx),)
    litert = (Writer("TensorFlow's LiteRT converter", lambda job: litert.write(job, job.run_flat)),)

    def stft_window(self, name: str | None, length: int, fft_length: int) -> np.ndarray:
        if name is None or length % 2 == 0:
            return super().stft_window(name, length, fft_length)
        return (np.hanning if name == "hann" else np.hamming)(length)  # An odd one is symmetric.

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)

    def trace_for_all_sizes(self, function: Callable, inputs: list[ExportInput]) -> Callable:
        # Wrapped, so that no default argument of `function` becomes one of the graph's.
        traced = tf.function(lambda tensors: function(tensors), autograph=False)
        return traced.get_concrete_function(saved_model.signature(inputs))

    def metering(self, work: portable.Work) -> contextlib.AbstractContextManager:
        if work.is_unlimited:
            return contextlib.nullcontext()
        return after_each_op(
            lambda ys: work.add_step(max((y.shape.num_elements() or 0 for y in ys), default=0))
        )
