"""Whether two runs of one model gave the same numbers. This is the package's one comparison.

Each element may be off by the tolerance times the sum of its own size and a floor. The floor is
there because an element near zero is usually what is left of larger terms, with their rounding.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._core.arguments import to_numpy

# Runs the reference again, a few times, with its inputs and weights `jittered`.
Reruns = Callable[[], Iterable[Sequence[np.ndarray]]]

_HUGE = 100  # A larger value may be a mask's stand-in for infinity, and says nothing of the rest.
_GAP = 300  # Huge values that lie this many times above the next lower one are of another kind.
_SPREADS = 10  # An element may be off by this many times what jitter does to it.
_TIES = 0.002  # The largest share of the elements that near ties can explain.


class Comparison(NamedTuple):
    difference: str  # Empty if the two agree.
    error: float  # The largest that the tolerance covers, and in its terms.


def flat_arrays(outputs: Any) -> list[np.ndarray]:
    """Copy every tensor of a nested structure to the host."""
    return [to_numpy(y).copy() for y in keras.tree.flatten(outputs) if y is not None]


def tolerance_for(layer: keras.Layer) -> float:
    """Give the relative error that two correct runs of `layer` may have, with TF32 off."""
    if {inner.compute_dtype for inner in flatten_layers(layer)} & {"float16", "bfloat16"}:
        return 5e-2
    return 1e-4


def difference(
    actual: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    tolerance: float,
    noun: str = "output",
    *,
    reruns: Reruns | None = None,
) -> str:
    """Say how `actual` differs from `expected`, or give an empty string."""
    return compare(actual, expected, tolerance, noun, reruns=reruns).difference


def compare(
    actual: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    tolerance: float,
    noun: str = "output",
    *,
    least_floors: Sequence[float] | None = None,
    reruns: Reruns | None = None,
    may_be_unstable: bool = False,
) -> Comparison:
    """Compare element by element. Integers, NaN and infinities must match exactly.

    Args:
        actual: The arrays to judge.
        expected: The reference.
        tolerance: The relative error allowed.
        noun: What the message calls an array.
        least_floors: For each array, the least that its floor may be. By default 0.01, which suits
            an array that may hold nothing but rounding.
        reruns: Called only if some element is off. One that rounding alone moves as much passes.
        may_be_unstable: Whether that holds however many elements it moves, and however far.
    """
    if len(actual) != len(expected):
        return Comparison(f"it gives {len(actual)} {noun}s, not {len(expected)}", np.inf)
    largest, others = 0.0, functools.cache(lambda: list(reruns() if reruns else ()))
    for position, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if a.shape != b.shape:
            return Comparison(f"{noun} {position} has shape {a.shape}, not {b.shape}", np.inf)
        if b.dtype.kind in "OSU":
            if not np.array_equal(a, b):
                return Comparison(f"{noun} {position} holds other strings", np.inf)
            continue
        places = np.flatnonzero(_differ(a, b))
        shares = np.full(len(places), np.inf)
        if places.size and not is_exact(b):
            floor = max(floor_of(b), least_floors[position] if least_floors else 1e-2)
            with np.errstate(all="ignore"):
                shares = _distances(a, b, places) / (np.abs(_wide(b.ravel()[places])) + floor)
            shares[np.isnan(shares)] = np.inf
            largest = max(largest, float(shares.max(where=shares <= tolerance, initial=0)))
            places, shares = places[shares > tolerance], shares[shares > tolerance]
        if places.size and reruns is not None:
            noise = _noise(b, [other[position] for other in others()], places)
            # Rounding may break a near tie, as in `argmax`, either way. That is rare among many.
            if not (may_be_unstable or (b.size >= 100 and len(places) <= 1 + b.size * _TIES)):
                noise = np.minimum(noise, 0 if is_exact(b) else tolerance * _finite_sizes(b).max())
            is_off = np.maximum(_distances(a, b, places), is_exact(b)) > noise
            # Among thousands of unstable elements, a few reruns happen to leave one nearly alone.
            is_chance = may_be_unstable and is_off.sum() <= b.size * _TIES
            places = places[is_off & ~(is_chance & (shares <= _SPREADS * tolerance))]
        if places.size:
            return Comparison(f"{noun} {position} {_worst(a, b, places)}", np.inf)
    return Comparison("", largest)


def is_exact(x: np.ndarray) -> bool:
    """Whether the dtype of `x` has no rounding."""
    return x.dtype.kind in "biuOSU"


def floor_of(x: np.ndarray) -> float:
    """Give the size of an ordinary element of `x`, which no number of huge ones can raise."""
    if is_exact(x):
        return 0.0
    sizes = np.unique(_finite_sizes(x))[1:]
    if not sizes.size:
        return 0.0
    gaps = np.flatnonzero((sizes[1:] / _GAP > sizes[:-1]) & (sizes[1:] > _HUGE))
    sizes = sizes[: gaps[0] + 1] if gaps.size else sizes
    # Among n values spread evenly from 0 to s, the k-th is near k * s / n. The least such estimate
    # of s comes from the smallest group of values. The first few are left out as chance.
    with np.errstate(over="ignore"):
        estimates = sizes * (len(sizes) / np.arange(1, len(sizes) + 1))
    spread = estimates[min(len(sizes) // 16, 8) :].min()
    # Probabilities and activations crowd near zero, with the rounding of values near one.
    return float(max(spread, min(sizes[sizes <= _HUGE].max(initial=0), 1)))


def jittered(x: np.ndarray, tolerance: float, rng: np.random.Generator) -> np.ndarray:
    """Move each float by a hundredth of the tolerance, which is a few roundings."""
    if is_exact(x):
        return x
    moved = rng.standard_normal(x.shape, "float32") * np.float32(tolerance / 100)
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(x), x + x * moved, x).astype(x.dtype, copy=False)


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype("complex128" if x.dtype.kind == "c" else "float64")


def _finite_sizes(x: np.ndarray) -> np.ndarray:
    """Give the size of each finite element, and a zero."""
    sizes = np.abs(_wide(x))
    return np.append(sizes[np.isfinite(sizes)], 0)


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype != b.dtype and not (is_exact(a) and is_exact(b)):
        a, b = _wide(a), _wide(b)  # NumPy cannot compare bfloat16 with every other dtype.
    return (a != b) & ((a == a) | (b == b))


def _distances(a: np.ndarray, b: np.ndarray, places: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        distances = np.abs(_wide(a.ravel()[places]) - _wide(b.ravel()[places]))
    return np.where(np.isnan(distances), np.inf, distances)


def _noise(b: np.ndarray, others: list[np.ndarray], places: np.ndarray) -> np.ndarray:
    """Give how far rounding alone may move each of these elements."""
    moves = [_distances(other, b, places) for other in others if other.shape == b.shape]
    moves = [np.where(np.isfinite(move), move, 0) for move in moves]
    return _SPREADS * np.max([np.zeros(len(places)), *moves], axis=0)


def _worst(a: np.ndarray, b: np.ndarray, places: np.ndarray) -> str:
    distances = _distances(a, b, places)
    index = np.unravel_index(places[distances.argmax()], b.shape)
    got, wanted = (x[index] if is_exact(x) else f"{_wide(x[index]):.7g}" for x in (a, b))
    where = f"element {list(map(int, index))}" if b.ndim else "it"
    distance = max(distances.max(), 1 if is_exact(a) and is_exact(b) else 0)
    return f"is off by up to {distance:.3g} ({where} is {got}, not {wanted})"
