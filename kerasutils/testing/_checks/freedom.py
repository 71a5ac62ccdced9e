"""What a correct layer may do differently once it is compiled, or on another backend."""

from typing import NamedTuple

import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import is_seed_state
from kerasutils._probing.comparing import difference
from kerasutils._trace.listening import Listener, Site, listening
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import Skip
from kerasutils.testing._checks.records import CallRecord
from kerasutils.testing._example import Example
from kerasutils.testing._watch import BLIND, calls_to, is_blind

_SAMPLES = 32
_STANDARD_ERRORS = 7  # Chance parts two means this far less than once in a hundred million times.


class _Kinds(Listener):
    def __init__(self) -> None:
        self.seen: set[str] = set()

    def began(self, site: Site) -> None:
        self.seen.add(site.kind)


class Freedom(NamedTuple):
    is_unsorted: bool  # It calls `top_k(sorted=False)`, whose order is each kernel's own.
    routes: bool  # It may draw in a routed branch, which gets its rows in other batches.

    @classmethod
    def of(cls, case: Case, example: Example) -> "Freedom":
        layer = case.built_layer(example)
        with listening(kinds := _Kinds()), calls_to([ops.top_k]) as calls:
            example.run(layer, training=True)
        is_unsorted = any(not arguments["sorted"] for _, arguments in calls)
        return cls(is_unsorted, "route" in kinds.seen and any(map(is_seed_state, layer.variables)))

    def difference(
        self, actual: list[np.ndarray], expected: list[np.ndarray], tolerance: float
    ) -> str:
        found = difference(actual, expected, tolerance)
        if found and not difference(_sorted(actual), _sorted(expected), tolerance):
            if is_blind():
                raise Skip(
                    BLIND.format("whether the outputs' order comes from an unsorted `top_k`")
                )
            return "" if self.is_unsorted else found
        return found


def _sorted(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Sort all that belongs to one example."""
    return [
        np.sort(x.reshape(len(x) if x.ndim > 1 else 1, -1).astype("float64"))
        if x.size and x.dtype.kind not in "OSU"
        else x
        for x in arrays
    ]


def difference_on_average(actual: CallRecord, expected: CallRecord, tolerance: float) -> str:
    """Compare two calls that draw other numbers. What no draw reaches must still match closely."""
    states = zip(actual.variables, expected.before, expected.after, actual.after, strict=True)
    changed = [
        position
        for position, (variable, before, *after) in enumerate(states)
        if not is_seed_state(variable) and difference(after, [before, before], 0)
    ]
    if [y.shape for y in actual.outputs] != [y.shape for y in expected.outputs]:
        raise Skip("the layer draws other numbers once it is compiled, and gives other shapes")

    def sample(call: CallRecord) -> list[np.ndarray]:
        call.assign(expected.before, with_seeds=False)
        outputs = [y.astype("float64") for y in call.repeat()]
        # The mean size of an output varies far less than any one element.
        sizes = [np.abs(y).sum() / max(y.size, 1) for y in outputs[:-1]]
        values = call.values() if changed else []
        return [*outputs, np.array(sizes), *(values[i].astype("float64") for i in changed)]

    ours, theirs = (
        list(map(np.array, zip(*(sample(call) for _ in range(_SAMPLES)), strict=True)))
        for call in (actual, expected)
    )
    if all((x == x[0]).all() for x in ours + theirs) and not expected.drew_globally:
        raise Skip("the layer draws the same numbers at each call, but others once it is compiled")
    nouns = [f"output {position}" for position in range(len(actual.outputs) - 1)]
    nouns += ["the sum of the losses", "the mean size of an output"]
    nouns += [f"the variable `{actual.variables[position].path}`" for position in changed]
    for noun, a, b in zip(nouns, ours, theirs, strict=True):
        with np.errstate(all="ignore"):
            chance = _STANDARD_ERRORS * np.sqrt((a.var(0) + b.var(0)) / (_SAMPLES - 1))
            by_chance = np.nan_to_num(np.clip(a.mean(0) - b.mean(0), -chance, chance))
        if found := difference([a.mean(0) - by_chance], [np.asarray(b.mean(0))], tolerance):
            return f"over {_SAMPLES} draws, {noun} {found.removeprefix('output 0 ')} beyond chance"
    return ""
