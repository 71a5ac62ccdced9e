"""Reading an index as one entry for each axis."""

import numbers
from typing import Any

import numpy as np

from kerasutils._core.arguments import as_tensor, summarize
from kerasutils._core.dtypes import dtype_of
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Unknown


class IndexingError(IndexError, ValueError):
    """NumPy raises the first kind for an index that does not fit, and `error_if` the second."""


def read_entries(index: Any, rank: int) -> list[Any]:
    """Give None, `...`, slices and arrays. An array whose value is known now is NumPy's."""
    entries = [_entry(x) for x in (index if isinstance(index, tuple) else (index,))]
    if sum(x is ... for x in entries) > 1:
        raise IndexingError("An index may hold `...` only once.")
    if (count := sum(map(axes_taken, entries))) > rank:
        raise IndexingError(f"The index is for {count} axes, but the tensor has only {rank}.")
    return entries


def is_array(entry: Any) -> bool:
    return not (entry is None or entry is ... or isinstance(entry, slice))


def is_mask(entry: Any) -> bool:
    return is_array(entry) and dtype_of(entry) == "bool"


def axes_taken(entry: Any) -> int:
    if entry is None or entry is ...:
        return 0
    return len(entry.shape) if is_mask(entry) else 1


def known(x: Any) -> Any:
    """Give a tensor as a NumPy array if it has a value now."""
    value = owner_of(x).value_of(x)
    return x if isinstance(value, Unknown) else value


def _entry(x: Any) -> Any:
    if x is None or x is ...:
        return x
    if isinstance(x, slice):
        return _slice(x)
    if isinstance(x, numbers.Integral):
        return np.asarray(x)
    if owner_of(x).is_symbolic_size(x):
        return backend.control.to_scalar(x)
    if isinstance(x, list | tuple | range):
        if any(owner_of(item).is_symbolic(item) for item in x):
            x = backend.loops.stack([as_tensor(item, "index") for item in x])
        else:
            items = [known(item) if owner_of(item).is_tensor(item) else item for item in x]
            x = np.array(items, None if items else "int32")
    description = owner_of(x).describe(x)
    if description is None or not description.dtype.startswith(("bool", "int", "uint")):
        raise TypeError(
            "An index is made of integers, slices, `...`, None, and arrays or tensors of integers "
            f"or bools. Received: {summarize(x)}."
        )
    return np.asarray(x) if isinstance(x, np.ndarray | np.generic) else known(as_tensor(x, "index"))


def _slice(x: slice) -> slice:
    start, stop, step = map(_bound, (x.start, x.stop, x.step))
    step = 1 if step is None else step if isinstance(step, int) else known(step)
    if not isinstance(step, int | np.ndarray) or step == 0:
        raise ValueError(
            "The step of a slice must be an integer that is known now, and not 0. Received: "
            f"{summarize(x.step)}. Index with a tensor of positions instead."
        )
    return slice(start, stop, int(step))


def _bound(x: Any) -> Any:
    if x is None or isinstance(x, numbers.Integral):
        return x if x is None else int(x)
    if owner_of(x).is_symbolic_size(x):
        return x
    description = owner_of(x).describe(x)
    if description is None or description.shape != () or "int" not in description.dtype:
        raise TypeError(
            f"A slice is made of integers and scalar integer tensors. Received: {summarize(x)}."
        )
    return int(x) if isinstance(x, np.ndarray) else as_tensor(x, "index")
