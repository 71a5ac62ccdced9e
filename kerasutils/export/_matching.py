"""Whether an artifact answers one input as its model does."""

from collections.abc import Callable, Iterator

import keras
import numpy as np

from kerasutils._core.arguments import to_numpy
from kerasutils._probing.comparing import compare, floor_of, is_exact
from kerasutils._probing.errors import reason_of
from kerasutils.backends.portable.checks import extreme_of
from kerasutils.export._live import Answer
from kerasutils.export._probes import Probe, Prober, Refused
from kerasutils.export._serving import ServedModel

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
