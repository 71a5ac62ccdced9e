"""`export_model`: its report, its progress line, and the process left as it was."""

import contextlib
import dataclasses
import inspect
import logging
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasutils._compat.upstream import NO_USAGE_DATA, require
from kerasutils._core.arguments import as_non_negative, summarize
from kerasutils._probing.batches import Batch, declared_inputs
from kerasutils._probing.comparing import is_exact, tolerance_for
from kerasutils.backends import backend
from kerasutils.export._drafting import Draft, Drafter, Progress
from kerasutils.export._live import LiveModel
from kerasutils.export._probes import Prober, as_runs
from kerasutils.export._serving import StatePart
from kerasutils.export._sizes import with_fixed_batch
from kerasutils.export.formats import (
    Format,
    FormatName,
    check_replaceable,
    draft_name,
    find_format,
    put_in_place,
)

# While they run, the converters patch their frameworks for every thread.
_one_at_a_time = threading.RLock()


@dataclasses.dataclass(frozen=True, repr=False)
class ExportReport:
    """What `export_model` wrote, and how far it was verified. It prints as a few lines.

    >>> import tempfile
    >>> model = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(2, name="y")])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = ku.export_model(model, f"{folder}/m.onnx", np.ones((2, 3)), format="onnx")
    >>> report.inputs, report.outputs, report.largest_error < 1e-4
    (('x',), ('y',), True)

    Attributes:
        path: Where the artifact is.
        format: The name of its format.
        writer: The converter that wrote it.
        inputs: The names of the flat inputs, in order: the model's own, and then its state's.
        outputs: The names of the flat outputs, in the same order.
        state: A `StatePart` for each variable that a call writes, unless the file keeps it inside.
        probes: How many inputs the artifact answered as the model does.
        sizes: The sizes among those inputs, for each dynamic axis.
        largest_error: The largest difference seen, in the terms of `rtol`.
        evaluates_both_branches: Whether the artifact computes the untaken branch too.
        refuses: The unusual inputs on which the artifact fails, as `error_if` does.
        left_out: The sizes and values that were not compared, such as those that the model itself
            refuses, each with the reason.
        warnings: What could not be verified. Each is also raised as a `UserWarning`.
    """

    path: Path
    format: str
    writer: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    probes: int
    sizes: dict[str, tuple[int, ...]]
    largest_error: float
    evaluates_both_branches: bool
    warnings: tuple[str, ...]
    state: tuple[StatePart, ...] = ()
    left_out: tuple[str, ...] = ()
    refuses: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [
            f"Exported {str(self.path)!r} as {self.format}, with {self.writer}.",
            f"Inputs: {', '.join(self.inputs)}. Outputs: {', '.join(self.outputs)}.",
            *(f"State: {part.output} is the next call's {part.input}." for part in self.state),
            f"Verified on {self.probes} inputs. The largest error is {self.largest_error:.1e}.",
            *(f"Sizes of {axis}: {as_runs(sizes)}." for axis, sizes in self.sizes.items()),
        ]
        if self.evaluates_both_branches:
            lines.append("It evaluates both branches of each conditional, and selects one.")
        if self.refuses:
            lines.append(f"It fails {'; '.join(self.refuses)}.")
        lines += (f"Left out: {reason}" for reason in self.left_out)
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def export_model(
    model: keras.Layer,
    filepath: str | os.PathLike,
    example: Any,
    *,
    format: FormatName,
    dynamic_axes: Any = None,
    more_examples: Sequence[Any] = (),
    sizes: Mapping[str, Iterable[int]] | None = None,
    values: Mapping[str, range | tuple[float, float]] | range | None = None,
    rtol: float | None = None,
) -> ExportReport:
    """Export `model` for inference at any batch size, and check the result against it.

    >>> import tempfile
    >>> model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2)])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = ku.export_model(model, f"{folder}/m.onnx", np.ones((2, 5, 3)), format="onnx")

    The artifact is loaded with its own runtime and compared with the live model, on the examples,
    on other values, and at many other sizes of each dynamic axis. Only then does it replace an
    earlier export at `filepath`. It overwrites no other file.

    Each variable that a call writes becomes one more input and one more output, which
    `report.state` lists and `load_export` carries from call to call.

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
        values: The values that an input may hold, by its name: a range for integers, and the least
            and the most for floats, as in `{"ids": range(50_000), "image": (0, 255)}`. One range
            stands for all the integer inputs. By default the artifact must be right for all that
            the model takes.
        rtol: The largest error allowed in each element, as a share of its own size plus that of
            an ordinary element. By default 1e-4, or 5e-2 if a layer computes in half precision,
            or 1e-9 if the model computes in float64 alone.

    Returns:
        An `ExportReport`, which says what was tried.

    Raises:
        ValueError: If the model cannot be converted, or the artifact fails or answers differently.
    """
    _check_arguments(model, more_examples, rtol)
    chosen = find_format(format)
    path = Path(filepath).resolve()
    check_replaceable(path, chosen)
    with (
        _one_at_a_time,
        process_left_alone(),
        showing_progress() as say,
        contextlib.ExitStack() as exits,
    ):
        if chosen.needs:
            require(*chosen.needs)
        batch = Batch.read(example, dynamic_axes, declared_inputs(model, example)).limited_to(sizes)
        others = [batch.read_another(x, f"more_examples[{i}]") for i, x in enumerate(more_examples)]
        say("running the model")
        live = LiveModel(model, batch, exits)
        prober = Prober(live, with_fixed_batch(live, batch).tied(live.works), others, values)
        rtol = _default_tolerance(prober) if rtol is None else rtol
        if live.state and backend.control.has_mutable_variables:
            live.check_a_real_call(batch, rtol)
        # The draft is written beside `filepath`, so that the last step is a rename.
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
            name = draft_name(path, chosen)
            draft = Drafter(chosen, prober, rtol, Path(folder), name, say).best_draft()
            report = _report(path, chosen, draft, prober)
            put_in_place(draft.path, path, chosen)
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=2)
    return report


def _check_arguments(model: Any, more_examples: Any, rtol: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {summarize(model)}.")
    required = [
        x for x in inspect.signature(model.call).parameters.values() if x.default is x.empty
    ]
    named = [x.name for x in required if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if len(named := [name for name in named if name not in ("training", "mask")]) > 1:
        raise TypeError(
            f"An export passes all its inputs to `call` as one argument, but `call` takes {named}. "
            "Take one tuple or dict, or wrap the model in a functional one."
        )
    if not isinstance(more_examples, list | tuple):
        raise TypeError(f"`more_examples` must be a list. Received: {summarize(more_examples)}.")
    if rtol is not None:
        as_non_negative(rtol, "rtol")


def _default_tolerance(prober: Prober) -> float:
    model, usual = prober.live.model, prober.probes[0]
    given = {x.dtype.name for x in usual.batch.arrays if not is_exact(x)}
    given |= {v.dtype for v in model.weights if keras.backend.is_float_dtype(v.dtype)}
    made = {y.dtype.name for y in usual.answer.outputs if not is_exact(y)}
    # Tight enough to catch a file that rounds to float32 on the way.
    return 1e-9 if given == made == {"float64"} else tolerance_for(model)


def _report(path: Path, format: Format, draft: Draft, prober: Prober) -> ExportReport:
    verdict, example, cautions = draft.verdict, prober.example, []
    if verdict.too_short:
        cautions.append(
            f"The exported model raises an error {' and '.join(p.where for p in verdict.too_short)}"
            ", where the live one answers. Declare the sizes that must work in `sizes`."
        )
    if lost := [] if draft.writer.keeps_branches else list(map(str, draft.branches)):
        cautions.append(
            "The exported model computes these whether or not they are taken, and selects the "
            f"result: {'; '.join(lost)}. With real branches the export failed: "
            f"{draft.why_no_branches or 'this converter has none.'}"
        )
    return ExportReport(
        path=path,
        format=format.name,
        writer=draft.writer.name,
        inputs=tuple(draft.metadata.all_inputs),
        outputs=tuple(draft.metadata.all_outputs),
        state=tuple(draft.metadata.state),
        probes=len(verdict.passed),
        sizes={
            example.describe(axis): tuple(
                sorted({p.batch.size(axis) for p in verdict.passed} - {0})
            )
            for axis in example.axes
        },
        largest_error=verdict.largest_error,
        evaluates_both_branches=bool(lost),
        refuses=tuple(dict.fromkeys(verdict.refuses)),
        left_out=(*prober.left_out(), *verdict.left_out),
        warnings=(*cautions, *verdict.warnings),
    )


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    """Give a function that names the step that begins. The line is gone once the export ends."""
    from rich import console, progress

    terminal = console.Console(stderr=True, force_jupyter=False)
    if not terminal.file.isatty():  # A notebook claims colours, but would keep every frame.
        yield lambda step: None
        return
    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeElapsedColumn(),
        console=terminal,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        task = display.add_task("Exporting", total=None)
        yield lambda step: display.update(task, description=f"Exporting: {step}", refresh=True)


@contextlib.contextmanager
def process_left_alone() -> Iterator[None]:
    modules, variables, generator = len(sys.modules), set(os.environ), np.random.get_state()
    # TensorFlow's converters configure logging for good, unless the root logger has a handler.
    stand_in = logging.StreamHandler()
    stand_in.setLevel(logging.WARNING)  # It prints what Python prints when there is none.
    if not logging.root.handlers:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)
        # Only after an import, since another thread may have drawn numbers or set variables too.
        if len(sys.modules) != modules:
            np.random.set_state(generator)  # jax2onnx draws its own examples from it.
            for name in set(os.environ) - variables - set(NO_USAGE_DATA):
                del os.environ[name]  # TensorFlow and torch set several for themselves.
