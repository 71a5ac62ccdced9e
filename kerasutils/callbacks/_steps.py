"""Remembering what went into a training step, so that it can be run again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.keras_internals import flatten_layers, global_seed_variables
from kerasutils._core.arguments import to_numpy
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.callbacks.portable import Fitting
from kerasutils.inspection import inspect_run


class Step(NamedTuple):
    """All that one step started from."""

    epoch: int
    number: int  # Within the epoch.
    batch: Any
    variables: list[keras.Variable]
    values: list[Tensor]
    are_finite: np.ndarray  # For each float variable.
    restore_generator: Callable[[], None]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Give the variables the values that they had, for the time being."""
        present = [to_numpy(variable).copy() for variable in self.variables]
        restore_present_generator = backend.part(Fitting).random_state()
        try:
            self._assign(self.values, self.restore_generator)
            yield
        finally:
            self._assign(present, restore_present_generator)

    def _assign(self, values: list[Any], restore_generator: Callable[[], None]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)
        restore_generator()


class Steps:
    """Observes `fit`, and stops it at the first loss that is not finite.

    Attributes:
        failed: The step that had that loss.
        spoiling: The first step that left a weight not finite. Its own loss may have been finite.
    """

    def __init__(self, model: keras.Model, copier: Callable) -> None:
        self.failed: Step | None = None
        self.spoiling: Step | None = None
        self.epoch, self.number = 0, 0
        self._model, self._copy = model, copier
        self._last: Step | None = None
        self._variables: list[keras.Variable] = []

    def before_step(self, batch: Any, values: list[Tensor] | None) -> None:
        if not self._variables or not self.number:  # A callback may have frozen some layers.
            self._list_variables(batch, holds_values=values is None)
        variables = self._variables
        if values is None:
            variables = variables + global_seed_variables()
            values = [variable.value for variable in variables]
        copies, sums = self._copy(values)
        are_finite, last = np.isfinite(to_numpy(sums)), self._last
        if self.spoiling is None and last and last.are_finite.sum() > are_finite.sum():
            self.spoiling = last
        generator = backend.part(Fitting).random_state()
        self._last = Step(self.epoch, self.number, batch, variables, copies, are_finite, generator)

    def after_step(self, logs: dict[str, Any]) -> bool:
        self.number += 1
        # A `train_step` of the user's own may call its losses `d_loss` and `g_loss`.
        losses = [logs["loss"]] if "loss" in logs else [x for k, x in logs.items() if "loss" in k]
        if all(np.isfinite(to_numpy(x).astype(float)).all() for x in keras.tree.flatten(losses)):
            return True
        self.failed, self._model.stop_training = self._last, True
        return False

    def _list_variables(self, batch: Any, holds_values: bool) -> None:
        model = self._model
        is_built = self._last is not None or all(layer.built for layer in flatten_layers(model))
        if holds_values and not is_built:
            # TensorFlow would make the weights during the first step, too late to copy them.
            x, _, _ = keras.utils.unpack_x_y_sample_weight(
                backend.part(Fitting).whole_batch(model, batch)
            )
            # If the model cannot be called, the step says so itself, or else does not call it.
            with contextlib.suppress(Exception):
                inspect_run(model, x, training=True)
        self._variables = model.trainable_variables + model.non_trainable_variables
