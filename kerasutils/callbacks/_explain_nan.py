"""`ExplainNaN`, and the record of a training step that lets it run that step again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.keras_internals import flatten_layers, global_seed_variables
from kerasutils._compat.trainer_internals import executions, whole_batch
from kerasutils._core.arguments import to_numpy
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.inspection import RunReport, inspect_run


class StepSnapshot(NamedTuple):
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
        restore_present_generator = backend.runtime.random_state()
        try:
            self._assign(self.values, self.restore_generator)
            yield
        finally:
            self._assign(present, restore_present_generator)

    def _assign(self, values: list[Any], restore_generator: Callable[[], None]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)
        restore_generator()


class StepRecorder:
    """Observes `fit`, and stops it at the first loss that is not finite.

    Attributes:
        failed: The step that had that loss.
        corrupting: The first step that left a weight not finite. Its own loss may have been finite.
    """

    def __init__(self, model: keras.Model, copier: Callable) -> None:
        self.failed: StepSnapshot | None = None
        self.corrupting: StepSnapshot | None = None
        self.epoch, self.number = 0, 0
        self._model, self._copy = model, copier
        self._last: StepSnapshot | None = None
        self._variables: list[keras.Variable] = []

    def train(self, function: Callable, *arguments: Any) -> Any:
        """Do what `function(*arguments)`, the model's `train_function`, does, a step at a time."""
        *state, batches = arguments  # Only on JAX is there a state, which is given back too.
        for batch in executions(self._model, batches, singly=True):
            self._before_step(batch, [*state[0][0], *state[0][1]] if state else None)
            result = function(*state, iter([batch]) if state else [batch])
            logs, *state = result if state else [result]
            if not self._after_step(logs):
                break
        return result

    def _before_step(self, batch: Any, values: list[Tensor] | None) -> None:
        if not self._variables or not self.number:  # A callback may have frozen some layers.
            self._list_variables(batch, holds_values=values is None)
        variables = self._variables
        if values is None:
            variables = variables + global_seed_variables()
            values = [variable.value for variable in variables]
        copies, sums = self._copy(values)
        are_finite, last = np.isfinite(to_numpy(sums)), self._last
        if self.corrupting is None and last and last.are_finite.sum() > are_finite.sum():
            self.corrupting = last
        generator = backend.runtime.random_state()
        self._last = StepSnapshot(
            self.epoch, self.number, batch, variables, copies, are_finite, generator
        )

    def _after_step(self, logs: dict[str, Any]) -> bool:
        self.number += 1
        # A `train_step` of the user's own may call its losses `d_loss` and `g_loss`, or anything.
        losses = [logs["loss"]] if "loss" in logs else [x for k, x in logs.items() if "loss" in k]
        values = keras.tree.flatten(losses or logs)
        if all(np.isfinite(to_numpy(x).astype(float)).all() for x in values):
            return True
        self.failed, self._model.stop_training = self._last, True
        return False

    def _list_variables(self, batch: Any, holds_values: bool) -> None:
        model = self._model
        is_built = self._last is not None or all(layer.built for layer in flatten_layers(model))
        if holds_values and not is_built:
            # TensorFlow would make the weights during the first step, too late to copy them.
            x, _, _ = keras.utils.unpack_x_y_sample_weight(whole_batch(model, batch))
            # If the model cannot be called, the step says so itself, or else does not call it.
            with contextlib.suppress(Exception):
                inspect_run(model, x, training=True)
        self._variables = model.trainable_variables + model.non_trainable_variables


class ExplainNaN(keras.callbacks.Callback):
    """Stops `fit` at the first loss that is NaN or infinite, and says which layer caused it.

    >>> log = keras.layers.Activation(keras.ops.log, name="log")
    >>> model = keras.Sequential([log, keras.layers.Dense(1)], name="net")
    >>> model.compile("sgd", "mse")
    >>> explain = ku.callbacks.ExplainNaN(verbose=False)
    >>> x, y = np.float32([[1], [2], [-3], [4]]), np.ones((4, 1))
    >>> _ = model.fit(x, y, batch_size=2, shuffle=False, verbose=0, callbacks=[explain])
    >>> explain.batch, explain.report.findings[0]
    (1, '`net/log` makes NaN from finite values, in its output.')

    Training runs as it would, compiled or not. Before each step the callback copies the model's
    variables, and after a bad one it runs that batch again under `inspect_run`, with those copies.
    If a weight was already not finite, it goes back to the step whose gradient made it so.

    Args:
        verbose: Whether to print the report.

    Attributes:
        report: The `RunReport` of the step at fault, or None while all is well.
        epoch: The epoch of that step, counted from 0.
        batch: Its number within the epoch, counted from 0.
        data: Its inputs, targets and sample weights.
        weights: The model's weights before it, for `set_weights`. The model itself is left as
            training left it.
    """

    def __init__(self, verbose: bool = True) -> None:
        super().__init__()
        self.verbose = verbose
        self._steps: StepRecorder | None = None
        self._copier = backend.checks.copier()  # It compiles, so it is kept for the next `fit`.
        self._forget()

    def _forget(self) -> None:
        self.report: RunReport | None = None
        self.epoch: int | None = None
        self.batch: int | None = None
        self.data: tuple[Any, Any, Any] | None = None
        self.weights: list[Any] | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._forget()
        # On JAX, each read of `self.model` would copy the state back into the variables.
        self._trained = self.model
        self._steps = StepRecorder(self._trained, self._copier)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._steps is not None:
            self._steps.epoch, self._steps.number = epoch, 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if (steps := self._steps) is None:
            return
        model, train = self._trained, self._trained.train_function

        # Keras shows a callback no data. This stands in for one call, so that no error in training
        # can leave it behind.
        def train_once(*arguments: Any) -> Any:
            model.train_function = train
            return steps.train(train, *arguments)

        model.train_function = train_once

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        steps = self._steps
        if steps is None or (failed := steps.failed) is None:
            return
        self._steps = None
        lines = [f"ExplainNaN stopped training, since the loss of {_name(failed)} is not finite."]
        try:
            lines += self._explain(failed, steps.corrupting)
        except Exception as error:  # Training has ended well enough for its history to be of use.
            lines.append(f"The batch could not be run again, eagerly: {error!r}")
            self.report = getattr(error, "report", None)
        if self.verbose:
            print("", *lines, *([self.report] if self.report else []), sep="\n")

    def on_train_end(self, logs: Any = None) -> None:
        self._steps = None  # Frees the copies.

    def _explain(self, failed: StepSnapshot, corrupting: StepSnapshot | None) -> list[str]:
        report = self._replay(failed)
        if report.cause == "weight" and corrupting is not None:
            earlier = self._replay(corrupting)
            if earlier.first_nonfinite or earlier.first_nonfinite_gradient:
                return [f"The weights were spoiled by {_name(corrupting)}, which is shown here."]
            self._replay(failed)
            return [
                f"The weights were spoiled by {_name(corrupting)}, whose values and gradients are "
                "finite. So the update itself overflowed: lower the learning rate, or clip."
            ]
        if report.first_nonfinite is None:
            return [
                "Run again eagerly, that batch gives a finite loss. Look at what only training "
                "does: a `train_step` of your own, or a compiler's rounding and random numbers."
            ]
        return []

    def _replay(self, step: StepSnapshot) -> RunReport:
        model = self.model
        self.epoch, self.batch = step.epoch, step.number
        batch = whole_batch(model, step.batch)
        x, y, sample_weight = self.data = keras.utils.unpack_x_y_sample_weight(batch)
        # A `train_step` of the user's own may compute a loss that `compile` knows nothing of.
        has_loss = type(model).train_step is keras.Model.train_step or (
            type(model).compute_loss is not keras.Model.compute_loss
            or (model.loss is not None and y is not None)
        )
        loss = {"targets": y, "sample_weight": sample_weight, "gradients": True} if has_loss else {}
        with step.restored():
            self.weights = [to_numpy(weight).copy() for weight in model.weights]
            self.report = inspect_run(model, x, training=True, **loss)
        return self.report


def _name(step: StepSnapshot) -> str:
    return f"batch {step.number + 1} of epoch {step.epoch + 1}"
