"""Making up other values for an example's inputs, and refusing those that an artifact gets wrong.

Runtimes differ from the frameworks at the edges. Many give an ordinary number for a NaN or for the
maximum of nothing, and some crash. A guard then makes the artifact fail there, as `error_if` does.
"""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from keras import ops

from kerasutils._core.arguments import dtype_of, summarize
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import is_exact
from kerasutils._probing.coverage import BranchId
from kerasutils._trace.checks import check
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor

Change = Callable[[np.ndarray], np.ndarray]
Draw = Callable[[np.random.Generator, tuple], np.ndarray]  # Makes floats of a shape.

# In small steps, so that the climb can stop before a value that sets the amount of work is too
# large. They pass the integers that int8, float16, int16, float32, int32 and float64 hold.
_RUNGS = (37, 301, 2411, 19_289, 154_313, 1_234_511, 9_876_089, 123_456_789, 2**31 - 1001)
_WIDE_RUNGS = (2**35 + 11, 2**40 + 13, 2**55 + 17)
# Powers of ten. A float32 leaves the range of int32 past the second, and its square past the third.
_HUGE = (6, 9, 18, 30)


class Guard(NamedTuple):
    """A check that keeps some calls from being answered. It sets one of its tests."""

    when: str  # Completes "It fails ...".
    nan: int | None = None  # The position of an input that may hold no NaN.
    bounds: tuple[int, float | None, float | None] | None = None  # A position, the least, the most.
    largest: tuple[int, float] | None = None  # A position, and the most for a finite value's size.
    no_zero_row: tuple[int, tuple[int, ...]] | None = None  # A position, and the axes of a row.
    nonempty: tuple[tuple[int, int], ...] = ()  # Each as (input, axis).
    branch: BranchId | None = None  # One that may not be taken.
    warning: str = ""  # If it refuses input that the model may well take.

    @property
    def message(self) -> str:
        return f"This export has no answer {self.when}."

    def failures(self, inputs: Sequence[Tensor], xp: Any = ops) -> Iterator[tuple[int, Tensor]]:
        """Give the position of each input that it tests, and where that fails."""
        for i, _ in self.nonempty:  # From the data, since a trace assumes that no size is zero.
            yield i, xp.sum(xp.ones_like(inputs[i], "float32")) < 1
        if self.nan is not None:
            yield self.nan, xp.isnan(inputs[self.nan])
        if self.bounds:
            i, least, most = self.bounds
            yield from [] if least is None else [(i, inputs[i] < least)]
            yield from [] if most is None else [(i, inputs[i] > most)]
        if self.largest:
            i, most = self.largest
            yield i, (xp.abs(inputs[i]) > most) & xp.isfinite(inputs[i])
        if self.no_zero_row:
            i, axes = self.no_zero_row
            yield i, xp.logical_not(xp.any(inputs[i], axes))

    def refuses(self, batch: Batch) -> bool:
        return any(failed.any() for _, failed in self.failures(batch.arrays, np))

    def covers(self, other: "Guard") -> bool:
        if self.largest and other.largest:
            return self.largest[0] == other.largest[0] and self.largest <= other.largest
        return self == other


# This one checks nothing. It has `relu` written in ops that hand a NaN on, which are slower.
KEEPS_NAN = Guard("on a NaN that arises inside")


def checked(inputs: Sequence[Tensor], guards: Iterable[Guard]) -> list[Tensor]:
    """Give inputs that have passed the checks. Inside `guarded`, those reach every output too."""
    inputs = list(inputs)
    for guard in guards:
        for i, failed in guard.failures(inputs):
            (inputs[i],) = check([inputs[i]], failed, guard.message)
    return inputs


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
    if x.dtype == bool:  # An example's mask is often all true. Only `zero_rows` empties a row.
        places = [own for own in np.indices(x.shape)[1:] if own.any()]
        return (rng.random(x.shape) < 0.5) | (places[-1] == 0 if places else False)
    if is_exact(x):
        return rng.integers(x.min(rows), x.max(rows), x.shape, x.dtype, endpoint=True)
    finite = np.nan_to_num(x.astype("float64"), posinf=0, neginf=0)
    low, high = finite.min(rows, initial=0), finite.max(rows, initial=0)
    return np.where(np.isfinite(x), rng.uniform(low, high + (high == low), x.shape), x)


def _blank_row(padding: float | None, x: np.ndarray) -> np.ndarray:
    """With None, fill a row of ids with the largest, which is the other usual padding."""
    if x.ndim < 2 or (padding is None and x.dtype.kind not in "iu"):
        return x
    return np.concatenate([np.full(x[:1].shape, x.max() if padding is None else padding), x[1:]])


def with_blank_rows(paddings: Iterable[float]) -> dict[str, Change]:
    names: dict[Any, str] = {x: f"padding alone ({x:g})" for x in paddings}
    names[None] = "its largest id alone"
    return {f"with a first row of {y}": functools.partial(_blank_row, x) for x, y in names.items()}


# Every artifact is checked on these. An example of ones, for instance, would hide most faults.
ALWAYS: dict[str, Change] = {
    "with its floats negated": lambda x: x if is_exact(x) else -x,
    **{f"redrawn (seed {seed})": functools.partial(_redrawn, seed=seed) for seed in range(2)},
}
# These are tried for as long as some branch has not been taken.
FOR_BRANCHES: dict[str, Change] = {
    "negated": lambda x: ~x if x.dtype == bool else -x,
    "made positive": np.abs,
    "made negative": lambda x: x if x.dtype == bool else -np.abs(x),
    "set to zero": lambda x: x * 0,
    **{f"shuffled (seed {seed})": functools.partial(_shuffled, seed=seed) for seed in range(8)},
}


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
    """One step of a ladder of ever more extreme integers in one input."""

    name: str
    value: int  # Some of the input's elements are near this.
    batch: Batch
    guard: Guard | None  # What would keep it out and refuse no ordinary input, if it is huge.


class Values:
    """Varies an example, within the ranges that the caller has declared for its inputs."""

    def __init__(self, example: Batch, declared: Any) -> None:
        self._example = example
        self._ranges = _read_ranges(example, declared)

    def varied(self, example: Batch, changes: Mapping[str, Change]) -> Iterator[tuple[str, Batch]]:
        """Give each change of the example, at any size, unless it changes nothing."""
        for how, change in changes.items():
            batch = self._with(example, {i: change(x) for i, x in _of_kind(example, "bfiuV")})
            if not all(map(np.array_equal, batch.arrays, example.arrays)):
                yield f"on the example {how}", batch

    def drawn(
        self, example: Batch, draws: Mapping[str, Draw], limit: float
    ) -> Iterator[tuple[str, Batch]]:
        """Give the example with other floats, up to `limit`. The infinities of a mask stay."""
        floats = _of_kind(example, "fV")
        for seed, (where, draw) in enumerate(draws.items() if floats else ()):
            rng = np.random.default_rng(seed)
            new = {
                i: np.where(np.isfinite(x), np.clip(draw(rng, x.shape), -limit, limit), x)
                for i, x in floats
            }
            yield where, self._with(example, new)

    def nonfinite(self, example: Batch) -> Iterator[tuple[Guard, Batch]]:
        """Give the example with NaN or an infinity in one input, in some of its rows."""
        for i, x in _of_kind(example, "fV"):
            middle = math.prod(x.shape[1:]) // 2
            holds, most = f"when `{example.names[i]}` holds", float(ml_dtypes.finfo(x.dtype).max)
            no_nan = Guard(f"{holds} NaN", nan=i)
            # Whether a maximum keeps a NaN may depend on its place, and its rank on its sign.
            for value, place, guard in (
                (math.nan, middle, no_nan),
                (math.nan, -1, no_nan),
                (-math.nan, 0, no_nan),
                (math.inf, middle, Guard(f"{holds} infinity", bounds=(i, None, most))),
                (-math.inf, middle, Guard(f"{holds} minus infinity", bounds=(i, -most, None))),
            ):
                (changed := x.copy())[_one_in_a_row(x, place)] = value
                yield guard, self._with(example, {i: changed})
            # One may be hidden by chance, and two infinities make a NaN further on.
            no_infinity = Guard(f"{holds} an infinity", bounds=(i, -most, most))
            for value, guard in (math.nan, no_nan), (math.inf, no_infinity):
                signs = np.random.default_rng(0).choice([-1, 1, *[0] * 10], x.shape)
                signs.flat[:1] |= not signs.any()  # A small input may have drawn none.
                changed = np.where(signs, np.copysign(value, signs), x)
                yield guard, self._with(example, {i: changed})

    def huge(self, example: Batch) -> Iterator[tuple[Guard, Batch]]:
        """Give the example with ever larger floats in one input, up to the largest there is."""
        rng = np.random.default_rng(0)
        for i, x in _of_kind(example, "fV"):
            rungs = [(a, 10 ** rng.uniform(a, b, x.shape)) for a, b in itertools.pairwise(_HUGE)]
            top = float(ml_dtypes.finfo(x.dtype).max) / 30 ** rng.random(x.shape)
            # One in a row, and then many, whose sum overflows or not by the order of its terms.
            rungs += [(_HUGE[-1], np.where(_one_in_a_row(x, 0), top, x)), (_HUGE[-1], top)]
            for low, sizes in rungs:
                new = np.where(np.isfinite(x), sizes * rng.choice([-1, 1], x.shape), x)
                when = f"when `{example.names[i]}` holds floats beyond {10.0**low:g}"
                guard = Guard(when, largest=(i, 10.0**low))
                if guard.refuses(batch := self._with(example, {i: new})):  # Its range allows them.
                    yield guard, batch

    def zero_rows(self, example: Batch) -> Iterator[tuple[Guard, Batch]]:
        """Give the example with a row of zeros in one input that may be a mask, or make one."""
        for i, x in _of_kind(example, "biu"):
            for first in sorted({1, x.ndim - 1}) if x.ndim > 1 else ():
                (changed := x.copy())[(0,) * first] = 0
                when = f"when `{example.names[i]}[{', '.join('ijklmnop'[:first])}]` is all zeros"
                guard = Guard(when, no_zero_row=(i, tuple(range(first, x.ndim))))
                if guard.refuses(batch := self._with(example, {i: changed})):
                    yield guard, batch

    def ladders(self) -> Iterator[Iterator[Rung]]:
        """For each integer input, give ever larger values in it, and then ever smaller ones."""
        for i, x in _of_kind(self._example, "iu"):
            (low, high), least, most = map(int, self._ranges[i]), int(x.min()), int(x.max())
            rungs = [*_RUNGS, *(_WIDE_RUNGS if x.itemsize == 8 else ())]
            up = {min(n, high) for n in (most + 1, *rungs)}
            down = {max(-n, low, -np.iinfo(x.dtype).max) for n in (1, most + 1, *rungs)}
            yield self._climb(i, sorted(n for n in up if n > most))
            yield self._climb(i, [0] if low <= 0 < least else [])  # Apart, as a divisor refuses it.
            yield itertools.chain(
                self._climb(i, sorted((n for n in down if n < least), reverse=True)),
                self._lowest(i) if low == np.iinfo(x.dtype).min < 0 else (),
            )

    def _climb(self, i: int, values: list[int]) -> Iterator[Rung]:
        name, x = self._example.names[i], self._example.arrays[i]
        as_mask = Guard(f"when `{name}` holds a number other than 0 or 1", bounds=(i, 0, 1))
        is_mask = np.isin(x, (0, 1)).all()
        # Keras on torch narrows an array as it takes it, but a traced input only in some ops.
        dtypes = x.dtype.name, dtype_of(backend.runtime.to_tensor(np.zeros_like(x)))
        is_cut = backend.runtime.nearest_dtype(dtypes[0]) == dtypes[0] != dtypes[1]
        narrow = Guard(f"when `{name}` needs 64 bits", bounds=(i, -(2**31), 2**31 - 1))
        for value in values:
            guard, applies = (narrow, is_cut) if abs(value) > 2**31 else (as_mask, is_mask)
            # Every other element stays, and the rest differ a little, to meet many remainders.
            changed = x.copy().ravel()
            offsets = np.arange(len(changed[::2])) % min(abs(value) // 8 + 1, 997)
            changed[::2] = value - np.sign(value) * offsets
            batch = self._with(self._example, {i: changed.reshape(x.shape)})
            yield Rung(name, value, batch, guard if applies else None)

    def _lowest(self, i: int) -> Iterator[Rung]:
        """Give the lowest integer beside -1. A processor traps when one is divided by the other."""
        example, name, x = self._example, self._example.names[i], self._example.arrays[i]
        lowest, parity = np.iinfo(x.dtype).min, np.indices(x.shape).sum(0) % 2
        least = lowest + 1001  # OpenVINO compares in float32.
        guard = Guard(f"when `{name}` holds less than {least}", bounds=(i, least, None))
        divisors = {j: np.full_like(y, -1) for j, y in _of_kind(example, "i")}
        for is_lowest, others in ((parity == 0, {}), (parity == 1, {}), (parity >= 0, divisors)):
            batch = self._with(example, others | {i: np.where(is_lowest, lowest, -1)})
            yield Rung(name, lowest, batch, guard)

    def _with(self, example: Batch, changed: Mapping[int, np.ndarray]) -> Batch:
        """Replace the inputs at some positions, each within its range."""
        arrays = list(example.arrays)
        for i, x in changed.items():
            x = (
                np.where(np.isfinite(x), np.clip(x, *self._ranges[i]), x)
                if i in self._ranges
                else x
            )
            arrays[i] = np.asarray(x).astype(arrays[i].dtype)
        return example._replace(arrays=arrays)


def _one_in_a_row(x: np.ndarray, place: int) -> np.ndarray:
    """Mark one element in every other row: at `place` in the first, one further in the next."""
    rows = len(x) if x.ndim else 1
    starts = np.arange(0, rows, 2) * (width := x.size // rows)
    marks = np.zeros(x.shape, bool)
    marks.flat[starts + (place + np.arange(len(starts))) % width] = True
    return marks


def _of_kind(example: Batch, kinds: str) -> list[tuple[int, np.ndarray]]:
    """Give the inputs of these NumPy kinds, with their positions. bfloat16 is of the kind "V"."""
    return [(i, x) for i, x in enumerate(example.arrays) if x.dtype.kind in kinds and x.size]


def _read_ranges(example: Batch, declared: Any) -> dict[int, tuple[float, float]]:
    """Give the least and the most of each integer input, and of each float input that has them."""
    ranges: dict[int, tuple[float, float]] = {
        i: (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) for i, x in _of_kind(example, "iu")
    }
    integers = [example.names[i] for i in ranges]
    floats = [example.names[i] for i, _ in _of_kind(example, "fV")]
    if isinstance(declared, range):
        declared = dict.fromkeys(integers, declared)
    if not isinstance(declared, Mapping | None):
        raise TypeError(
            "`values` must be a range, or a dict from the name of an input to its values, as in "
            f'`{{"ids": range(50_000), "image": (0, 255)}}`. Received: {summarize(declared)}.'
        )
    for name, values in (declared or {}).items():
        if name not in integers + floats:
            raise ValueError(
                f"`values` names {name!r}, but the model's integer inputs are {integers}, "
                f"and its float inputs {floats}."
            )
        low, high = _read_bounds(values, name, is_float=name in floats)
        x = example.arrays[i := example.names.index(name)]
        if (outside := x[np.isfinite(x) & ((x < low) | (x > high))]).size:
            raise ValueError(f"The example holds {outside[0]} in `{name}`, outside its `values`.")
        least, most = ranges.get(i, (low, high))
        ranges[i] = max(low, least), min(high, most)
    return ranges


def _read_bounds(values: Any, name: str, is_float: bool) -> tuple[float, float]:
    if not is_float and isinstance(values, range) and values.step == 1:
        return values.start, values.stop - 1
    is_pair = isinstance(values, tuple | list) and len(values) == 2
    if is_float and is_pair and all(isinstance(x, numbers.Real) for x in values):
        return values[0], values[1]
    kind = "a pair of the least and the most" if is_float else "a range with no step"
    raise TypeError(f"`values[{name!r}]` must be {kind}. Received: {summarize(values)}.")
