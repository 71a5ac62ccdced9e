"""Reading an index as one entry for each axis, and the positions that each one picks."""

import numbers
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kerasutils._core.arguments import as_dtype, as_tensor, dtype_of, summarize
from kerasutils._trace.checks import has_failed
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Size, Tensor, Unknown


class IndexingError(IndexError, ValueError):
    """NumPy raises the first kind for an index that does not fit, and `error_if` the second."""


def read_entries(index: Any, rank: int) -> list[Any]:
    """Give None, `...`, slices and arrays.

    An array whose value is known now is NumPy's, except that a lone mask stays on its device.
    """
    entries = [_entry(x) for x in (index if isinstance(index, tuple) else (index,))]
    if len(entries) > 1:
        if sum(is_array(x) and len(x.shape) > 0 for x in entries) > 1:
            entries = [known(x) if is_mask(x) else x for x in entries]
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
    if isinstance(x, int | np.integer):
        return np.asarray(x)
    if owner_of(x).is_symbolic_size(x):
        return backend.ops.to_scalar(x)
    if isinstance(x, list | tuple | range):
        if any(owner_of(item).is_symbolic(item) for item in x):
            x = backend.ops.stack([as_tensor(item, "index") for item in x])
        else:
            items = [known(item) if owner_of(item).is_tensor(item) else item for item in x]
            x = np.array(items, None if items else "int32")
    description = owner_of(x).describe(x)
    if description is None or not description.dtype.startswith(("bool", "int", "uint")):
        raise TypeError(
            "An index is made of integers, slices, `...`, None, and arrays or tensors of integers "
            f"or bools. Received: {summarize(x)}."
        )
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x)
    x = as_tensor(x, "index")
    return x if description.dtype == "bool" and not owner_of(x).is_symbolic(x) else known(x)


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


OUT_OF_RANGE = "An index is out of range, or what it selects has not the length of the new values."
_INT32 = np.iinfo("int32")


class Picked(NamedTuple):
    positions: Any  # A NumPy array or an int32 tensor.
    is_wrong: Tensor | None = None
    # Where the number of positions is not known, all are listed, and this says which ones count.
    counts: Tensor | None = None


def scalar(size: Any) -> Tensor:
    return as_dtype(backend.ops.to_scalar(size), "int32")


def whole(size: Size) -> Any:
    return np.arange(size) if type(size) is int else backend.ops.range(size)


def by_integers(index: Any, size: Size, axis: int) -> Picked:
    if isinstance(index, np.ndarray):
        if type(size) is int:
            wrong = index[(index < -size) | (index >= size)]
            if wrong.size:
                what = f"The index {wrong.flat[0]} is out of range for axis {axis}, of size {size}."
                return Picked(np.zeros(index.shape, "int32"), failure(what))
            return Picked(np.asarray(index.astype("int64") % max(size, 1)))
        # Through floats, which hold any integer's sign, so that a huge one stays out of range.
        index = np.clip(index.astype("float64"), _INT32.min, _INT32.max).astype("int32")
        index = ops.convert_to_tensor(index)
    is_unsigned = dtype_of(index).startswith("uint")
    index = as_dtype(index, "int64" if dtype_of(index).endswith("64") else "int32")
    end = as_dtype(scalar(size), dtype_of(index))
    index = index if is_unsigned else _from_the_front(index, end)
    is_wrong = (index < 0) | (index >= end)
    return Picked(as_dtype(backend.ops.select(is_wrong, 0 * index, index), "int32"), is_wrong)


def failure(message: str) -> Tensor:
    """Fail now, or in code that may not run, at run time."""
    try:
        has_failed(True, message)
    except ValueError:
        raise IndexingError(message) from None
    return ops.convert_to_tensor(False)


def by_slice(part: slice, size: Size, length: Size | None, is_plain: bool) -> Picked:
    """`length` is that of the new values along this axis, if they have such an axis.

    A slice that starts at a tensor has that length. With `is_plain`, one that has no end runs to
    the end of the axis all the same, as in NumPy.
    """
    start, stop, step = part.start, part.stop, part.step
    is_by_data = owner_of(start).is_tensor(start) and not _is_size(start)
    is_window = length is not None and is_by_data and not (is_plain and stop is None)
    start, stop = (known(x) if owner_of(x).is_tensor(x) else x for x in (start, stop))
    start, stop = (int(x) if isinstance(x, np.ndarray) else x for x in (start, stop))
    if type(size) is int and all(x is None or type(x) is int for x in (start, stop)):
        positions = np.arange(*slice(start, stop, step).indices(size))
        if not is_window or type(length) is not int or (is_plain and len(positions)):
            return Picked(positions)
        positions = positions[:length] if stop is None else positions
        if len(positions) == length and (stop is not None or not length or -size <= start < size):
            return Picked(positions)
        what = f"{start}:{'' if stop is None else stop}"
        message = (
            f"The slice {what} is out of range for {length} values, on an axis of size {size}."
        )
        return Picked(np.zeros(length, "int32"), failure(message))
    if step > 0:
        return _run(start, stop, step, size, length, is_window)
    # Going backwards is going forwards along the flipped axis.
    start, stop = (x if x is None else -1 - x for x in (start, stop))
    flipped = _run(start, stop, -step, size, length, is_window)
    return flipped._replace(positions=scalar(size) - 1 - flipped.positions)


def _is_size(x: Tensor) -> bool:
    return backend.ops.is_size(x) and not isinstance(known(x), np.ndarray)


def _from_the_front(index: Tensor, end: Tensor) -> Tensor:
    return backend.ops.select(index < 0, index + end, index)


def _run(start: Any, stop: Any, step: int, size: Size, length: Any, is_window: bool) -> Picked:
    """Pick a slice that goes forwards, where its bounds or the size are known only at run time."""
    end = scalar(size)

    def clipped(x: Tensor) -> Tensor:
        return ops.minimum(ops.maximum(x, 0), end)

    given = _from_the_front(scalar(0 if start is None else start), end)
    first = clipped(given)
    last = end if stop is None else clipped(_from_the_front(scalar(stop), end))
    if not is_window and (length is None or (type(length) is int and length == 1)):
        everywhere = backend.ops.range(size)
        counts = (everywhere >= first) & (everywhere < last)
        if step > 1:
            counts &= ops.equal(ops.maximum(everywhere - first, 0) % step, 0)
        return Picked(everywhere, None, counts)
    room, wanted = (ops.maximum(last - first, 0) + (step - 1)) // step, scalar(length)
    is_open = is_window and stop is None
    is_wrong = (room < wanted) | (given < 0) if is_open else ops.not_equal(room, wanted)
    positions = first + step * backend.ops.range(length)
    return Picked(ops.maximum(ops.minimum(positions, end - 1), 0), is_wrong)
