"""`ExplainNaN`."""

from typing import Any

import keras

from kerasutils._core.arguments import to_numpy
from kerasutils.backends import backend
from kerasutils.callbacks._steps import Step, Steps
from kerasutils.callbacks.portable import Fitting
from kerasutils.inspection import RunReport, inspect_run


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
        self._steps: Steps | None = None
        self._copier = backend.part(
            Fitting
        ).copier()  # It compiles, so it is kept for the next `fit`.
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
        self._steps = Steps(self._trained, self._copier)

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
            return backend.part(Fitting).train_singly(model, train, steps, *arguments)

        model.train_function = train_once

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        steps = self._steps
        if steps is None or (failed := steps.failed) is None:
            return
        self._steps = None
        lines = [f"ExplainNaN stopped training, since the loss of {_name(failed)} is not finite."]
        try:
            lines += self._explain(failed, steps.spoiling)
        except Exception as error:  # Training has ended well enough for its history to be of use.
            lines.append(f"The batch could not be run again, eagerly: {error!r}")
            self.report = getattr(error, "report", None)
        if self.verbose:
            print("", *lines, *([self.report] if self.report else []), sep="\n")

    def on_train_end(self, logs: Any = None) -> None:
        self._steps = None  # Frees the copies.

    def _explain(self, failed: Step, spoiling: Step | None) -> list[str]:
        report = self._replay(failed)
        if report.cause == "weight" and spoiling is not None:
            earlier = self._replay(spoiling)
            if earlier.first_nonfinite or earlier.first_nonfinite_gradient:
                return [f"The weights were spoiled by {_name(spoiling)}, which is shown here."]
            self._replay(failed)
            return [
                f"The weights were spoiled by {_name(spoiling)}, whose values and gradients are "
                "finite. So the update itself overflowed: lower the learning rate, or clip."
            ]
        if report.first_nonfinite is None:
            return [
                "Run again eagerly, that batch gives a finite loss. Look at what only training "
                "does: a `train_step` of your own, or a compiler's rounding and random numbers."
            ]
        return []

    def _replay(self, step: Step) -> RunReport:
        model = self.model
        self.epoch, self.batch = step.epoch, step.number
        batch = backend.part(Fitting).whole_batch(model, step.batch)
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


def _name(step: Step) -> str:
    return f"batch {step.number + 1} of epoch {step.epoch + 1}"
