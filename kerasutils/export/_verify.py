"""Comparing an artifact with its model on every probe, and deciding what each failure means."""

import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator

import keras
import numpy as np

from kerasutils._core.arguments import to_numpy
from kerasutils._probing.comparing import compare, floor_of, is_exact
from kerasutils._probing.coverage import BranchId, untaken
from kerasutils._probing.errors import reason_of, shortened
from kerasutils.backends.portable.checks import extreme_of
from kerasutils.export._formats.runtimes import Artifact, Crash
from kerasutils.export._live import Answer, Refusal
from kerasutils.export._probes import Kind, Probe, Prober, Refused, refusal_text
from kerasutils.export._serving import ServedModel
from kerasutils.export._values import KEEPS_NAN, Guard, Rung
from kerasutils.export.formats import Format

_EXACT_IN_FLOAT32 = 2**24
_SPARE_SECONDS = 10  # A call that is ended after this long counts against the artifact.
_GROWTH = 30  # How much further one rung of a ladder may be off than the rung before it.
_SMALL_TENSOR = 2**16  # A ladder ends once its values make a tensor larger than this.
_FAR = (Kind.FAR_OUT, Kind.HUGE)
_WHOLE_NUMBERS = (
    "A float that is computed from a size may round another way in a file. If the model makes one "
    "whole, compute in integers, as in `n * 7 // 10`."
)
_DECLARE = "If the model never gets such input, declare its range in `values`."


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
        self._served, self._prober, self._state = ServedModel(artifact), prober, state
        self._close, self._longest = artifact.close, 0.0
        self.more_inputs: list[np.ndarray] = []  # What the artifact takes after the model's own.
        usual = prober.live.usual
        self._usual_sizes = {
            noun: list(map(floor_of, arrays))
            for noun, arrays in (("output", usual.outputs), ("state", self._state_after(usual)))
        }

    def _run(self, arrays: list[np.ndarray], is_real: bool = False) -> list[np.ndarray]:
        """Make one call. On made-up input, a loop may end in the model and not in the artifact."""
        start, limit = time.monotonic(), _SPARE_SECONDS + 50 * self._longest
        timer = threading.Timer(limit, self._close)
        if not is_real:
            timer.start()
        try:
            return list(map(np.asarray, self._served.flat_outputs(*arrays, *self.more_inputs)))
        except Crash:
            if not is_real and time.monotonic() - start >= limit:
                raise Crash("it does not return") from None
            raise
        finally:
            timer.cancel()
            self._longest = max(self._longest, is_real * (time.monotonic() - start))

    def fails_on(self, arrays: list[np.ndarray]) -> bool:
        """Whether a call ends as one does whose run-time check has failed."""
        self._served.reset()
        try:
            return all(map(_is_spoiled, self._run(arrays)))
        except Exception as error:  # The runtimes share no narrower class of error.
            return not isinstance(error, Crash)

    def error_on(self, probe: Probe, rtol: float) -> float:
        """Give the largest error, or raise a `Mismatch`."""
        if probe.start is None:
            self._served.reset()
        try:
            outputs = self._run(probe.batch.arrays, probe.kind is Kind.REAL)
        except Exception as error:  # As above.
            message = f"The exported model fails {probe.where}: {shortened(reason_of(error))}"
            raise (Mismatch if isinstance(error, Crash) else Failure)(message) from error
        largest = self._compare("output", outputs, lambda answer: answer.outputs, probe, rtol)
        if probe.answer.state is None:
            return largest
        state = list(self._served.state.values())
        return max(largest, self._compare("state", state, self._state_after, probe, rtol))

    def _compare(
        self,
        noun: str,
        actual: list[np.ndarray],
        part_of: Callable[[Answer], list[np.ndarray]],
        probe: Probe,
        rtol: float,
    ) -> float:
        live, expected, is_far = self._prober.live, part_of(probe.answer), probe.kind in _FAR

        def reruns() -> Iterator[list[np.ndarray]]:
            is_real = probe.kind is Kind.REAL
            answers = live.reruns(
                probe.batch, probe.start or {}, rtol, probe.forced, is_far, is_real
            )
            return map(part_of, answers)

        # A tie is often a singular point, as for a root at 0, where one rounding grows to 3e-4.
        tolerance = 10 * rtol if probe.kind is Kind.TIED else rtol
        may_fail = probe.kind >= Kind.HUGE or self._prober.is_void(probe.answer)
        lenient, has_failed = _excused(actual, expected, probe.kind, may_fail)
        floors = [
            _least_floor(*pair, probe)
            for pair in zip(self._usual_sizes[noun], expected, strict=True)
        ]
        found, error = compare(
            lenient,
            expected,
            tolerance,
            noun,
            least_floors=floors,
            reruns=reruns,
            may_be_unstable=is_far,
        )
        if found := found or _lost_dtype(actual, expected, noun):
            message = f"The exported model differs from the live one {probe.where}: {found}."
            raise Mismatch(message, probe)
        if has_failed:
            raise Failure(f"The exported model gives NaN or its like {probe.where}.")
        return error if tolerance == rtol else 0.0

    def _state_after(self, answer: Answer) -> list[np.ndarray]:
        written = answer.state or {}
        return [to_numpy(written[id(v)][1] if id(v) in written else v) for v in self._state]


def _least_floor(usual: float, expected: np.ndarray, probe: Probe) -> float:
    """Give the size at which an output is compared if it comes to almost nothing."""
    if probe.kind < Kind.TIED or is_exact(expected) or not expected.size:
        return usual / 100
    # Unusual input saturates gates, whose rounding is that of 1 however small the output is. And
    # where large inputs give large outputs, a small one holds what is left of their rounding.
    given = max(
        (np.median(np.abs(x)) for x in probe.batch.arrays if x.size and not is_exact(x)), default=0
    )
    large = min(given, np.abs(expected).max(where=np.isfinite(expected), initial=0))
    return max(usual / 10, min(usual, 0.01), float(np.nan_to_num(large, posinf=0)) / 200)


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
            # Some ops stop at the largest float. A sum that overflows sooner needs a guard.
            is_free |= np.isinf(a) & (np.sign(a) * b > np.float64(1e38)) & (kind is not Kind.HUGE)
            is_free |= ~np.isfinite(b) & (kind in _FAR)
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


def _barring(branch: BranchId, why: Refusal) -> Guard:
    """Guard a branch that was not checked. That loses nothing if the model raises there too."""
    # The message goes into the file, which is to hold no path of this machine.
    when = f"when it takes {branch}".replace(
        os.path.join(os.path.dirname(branch.site.line), ""), ""
    )
    if why.is_deliberate:
        return Guard(f"{when}, which raises {why.reason}", branch=branch)
    warning = (
        f"No input took {branch}, and it cannot be forced ({shortened(why.reason)}). The exported "
        "model raises an error there, unless you pass a batch that takes it in `more_examples`."
    )
    return Guard(f"{when}, which could not be checked", branch=branch, warning=warning)


@dataclasses.dataclass
class Verdict:
    passed: list[Probe] = dataclasses.field(default_factory=list)
    largest_error: float = 0.0
    too_short: list[Probe] = dataclasses.field(default_factory=list)  # These fail, but loudly.
    refuses: list[str] = dataclasses.field(default_factory=list)  # So do these, as they may.
    missing_guards: list[Guard] = dataclasses.field(default_factory=list)
    left_out: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


class Verifier:
    """Checks one artifact, which has `guards`, and takes the variables in `state`."""

    def __init__(
        self,
        prober: Prober,
        state: list[keras.Variable],
        rtol: float,
        guards: Collection[Guard],
        format: Format,
    ) -> None:
        self._prober, self._rtol, self._guards, self._format = prober, rtol, guards, format
        self._match = functools.partial(Matcher, prober=prober, state=state)
        self._excused: list[tuple[Probe, Mismatch]] = []
        self.verdict = Verdict()

    def verify(self, artifact: Artifact) -> None:
        """Fill in the verdict, or raise a `Mismatch`."""
        prober, self._matcher = self._prober, self._match(artifact)
        for probe in (*prober.probes, *prober.empty):
            self._check(probe)
        all(map(self._check, prober.sequence))  # It cannot go on after a failure.
        for refused in prober.refused:
            self._check_refusal(refused)
        for ladder in prober.values.ladders():
            self._climb(ladder)
        for probe, failure in self._excused:  # A branch that answers nothing is at fault.
            if probe.answer.branches - prober.branches_of(self.verdict.passed):
                raise failure
        if artifact.run_by_default is not None:
            try:
                by_default = self._match(artifact._replace(run=artifact.run_by_default))
                by_default.error_on(prober.probes[0], self._rtol)
            except Mismatch as mismatch:
                self.verdict.warnings.append(
                    f"{mismatch} That is only at the precision that the runtime chooses on this "
                    "processor. Ask it for float32, as `load_export` does."
                )

    def verify_branches(
        self, traced: Collection[BranchId], load_twin: Callable[[list[BranchId]], Artifact]
    ) -> None:
        """Force each branch that no input took. One that cannot be checked so gets a guard.

        `load_twin` exports again, with a last input for the position of the branch to take.
        """
        prober, verdict = self._prober, self.verdict
        barred = {guard.branch: guard for guard in self._guards if guard.branch}
        verdict.refuses += (guard.when for guard in barred.values())
        verdict.warnings += (guard.warning for guard in barred.values() if guard.warning)
        wanted = untaken(traced, prober.branches_of(verdict.passed) | set(barred))
        found = {branch: prober.forced(branch) for branch in wanted}
        if forced := {branch: own for branch, own in found.items() if isinstance(own, list)}:
            try:
                twin = load_twin(list(forced))
            except Exception as error:  # The converters share no narrower class of error.
                found |= dict.fromkeys(forced, Refusal(reason_of(error)))
            else:
                with contextlib.closing(twin):
                    self._matcher = self._match(twin)
                    for position, own in enumerate(forced.values()):
                        self._matcher.more_inputs = [np.array(position, "int32")]
                        for probe in own:
                            self._check(probe)
        for branch in untaken(wanted, prober.branches_of(verdict.passed)):
            why = found[branch]
            why = why if isinstance(why, Refusal) else Refusal("the exported model fails there")
            verdict.missing_guards.append(_barring(branch, why))

    def _check(self, probe: Probe) -> bool:
        """Give whether the probe passed. Raise unless it did, or the artifact may fail it."""
        prober, verdict = self._prober, self.verdict
        if probe.guard and any(guard.covers(probe.guard) for guard in verdict.missing_guards):
            return False
        if probe.guard and (own := [guard for guard in self._guards if guard.covers(probe.guard)]):
            self._demand_failure(probe.batch.arrays, own[0])
            return False
        try:
            self._pass(probe)
        except Mismatch as mismatch:
            is_loud, is_short = isinstance(mismatch, Failure), self._is_short(probe)
            if is_short and (layer := prober.live.layer_without_room(probe.batch)):
                verdict.left_out.append(
                    f"The window of the layer `{layer.name}` does not fit {probe.where}."
                )
            elif self._may_have_lost_nan(probe, is_loud):
                verdict.missing_guards.append(KEEPS_NAN)
            elif is_loud and is_short and not prober.is_void(probe.answer):
                verdict.too_short.append(probe)
            elif is_loud and probe.guard and not (mismatch.__cause__ or self._format.keeps_nan):
                # It gave NaN. On other such input, a later op may turn that into a number.
                verdict.missing_guards.append(probe.guard)
            elif is_loud and probe.kind >= Kind.HUGE:
                verdict.refuses += [] if probe.forced else [probe.where]
            elif is_loud and (is_short or probe.kind > Kind.REAL):
                self._excuse(probe, mismatch)
            elif probe.guard:
                verdict.missing_guards.append(probe.guard)
            else:
                raise self._explained(mismatch, probe) from mismatch.__cause__
            return False
        return True

    def _may_have_lost_nan(self, probe: Probe, is_loud: bool) -> bool:
        is_open = not (
            is_loud or probe.guard or self._format.keeps_nan or KEEPS_NAN in self._guards
        )
        return is_open and any((y != y).any() for y in probe.answer.outputs)

    def _pass(self, probe: Probe) -> None:
        error = self._matcher.error_on(probe, self._rtol)
        self.verdict.largest_error = max(self.verdict.largest_error, error)
        self.verdict.passed.append(probe)

    def _excuse(self, probe: Probe, failure: Mismatch) -> None:
        """Runtimes refuse some invalid input that JAX answers, such as an index past the end."""
        self.verdict.left_out.append(str(failure))
        if not self._prober.is_void(probe.answer):
            self._excused.append((probe, failure))

    def _is_short(self, probe: Probe) -> bool:
        """Whether it only shortens an axis, not the batch, at which the caller promised nothing."""
        return bool(probe.resized) and all(
            axis.name != "batch" and not axis.sizes and size < self._prober.example.size(axis)
            for axis, size in probe.resized.items()
        )

    def _explained(self, mismatch: Mismatch, probe: Probe) -> Mismatch:
        if place := self._prober.forks.places.get(frozenset(probe.resized.items())):
            cause = f"The model's Python goes another way at that size, at {place}"
            return Mismatch(f"{mismatch} {cause}\n", mismatch.probe)
        # The error is clearer if it names only the axis that matters.
        for axis, size in probe.resized.items() if len(probe.resized) > 1 else ():
            if (narrower := self._prober.at({axis: size})) is not None:
                self._matcher.error_on(narrower, self._rtol)
        if probe.resized and self._prober.live.python_path.rounds:
            return Mismatch(f"{mismatch} {_WHOLE_NUMBERS}", mismatch.probe)
        is_unusual = probe.kind in (Kind.TIED, *_FAR)
        return Mismatch(f"{mismatch} {_DECLARE}", mismatch.probe) if is_unusual else mismatch

    def _demand_failure(self, arrays: list[np.ndarray], guard: Guard, runs: bool = True) -> None:
        """Note that the artifact fails on this input, or else that it needs the guard."""
        if (runs or guard in self._guards) and self._matcher.fails_on(arrays):
            self.verdict.refuses.append(guard.when)
        elif guard in self._guards:
            raise Mismatch(f"The exported model cannot be made to raise an error {guard.when}.")
        else:
            self.verdict.missing_guards.append(guard)

    def _check_refusal(self, refused: Refused) -> None:
        """The artifact may not answer where a check fails, or where the input is NaN or empty."""
        where, batch, refusal, _, guard = refused
        if guard:
            self._demand_failure(batch.arrays, guard, runs=not refusal.is_endless)
        elif refusal.is_by_check and not self._matcher.fails_on(batch.arrays):
            raise Mismatch(
                f"The exported model has lost a run-time check. It answers {where}, where the live "
                f"one raises {refusal.reason}"
            )

    def _climb(self, ladder: Iterable[Rung]) -> None:
        """Try ever more extreme integers in one input, for as long as that tells anything."""
        live, left_out = self._prober.live, self.verdict.left_out
        for name, value, batch, guard in ladder:
            if guard and guard in self._guards:
                if abs(value) > 2**31 and not self._matcher.fails_on(batch.arrays):
                    # OpenVINO narrows it before any guard, as Keras does with an array.
                    return left_out.append(f"Values in `{name}` that need 64 bits, which are cut.")
                return self._demand_failure(batch.arrays, guard)
            where, answer = f"when `{name}` holds {value}", live.try_made_up(batch)
            guard = guard if abs(value) > _EXACT_IN_FLOAT32 // _GROWTH else None
            if isinstance(answer, Refusal):
                own = guard if answer.is_endless or abs(value) > 2**31 else None
                self._check_refusal(Refused(where, batch, answer, guard=own))
                return left_out.append(refusal_text(where, answer))
            probe = Probe(where, batch, answer, Kind.VARIED)
            try:
                self._pass(probe)
            except Failure as failure:
                return self._excuse(probe, failure)
            except Mismatch as mismatch:
                if guard:  # OpenVINO sums a mask in float32, and LiteRT traps on the lowest.
                    return self.verdict.missing_guards.append(guard)
                if not (100 < abs(value) < _EXACT_IN_FLOAT32 and self._is_only_rounding(probe)):
                    raise Mismatch(f"{mismatch} {_DECLARE}", probe) from None
                return left_out.append(
                    f"Values from {value} on in `{name}`, since rounding grows with them."
                )
            if answer.largest > max(_SMALL_TENSOR, 2 * live.usual.largest):
                return left_out.append(
                    f"Values beyond {value} in `{name}`, since they make more work."
                )
        return None

    def _is_only_rounding(self, probe: Probe) -> bool:
        """The sine of a large position, say, is off by more and more in any two correct runs."""
        try:
            self._matcher.error_on(probe, _GROWTH * self._rtol)
        except Mismatch:
            return False
        return True
