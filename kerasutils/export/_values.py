"""Making up other values for an example's inputs."""

import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kerasutils._core.arguments import summarize
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import is_exact
from kerasutils.export._guards import NONFINITE, NOT_A_MASK, ValueGuard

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
    "set to zero": lambda x: x * 0,
    **{f"shuffled (seed {seed})": functools.partial(_shuffled, seed=seed) for seed in range(8)},
}


Draw = Callable[[np.random.Generator, tuple], np.ndarray]  # Makes floats of a shape.


def _normal(mean: float, deviation: float) -> Draw:
    return lambda rng, shape: rng.normal(mean, deviation, shape)


def _of_all_sizes(signs: tuple[int, ...]) -> Draw:
    return lambda rng, shape: 10 ** rng.uniform(-6, 6, shape) * rng.choice(signs, shape)


def _one_of(*values: float) -> Draw:
    return lambda rng, shape: rng.choice(values, shape)


# Where an exponential overflows or vanishes, a formula loses its digits, or a series diverges.
FAR_OUT: dict[str, Draw] = {
    **{f"on floats of about {n:g}": _normal(0, n) for n in (1e-4, 10, 100, 1e4)},
    **{f"on floats near {n}": _normal(n, 2) for n in (-120, -20, 20, 120)},
    "on floats of all sizes": _of_all_sizes((-1, 1)),
    "on positive floats of all sizes": _of_all_sizes((1,)),
}
# Where a function has a step, a pole or a tie to break.
TIED: dict[str, Draw] = {
    "on floats that are all 0": _one_of(0),
    "on floats that are all 1": _one_of(1),
    "on floats that are -1, 0 or 1": _one_of(-1, 0, 1),
    "on whole and half floats": _one_of(*np.arange(-3, 3.1, 0.5)),
    "on positive whole and half floats": _one_of(0.5, 1, 1.5, 2, 2.5),
}


def in_many_rows(draws: int) -> dict[str, Change]:
    seeds = range(2, 2 + draws)
    return {f"redrawn in many rows (seed {n})": functools.partial(_redrawn, seed=n) for n in seeds}


class Rung(NamedTuple):
    name: str  # Of the input that was changed.
    value: int  # Some of its elements are near this.
    batch: Batch
    guard: ValueGuard | None  # For an input that looks like a mask.


class Values:
    """Varies an example, within the ranges that the caller has declared for its inputs."""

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

    def drawn(
        self, example: Batch, draws: Mapping[str, Draw], limit: float
    ) -> Iterator[tuple[str, Batch]]:
        """Give the example with other floats, up to `limit`. The infinities of a mask stay."""
        for seed, (where, draw) in enumerate(draws.items() if _floats_in(example) else ()):
            rng, arrays = np.random.default_rng(seed), list(example.arrays)
            for position, x in _floats_in(example).items():
                new = np.where(np.isfinite(x), np.clip(draw(rng, x.shape), -limit, limit), x)
                arrays[position] = self._fitted(example.names[position], new, x)
            yield where, example._replace(arrays=arrays)

    def nonfinite(self, example: Batch) -> Iterator[tuple[ValueGuard, Batch]]:
        """Give the example with NaN or an infinity in one input, once in every other row."""
        for position, x in _floats_in(example).items():
            rows = len(x) if x.ndim else 1
            starts = np.arange(0, rows, 2) * (width := x.size // rows)
            places = starts + (width // 2 + np.arange(len(starts))) % width
            for name, value in NONFINITE.items():
                arrays = list(example.arrays)
                arrays[position] = x.copy()
                arrays[position].flat[places] = value
                text = f"`{example.names[position]}` holds {name}"
                yield ValueGuard(position, name, text), example._replace(arrays=arrays)

    def overflowing(self, lowest: Mapping[str, int]) -> Iterator[tuple[str, Batch]]:
        """Give the least integer beside -1. A processor traps when one is divided by the other.

        `lowest` has for each input the lowest value that the model was seen to take.
        """
        example = self._example
        divisors = [x * 0 - 1 if name in lowest else x for name, x in _named(example)]
        for position, (name, x) in enumerate(_named(example)):
            if name in lowest and lowest[name] <= max(-_RUNGS[-1], -np.iinfo(x.dtype).max):
                parity = np.indices(x.shape).sum(0) % 2
                for is_least in (parity == 0, parity == 1, parity >= 0):
                    arrays = list(divisors)
                    arrays[position] = np.where(is_least, np.iinfo(x.dtype).min, -1).astype(x.dtype)
                    where = f"when `{name}` holds {np.iinfo(x.dtype).min} beside -1"
                    yield where, example._replace(arrays=arrays)

    def _fitted(self, name: str, new: np.ndarray, old: np.ndarray) -> np.ndarray:
        if name in self._ranges:
            new = np.where(np.isfinite(new), np.clip(new, *self._ranges[name]), new)
        return np.asarray(new).astype(old.dtype)

    def ladders(self) -> Iterator[Iterator[Rung]]:
        """For each integer input, give ever larger values in it, and then ever smaller ones."""
        for position, name in enumerate(self._example.names):
            x = self._example.arrays[position]
            if x.dtype.kind not in "iu" or not x.size:
                continue
            (low, high), least, most = map(int, self._ranges[name]), int(x.min()), int(x.max())
            rungs = [*_RUNGS, *(_WIDE_RUNGS if x.itemsize == 8 else ())]
            up = {min(n, high) for n in (most + 1, *rungs)}
            down = {max(-n, low) for n in (1, most + 1, *rungs)}
            yield self._climb(position, sorted(n for n in up if n > most))
            yield self._climb(position, sorted((n for n in down if n < least), reverse=True))

    def _climb(self, position: int, values: list[int]) -> Iterator[Rung]:
        name, x = self._example.names[position], self._example.arrays[position]
        guard = ValueGuard(position, NOT_A_MASK, f"`{name}` holds {NOT_A_MASK}")
        is_mask = np.isin(x, (0, 1)).all()
        for value in values:
            # Every other element stays, and the rest differ a little, to meet many remainders.
            changed = x.copy().ravel()
            offsets = np.arange(len(changed[::2])) % min(abs(value) // 8 + 1, 997)
            changed[::2] = value - np.sign(value) * offsets
            arrays = list(self._example.arrays)
            arrays[position] = self._fitted(name, changed.reshape(x.shape), x)
            yield Rung(
                name, value, self._example._replace(arrays=arrays), guard if is_mask else None
            )


def _named(example: Batch) -> Iterator[tuple[str, np.ndarray]]:
    return zip(example.names, example.arrays, strict=True)


def _floats_in(example: Batch) -> dict[int, np.ndarray]:
    return {i: x for i, x in enumerate(example.arrays) if x.dtype.kind in "fV" and x.size}


def _read_ranges(example: Batch, declared: Any) -> dict[str, tuple[float, float]]:
    """Give the least and the most of each integer input, and of each float input that has them."""
    integers = {name: x for name, x in _named(example) if x.dtype.kind in "iu"}
    floats = {example.names[position]: x for position, x in _floats_in(example).items()}
    # The least integer of all has a probe of its own.
    ranges: dict[str, tuple[float, float]] = {
        name: (-np.iinfo(x.dtype).max if x.dtype.kind == "i" else 0, np.iinfo(x.dtype).max)
        for name, x in integers.items()
    }
    if isinstance(declared, range):
        declared = dict.fromkeys(integers, declared)
    if not isinstance(declared, Mapping | None):
        raise TypeError(
            "`values` must be a range, or a dict from the name of an input to its values, as in "
            f'`{{"ids": range(50_000), "image": (0, 255)}}`. Received: {summarize(declared)}.'
        )
    for name, values in (declared or {}).items():
        if name not in integers | floats:
            raise ValueError(
                f"`values` names {name!r}, but the model's integer inputs are {list(integers)}, "
                f"and its float inputs {list(floats)}."
            )
        low, high = _read_bounds(values, name, is_float=name in floats)
        x = (integers | floats)[name]
        if (outside := x[np.isfinite(x) & ((x < low) | (x > high))]).size:
            raise ValueError(f"The example holds {outside[0]} in `{name}`, outside its `values`.")
        least, most = ranges.get(name, (low, high))
        ranges[name] = max(low, least), min(high, most)
    return ranges


def _read_bounds(values: Any, name: str, is_float: bool) -> tuple[float, float]:
    if not is_float and isinstance(values, range) and values.step == 1:
        return values.start, values.stop - 1
    is_pair = isinstance(values, tuple | list) and len(values) == 2
    if is_float and is_pair and all(isinstance(x, numbers.Real) for x in values):
        return values[0], values[1]
    kind = "a pair of the least and the most" if is_float else "a range with no step"
    raise TypeError(f"`values[{name!r}]` must be {kind}. Received: {summarize(values)}.")
