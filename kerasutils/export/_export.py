import contextlib
import itertools
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras

from kerasutils._core.arguments import as_non_negative, summarize
from kerasutils._core.recurrent import without_cudnn
from kerasutils._probing import coverage
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import tolerance_for
from kerasutils._probing.declared import declared_inputs, output_names
from kerasutils.backends import backend
from kerasutils.backends.extras import require
from kerasutils.backends.target import targeting
from kerasutils.backends.trace import Purpose
from kerasutils.backends.types import ExportJob, Writer
from kerasutils.export._calling import ServedCall
from kerasutils.export._errors import conversion_failure
from kerasutils.export._files import check_replaceable, put_in_place
from kerasutils.export._live import LiveModel
from kerasutils.export._probes import Prober, tracing_batches
from kerasutils.export._report import ExportReport
from kerasutils.export._verify import Mismatch, Verdict, verify
from kerasutils.export.formats import Format, find_format


class _Draft(NamedTuple):
    """An artifact that has passed the check, and is not yet in its place."""

    job: ExportJob
    writer: Writer
    verdict: Verdict
    branches: list[coverage.Way]


def export_model(
    model: keras.Layer,
    filepath: str | os.PathLike,
    example: Any,
    *,
    format: str,
    dynamic_axes: Any = None,
    more_examples: Sequence[Any] = (),
    sizes: Mapping[str, Iterable[int]] | None = None,
    rtol: float | None = None,
) -> ExportReport:
    """Export `model` for inference at any batch size, and check the result against it.

    >>> import tempfile
    >>> model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2)])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = ku.export_model(model, f"{folder}/m.onnx", np.ones((2, 5, 3)), format="onnx")

    The artifact is loaded with its own runtime and compared with the live model, on the examples
    and at many other sizes of each dynamic axis. Only then does it replace what was at `filepath`.
    A run-time branch that no input took is named in a warning.

    Args:
        model: A model or a layer. Exporting does not change it.
        filepath: Where to write the file, or for "tf_saved_model" the folder.
        example: One real batch: an array, or a list or dict of them, as the model takes.
        format: "onnx" or "openvino" (any backend), "tf_saved_model" or "litert" (TensorFlow, JAX),
            or "torch" (torch).
        dynamic_axes: Axes to keep dynamic, besides the batch and those that the model's inputs
            declare None. For one input, a list of axes or a dict from axis to name; for several,
            a list or dict of those, like `example`. Axes with the same name have the same size.
            Listing axis 0 gives an input a leading size of its own, and the name None fixes an
            axis at the example's size.
        more_examples: Further batches to verify, such as those that take other branches.
        sizes: The sizes that must work, by the name of an axis in `dynamic_axes` or "batch", as
            in `{"height": range(32, 1025, 32)}`. The artifact may refuse any other.
        rtol: The largest error allowed, as a share of each output's largest value. By default
            1e-4, or 5e-2 if a layer computes in half precision.

    Returns:
        An `ExportReport`, which says what was tried.

    Raises:
        ValueError: If the model cannot be converted, if the artifact fails or answers differently,
            or if the format would drop state that changes later answers.
    """
    _check_arguments(model, more_examples, rtol)
    chosen = find_format(format)
    path = Path(filepath).resolve()
    check_replaceable(path, chosen)
    if chosen.needs:
        require(*chosen.needs)

    batch = Batch.read(example, dynamic_axes, declared_inputs(model, example)).limited_to(sizes)
    others = [batch.read_another(x, f"more_examples[{i}]") for i, x in enumerate(more_examples)]
    live = LiveModel(model, batch)
    prober = Prober(live, batch.tied(live.works), others)
    rtol = tolerance_for(model, full_precision=True) if rtol is None else rtol
    # The draft is written beside `filepath`, so that the last step is a rename.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
        with without_cudnn(model) if backend.export.keeps_cudnn_ops else contextlib.nullcontext():
            draft = _best_draft(chosen, live, prober, rtol, Path(folder))
        report = _report(path, chosen, draft, prober)
        put_in_place(draft.job.path, path, chosen)
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=2)
    return report


def _check_arguments(model: Any, more_examples: Any, rtol: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {summarize(model)}.")
    if not isinstance(more_examples, list | tuple):
        raise TypeError(f"`more_examples` must be a list. Received: {summarize(more_examples)}.")
    if rtol is not None:
        as_non_negative(rtol, "rtol")


def _best_draft(
    format: Format, live: LiveModel, prober: Prober, rtol: float, folder: Path
) -> _Draft:
    """Try each writer until one verifies. One that refuses short inputs is the last resort."""
    if not format.keeps_state:
        _refuse_state(format, live, prober)
    example = prober.example
    names = output_names(live.model, live.output_paths, example.names)
    batches = list(tracing_batches(live, example))
    prober.add_sizes()
    errors: list[Exception] = []
    drafts: list[_Draft] = []
    for writer in format.writers():
        if drafts and drafts[0].writer.keeps_branches > writer.keeps_branches:
            continue  # Skipping work matters more than serving the shortest inputs.
        for batch in batches if writer.follows_one_size else batches[:1]:
            path = Path(tempfile.mkdtemp(dir=folder), f"model{format.suffix}")
            job = ExportJob(
                live.model, path, batch.inputs, batch.pack, names, ServedCall(live.model, writer)
            )
            try:
                with coverage.watching(Purpose.EXPORT) as seen, targeting(is_export=True):
                    writer.write(job)
                prober.add_variations(seen.traced)
                if format.keeps_state:
                    prober.run_in_sequence()
                verdict = verify(format.load(path, example.names, names), prober, rtol)
            except ImportError:
                raise
            except Exception as error:  # The converters share no narrower class of error.
                errors.append(error)
                continue
            if not format.keeps_state:  # A branch that was reached only now may write too.
                _refuse_state(format, live, prober)
            drafts.append(_Draft(job, writer, verdict, list(seen.traced)))
            if not verdict.refused:
                return drafts[-1]
    if drafts:
        return min(drafts, key=lambda draft: len(draft.verdict.refused))
    if isinstance(errors[0], Mismatch):
        raise errors[0]
    raise conversion_failure(format.name, errors[0]) from errors[0]


def _refuse_state(format: Format, live: LiveModel, prober: Prober) -> None:
    # A write may happen to change nothing on the example, so other values are tried too.
    writes = any(probe.answer.state for probe in prober.probes)
    for probe in itertools.chain(prober.probes, prober.variations() if writes else ()):
        if found := live.state_that_matters(probe.batch, probe.answer):
            names = ", ".join(f"`{variable.path}`" for variable in found)
            raise ValueError(
                f"In inference the model updates {names}, and that state changes later answers. "
                f"The format {format.name!r} would drop it. Make the state an input and an output "
                'of the model, or export as "tf_saved_model" from TensorFlow, which keeps it.'
            )


def _report(path: Path, format: Format, draft: _Draft, prober: Prober) -> ExportReport:
    passed, largest_error, refused = draft.verdict
    example, notes = prober.example, []
    taken = set().union(*(probe.answer.branches for probe in passed))
    if untaken := [str(site) for site in draft.branches if site not in taken]:
        notes.append(
            f"No input took these run-time branches, so they are not verified: "
            f"{'; '.join(untaken)}. Pass inputs that take them in `more_examples`."
        )
    if refused:
        notes.append(
            f"The exported model raises an error {' and '.join(p.where for p in refused)}, where "
            "the live one answers. Declare the sizes that must work in `sizes`."
        )
    return ExportReport(
        path=path,
        format=format.name,
        writer=draft.writer.name,
        inputs=tuple(example.names),
        outputs=tuple(draft.job.output_names),
        probes=len(passed),
        sizes={
            example.describe(axis): tuple(sorted({probe.batch.size(axis) for probe in passed}))
            for axis in example.axes
        },
        largest_error=largest_error,
        evaluates_both_branches=bool(draft.branches) and not draft.writer.keeps_branches,
        warnings=tuple(notes),
    )
