"""What an export needs from the active backend."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from kerasutils.backends.types import Writer


class Export:
    # The ways to write each kind of file, best first.
    saved_model: tuple[Writer, ...] = ()
    onnx: tuple[Writer, ...] = ()
    torch_program: tuple[Writer, ...] = ()
    litert: tuple[Writer, ...] = ()
    # Whether a trace made on a GPU would hold cuDNN's recurrent ops, which no CPU can run.
    keeps_cudnn_ops = True

    def full_precision(self) -> contextlib.AbstractContextManager:
        """Make a context in which a GPU does not round float32 products to TF32."""
        return contextlib.nullcontext()

    def for_many_sizes(self, model: keras.Layer) -> Callable[[Any], Any]:
        """Make a function that runs `model` in inference, once at each of many sizes."""

        def run(inputs: Any) -> Any:
            with keras.StatelessScope():
                return model(inputs, training=False)

        return run

    def for_one_call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give the form of a pure function that is fastest when each call has new sizes."""
        return function
