"""`inspect_run`: one run under a listener, and the report made from it."""

import contextlib
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from types import TracebackType
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.frames import module_of
from kerasutils._compat.keras_internals import call_context_restored, flatten_layers
from kerasutils._core.arguments import summarize
from kerasutils._core.structures import map_flat
from kerasutils._trace.listening import CallListener, observing_calls
from kerasutils.backends import backend, owner_of
from kerasutils.backends.trace import Purpose
from kerasutils.backends.types import Tensor
from kerasutils.inspection._nonfinite import Gradients, Origin, inherited, likeliest, resolve_origin
from kerasutils.inspection._recorder import Recorder, as_plain_python, isolated
from kerasutils.inspection._report import RunReport
from kerasutils.inspection._summaries import Outputs, check_patterns, read_patterns
from kerasutils.inspection.portable import Inspection


def inspect_run(
    model: keras.Layer,
    inputs: Any,
    *,
    training: bool = False,
    targets: Any = None,
    keep: Iterable[str] = (),
    sample_weight: Any = None,
    gradients: bool | None = None,
    call_kwargs: dict[str, Any] | None = None,
) -> RunReport:
    """Run a model or a layer once, eagerly, and report what happened inside.

    >>> flip = keras.layers.Rescaling(-1, name="flip")
    >>> log = keras.layers.Activation(keras.ops.log, name="log")
    >>> model = keras.Sequential([flip, log], name="net")
    >>> report = ku.inspect_run(model, np.ones((2, 3)), keep=["flip"])
    >>> [(call.path, call.outputs[0].nonfinite) for call in report.calls]
    [('net', 6), ('net/flip', 0), ('net/log', 6)]
    >>> report.first_nonfinite.name, report.outputs["flip"][0].shape
    ('log', (2, 3))

    The run changes no weight, statistic, seed, metric or loss, though it does build a layer that
    was not built. If the model raises, the error gets a note that shows the calls so far, and the
    report of them as its attribute `report`.

    Args:
        model: A model or a layer: subclassed, functional or nested.
        inputs: One batch, as the model takes it. If `call` requires several arguments, as that of
            `MultiHeadAttention` does, a tuple or a dict of them.
        training: What the model is passed as `training`.
        targets: If given, the compiled loss is computed and differentiated too.
        keep: The layers and watched values whose outputs `report.outputs` is to hold, by name, path
            or glob. No other array is held.
        sample_weight: Passed to the loss, as in `fit`.
        gradients: Whether to differentiate the loss. By default, only if there are `targets`. Pass
            True for a model whose loss comes from `add_loss` alone.
        call_kwargs: Further keyword arguments for the model, such as `mask`.

    Returns:
        A `RunReport`. Print it, or leave it last in a notebook's cell.
    """
    patterns = read_patterns(keep)
    differentiates = targets is not None if gradients is None else gradients
    invocation = _Invocation(
        model, inputs, training, targets, sample_weight, differentiates, call_kwargs or {}
    )
    if differentiates and not all(layer.built for layer in flatten_layers(model)):
        with contextlib.suppress(Exception):  # The run that follows raises it again, with a report.
            invocation.run(Recorder())  # Weights must exist before they can be differentiated.

    recorder = Recorder(patterns, taps_gradients=differentiates)
    try:
        if differentiates:
            norms = invocation.differentiate(recorder)
        else:
            invocation.run(recorder)
    except Exception as error:
        _attach(_report(recorder, patterns), recorder, error)
        if keras.config.is_traceback_filtering_enabled():
            error.__traceback__ = _without_listening(error.__traceback__)
        raise
    report = _report(recorder, patterns)
    check_patterns(patterns, model, (call.path for call in report.calls))
    report.loss = recorder.loss
    _blame_forward(report, recorder, invocation)
    if differentiates:
        _blame_backward(report, recorder, norms)
    return report


class _Invocation:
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
            observing_calls(recorder, model, Purpose.CHECK),
            isolated(model, recorder),
        ):
            with call_context_restored():
                outputs = model(*self._args, **self._kwargs)
            recorder.result_origins += recorder.observe(outputs, "its output").origins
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

        found = backend.part(Inspection).gradients(lambda _: self.run(recorder), weights, [])
        return Gradients(weights, found)

    def _phase_for(self, method: Callable) -> dict[str, bool]:
        """Some take no `training`: a `FeatureSpace`, or a `compute_loss` written for Keras 3.2."""
        parameters = inspect.signature(method).parameters.values()
        takes_it = any(p.name == "training" or p.kind is p.VAR_KEYWORD for p in parameters)
        return {"training": self._training} if takes_it else {}

    def _loss(self, recorder: Recorder, outputs: Any) -> Tensor:
        outside = recorder.outside
        # Bad inputs that the model has dealt with are no longer a reason for a bad loss.
        outside.reachable, outside.stage = dict.fromkeys(recorder.result_origins), "targets"
        targets = recorder.observe(_as_tensors(self._targets), "targets").value
        weights = recorder.observe(_as_tensors(self._sample_weight), "sample weights").value
        outside.stage = "loss"
        phase = self._phase_for(self._model.compute_loss)
        loss = self._model.compute_loss(
            _as_tensors(self._inputs), targets, outputs, weights, **phase
        )
        seen = recorder.observe(loss, "the loss")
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


def _report(recorder: Recorder, patterns: list[str]) -> RunReport:
    kept = [(call.path, recorder.kept[call]) for call in recorder.layers if call in recorder.kept]
    return RunReport(list(recorder.layers), Outputs(patterns, kept), recorder.choices())


def _blame(report: RunReport, origin: Origin, remark: str = "") -> None:
    report.first_nonfinite, report.cause = origin.call, origin.cause
    origin.call.findings.append(origin.finding + remark)


def _blame_forward(report: RunReport, recorder: Recorder, invocation: _Invocation) -> None:
    def rerun(clamped: Collection[int]) -> Collection[int]:
        again = Recorder(clamped=clamped)
        with contextlib.suppress(Exception):  # What it saw until then still answers the question.
            invocation.run(again)
        return again.nonfinite_tracker.nonfinite()

    if (origin := likeliest(recorder.result_origins)) is not None:
        _blame(report, resolve_origin(origin, rerun))
    elif (origin := inherited(recorder.nonfinite_tracker.origins)) is not None:
        _blame(report, resolve_origin(origin, rerun), " The model's result is still finite.")


def _blame_backward(report: RunReport, recorder: Recorder, gradients: Gradients) -> None:
    layers = {id(layer): layer for layer in recorder.layers.values() if layer is not None}
    norms = {key: gradients.norm_of(layer) for key, layer in layers.items()}
    for call, layer in recorder.layers.items():
        call.gradient_norm = norms.get(id(layer))
    report.weights_without_gradient = gradients.missing()
    if not math.isfinite(report.loss or 0):
        return  # The forward pass is at fault for every gradient.
    if (fault := gradients.first_fault(recorder.taps)) is not None:
        report.first_nonfinite_gradient = call = fault.call or report.calls[0]
        whose = f"`{call.path}`" if fault.call else f"the loss of `{call.path}`"
        remark = " It reaches no weight." if gradients.are_finite() else ""
        call.findings.append(
            f"The backward pass of {whose} makes the first non-finite gradient.{remark}"
        )


def _attach(report: RunReport, recorder: Recorder, error: Exception) -> None:
    if (origin := inherited(recorder.nonfinite_tracker.origins)) is not None:
        _blame(report, origin.suspects[-1] if origin.suspects else origin)
    if (call := recorder.call_that_raised(error)) is not None:
        report.failed = call
        given = ", ".join(f"{x.dtype} of shape {x.shape}" for x in call.inputs) or "no tensor"
        call.findings.append(f"`{call.path}` raised the error. It was given {given}.")
    error.report = report  # type: ignore[attr-defined]
    error.add_note(f"\nThe calls so far, which are also in this error's `report`:\n{report}")


def _without_listening(traceback: TracebackType | None) -> TracebackType | None:
    """Drop the frames that listening puts around each layer, as Keras drops its own."""
    if traceback is None:
        return None
    rest = _without_listening(traceback.tb_next)
    if module_of(traceback.tb_frame) in (CallListener.__module__, Recorder.__module__):
        return rest
    return TracebackType(rest, traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno)
