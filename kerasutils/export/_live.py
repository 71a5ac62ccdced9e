"""The model being exported, run as the reference for its artifact without being changed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._core.arguments import to_numpy
from kerasutils._probing import coverage
from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor

State = dict[int, tuple[keras.Variable, Tensor]]  # The written variables by id, with their values.


class Answer(NamedTuple):
    outputs: list[np.ndarray]
    branches: set[coverage.Way]
    state: State


class _Recorder(keras.StatelessScope):
    def __init__(self, state: State) -> None:
        super().__init__(list(state.values()))
        self.state = dict(state)

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        self.state[id(update[0])] = update


class LiveModel:
    def __init__(self, model: keras.Layer, example: Batch) -> None:
        self.model = model
        # This first call builds the model. A bad example fails here, with the model's own error.
        try:
            with keras.StatelessScope():
                outputs = self._call(example)
        except ValueError:
            if model.built:
                raise
            outputs = self._call(example)  # `build` may make a variable from a value.
        self.output_paths = [p for p, y in keras.tree.flatten_with_path(outputs) if y is not None]
        self._at_new_sizes: Callable[[Any], Any] = backend.export.for_many_sizes(model)

    def _call(self, batch: Batch) -> Any:
        return self.model(_tensors(batch), training=False)

    def answer(self, batch: Batch, state: State | None = None) -> Answer:
        """Run eagerly, with the variables in `state` in place of the model's own."""
        with (
            backend.export.full_precision(),
            coverage.watching() as seen,
            _Recorder(state or {}) as scope,
        ):
            outputs = flat_arrays(self._call(batch))
        return Answer(outputs, seen.taken, scope.state)

    def quick_answer(self, batch: Batch) -> Answer:
        """Run in the way that is fastest at a new size. It may not tell of every branch taken."""
        with backend.export.full_precision(), coverage.watching() as seen:
            return Answer(flat_arrays(self._at_new_sizes(_tensors(batch))), seen.taken, {})

    def works(self, batch: Batch) -> bool:
        try:
            self.answer(batch)
        except Exception:  # Any error means that the model does not take this size.
            return False
        return True

    def larger(self, batch: Batch, axis: Axis) -> Batch:
        """Grow one axis to a size that the model takes, or raise."""
        size = batch.size(axis)
        for other in (2 * size + 1, 2 * size):
            try:
                self.quick_answer(grown := batch.resized(axis, other))
            except Exception as error:
                failure = error
            else:
                return grown
        if self.works(grown):  # Only compiling fails, which the converter will report.
            return grown
        raise ValueError(
            f"The model itself fails when {batch.describe(axis)} is {2 * size} and not {size}, "
            "so that axis cannot be dynamic. Make the model take any size there; declare the "
            "sizes that it takes in `sizes`; or, in `dynamic_axes`, give the axis the name of "
            f"those that it must match, or None to fix it. The error was: {failure}"
        ) from failure

    def state_that_matters(self, batch: Batch, answer: Answer) -> list[keras.Variable]:
        """Find the variables that a call writes and that can change a later answer."""

        def changes_the_answer(variable: keras.Variable, value: Any) -> bool:
            try:
                later = self.answer(batch, {id(variable): (variable, value)})
            except Exception:
                return True
            return bool(difference(later.outputs, answer.outputs, 0))

        found = []
        for variable, written in answer.state.values():
            old, new = to_numpy(variable), to_numpy(written)
            values = [new]
            if old.dtype != bool:  # A counter may reach the answer only after many calls.
                values += [(old + (new - old) * np.int32(n)).astype(old.dtype) for n in (7, 10**6)]
            if any(changes_the_answer(variable, value) for value in values):
                found.append(variable)
        return found


def _tensors(batch: Batch) -> Any:
    # Copied, since a torch tensor shares memory with its array and a layer may write to it.
    return batch.pack([ops.convert_to_tensor(x.copy()) for x in batch.arrays])
