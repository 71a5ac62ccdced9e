"""Trying a format's writers until an artifact passes the check, or saying why none did."""

import contextlib
import enum
import shutil
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import keras

from kerasutils._compat.frames import is_library, module_of
from kerasutils._compat.keras_internals import stored_value
from kerasutils._probing import coverage
from kerasutils._probing.advice import Advice, cause_of
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import flat_arrays
from kerasutils._probing.declared import output_names
from kerasutils._probing.errors import (
    layer_of,
    notes_of,
    place_of,
    plain,
    reason_of,
    user_frames,
)
from kerasutils._probing.layer_outputs import EveryOutput, first_layer_that_differs
from kerasutils.backends import backend, owner_of
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportInput, ExportJob, SizeTest, Writer
from kerasutils.export._live import ServedCall, StateScope, tensors_of
from kerasutils.export._metadata import DynamicAxis, Metadata
from kerasutils.export._probes import Probe, Prober
from kerasutils.export._sequences import with_real_loops
from kerasutils.export._serving import ServedModel
from kerasutils.export._sizes import tracing_batches
from kerasutils.export._verify import Mismatch, Verdict, Verifier
from kerasutils.export.formats import Format
from kerasutils.export.portable import Export

_USUAL_CAUSES = (
    "The usual causes are a size that a layer reads as a Python number, where `dim_size` and "
    "`shape_list` would keep it dynamic, and an op that the converter gets wrong. If the model "
    "never meets that size, declare those that it does in `sizes`."
)


class Stage(enum.IntEnum):
    TRACING = enum.auto()
    CONVERTING = enum.auto()
    LOADING = enum.auto()
    RUNNING = enum.auto()
    COMPARING = enum.auto()


class FailedAttempt(NamedTuple):
    """One attempt that failed."""

    error: Exception
    reach: tuple  # Larger for an attempt that got further.
    reason: str
    origin: str  # The layer and the user's line, as far as they are known.
    advice: Advice | None
    writer: Writer
    batch: Batch

    @classmethod
    def of(
        cls, error: Exception, stage: Stage, steps: int, writer: Writer, batch: Batch
    ) -> "FailedAttempt":
        """`steps` counts what went well in that stage."""
        lines = [line for _, line in user_frames(error)]
        reason, origin, advice = str(error), "", None
        if not isinstance(error, Mismatch):
            reason = "\n".join([*_our_words(error), reason_of(error), *notes_of(error)])
            advice = cause_of(error, is_export=True)
            layer, place = layer_of(error), place_of(error)
            origin = f"\nIn the layer `{layer.name}` ({type(layer).__name__})." if layer else ""
            origin += f"\nAt {place}" if place else ""
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # A converter's frames may hold copies of the weights, while the next one makes its own.
            with contextlib.suppress(RuntimeError):  # One that is still running cannot be cleared.
                if is_library(module_of(frame)):
                    frame.clear()
        return cls(error, (stage, steps, lines), reason, origin, advice, writer, batch)

    @staticmethod
    def furthest(failures: Sequence["FailedAttempt"]) -> "FailedAttempt":
        """An earlier attempt may have tripped over something that a later one can convert."""
        return max(failures, key=lambda failure: failure.reach)

    @property
    def cause(self) -> BaseException | None:
        return self.error.__cause__ if isinstance(self.error, Mismatch) else self.error

    def as_error(self, format: str, blame: str) -> ValueError:
        """Give the converter's own words, with advice only if they show what to do."""
        if isinstance(self.error, Mismatch):
            causes = _USUAL_CAUSES if self.error.probe and self.error.probe.resized else ""
            return ValueError(" ".join(filter(None, [self.reason, blame, causes])))
        start = f"The model could not be converted to {format!r}. The converter said:"
        advice = f"\n{self.advice}" if self.advice else ""
        return ValueError(f"{start}\n{self.reason}{self.origin}{advice}")


def _our_words(error: Exception) -> list[str]:
    """A writer may say which op and layer a converter's error is about, as it passes that on."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = error.__cause__ is not None and module_of(frame).startswith("kerasutils.")
    return [plain(str(error))] if is_ours and str(error.__cause__) not in str(error) else []


Progress = Callable[[str], None]  # Takes the name of the step that begins.

_ROUNDS = 4  # How often one writer may start again.


class Draft(NamedTuple):
    """An artifact that has passed the check, and is not yet in its place."""

    path: Path
    metadata: Metadata
    writer: Writer
    verdict: Verdict
    branches: list[coverage.Way]
    why_no_branches: str = ""  # What stopped the writers that would have kept them.


class Drafter:
    """Writes drafts called `name`, each in a folder of its own inside `folder`."""

    def __init__(
        self, format: Format, prober: Prober, rtol: float, folder: Path, name: str, say: Progress
    ) -> None:
        self._format, self._prober, self._live, self._rtol = format, prober, prober.live, rtol
        self._folder, self._name, self._say = folder, name, say

    def best_draft(self) -> Draft:
        """Try each writer until one verifies. One that refuses short inputs is the last resort."""
        prober = self._prober
        batches = list(tracing_batches(self._live, prober.example))
        prober.add_sizes()
        prober.add_values()
        failures: list[FailedAttempt] = []
        drafts: list[Draft] = []
        for writer in self._format.writers():
            if drafts and drafts[0].writer.keeps_branches > writer.keeps_branches:
                continue  # Skipping work matters more than serving the shortest inputs.
            for batch in batches if writer.follows_one_size else batches[:1]:
                if isinstance(result := self._attempt(writer, batch), FailedAttempt):
                    failures.append(result)
                    continue
                if with_branches := [each for each in failures if each.writer.keeps_branches]:
                    result = result._replace(
                        why_no_branches=FailedAttempt.furthest(with_branches).reason
                    )
                drafts.append(result)
                if not result.verdict.too_short:
                    return result
        if drafts:
            return min(drafts, key=lambda draft: len(draft.verdict.too_short))
        furthest = FailedAttempt.furthest(failures)
        raise furthest.as_error(self._format.name, self._blame(furthest)) from furthest.cause

    def _attempt(self, writer: Writer, batch: Batch) -> Draft | FailedAttempt:
        """Write and check, and start again if that shows more variables to be state."""
        for _ in range(_ROUNDS):
            known, values = len(self._live.state), map(stored_value, self._live.state)
            if any(owner_of(value).is_symbolic(value) for value in values):  # A trace made it.
                break
            result = self._write_and_check(writer, batch)
            if writer.keeps_state or len(self._live.state) == known:
                return result
        raise ValueError(
            "Each call of the model writes to a new variable, such as "
            f"`{self._live.state[-1].path}`. Make variables and seed generators in `build`."
        )

    def _write_and_check(self, writer: Writer, batch: Batch) -> Draft | FailedAttempt:
        self._say(f"converting with {writer.name}")
        live, prober = self._live, self._prober
        state = [] if writer.keeps_state else live.state
        names = output_names(live.model, live.output_paths, batch.names)
        metadata = _metadata(batch, names, live.layout, state)
        call = ServedCall(live.model, None if writer.keeps_state else state)
        job = self._job(live.model, call, batch, metadata, state)
        try:
            tests = self._write(writer, job, metadata)
        except ImportError:
            raise
        except Exception as error:  # The converters share no narrower class of error.
            shutil.rmtree(job.path.parent)
            live.note_written(call.undeclared)  # Only a trace shows what untaken branches write.
            stage = Stage.CONVERTING if call.has_returned else Stage.TRACING
            return FailedAttempt.of(error, stage, call.reads, writer, batch)
        self._say("running the model on more inputs")
        prober.add_sizes_past(tests or (), batch)
        prober.add_branches(call.coverage.traced)
        prober.add_sequence(call.coverage.traced)
        self._say(f"checking the file on {len(prober.probes) + len(prober.sequence)} inputs")
        verifier = Verifier(prober, state, self._rtol)
        try:
            artifact = self._format.load(job.path)
        except ImportError:
            raise
        except Exception as error:  # Nor do the runtimes.
            return FailedAttempt.of(error, Stage.LOADING, 0, writer, batch)
        try:
            verifier.verify(artifact)
        except Mismatch as mismatch:
            stage = Stage.RUNNING if mismatch.probe is None else Stage.COMPARING
            return FailedAttempt.of(mismatch, stage, len(verifier.verdict.passed), writer, batch)
        return Draft(job.path, metadata, writer, verifier.verdict, list(call.coverage.traced))

    def _job(
        self,
        model: keras.Layer,
        call: ServedCall,
        batch: Batch,
        metadata: Metadata,
        state: list[keras.Variable],
    ) -> ExportJob:
        path = Path(tempfile.mkdtemp(dir=self._folder), self._name)
        inputs = batch.inputs + [ExportInput(x.input, x.initial, {}) for x in metadata.state]
        return ExportJob(model, path, inputs, batch.pack, metadata.all_outputs, call, state)

    def _write(
        self, writer: Writer, job: ExportJob, metadata: Metadata
    ) -> Sequence[SizeTest] | None:
        with targeting(is_export=True), with_real_loops(job.model):
            tests = writer.write(job)
        self._format.attach(job.path, metadata.to_text())
        return tests

    def _blame(self, failure: FailedAttempt) -> str:
        """Name the first layer that differs, from an export that gives every layer's output."""
        probe: Probe | None = getattr(failure.error, "probe", None)
        if probe is None or (probe.start and failure.writer.keeps_state):
            return ""
        self._say("looking for the first layer that differs")
        every, start = EveryOutput(self._live.model), probe.start or {}
        state = [] if failure.writer.keeps_state else self._live.state
        # This only adds a sentence to an error, which is raised whatever goes wrong here.
        with contextlib.suppress(Exception):
            with backend.part(Export).full_precision(), StateScope(start.values()):
                expected = flat_arrays(every(tensors_of(probe.batch), training=False))
            names = [f"layer_output_{position}" for position in range(len(expected))]
            metadata = _metadata(failure.batch, names, [0] * len(names), state)
            call = ServedCall(every, None if failure.writer.keeps_state else state)
            job = self._job(every, call, failure.batch, metadata, state)
            self._write(failure.writer, job, metadata)
            served = ServedModel(self._format.load(job.path))
            for variable, part in zip(state, metadata.state, strict=True):
                if id(variable) in start:
                    (served.state[part.input],) = flat_arrays(start[id(variable)][1])
            actual = served(*probe.batch.arrays)
            return first_layer_that_differs(every.named(actual), every.named(expected), self._rtol)
        return ""


def _metadata(
    batch: Batch, outputs: list[str], layout: object, state: list[keras.Variable]
) -> Metadata:
    dtypes = [None if x.dtype.kind in "OSU" else x.dtype.name for x in batch.arrays]
    inputs = dict(zip(batch.names, dtypes, strict=True))
    axes = [DynamicAxis(axis.members, axis.sizes) for axis in batch.axes]
    return Metadata(inputs, outputs, layout, axes=axes).with_state(state)
