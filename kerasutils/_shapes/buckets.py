"""Choosing a few padded lengths, and holding sequences so that batches are quick to pad."""

from typing import Any

import keras
import numpy as np

from kerasutils._core.arguments import summarize, to_numpy
from kerasutils.backends import owner_of

_MAX_CUTS = 512  # The search is quadratic in the number of places where a bucket may end.
# One more shape costs a compilation. So it must save this share of an epoch, or this many steps.
_SHARE, _STEPS = 0.05, 100_000


def bucket_ends(longest: np.ndarray, count: int, batch_size: int) -> np.ndarray:
    """Group batches into at most `count` buckets with little padding, and give where each ends.

    `longest` holds the longest length of each batch, in rising order.
    """
    cuts = np.flatnonzero(np.diff(longest, prepend=-1, append=-1))
    cuts = cuts[np.unique(np.linspace(0, len(cuts) - 1, _MAX_CUTS).round().astype(int))]
    # The cost of one bucket from each cut to each later one.
    costs = (cuts - cuts[:, None]) * longest[cuts - 1].astype(float)
    costs[np.tril_indices(len(cuts))] = np.inf
    best, starts = [costs[0]], []
    for _ in range(min(count, len(cuts) - 1) - 1):
        totals = best[-1][:, None] + costs
        starts.append(totals.argmin(0))
        best.append(totals.min(0))
    padded = np.array([each[-1] for each in best])
    price = min(_SHARE * padded.min(), _STEPS / batch_size)
    chosen = [len(cuts) - 1]
    for start in reversed(starts[: np.argmin(padded + price * np.arange(len(padded)))]):
        chosen.append(start[chosen[-1]])
    return cuts[chosen[::-1]]


def as_array(value: Any) -> np.ndarray:
    return to_numpy(value) if owner_of(value).is_tensor(value) else np.asarray(value)


def rows_of(value: Any, name: str) -> list[Any]:
    if isinstance(value, str | bytes | dict | set) or not np.iterable(value):
        raise TypeError(f"`{name}` must be a list or an array. Received: {summarize(value)}.")
    return list(value)


def joined(rows: list[Any], arrays: list[np.ndarray], name: str) -> np.ndarray:
    """Concatenate `arrays`, which were read from `rows`. Python's numbers get Keras's dtypes."""
    if odd := [x for x in arrays if x.dtype.kind in "OSU"]:
        raise TypeError(
            f"`{name}` must hold numbers. Received: {summarize(odd[0].ravel().tolist()[:3])}. Turn "
            "text into ids first."
        )
    arrays = [x for x in arrays if x.size] or arrays[:1]  # An empty list has no dtype of its own.
    if len(shapes := {x.shape[1:] for x in arrays}) > 1:
        raise ValueError(
            f"The steps of `{name}` must all have one shape. Received: {sorted(shapes)}."
        )
    values = np.concatenate(arrays)
    if any(hasattr(row, "dtype") or hasattr(_first_number(row), "dtype") for row in rows):
        return values
    if values.dtype == "float64":
        return values.astype(keras.config.floatx())
    is_narrow = values.dtype == "int64" and np.array_equal(values, values.astype("int32"))
    return values.astype("int32") if is_narrow else values


def _first_number(row: Any) -> Any:
    return _first_number(row[0]) if isinstance(row, list | tuple) and row else row


class Sequences:
    """Sequences of different lengths, end to end in one array."""

    def __init__(self, rows: list[Any], name: str, pad_value: Any) -> None:
        arrays = list(map(as_array, rows))
        if odd := [row for row, x in zip(rows, arrays, strict=True) if not x.ndim]:
            raise TypeError(
                f"Each of `{name}` must be a list or an array. Received: {summarize(odd[0])}."
            )
        self.lengths = np.array(list(map(len, arrays)))
        self._starts = self.lengths.cumsum() - self.lengths
        self._values = joined(rows, arrays, name)
        self._pad_value = _fitted(pad_value, self._values.dtype, name)

    def padded(self, rows: np.ndarray, width: int) -> np.ndarray:
        steps = np.arange(width)
        is_real = steps < self.lengths[rows, None]
        batch = np.full((*is_real.shape, *self._values.shape[1:]), self._pad_value)
        batch[is_real] = self._values[(self._starts[rows, None] + steps)[is_real]]
        return batch


def _fitted(value: Any, dtype: np.dtype, name: str) -> np.ndarray:
    number = as_array(value)
    if number.ndim or number.dtype.kind in "OSU":
        raise TypeError(f"`{name}` must be padded with a number. Received: {summarize(value)}.")
    with np.errstate(invalid="ignore", over="ignore"):
        fitted = number.astype(dtype)
    if dtype.kind in "biu" and fitted != number:
        raise ValueError(f"`{name}` are {dtype}, which cannot hold the padding {value}.")
    return fitted
