"""Trying a format's writers until one of them gives an artifact that passes the check."""

import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import keras

from kerasutils._compat.keras_internals import stored_value
from kerasutils._probing import coverage
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import flat_arrays
from kerasutils._probing.declared import output_names
from kerasutils._probing.layer_outputs import EveryOutput, first_layer_that_differs
from kerasutils.backends import backend, owner_of
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportInput, ExportJob, SizeTest, Writer
from kerasutils.export._calling import ServedCall, StateScope
from kerasutils.export._errors import Setback, Stage
from kerasutils.export._live import tensors_of
from kerasutils.export._manifest import Manifest
from kerasutils.export._matching import Mismatch
from kerasutils.export._probes import Probe, Prober
from kerasutils.export._progress import Progress
from kerasutils.export._sequences import with_real_loops
from kerasutils.export._serving import ServedModel
from kerasutils.export._sizes import tracing_batches
from kerasutils.export._verify import Verdict, Verifier
from kerasutils.export.formats import Format
from kerasutils.export.portable import Export

_ROUNDS = 4  # How often one writer may start again.


class Draft(NamedTuple):
    """An artifact that has passed the check, and is not yet in its place."""

    path: Path
    manifest: Manifest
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
        setbacks: list[Setback] = []
        drafts: list[Draft] = []
        for writer in self._format.writers():
            if drafts and drafts[0].writer.keeps_branches > writer.keeps_branches:
                continue  # Skipping work matters more than serving the shortest inputs.
            for batch in batches if writer.follows_one_size else batches[:1]:
                if isinstance(result := self._attempt(writer, batch), Setback):
                    setbacks.append(result)
                    continue
                if with_branches := [each for each in setbacks if each.writer.keeps_branches]:
                    result = result._replace(why_no_branches=Setback.furthest(with_branches).reason)
                drafts.append(result)
                if not result.verdict.too_short:
                    return result
        if drafts:
            return min(drafts, key=lambda draft: len(draft.verdict.too_short))
        furthest = Setback.furthest(setbacks)
        raise furthest.as_error(self._format.name, self._blame(furthest)) from furthest.cause

    def _attempt(self, writer: Writer, batch: Batch) -> Draft | Setback:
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

    def _write_and_check(self, writer: Writer, batch: Batch) -> Draft | Setback:
        self._say(f"converting with {writer.name}")
        live, prober = self._live, self._prober
        state = [] if writer.keeps_state else live.state
        names = output_names(live.model, live.output_paths, batch.names)
        manifest = _manifest(batch, names, live.layout, state)
        call = ServedCall(live.model, None if writer.keeps_state else state)
        job = self._job(live.model, call, batch, manifest, state)
        try:
            tests = self._write(writer, job, manifest)
        except ImportError:
            raise
        except Exception as error:  # The converters share no narrower class of error.
            shutil.rmtree(job.path.parent)
            live.note_written(call.undeclared)  # Only a trace shows what untaken branches write.
            stage = Stage.CONVERTING if call.has_returned else Stage.TRACING
            return Setback.of(error, stage, call.reads, writer, batch)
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
            return Setback.of(error, Stage.LOADING, 0, writer, batch)
        try:
            verifier.verify(artifact)
        except Mismatch as mismatch:
            stage = Stage.RUNNING if mismatch.probe is None else Stage.COMPARING
            return Setback.of(mismatch, stage, len(verifier.verdict.passed), writer, batch)
        return Draft(job.path, manifest, writer, verifier.verdict, list(call.coverage.traced))

    def _job(
        self,
        model: keras.Layer,
        call: ServedCall,
        batch: Batch,
        manifest: Manifest,
        state: list[keras.Variable],
    ) -> ExportJob:
        path = Path(tempfile.mkdtemp(dir=self._folder), self._name)
        inputs = batch.inputs + [ExportInput(x.input, x.initial, {}) for x in manifest.state]
        return ExportJob(model, path, inputs, batch.pack, manifest.all_outputs, call, state)

    def _write(
        self, writer: Writer, job: ExportJob, manifest: Manifest
    ) -> Sequence[SizeTest] | None:
        with targeting(is_export=True), with_real_loops(job.model):
            tests = writer.write(job)
        self._format.attach(job.path, manifest.to_text())
        return tests

    def _blame(self, setback: Setback) -> str:
        """Name the first layer that differs, from an export that gives every layer's output."""
        probe: Probe | None = getattr(setback.error, "probe", None)
        if probe is None or (probe.start and setback.writer.keeps_state):
            return ""
        self._say("looking for the first layer that differs")
        every, start = EveryOutput(self._live.model), probe.start or {}
        state = [] if setback.writer.keeps_state else self._live.state
        # This only adds a sentence to an error, which is raised whatever goes wrong here.
        with contextlib.suppress(Exception):
            with backend.part(Export).full_precision(), StateScope(start.values()):
                expected = flat_arrays(every(tensors_of(probe.batch), training=False))
            names = [f"layer_output_{position}" for position in range(len(expected))]
            manifest = _manifest(setback.batch, names, [0] * len(names), state)
            call = ServedCall(every, None if setback.writer.keeps_state else state)
            job = self._job(every, call, setback.batch, manifest, state)
            self._write(setback.writer, job, manifest)
            served = ServedModel(self._format.load(job.path))
            for variable, part in zip(state, manifest.state, strict=True):
                if id(variable) in start:
                    (served.state[part.input],) = flat_arrays(start[id(variable)][1])
            actual = served(*probe.batch.arrays)
            return first_layer_that_differs(every.named(actual), every.named(expected), self._rtol)
        return ""


def _manifest(
    batch: Batch, outputs: list[str], layout: object, state: list[keras.Variable]
) -> Manifest:
    dtypes = [None if x.dtype.kind in "OSU" else x.dtype.name for x in batch.arrays]
    return Manifest(dict(zip(batch.names, dtypes, strict=True)), outputs, layout).with_state(state)
