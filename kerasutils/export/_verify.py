"""Comparing an artifact with its model on every probe, and deciding what each failure means."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator

import keras
import numpy as np

from kerasutils._core.arguments import to_numpy
from kerasutils._probing.comparing import compare, floor_of, is_exact
from kerasutils._probing.coverage import Way
from kerasutils._probing.errors import reason_of
from kerasutils.backends.portable.checks import extreme_of
from kerasutils.export._formats import Artifact
from kerasutils.export._live import Answer, Refusal
from kerasutils.export._probes import Probe, Prober, Refused, is_void, refusal_text
from kerasutils.export._serving import ServedModel
from kerasutils.export._values import Rung

# An output that cancels to almost nothing is compared at this share of its usual size.
_LEAST_FLOOR = 0.01


class Mismatch(ValueError):
    """The artifact was written, but does not do what the model does."""

    def __init__(self, message: str, probe: Probe | None = None) -> None:
        super().__init__(message)
        self.probe = probe  # The one that it answered wrongly, if it did answer.


class Failure(Mismatch):
    """The artifact raised an error, where the model gives an answer."""


class Matcher:
    """Holds `served` to the model. `state` lists the variables that it takes and hands back."""

    def __init__(self, served: ServedModel, prober: Prober, state: list[keras.Variable]) -> None:
        self._served, self._live, self._state = served, prober.live, state
        usual = prober.probes[0].answer
        self._least_floors = {
            noun: [_LEAST_FLOOR * floor_of(y) for y in arrays]
            for noun, arrays in (("output", usual.outputs), ("state", self._state_after(usual)))
        }

    def error_on(self, probe: Probe, rtol: float) -> float:
        """Give the largest error, or raise a `Mismatch`."""
        if probe.start is None:
            self._served.reset()
        try:
            outputs = self._outputs(probe.batch.arrays)
        except Exception as cause:  # The runtimes share no narrower class of error.
            raise Failure(f"The exported model fails {probe.where}: {reason_of(cause)}") from cause
        error = self._compare("output", outputs, lambda answer: answer.outputs, probe, rtol)
        if probe.answer.state is None:
            return error
        state = list(self._served.state.values())
        return max(error, self._compare("state", state, self._state_after, probe, rtol))

    def _compare(
        self,
        noun: str,
        actual: list[np.ndarray],
        part_of: Callable[[Answer], list[np.ndarray]],
        probe: Probe,
        rtol: float,
    ) -> float:
        def reruns() -> Iterator[list[np.ndarray]]:
            return map(part_of, self._live.reruns(probe.batch, probe.start or {}, rtol))

        expected, floors = part_of(probe.answer), self._least_floors[noun]
        found, error = compare(actual, expected, rtol, noun, least_floors=floors, reruns=reruns)
        if found := found or _lost_dtype(actual, expected, noun):
            message = f"The exported model differs from the live one {probe.where}: {found}."
            raise Mismatch(message, probe)
        return error

    def refuses(self, refused: Refused) -> None:
        """Raise a `Mismatch` if the model failed a check there, and the artifact answers."""
        if not refused.refusal.is_by_check:
            return
        self._served.reset()
        try:
            outputs = self._outputs(refused.batch.arrays)
        except Exception:  # Whatever it raises, it has not answered.
            return
        if not all(map(_is_spoiled, outputs)):
            raise Mismatch(
                f"The exported model has lost a run-time check. It answers {refused.where}, where "
                f"the live one raises {refused.refusal.reason}"
            )

    def _outputs(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return list(map(np.asarray, self._served.flat_outputs(*arrays)))

    def _state_after(self, answer: Answer) -> list[np.ndarray]:
        written = answer.state or {}
        return [to_numpy(written[id(v)][1] if id(v) in written else v) for v in self._state]


def _lost_dtype(actual: list[np.ndarray], expected: list[np.ndarray], noun: str) -> str:
    """A dtype that holds less than the model's is wrong, even if it holds every probe's answer."""
    for position, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if b.dtype.kind not in "OSU" and (a.itemsize < b.itemsize or is_exact(a) != is_exact(b)):
            return f"{noun} {position} is {a.dtype}, not {b.dtype}"
    return ""


def _is_spoiled(y: np.ndarray) -> bool:
    if y.dtype.kind in "iu":
        return bool((y == extreme_of(y.dtype.name)).all())
    return not y.any() if y.dtype.kind == "b" else bool((y != y).all())


_EXACT_IN_FLOAT32 = 2**24
_GROWTH = 30  # How much further one rung of a ladder may be off than the rung before it.


@dataclasses.dataclass
class Verdict:
    passed: list[Probe] = dataclasses.field(default_factory=list)
    largest_error: float = 0.0
    too_short: list[Probe] = dataclasses.field(default_factory=list)  # These fail, but loudly.
    left_out: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    @property
    def branches(self) -> set[Way]:
        return set().union(*(probe.answer.branches for probe in self.passed))


class Verifier:
    """Checks one artifact, which takes the variables in `state` and hands them back."""

    def __init__(self, prober: Prober, state: list[keras.Variable], rtol: float) -> None:
        self._prober, self._state, self._rtol = prober, state, rtol
        self._usual = prober.probes[0]
        self._excused: list[tuple[Probe, Mismatch]] = []
        self.verdict = Verdict()

    def verify(self, artifact: Artifact) -> None:
        """Fill in the verdict, or raise a `Mismatch`."""
        self._matcher = Matcher(ServedModel(artifact), self._prober, self._state)
        for probe in self._prober.probes:
            self._check(probe)
        all(map(self._check, self._prober.sequence))  # It cannot go on after a failure.
        for refused in self._prober.refused:
            self._matcher.refuses(refused)
        for ladder in self._prober.values.ladders():
            self._climb(ladder)
        for probe, mismatch in self._excused:
            # Then the branch is more likely at fault than the input.
            if any(way.label for way in probe.answer.branches - self.verdict.branches):
                raise mismatch
        if artifact.with_defaults is not None:
            self._check_defaults(artifact.with_defaults())

    def _check(self, probe: Probe) -> bool:
        """Give whether the probe passed. Raise unless it did, or the artifact may fail it."""
        try:
            self._pass(probe)
        except Mismatch as mismatch:
            is_loud, is_nan = isinstance(mismatch, Failure), is_void(probe.answer, self._usual)
            is_short = self._is_short(probe)
            if is_short and (layer := self._prober.live.layer_without_room(probe.batch)):
                self.verdict.left_out.append(
                    f"The window of the layer `{layer.name}` does not fit {probe.where}."
                )
            elif is_loud and is_short and not is_nan:
                self.verdict.too_short.append(probe)
            elif is_loud and (is_short or probe.is_made_up):
                self._excuse_failure(probe, mismatch)
            elif is_nan and probe.is_made_up:  # Runtimes differ in what they make of a NaN.
                self.verdict.warnings.append(f"{mismatch} The model has no real answer there.")
                self._excused.append((probe, mismatch))
            else:
                # The error is clearer if it names only the axis that matters.
                for axis, size in probe.resized.items() if len(probe.resized) > 1 else ():
                    if (narrower := self._prober.at({axis: size})) is not None:
                        self._matcher.error_on(narrower, self._rtol)
                raise
            return False
        return True

    def _pass(self, probe: Probe) -> None:
        error = self._matcher.error_on(probe, self._rtol)
        self.verdict.largest_error = max(self.verdict.largest_error, error)
        self.verdict.passed.append(probe)

    def _excuse_failure(self, probe: Probe, failure: Mismatch) -> None:
        """Runtimes refuse some invalid input that JAX answers, such as an index past the end."""
        self.verdict.left_out.append(str(failure)[:300])
        if not is_void(probe.answer, self._usual):
            self._excused.append((probe, failure))

    def _is_short(self, probe: Probe) -> bool:
        """Whether it only shortens an axis, not the batch, at which the caller promised nothing."""
        return bool(probe.resized) and all(
            axis.name != "batch" and not axis.sizes and size < self._prober.example.size(axis)
            for axis, size in probe.resized.items()
        )

    def _climb(self, ladder: Iterable[Rung]) -> None:
        """Try ever more extreme integers in one input, for as long as that tells anything."""
        quickest = float("inf")
        for rung in ladder:
            if (seconds := self._try_rung(rung)) is None:
                return
            # A first call may have had to compile, so a slow one is timed again.
            if seconds > 0.05 + 4 * quickest and (self._try_rung(rung) or 0) > 0.05 + 4 * quickest:
                self.verdict.left_out.append(
                    f"Values beyond {rung.value} in `{rung.name}`, since they make more work."
                )
                return
            quickest = min(quickest, seconds)

    def _try_rung(self, rung: Rung) -> float | None:
        """Give the processor time that it took, or None if the ladder ends here."""
        where, start = f"when `{rung.name}` holds {rung.value}", time.process_time()
        answer = self._prober.live.try_made_up(rung.batch)
        if isinstance(answer, Refusal):
            self._matcher.refuses(Refused(where, rung.batch, answer))
            self.verdict.left_out.append(refusal_text(where, answer))
            return None
        probe = Probe(where, rung.batch, answer, is_made_up=True)
        try:
            self._pass(probe)
        except Failure as failure:
            self._excuse_failure(probe, failure)
            return None
        except Mismatch as mismatch:
            if not self._is_only_rounding(probe, rung):
                raise Mismatch(
                    f"{mismatch} If that input never holds such a value, declare its range in "
                    "`values`.",
                    probe,
                ) from None
            self.verdict.left_out.append(
                f"Values from {rung.value} on in `{rung.name}`, since rounding grows with them."
            )
            return None
        return time.process_time() - start

    def _is_only_rounding(self, probe: Probe, rung: Rung) -> bool:
        """The sine of a large position, say, is off by more and more in any two correct runs."""
        if not 100 < abs(rung.value) < _EXACT_IN_FLOAT32:
            return False
        try:
            self._matcher.error_on(probe, _GROWTH * self._rtol)
        except Mismatch:
            return False
        return True

    def _check_defaults(self, artifact: Artifact) -> None:
        matcher = Matcher(ServedModel(artifact), self._prober, self._state)
        try:
            matcher.error_on(self._usual, self._rtol)
        except Mismatch as mismatch:
            self.verdict.warnings.append(
                f"{mismatch} That is only at the precision that the runtime chooses on this "
                "processor. Ask it for float32, as `load_export` does."
            )
