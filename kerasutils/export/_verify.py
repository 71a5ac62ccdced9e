"""Comparing an exported artifact with the model that it came from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kerasutils._probing.comparing import compare, flat_arrays, floor_of
from kerasutils.export._probes import Probe, Prober

Artifact = Callable[[Any], Any]

# An output that cancels to almost nothing is compared at this share of its usual size.
_SMALLEST_SCALE = 0.01


class Mismatch(ValueError):
    """The artifact was written, but does not do what the model does."""


class Refusal(Mismatch):
    """The artifact raised an error, where the model gives an answer."""


class Verdict(NamedTuple):
    passed: list[Probe]
    largest_error: float
    refused: list[Probe]  # Smaller than the example, and refused loudly.


def verify(artifact: Artifact, prober: Prober, rtol: float) -> Verdict:
    """Raise a `Mismatch` unless the artifact answers every probe as the model does."""
    usual = [floor_of(y) for y in prober.probes[0].answer.outputs]
    passed, refused, largest = [], [], 0.0
    for probe in prober.probes:
        try:
            largest = max(largest, _compare(artifact, probe, usual, rtol))
        except Mismatch as mismatch:
            if isinstance(mismatch, Refusal) and _is_short(probe, prober):
                refused.append(probe)
                continue
            # The error is clearer if it names only the axis that matters.
            for axis, size in probe.resized.items() if len(probe.resized) > 1 else ():
                if (narrower := prober.at({axis: size})) is not None:
                    _compare(artifact, narrower, usual, rtol)
            raise
        passed.append(probe)
    return Verdict(passed, largest, refused)


def _is_short(probe: Probe, prober: Prober) -> bool:
    """Whether it only shortens an axis, not the batch, at which the caller promised nothing."""
    return bool(probe.resized) and all(
        axis.name != "batch" and not axis.sizes and size < prober.example.size(axis)
        for axis, size in probe.resized.items()
    )


def _compare(artifact: Artifact, probe: Probe, usual: list[float], rtol: float) -> float:
    """Give the largest error of an output, as a share of that output's largest value."""
    try:
        actual = flat_arrays(artifact(probe.batch.data))
    except Exception as failure:
        raise Refusal(f"The exported model fails {probe.where}: {failure}") from failure
    expected = probe.answer.outputs
    floors = [_SMALLEST_SCALE * floor for floor in usual]
    found, error = compare(actual, expected, rtol, least_floors=floors)
    if found:
        raise Mismatch(
            f"The exported model differs from the live one {probe.where}: {found}. The usual "
            "causes are a size that a layer reads as a Python number, where `dim_size` and "
            "`shape_list` would keep it dynamic, and an op that the converter gets wrong."
        )
    return error
