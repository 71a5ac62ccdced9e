"""`inspect_run`: one run under a listener, and the report made from it."""

import contextlib
import math
from collections.abc import Collection, Iterable
from types import TracebackType
from typing import Any

import keras

from kerasutils._compat.frames import module_of
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._trace.calls import CallListener
from kerasutils.inspection import _keeping, _origins
from kerasutils.inspection._backward import Gradients
from kerasutils.inspection._job import Job
from kerasutils.inspection._recorder import Recorder
from kerasutils.inspection._report import RunReport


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
    patterns = _keeping.read_patterns(keep)
    differentiates = targets is not None if gradients is None else gradients
    job = Job(model, inputs, training, targets, sample_weight, differentiates, call_kwargs or {})
    if differentiates and not all(layer.built for layer in flatten_layers(model)):
        with contextlib.suppress(Exception):  # The run that follows raises it again, with a report.
            job.run(Recorder())  # Weights must exist before they can be differentiated.

    recorder = Recorder(patterns, taps_gradients=differentiates)
    try:
        if differentiates:
            norms = job.differentiate(recorder)
        else:
            job.run(recorder)
    except Exception as error:
        _attach(_report(recorder, patterns), recorder, error)
        if keras.config.is_traceback_filtering_enabled():
            error.__traceback__ = _without_listening(error.__traceback__)
        raise
    report = _report(recorder, patterns)
    _keeping.check_patterns(patterns, model, (call.path for call in report.calls))
    report.loss = recorder.loss
    _blame_forward(report, recorder, job)
    if differentiates:
        _blame_backward(report, recorder, norms)
    return report


def _report(recorder: Recorder, patterns: list[str]) -> RunReport:
    kept = [(call.path, recorder.kept[call]) for call in recorder.layers if call in recorder.kept]
    return RunReport(list(recorder.layers), _keeping.Outputs(patterns, kept), recorder.choices())


def _blame(report: RunReport, origin: _origins.Origin, remark: str = "") -> None:
    report.first_nonfinite, report.cause = origin.call, origin.cause
    origin.call.findings.append(origin.finding + remark)


def _blame_forward(report: RunReport, recorder: Recorder, job: Job) -> None:
    def rerun(softened: Collection[int]) -> Collection[int]:
        again = Recorder(softened=softened)
        with contextlib.suppress(Exception):  # What it saw until then still answers the question.
            job.run(again)
        return again.sightings.nonfinite()

    if (origin := _origins.likeliest(recorder.result_origins)) is not None:
        _blame(report, _origins.settle(origin, rerun))
    elif (origin := _origins.inherited(recorder.sightings.origins)) is not None:
        _blame(report, _origins.settle(origin, rerun), " The model's result is still finite.")


def _blame_backward(report: RunReport, recorder: Recorder, gradients: Gradients) -> None:
    layers = {id(layer): layer for layer in recorder.layers.values() if layer is not None}
    norms = {key: gradients.norm_of(layer) for key, layer in layers.items()}
    for call, layer in recorder.layers.items():
        call.gradient_norm = norms.get(id(layer))
    report.weights_without_gradient = gradients.missing()
    if not math.isfinite(report.loss or 0):
        return  # The forward pass is at fault for every gradient.
    if (fault := gradients.first_fault(recorder.crossings)) is not None:
        report.first_nonfinite_gradient = call = fault.call or report.calls[0]
        whose = f"`{call.path}`" if fault.call else f"the loss of `{call.path}`"
        remark = " It reaches no weight." if gradients.are_finite() else ""
        call.findings.append(
            f"The backward pass of {whose} makes the first non-finite gradient.{remark}"
        )


def _attach(report: RunReport, recorder: Recorder, error: Exception) -> None:
    if (origin := _origins.inherited(recorder.sightings.origins)) is not None:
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
