"""What an export needs from the active backend."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kerasutils.backends.types import ExportInput, Writer


@dataclasses.dataclass
class Work:
    """What one run of the live model has done. Made-up input may send a loop on for ever."""

    max_steps: float = math.inf
    steps: int = 0  # Ops where they run one by one, and else the steps of loops.
    largest: int = 0  # The most elements that an op gave, where that can depend on the values.

    @property
    def is_unlimited(self) -> bool:
        return self.max_steps == math.inf

    def add_step(self, elements: int = 0) -> None:
        self.steps, self.largest = self.steps + 1, max(self.largest, elements)
        self.check()

    def check(self) -> None:
        if self.steps > self.max_steps:
            raise TimeoutError(f"its loops were stopped after {self.max_steps} steps")


class Export:
    # The ways to write each kind of file, best first.
    saved_model: tuple[Writer, ...] = ()
    onnx: tuple[Writer, ...] = ()
    torch_program: tuple[Writer, ...] = ()
    litert: tuple[Writer, ...] = ()
    # What Keras's recurrent layers give at a masked step: their last "output", or their "state".
    masked_step_repeats = "output"
    spare_steps = 4000  # What a run may take beyond ten times the example's `Work.steps`.

    def shuffled_apart(self, axis: int, rank: int) -> range:
        """Give the axes along which `keras.random.shuffle` does not move whole slices."""
        return range(axis, axis + 1)

    def stft_window(self, name: str | None, length: int, fft_length: int) -> np.ndarray:
        """Give the weights that `keras.ops.stft` puts on a frame. The backends differ a little."""
        if name is None:
            return np.ones(fft_length)
        return (np.hanning if name == "hann" else np.hamming)(length + 1)[:-1]

    def trace_for_all_sizes(self, function: Callable, inputs: list[ExportInput]) -> Callable:
        """Trace a function of a flat list once, as a writer would, with its dynamic axes open."""
        return function

    def runner(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give the fastest form of the live model's pure function. It takes a `Work` too."""
        return lambda work, *arguments: function(*arguments)

    def metering(self, work: Work) -> contextlib.AbstractContextManager:
        """Make a context in which each eager op is added to `work`."""
        return contextlib.nullcontext()

    def when_run(self, callback: Callable[..., None], *tensors: Any) -> None:
        """Have code that `runner` compiles call back with the values of `tensors`."""
