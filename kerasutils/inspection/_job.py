"""The run that was asked for: its arguments, read once, and the way to make it."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import call_context_restored
from kerasutils._core.arguments import summarize
from kerasutils._core.structures import map_flat
from kerasutils._trace.calls import hearing_calls
from kerasutils.backends import backend, owner_of
from kerasutils.backends.trace import Purpose
from kerasutils.backends.types import Tensor
from kerasutils.inspection._backward import Gradients
from kerasutils.inspection._isolation import as_plain_python, isolated
from kerasutils.inspection._recorder import Recorder
from kerasutils.inspection.portable import Inspection


class Job:
    def __init__(
        self,
        model: keras.Layer,
        inputs: Any,
        training: bool,
        targets: Any,
        sample_weight: Any,
        differentiates: bool,
        call_kwargs: dict[str, Any],
    ) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(
                f"`model` must be a Keras model or layer. Received: {summarize(model)}."
            )
        if backend.loops.is_tracing() or any(
            isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(inputs)
        ):
            raise TypeError(
                "`inspect_run` looks at real values. Pass it a batch of data, not a `KerasTensor`, "
                "and call it outside of any compiled function."
            )
        self._has_loss = differentiates or targets is not None
        if self._has_loss and not getattr(model, "compiled", False):
            raise ValueError(
                f"`{model.name}` has no compiled loss to compute. Call `compile` on a model first, "
                "or leave out `targets` and `gradients`."
            )
        self._model, self._inputs = model, _numbers_as_array(inputs)
        self._targets, self._sample_weight = targets, sample_weight
        self._args, kwargs = _arguments(model, self._inputs)
        self._training = training
        self._kwargs = {**kwargs, **self._phase_for(model.__call__), **call_kwargs}

    def run(self, recorder: Recorder) -> Tensor | None:
        """Call the model, and give its loss if one is wanted."""
        model = self._model
        with (
            as_plain_python(model),
            hearing_calls(recorder, model, Purpose.CHECK),
            isolated(model, recorder),
        ):
            with call_context_restored():
                outputs = model(*self._args, **self._kwargs)
            recorder.result_origins += recorder.see(outputs, "its output").origins
            return self._loss(recorder, outputs) if self._has_loss else None

    def differentiate(self, recorder: Recorder) -> Gradients:
        weights = [
            weight
            for weight in self._model.trainable_weights
            # The gradient of a float8 scale is its next value.
            if keras.backend.is_float_dtype(weight.dtype) and not weight.overwrite_with_gradient
        ]
        if not weights:
            self.run(recorder)
            return Gradients([], [])
        from kerasutils.testing.portable import Harness

        found = backend.part(Harness).gradients(lambda _: self.run(recorder), weights, [])
        return Gradients(weights, found)

    def _phase_for(self, method: Callable) -> dict[str, bool]:
        """Some take no `training`: a `FeatureSpace`, or a `compute_loss` written for Keras 3.2."""
        parameters = inspect.signature(method).parameters.values()
        takes_it = any(p.name == "training" or p.kind is p.VAR_KEYWORD for p in parameters)
        return {"training": self._training} if takes_it else {}

    def _loss(self, recorder: Recorder, outputs: Any) -> Tensor:
        outside = recorder.outside
        # Bad inputs that the model has dealt with are no longer a reason for a bad loss.
        outside.at_hand, outside.stage = dict.fromkeys(recorder.result_origins), "targets"
        targets = recorder.see(_as_tensors(self._targets), "targets").value
        weights = recorder.see(_as_tensors(self._sample_weight), "sample weights").value
        outside.stage = "loss"
        phase = self._phase_for(self._model.compute_loss)
        loss = self._model.compute_loss(
            _as_tensors(self._inputs), targets, outputs, weights, **phase
        )
        seen = recorder.see(loss, "the loss")
        recorder.result_origins = seen.origins or recorder.result_origins
        total = ops.sum(loss)
        recorder.loss = float(np.asarray(backend.part(Inspection).stored_values(total)))
        return total


def _numbers_as_array(value: Any) -> Any:
    """Read a list of numbers as one array. Keras would take each for an input of its own."""
    if type(value) is dict:
        return {key: _numbers_as_array(x) for key, x in value.items()}
    if type(value) not in (list, tuple) or not value:
        return value
    if all(isinstance(x, bool | int | float) for x in keras.tree.flatten(value)):
        return np.asarray(value)
    return type(value)(map(_numbers_as_array, value))


def _as_tensors(value: Any) -> Any:
    """Convert the arrays in `value` as `fit` does."""

    def convert(x: Any) -> Any:
        if owner_of(x) is backend.values or not hasattr(x, "__array__"):
            return x
        if (x := np.asarray(x)).dtype.kind in "OSU":
            return x
        return ops.convert_to_tensor(x, keras.config.floatx() if x.dtype.kind == "f" else None)

    return map_flat(lambda leaves: list(map(convert, leaves)), _numbers_as_array(value))


def _arguments(model: keras.Layer, inputs: Any) -> tuple[tuple, dict[str, Any]]:
    required = [
        parameter.name
        for parameter in inspect.signature(model.call).parameters.values()
        if parameter.default is parameter.empty and parameter.name not in ("training", "mask")
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    if len(required) > 1 and isinstance(inputs, dict) and inputs.keys() >= set(required):
        return (), inputs
    if len(required) > 1 and isinstance(inputs, list | tuple) and len(inputs) >= len(required):
        return tuple(inputs), {}
    return (inputs,), {}
