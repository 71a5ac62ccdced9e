"""Reducing a tensor to a `Summary`, and holding the outputs that `keep` names."""

import difflib
import functools
import math
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import keras
import numpy as np

from kerasutils._compat.keras_internals import sublayers
from kerasutils._core.arguments import summarize
from kerasutils._core.structures import map_flat
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Description, Tensor
from kerasutils.inspection._report import Summary
from kerasutils.inspection.portable import Inspection

BINS = 16
_SAMPLE = 4096


def summary_of(x: Tensor, form: Description) -> Summary:
    shape = tuple(form.shape or ())
    values = None if form.dtype == "string" else backend.part(Inspection).stored_values(x)
    if values is None or not values.size:
        return Summary(shape, form.dtype)
    values = as_real_numbers(values).ravel(order="K")
    low, high = values.min().item(), values.max().item()  # NaN, if any value is.
    counts: dict[str, Any] = {}
    if not (math.isfinite(low) and math.isfinite(high)):
        finite = values[np.isfinite(values)]
        counts = {
            "nonfinite": values.size - finite.size,
            "nan": int(np.isnan(values).sum()),
            "minus_infinity": int(np.isneginf(values).sum()),
        }
        if not finite.size:
            return Summary(shape, form.dtype)._replace(**counts)
        values, low, high = finite, finite.min().item(), finite.max().item()
    found = Summary(shape, form.dtype, low, high, _mean(values, max(-low, high)))
    return found._replace(histogram=_histogram(values, low, high), **counts)


def as_real_numbers(values: np.ndarray) -> np.ndarray:
    """Give an array that NumPy reduces quickly. A complex number is replaced by its magnitude."""
    if values.dtype.kind == "c":
        return np.abs(values)
    if values.dtype.kind == "b":
        return values.view(np.uint8)
    is_native = values.dtype.kind in "iu" or values.dtype in (np.float32, np.float64)
    return values if is_native else values.astype(np.float32)


def is_finite(x: Tensor) -> bool:
    values = backend.part(Inspection).stored_values(x)
    return values is None or bool(np.isfinite(as_real_numbers(values)).all())


def _mean(values: np.ndarray, largest: float) -> float:
    if values.dtype.kind != "f":
        return float(values.mean(dtype=np.float64))
    if largest * values.size > 1e38:  # The sum could overflow.
        return float((values / largest).mean()) * largest
    return float(values.sum()) / values.size


@functools.cache
def _spread() -> np.ndarray:
    """Give fractions that fill [0, 1) evenly. A fixed stride could meet only one channel."""
    return np.sort(np.arange(_SAMPLE) * (math.sqrt(5) - 1) / 2 % 1)


def _histogram(values: np.ndarray, low: float, high: float) -> tuple[int, ...]:
    if values.size > _SAMPLE:
        values = values.take((_spread() * values.size).astype(np.intp))
    # In halves, since the distance between two floats may be too large for one.
    width = high / 2 - low / 2
    fractions = (values * np.float64(0.5) - low / 2) / (width or 1)
    bins = np.minimum((fractions * BINS).astype(np.intp), BINS - 1)
    return tuple(np.bincount(np.maximum(bins, 0), minlength=BINS).tolist())


def read_patterns(keep: Any) -> list[str]:
    patterns = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`keep` takes names, paths or globs. Received: {summarize(keep)}.")
    return patterns


def _spells(pattern: str, path: str) -> bool:
    return f"/{path}".endswith(f"/{pattern}")


def matches(pattern: str, path: str) -> bool:
    """Whether `pattern` is the name, the path or the end of the path, or a glob of one of them."""
    if "/" not in pattern:
        return _spells(pattern, path) or fnmatchcase(path.rpartition("/")[2], pattern)
    return _spells(pattern, path) or fnmatchcase(path, pattern) or fnmatchcase(path, f"*/{pattern}")


def as_arrays(result: Any) -> Any:
    """Copy a result to the host, with None for a tensor that is only being traced."""

    def as_array(x: Any) -> Any:
        if (form := owner_of(x).describe(x)) is None:
            return x
        values = backend.part(Inspection).stored_values(x)
        if values is not None and (form.sparse or form.ragged):
            return keras.ops.convert_to_numpy(x)
        return None if values is None else np.array(values)

    return map_flat(lambda leaves: list(map(as_array, leaves)), result)


class Outputs(dict[str, list[Any]]):
    """The kept arrays, one for each call, under what `keep` named or the names that it matched.

    Any other name, path or glob of a kept layer finds its arrays too.
    """

    def __init__(self, patterns: Iterable[str] = (), kept: Iterable[tuple[str, Any]] = ()) -> None:
        self._kept = list(kept)
        for pattern in patterns:
            paths = list(dict.fromkeys(p for p, _ in self._kept if matches(pattern, p)))
            if all(_spells(pattern, path) for path in paths):
                self[pattern] = [y for path, y in self._kept if path in paths]
                continue
            names = [path.rpartition("/")[2] for path in paths]
            for name, path in zip(names, paths, strict=True):
                key = name if names.count(name) == 1 else path
                self.setdefault(key, [y for own, y in self._kept if own == path])

    def __missing__(self, key: str) -> list[Any]:
        if isinstance(key, str) and (found := [y for p, y in self._kept if matches(key, p)]):
            return found
        raise KeyError(f"No output of {key!r} was kept. Name it in `keep`.")


def _paths_in(owners: list[keras.Layer]) -> Iterator[str]:
    yield "/".join(layer.name for layer in owners)
    for layer in sublayers(owners[-1]):
        if layer not in owners:
            yield from _paths_in([*owners, layer])


def check_patterns(patterns: list[str], model: keras.Layer, called: Iterable[str]) -> None:
    """Raise unless each pattern matches a call, or a layer that this run happened to skip."""
    if not patterns:
        return
    paths = {*called, *_paths_in([model])}
    for pattern in patterns:
        if not any(matches(pattern, path) for path in paths):
            names = paths if "/" in pattern else {path.rpartition("/")[2] for path in paths}
            nearest = difflib.get_close_matches(pattern, sorted(names), n=5, cutoff=0)
            raise ValueError(
                f"{pattern!r} in `keep` matches no layer and no watched value of `{model.name}`. "
                f"The nearest are {', '.join(map(repr, nearest))}."
            )
