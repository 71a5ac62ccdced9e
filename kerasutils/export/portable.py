"""What an export needs from the active backend."""

import contextlib
from collections.abc import Callable
from typing import Any

from kerasutils.backends.types import ExportInput, Writer


class Export:
    # The ways to write each kind of file, best first.
    saved_model: tuple[Writer, ...] = ()
    onnx: tuple[Writer, ...] = ()
    torch_program: tuple[Writer, ...] = ()
    litert: tuple[Writer, ...] = ()
    # What Keras's recurrent layers give at a masked step: their last "output", or their "state".
    masked_step_repeats = "output"

    def shuffled_apart(self, axis: int, rank: int) -> range:
        """Give the axes along which `keras.random.shuffle` does not move whole slices."""
        return range(axis, axis + 1)

    def full_precision(self) -> contextlib.AbstractContextManager:
        """Make a context in which a GPU does not round float32 products to TF32."""
        return contextlib.nullcontext()

    def for_one_call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give the form of a pure function that is fastest when each call has new sizes."""
        return function

    def trace_for_all_sizes(self, function: Callable, inputs: list[ExportInput]) -> Callable:
        """Trace a function of a flat list once, as a writer would, with its dynamic axes open."""
        return function
