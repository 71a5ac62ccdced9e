"""Making up other values for an example's inputs."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kerasutils._core.arguments import summarize
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import is_exact

Change = Callable[[np.ndarray], np.ndarray]

# In small steps, so that the climb can stop before a value that sets the amount of work is too
# large. They pass the integers that int8, float16, int16, float32, int32 and float64 hold.
_RUNGS = (37, 301, 2411, 19_289, 154_313, 1_234_511, 9_876_089, 123_456_789, 2**31 - 1001)
_WIDE_RUNGS = (2**35 + 11, 2**40 + 13, 2**55 + 17)


def _shuffled(x: np.ndarray, seed: int) -> np.ndarray:
    """Move the values of floats around and flip their signs. Integers may be indices."""
    rng = np.random.default_rng(seed)
    if is_exact(x):
        return x
    return rng.permutation(x.ravel()).reshape(x.shape) * rng.choice([-1, 1], x.shape)


def _redrawn(x: np.ndarray, seed: int) -> np.ndarray:
    """Draw each feature anew within its own range, so that it stays valid. A float's takes in 0."""
    rng = np.random.default_rng(seed)
    rows = tuple(range(max(x.ndim - 1, 1))) if x.ndim else ()
    if is_exact(x):
        return rng.integers(x.min(rows), x.max(rows), x.shape, x.dtype, endpoint=True)
    finite = np.nan_to_num(x.astype("float64"), posinf=0, neginf=0)
    low, high = finite.min(rows, initial=0), finite.max(rows, initial=0)
    return np.where(np.isfinite(x), rng.uniform(low, high + (high == low), x.shape), x)


def _blank_row(x: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(x[:1]), x[1:]]) if x.ndim > 1 else x


# Every artifact is checked on these. An example of ones, for instance, would hide most faults.
ALWAYS: dict[str, Change] = {
    "with its floats negated": lambda x: x if is_exact(x) else -x,
    **{f"redrawn (seed {seed})": functools.partial(_redrawn, seed=seed) for seed in range(2)},
}
FOR_MASKS: dict[str, Change] = {"with a first row of padding alone": _blank_row}
# These are tried for as long as some branch has not been taken.
FOR_BRANCHES: dict[str, Change] = {
    "negated": lambda x: -x,
    "made positive": np.abs,
    "made negative": lambda x: -np.abs(x),
    "times 100": lambda x: x * 100,
    "times 0.01": lambda x: x * 0.01,
    "set to zero": lambda x: x * 0,
    **{f"shuffled (seed {seed})": functools.partial(_shuffled, seed=seed) for seed in range(8)},
}


def in_many_rows(draws: int) -> dict[str, Change]:
    seeds = range(2, 2 + draws)
    return {f"redrawn in many rows (seed {n})": functools.partial(_redrawn, seed=n) for n in seeds}


class Rung(NamedTuple):
    name: str  # Of the input that was changed.
    value: int  # Some of its elements are near this.
    batch: Batch


class Values:
    """Varies an example, within the ranges that the caller has declared for its integer inputs."""

    def __init__(self, example: Batch, declared: Any) -> None:
        self._example = example
        self._ranges = _read_ranges(example, declared)

    def varied(self, example: Batch, changes: Mapping[str, Change]) -> Iterator[tuple[str, Batch]]:
        """Give each change of the example, at any size, unless it changes nothing."""
        for how, change in changes.items():
            arrays = [
                self._fitted(name, change(x), x) if x.dtype.kind in "fiuV" and x.size else x
                for name, x in zip(example.names, example.arrays, strict=True)
            ]
            if not all(map(np.array_equal, arrays, example.arrays)):
                yield f"on the example {how}", example._replace(arrays=arrays)

    def _fitted(self, name: str, new: np.ndarray, old: np.ndarray) -> np.ndarray:
        if name in self._ranges:
            new = np.clip(new, *self._ranges[name])
        return np.asarray(new).astype(old.dtype)

    def ladders(self) -> Iterator[Iterator[Rung]]:
        """For each integer input, give ever larger values in it, and then ever smaller ones."""
        for position, name in enumerate(self._example.names):
            x = self._example.arrays[position]
            if name not in self._ranges or not x.size:
                continue
            (low, high), least, most = self._ranges[name], int(x.min()), int(x.max())
            rungs = [*_RUNGS, *(_WIDE_RUNGS if x.itemsize == 8 else ())]
            up = {min(n, high) for n in (most + 1, *rungs)}
            down = {max(-n, low) for n in (1, most + 1, *rungs)}
            yield self._climb(position, sorted(n for n in up if n > most))
            yield self._climb(position, sorted((n for n in down if n < least), reverse=True))

    def _climb(self, position: int, values: list[int]) -> Iterator[Rung]:
        name, x = self._example.names[position], self._example.arrays[position]
        for value in values:
            # Every other element stays, and the rest differ a little, to meet many remainders.
            changed = x.copy().ravel()
            offsets = np.arange(len(changed[::2])) % min(abs(value) // 8 + 1, 997)
            changed[::2] = value - np.sign(value) * offsets
            arrays = list(self._example.arrays)
            arrays[position] = self._fitted(name, changed.reshape(x.shape), x)
            yield Rung(name, value, self._example._replace(arrays=arrays))


def _read_ranges(example: Batch, declared: Any) -> dict[str, tuple[int, int]]:
    """Give the least and the most that each integer input may hold."""
    arrays = zip(example.names, example.arrays, strict=True)
    integers = {name: x for name, x in arrays if x.dtype.kind in "iu"}
    # Processors trap when the least integer of all is divided by -1.
    ranges = {
        name: (-np.iinfo(x.dtype).max if x.dtype.kind == "i" else 0, np.iinfo(x.dtype).max)
        for name, x in integers.items()
    }
    if isinstance(declared, range):
        declared = dict.fromkeys(integers, declared)
    for name, values in declared.items() if isinstance(declared, Mapping) else ():
        if name not in integers:
            raise ValueError(
                f"`values` names {name!r}, but the model's integer inputs are {list(integers)}."
            )
        if not isinstance(values, range) or values.step != 1:
            raise TypeError(
                f"`values[{name!r}]` must be a range with no step. Received: {summarize(values)}."
            )
        if outside := [n for n in map(int, np.unique(integers[name])) if n not in values]:
            raise ValueError(f"The example holds {outside[0]} in `{name}`, outside its `values`.")
        ranges[name] = max(values[0], ranges[name][0]), min(values[-1], ranges[name][1])
    if not isinstance(declared, Mapping | None):
        raise TypeError(
            "`values` must be a range, or a dict from the name of an input to one, as in "
            f'`{{"ids": range(50_000)}}`. Received: {summarize(declared)}.'
        )
    return ranges
