"""Trying a format's writers until an artifact passes the check, or saying why none did."""

import contextlib
import enum
import functools
import itertools
import shutil
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from kerasutils._compat.frames import is_library, module_of
from kerasutils._compat.keras_internals import flatten_layers, stored_value
from kerasutils._probing.advice import Advice, cause_of
from kerasutils._probing.batches import Batch, output_names, unique_names
from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils._probing.coverage import BranchId
from kerasutils._probing.errors import (
    layer_of,
    notes_of,
    place_of,
    plain,
    reason_of,
    shortened,
    user_frames,
)
from kerasutils._probing.layer_outputs import EveryOutput, first_layer_that_differs
from kerasutils.backends import backend, owner_of
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportInput, ExportJob, SizeTest, Writer
from kerasutils.export._formats import Unsafe
from kerasutils.export._formats.runtimes import Artifact
from kerasutils.export._live import ServedCall, StateScope, call_in_inference, tensors_of
from kerasutils.export._probes import Probe, Prober
from kerasutils.export._random import UNSEEDED
from kerasutils.export._sequences import with_real_loops
from kerasutils.export._serving import DynamicAxis, Metadata, ServedModel
from kerasutils.export._sizes import rounded_batches, tracing_batch
from kerasutils.export._stock_ops import with_portable_ops
from kerasutils.export._values import KEEPS_NAN, Guard
from kerasutils.export._verify import Mismatch, Verdict, Verifier
from kerasutils.export.formats import Format

_USUAL_CAUSES = (
    "The usual causes are a size that a layer reads as a Python number, where `dim_size` and "
    "`shape_list` would keep it dynamic, and an op that the converter gets wrong. If the model "
    "never meets that size, declare those that it does in `sizes`."
)
_NO_BFLOAT16 = (
    "This runtime has few kernels for bfloat16. Export a copy of the model whose dtype policy is "
    '"float32" or "float16".'
)
_MAX_REASON = 600  # Some converters quote the whole graph.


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
            parts = [*_our_words(error), reason_of(error), *notes_of(error)]
            reason = "\n".join(shortened(" ".join(part.split()), _MAX_REASON) for part in parts[:3])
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

    def as_error(self, format: str, diagnosis: str) -> ValueError:
        """Give the converter's own words, with advice only if they show what to do."""
        if isinstance(self.error, Mismatch):
            causes = _USUAL_CAUSES if self.error.probe and self.error.probe.resized else ""
            return ValueError(" ".join(filter(None, [self.reason, diagnosis, causes])))
        start = f"The model could not be converted to {format!r}. The converter said:"
        advice = "".join(f"\n{line}" for line in (self.advice, diagnosis) if line)
        return ValueError(f"{start}\n{self.reason}{self.origin}{advice}")


def _our_words(error: Exception) -> list[str]:
    """A writer may say which op and layer a converter's error is about, as it passes that on."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = error.__cause__ is not None and module_of(frame).startswith("kerasutils.")
    return [plain(str(error))] if is_ours and str(error.__cause__) not in str(error) else []


Progress = Callable[[str], None]  # Takes the name of the step that begins.

_ROUNDS = 5  # How often one writer may start again.


class Draft(NamedTuple):
    """An artifact that has passed the check, and is not yet in its place."""

    path: Path
    metadata: Metadata
    writer: Writer
    verdict: Verdict
    branches: list[BranchId]
    why_no_branches: str = ""  # What stopped the writers that would have kept them.


class _Written(NamedTuple):
    path: Path
    metadata: Metadata
    size_tests: Sequence[SizeTest]


class Drafter:
    """Writes drafts called `name`, each in a folder of its own inside `folder`."""

    def __init__(
        self, format: Format, prober: Prober, rtol: float, folder: Path, name: str, say: Progress
    ) -> None:
        self._format, self._prober, self._live, self._rtol = format, prober, prober.live, rtol
        self._folder, self._name, self._say = folder, name, say
        self._is_straight = False  # Whether a whole trace has met no control flow.

    def best_draft(self) -> Draft:
        """Try each writer until one verifies. One that refuses short inputs is the last resort."""
        example = tracing_batch(self._live, self._prober.example)
        failures: list[FailedAttempt] = []
        drafts: list[Draft] = []
        for writer in self._format.writers():
            with_branches = [each for each in failures if each.writer.keeps_branches]
            if drafts and drafts[0].writer.keeps_branches > writer.keeps_branches:
                continue  # Skipping work matters more than serving the shortest inputs.
            is_retry = any(each.writer.name == writer.name for each in with_branches)
            if is_retry and self._is_straight and not writer.keeps_branches:
                continue  # It would trace the same again.
            rounded = rounded_batches(self._live, example) if writer.follows_one_size else ()
            for batch in itertools.chain([example], rounded):
                if isinstance(result := self._attempt(writer, batch), FailedAttempt):
                    failures.append(result)
                    continue
                if with_branches:
                    reason = FailedAttempt.furthest(with_branches).reason
                    result = result._replace(why_no_branches=reason)
                drafts.append(result)
                if not result.verdict.too_short:
                    return result
        if drafts:
            return min(drafts, key=lambda draft: len(draft.verdict.too_short))
        if any(axis.sizes for axis in example.axes):
            self._prober.add_sizes()  # The declared sizes may be what is wrong.
        furthest = FailedAttempt.furthest(failures)
        raise furthest.as_error(self._format.name, self._diagnosis(furthest)) from furthest.cause

    def _attempt(self, writer: Writer, batch: Batch) -> Draft | FailedAttempt:
        """Write and check. Start again if that shows more state, or input that must be refused."""
        # An ONNX graph refuses an empty axis at no cost, so that need not wait for a second round.
        guards = self._prober.hopeless_axes() if self._format.is_from_onnx else []
        for _ in range(_ROUNDS):
            known, values = len(self._live.state), map(stored_value, self._live.state)
            if any(owner_of(value).is_symbolic(value) for value in values):  # A trace made it.
                break
            result = self._write_and_check(writer, batch, guards)
            if isinstance(result, Draft) and result.verdict.missing_guards:
                guards = list(dict.fromkeys([*guards, *result.verdict.missing_guards]))
                shutil.rmtree(result.path.parent)
            elif writer.keeps_state or len(self._live.state) == known:
                return result
        raise ValueError(
            "Each call of the model writes to a new variable, such as "
            f"`{self._live.state[-1].path}`. Make variables and seed generators in `build`."
        )

    def _write_and_check(
        self, writer: Writer, batch: Batch, guards: list[Guard]
    ) -> Draft | FailedAttempt:
        self._say(f"converting with {writer.name}")
        live, prober = self._live, self._prober
        in_trace = [x for x in guards if not (x.nonempty and self._format.is_from_onnx)]
        state = None if writer.keeps_state else live.state
        call = ServedCall(live.model, state, in_trace, follows_python=prober.forks.needs_trace)
        try:
            written = self._write(writer, call, batch, guards)
        except ImportError:
            raise
        except Exception as error:  # The converters share no narrower class of error.
            live.note_written(call.undeclared)  # Only a trace shows what untaken branches write.
            stage = Stage.CONVERTING if call.has_returned else Stage.TRACING
            return FailedAttempt.of(error, stage, call.reads, writer, batch)
        finally:
            self._is_straight |= call.has_returned and not call.coverage.has_control_flow
        self._say("running the model on more inputs")
        if call.python_path:
            prober.forks.check(call.python_path)
        traced = list(call.coverage.traced)
        prober.add_all(written.size_tests, batch, traced)
        self._say(f"checking the file on {len(prober.probes) + len(prober.sequence)} inputs")
        verifier = Verifier(prober, list(call.state or ()), self._rtol, guards, self._format)
        try:
            artifact = self._load(written.path, verifier.verdict)
        except ImportError:
            raise
        except Exception as error:  # Nor do the runtimes.
            return FailedAttempt.of(error, Stage.LOADING, 0, writer, batch)
        try:
            with contextlib.closing(artifact):
                verifier.verify(artifact)
            del artifact
            if not verifier.verdict.missing_guards:
                verifier.verify_branches(traced, functools.partial(self._twin, writer, call, batch))
        except Mismatch as mismatch:
            stage = Stage.RUNNING if mismatch.probe is None else Stage.COMPARING
            return FailedAttempt.of(mismatch, stage, len(verifier.verdict.passed), writer, batch)
        return Draft(written.path, written.metadata, writer, verifier.verdict, traced)

    def _load(self, path: Path, verdict: Verdict) -> Artifact:
        """Open a draft as `load_export` will, but where a crash does no harm."""
        try:
            return self._format.open(path, safe_mode=True, is_isolated=True)
        except Unsafe as refusal:
            verdict.warnings.append(f"`load_export` will refuse this export by default. {refusal}")
            return self._format.open(path, safe_mode=False, is_isolated=True)

    def _twin(
        self, writer: Writer, call: ServedCall, batch: Batch, forced: list[BranchId]
    ) -> Artifact:
        """Export again, with one more input: the position of the branch to force."""
        self._say("checking the branches that no input took")
        arrays = [*batch.arrays, np.array(0, "int32")]
        names = batch.names + unique_names([()], ["forced_branch"], batch.names)
        call = ServedCall(call.model, call.state, call.guards, forced)
        path = self._write(
            writer, call, Batch((batch.structure, 0), arrays, names, batch.axes)
        ).path
        return self._format.open(path, safe_mode=False, is_isolated=True)

    def _write(
        self,
        writer: Writer,
        call: ServedCall,
        batch: Batch,
        guards: Sequence[Guard] = (),
        outputs: list[str] | None = None,
    ) -> _Written:
        """Write what `call` does. `outputs` names its flat outputs, if they are not the model's."""
        live, state = self._live, list(call.state or ())
        if outputs is None:
            names = output_names(live.model, live.output_paths, batch.names)
            metadata = _metadata(batch, names, live.layout, state)
        else:
            metadata = _metadata(batch, outputs, [0] * len(outputs), state)
        path = Path(tempfile.mkdtemp(dir=self._folder), self._name)
        nonempty = [member for guard in guards for member in guard.nonempty]
        inputs = [
            *(
                x._replace(nonempty=tuple(a for j, a in nonempty if j == i))
                for i, x in enumerate(batch.inputs)
            ),
            *(ExportInput(part.input, part.initial, {}) for part in metadata.state),
        ]
        job = ExportJob(call.model, path, inputs, batch.pack, metadata.all_outputs, call, state)
        try:
            with (
                targeting(is_export=True, keeps_nan=KEEPS_NAN in call.guards),
                with_real_loops(job.model),
                with_portable_ops(),
            ):
                tests = writer.write(job)
        except BaseException:
            shutil.rmtree(path.parent)
            raise
        self._format.attach(path, metadata.to_text())
        return _Written(path, metadata, tests or ())

    def _diagnosis(self, failure: FailedAttempt) -> str:
        """Say what the error itself does not: a dtype, a random draw or the first wrong layer."""
        probe: Probe | None = getattr(failure.error, "probe", None)
        if probe is None:
            dtypes = {layer.compute_dtype for layer in flatten_layers(self._live.model)}
            dtypes |= {x.dtype.name for x in failure.batch.arrays}
            return _NO_BFLOAT16 if "bfloat16" in dtypes and self._format.needs else ""
        example = self._prober.example
        again = self._live.answer(example).outputs
        if difference(again, self._live.usual.outputs, self._rtol):
            return f"The model gives another answer at each call. If it draws numbers: {UNSEEDED}"
        if probe.forced or (probe.start and failure.writer.keeps_state):
            return ""
        self._say("looking for the first layer that differs")
        # This only adds a sentence to an error, which is raised whatever goes wrong here.
        with contextlib.suppress(Exception):
            return self._first_wrong_layer(failure, probe)
        return ""

    def _first_wrong_layer(self, failure: FailedAttempt, probe: Probe) -> str:
        """Compare with an export that gives every layer's output."""
        every, start = EveryOutput(self._live.model), probe.start or {}
        with backend.runtime.full_precision(), StateScope(start.values()):
            expected = flat_arrays(call_in_inference(every, tensors_of(probe.batch)))
        names = [f"layer_output_{position}" for position in range(len(expected))]
        call = ServedCall(every, None if failure.writer.keeps_state else self._live.state)
        written = self._write(failure.writer, call, failure.batch, outputs=names)
        served = ServedModel(self._format.load(written.path))
        for variable, part in zip(call.state or (), written.metadata.state, strict=True):
            if id(variable) in start:
                (served.state[part.input],) = flat_arrays(start[id(variable)][1])
        actual = served(*probe.batch.arrays)
        return first_layer_that_differs(every.named(actual), every.named(expected), self._rtol)


def _metadata(
    batch: Batch, outputs: list[str], layout: object, state: list[keras.Variable]
) -> Metadata:
    dtypes = [None if x.dtype.kind in "OSU" else x.dtype.name for x in batch.arrays]
    inputs = dict(zip(batch.names, dtypes, strict=True))
    axes = [DynamicAxis(axis.members, axis.sizes) for axis in batch.axes]
    return Metadata(inputs, outputs, layout, axes=axes).with_state(state)
