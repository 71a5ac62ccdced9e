"""Comparing an artifact with its model on every probe, and deciding what each failure means."""

import dataclasses
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import keras
import numpy as np

from kerasutils._core.arguments import to_numpy
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import compare, floor_of, is_exact
from kerasutils._probing.coverage import BranchId
from kerasutils._probing.errors import reason_of, shortened
from kerasutils.backends.portable.checks import extreme_of
from kerasutils.export._formats import Artifact
from kerasutils.export._formats.isolated import Crash
from kerasutils.export._guards import Guard
from kerasutils.export._live import Answer, Refusal
from kerasutils.export._probes import (
    Kind,
    Probe,
    Prober,
    Refused,
    branches_of,
    is_void,
    refusal_text,
)
from kerasutils.export._serving import ServedModel
from kerasutils.export._values import Rung

Outcome = list[np.ndarray] | Exception  # What a call of the artifact gave, or raised.
# Makes some calls where a crash does no harm. Each takes the model's own flat inputs.
RunApart = Callable[[Sequence[list[np.ndarray]]], list[Outcome]]

# An output that cancels to almost nothing is compared at this share of its usual size.
_LEAST_FLOOR = 0.01
_SLACK = 10  # How many times the tolerance, and that share, apply far from real input.
_EXACT_IN_FLOAT32 = 2**24
_SPARE_SECONDS = 10  # A call that is cancelled after this long counts against the artifact.
_GROWTH = 30  # How much further one rung of a ladder may be off than the rung before it.
_SMALL_TENSOR = 2**16  # A ladder ends once its values make a tensor larger than this.


class Mismatch(ValueError):
    """The artifact was written, but does not do what the model does."""

    def __init__(self, message: str, probe: Probe | None = None) -> None:
        super().__init__(message)
        self.probe = probe  # The one that it answered wrongly, if it did answer.


class Failure(Mismatch):
    """The artifact raised an error or gave NaN, where the model gives an answer."""


class Matcher:
    """Holds an artifact to the model. `state` lists the variables that it takes and hands back."""

    def __init__(self, artifact: Artifact, prober: Prober, state: list[keras.Variable]) -> None:
        self._served, self._live, self._state = ServedModel(artifact), prober.live, state
        self._cancel, self._longest = artifact.cancel, 0.0
        usual = prober.live.usual
        self._least_floors = {
            noun: np.array([_LEAST_FLOOR * floor_of(y) for y in arrays])
            for noun, arrays in (("output", usual.outputs), ("state", self._state_after(usual)))
        }

    def run(
        self, arrays: list[np.ndarray], goes_on: bool = False, is_real: bool = False
    ) -> Outcome:
        """Make one call. On made-up input, a loop may end in the model and not in the artifact."""
        if not goes_on:
            self._served.reset()
        start, limit = time.monotonic(), _SPARE_SECONDS + 50 * self._longest
        timer = threading.Timer(limit, self._cancel)
        if not is_real:
            timer.start()
        try:
            return list(map(np.asarray, self._served.flat_outputs(*arrays)))
        except Exception as error:  # The runtimes share no narrower class of error.
            return error if time.monotonic() - start < limit else Crash("it does not return")
        finally:
            timer.cancel()
            self._longest = max(self._longest, is_real * (time.monotonic() - start))

    def error_on(self, probe: Probe, rtol: float, outcome: Outcome | None = None) -> float:
        """Give the largest error, or raise a `Mismatch`."""
        if outcome is None:
            outcome = self.run(probe.batch.arrays, probe.start is not None, probe.kind is Kind.REAL)
        if isinstance(outcome, Exception):
            message = f"The exported model fails {probe.where}: {shortened(reason_of(outcome))}"
            raise (Mismatch if isinstance(outcome, Crash) else Failure)(message) from outcome
        error = self._compare("output", outcome, lambda answer: answer.outputs, probe, rtol)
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
        is_far = probe.kind is Kind.FAR_OUT

        def reruns() -> Iterator[list[np.ndarray]]:
            answers = self._live.reruns(probe.batch, probe.start or {}, rtol, probe.forced, is_far)
            return map(part_of, answers)

        expected, slack = part_of(probe.answer), _SLACK if probe.kind >= Kind.TIED else 1
        has_no_answer = probe.kind >= Kind.NONFINITE or is_void(probe.answer, self._live.usual)
        may_fail = has_no_answer and probe.kind > Kind.REAL
        lenient, has_failed = _excused(actual, expected, probe.kind, may_fail)
        found, error = compare(
            lenient,
            expected,
            slack * rtol,
            noun,
            least_floors=list(slack * self._least_floors[noun]),
            reruns=reruns,
            may_be_unstable=is_far,
        )
        if found := found or _lost_dtype(actual, expected, noun):
            message = f"The exported model differs from the live one {probe.where}: {found}."
            raise Mismatch(message, probe)
        if has_failed:
            raise Failure(f"The exported model gives NaN or its like {probe.where}.")
        return error if slack == 1 else 0.0

    def _state_after(self, answer: Answer) -> list[np.ndarray]:
        written = answer.state or {}
        return [to_numpy(written[id(v)][1] if id(v) in written else v) for v in self._state]


def _excused(
    actual: list[np.ndarray], expected: list[np.ndarray], kind: Kind, may_fail: bool
) -> tuple[list[np.ndarray], bool]:
    """Replace the elements that need not match. Tell whether any stood for a real answer."""
    if kind is Kind.REAL or [y.shape for y in actual] != [y.shape for y in expected]:
        return actual, False
    arrays, has_failed = [], False
    for a, b in zip(actual, expected, strict=True):
        if b.dtype.kind in "iu" and may_fail and _is_spoiled(a) and (a != b).any():
            a, has_failed = b, True
        elif not is_exact(b) and not is_exact(a):
            # Whether an overflow ends as NaN or as an infinity depends on the order of the ops.
            is_free = np.isnan(b) & ~np.isfinite(a) | np.isinf(b) & np.isnan(a)
            is_free |= ~np.isfinite(b) & (kind is Kind.FAR_OUT)  # A runtime may overflow later.
            is_lost = np.isnan(a) & np.isfinite(b) & may_fail
            a, has_failed = np.where(is_free | is_lost, b, a), has_failed or is_lost.any()
        arrays.append(a)
    return arrays, has_failed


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


def _has_failed(outcome: Outcome) -> bool:
    """Whether a call ended as one does whose run-time check has failed."""
    if isinstance(outcome, Exception):
        return not isinstance(outcome, Crash)
    return all(map(_is_spoiled, outcome))


@dataclasses.dataclass
class Verdict:
    passed: list[Probe] = dataclasses.field(default_factory=list)
    largest_error: float = 0.0
    too_short: list[Probe] = dataclasses.field(default_factory=list)  # These fail, but loudly.
    refuses: dict[str, None] = dataclasses.field(default_factory=dict)  # So do these, as they may.
    missing_guards: dict[Guard, None] = dataclasses.field(default_factory=dict)
    left_out: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


class Verifier:
    """Checks one artifact, which takes the variables in `state` and hands them back."""

    def __init__(
        self, prober: Prober, state: list[keras.Variable], rtol: float, guards: Collection[Guard]
    ) -> None:
        self._prober, self._state, self._rtol, self._guards = prober, state, rtol, guards
        self._usual = prober.live.usual
        self._excused: list[tuple[Probe, Mismatch]] = []
        self._lowest: dict[str, int] = {}  # For each integer input, the lowest that has passed.
        self.verdict = Verdict()

    @property
    def branches(self) -> set[BranchId]:
        return branches_of(self.verdict.passed, self._usual)

    def verify(self, artifact: Artifact, run_apart: RunApart | None = None) -> None:
        """Fill in the verdict, or raise a `Mismatch`."""
        prober = self._prober
        self._matcher = Matcher(artifact, prober, self._state)
        for probe in prober.probes:
            self._check(probe)
        all(map(self._check, prober.sequence))  # It cannot go on after a failure.
        for refused in prober.refused:
            self._check_refusal(refused)
        for ladder in prober.values.ladders():
            self._climb(ladder)
        for probe, mismatch in self._excused:
            if probe.answer.branches - self.branches:  # The branch is more likely at fault.
                raise mismatch
        self._check_crashes(run_apart)
        if artifact.with_defaults is not None:
            self._check_defaults(artifact.with_defaults())

    def verify_forced(self, artifact: Artifact, probes: dict[BranchId, list[Probe]]) -> None:
        """Check a second artifact, whose last input is the position of the branch to take."""
        matcher = Matcher(artifact, self._prober, self._state)
        for position, own in enumerate(probes.values()):
            for probe in own:
                outcome = matcher.run([*probe.batch.arrays, np.array(position, "int32")])
                try:
                    matcher.error_on(probe, self._rtol, outcome)
                except Failure as failure:  # The predicate may be what keeps such input away.
                    self.verdict.left_out.append(str(failure))

    def _check(self, probe: Probe, outcome: Outcome | None = None) -> bool:
        """Give whether the probe passed. Raise unless it did, or the artifact may fail it."""
        if probe.guard and probe.guard in self._guards:
            self._check_guard(probe.where, probe.batch, probe.guard, outcome)
            return False
        try:
            self._pass(probe, outcome)
        except Mismatch as mismatch:
            is_loud, is_short = isinstance(mismatch, Failure), self._is_short(probe)
            if is_short and (layer := self._prober.live.layer_without_room(probe.batch)):
                self.verdict.left_out.append(
                    f"The window of the layer `{layer.name}` does not fit {probe.where}."
                )
            elif is_loud and is_short and not is_void(probe.answer, self._usual):
                self.verdict.too_short.append(probe)
            elif is_loud and probe.kind >= Kind.NONFINITE:
                self.verdict.refuses[probe.where] = None
            elif is_loud and (is_short or probe.kind > Kind.REAL):
                self._excuse_failure(probe, mismatch)
            elif probe.guard:
                self.verdict.missing_guards[probe.guard] = None
            else:
                raise self._explained(mismatch, probe) from mismatch.__cause__
            return False
        return True

    def _explained(self, mismatch: Mismatch, probe: Probe) -> Mismatch:
        if place := self._prober.forks.get(frozenset(probe.resized.items())):
            cause = f"The model's Python goes another way at that size, at {place}"
            return Mismatch(f"{mismatch} {cause}\n", mismatch.probe)
        # The error is clearer if it names only the axis that matters.
        for axis, size in probe.resized.items() if len(probe.resized) > 1 else ():
            if (narrower := self._prober.at({axis: size})) is not None:
                self._matcher.error_on(narrower, self._rtol)
        if probe.kind in (Kind.TIED, Kind.FAR_OUT):
            cure = "If the model never gets such input, declare the range of each in `values`."
            return Mismatch(f"{mismatch} {cure}", mismatch.probe)
        return mismatch

    def _check_guard(
        self, where: str, batch: Batch, guard: Guard, outcome: Outcome | None = None
    ) -> None:
        self._check_refusal(
            Refused(where, batch, Refusal("", is_by_check=False), guard=guard), outcome
        )

    def _check_refusal(self, refused: Refused, outcome: Outcome | None = None) -> None:
        """The artifact may not answer where a check fails, or where the input is NaN or empty."""
        if not (refused.guard or refused.refusal.is_by_check):
            return
        if _has_failed(self._matcher.run(refused.batch.arrays) if outcome is None else outcome):
            self.verdict.refuses |= {refused.where: None} if refused.guard else {}
        elif refused.guard in self._guards:
            raise Mismatch(f"The exported model cannot be made to raise an error {refused.where}.")
        elif refused.guard:
            self.verdict.missing_guards[refused.guard] = None
        else:
            raise Mismatch(
                f"The exported model has lost a run-time check. It answers {refused.where}, where "
                f"the live one raises {refused.refusal.reason}"
            )

    def _check_crashes(self, run_apart: RunApart | None) -> None:
        """Try the inputs that are known to end a runtime's process."""
        empty = self._prober.empty
        # A framework's own format has the live model's kernels, which could end this process.
        overflowing = list(self._prober.values.overflowing(self._lowest)) if run_apart else []
        calls = [each.batch.arrays for each in empty] + [batch.arrays for _, batch in overflowing]
        outcomes = run_apart(calls) if run_apart else list(map(self._matcher.run, calls))
        for each, outcome in zip(empty, outcomes, strict=False):
            if isinstance(each, Probe):
                self._check(each, outcome)
            else:
                self._check_refusal(each, outcome)
        for (where, _), outcome in zip(overflowing, outcomes[len(empty) :], strict=True):
            if isinstance(outcome, Crash):
                raise Mismatch(
                    f"The exported model ends its runtime's process {where}. If that input never "
                    "holds such a value, declare its range in `values`."
                )

    def _pass(self, probe: Probe, outcome: Outcome | None = None) -> None:
        error = self._matcher.error_on(probe, self._rtol, outcome)
        self.verdict.largest_error = max(self.verdict.largest_error, error)
        self.verdict.passed.append(probe)

    def _excuse_failure(self, probe: Probe, failure: Mismatch) -> None:
        """Runtimes refuse some invalid input that JAX answers, such as an index past the end."""
        self.verdict.left_out.append(str(failure))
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
        for rung in ladder:
            if rung.guard and rung.guard in self._guards:
                self._check_guard(f"when {rung.guard.text}", rung.batch, rung.guard)
                return
            if reason := self._try_rung(rung):
                self.verdict.left_out.append(reason)
                return
            if rung.value < 0:
                self._lowest[rung.name] = rung.value

    def _try_rung(self, rung: Rung) -> str:
        """Give the reason why the ladder ends here, or an empty string."""
        where = f"when `{rung.name}` holds {rung.value}"
        answer = self._prober.live.try_made_up(rung.batch)
        if isinstance(answer, Refusal):
            self._check_refusal(Refused(where, rung.batch, answer))
            return refusal_text(where, answer)
        probe = Probe(where, rung.batch, answer, Kind.VARIED)
        try:
            self._pass(probe)
        except Failure as failure:
            self._excuse_failure(probe, failure)
            return self.verdict.left_out.pop()
        except Mismatch as mismatch:
            if rung.guard and abs(rung.value) > _EXACT_IN_FLOAT32 // _GROWTH:
                self.verdict.missing_guards[rung.guard] = None  # OpenVINO sums a mask in float32.
            elif not self._is_only_rounding(probe, rung):
                raise Mismatch(
                    f"{mismatch} If that input never holds such a value, declare its range in "
                    "`values`.",
                    probe,
                ) from None
            return f"Values from {rung.value} on in `{rung.name}`, since rounding grows with them."
        if answer.largest > max(_SMALL_TENSOR, 2 * self._usual.largest):
            return f"Values beyond {rung.value} in `{rung.name}`, since they make more work."
        return ""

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
        matcher = Matcher(artifact, self._prober, self._state)
        try:
            matcher.error_on(self._prober.probes[0], self._rtol)
        except Mismatch as mismatch:
            self.verdict.warnings.append(
                f"{mismatch} That is only at the precision that the runtime chooses on this "
                "processor. Ask it for float32, as `load_export` does."
            )
