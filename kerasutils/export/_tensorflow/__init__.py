"""Exporting from TensorFlow."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import ExportInput, ExportJob, Tensor, Writer
from kerasutils.export import portable
from kerasutils.export._formats import litert, saved_model
from kerasutils.export._tensorflow.internals import after_each_op
from kerasutils.export._tensorflow.onnx_writer import write_onnx


def write_litert(job: ExportJob) -> None:
    with wrapped([Wrapping(tf.Tensor, "__getitem__", _with_new_axes_apart)]):
        litert.write(job, job.run_flat)


def _with_new_axes_apart(getitem: Callable) -> Callable:
    """LiteRT has no slice that adds an axis beside two unknown sizes, as `mask[:, None]` does."""

    def index(x: Tensor, key: Any) -> Tensor:
        items = key if isinstance(key, tuple) else (key,)
        others = tuple(item for item in items if item is not None)
        if len(others) == len(items) or not current_target().is_export:
            return getitem(x, key)
        axes = [item for item in items if item is None or item is ... or isinstance(item, slice)]
        gap, x = [*axes, ...].index(...), getitem(x, others)
        for axis in [*range(gap), *range(-1, gap - len(axes), -1)]:
            x = tf.expand_dims(x, axis) if axes[axis] is None else x
        return x

    return index


class Export(portable.Export):
    saved_model = (Writer("TensorFlow", saved_model.write, keeps_state=True),)
    onnx = (Writer("tf2onnx", write_onnx),)
    litert = (Writer("TensorFlow's LiteRT converter", write_litert),)

    def stft_window(self, name: str | None, length: int, fft_length: int) -> np.ndarray:
        if name is None or length % 2 == 0:
            return super().stft_window(name, length, fft_length)
        return (np.hanning if name == "hann" else np.hamming)(length)  # An odd one is symmetric.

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
