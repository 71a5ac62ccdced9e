"""Lists that grow under a run-time condition, or in a traced loop.

Such a list stays a real one, so every name for it sees it grow. One `TracedItems` stands for the
items whose number is not known.
"""

import dataclasses
import functools
import operator
from typing import Any, NoReturn

from keras import ops

from kerasutils._autograph.runtime import values
from kerasutils._autograph.runtime.context import (
    ConversionError,
    fail_with,
    line_for_check,
    running,
)
from kerasutils._autograph.runtime.numbers import (
    SIZES,
    Number,
    as_number,
    clipped,
    range_of,
    stored,
)
from kerasutils._autograph.runtime.values import UNUSED
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import may_be_equal
from kerasutils._core.arguments import as_axis, as_tensor
from kerasutils._core.masks import keep_mask
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor

TAIL = 3  # How many of the last items are kept, for `items[-1]` and its like.


@dataclasses.dataclass(eq=False, repr=False)
class TracedItems:
    count: Any  # A size or a `Number`.
    tail: list[Any]  # The last item, the one before it, and so on.
    rows: Tensor | None = None  # All of them, stacked, if sizes alone decide their number.
    holds_numbers: bool = False

    def __repr__(self) -> NoReturn:
        refuse("as text")


def has_traced_length(x: Any) -> bool:
    call = running()
    is_searched = call and call.has_traced_lists and isinstance(x, list | tuple)
    return bool(is_searched) and any(type(item) is TracedItems for item in x)


def refuse(use: str) -> NoReturn:
    raise ConversionError(
        f"The line {caller_place()} uses a list {use}, but its length is known only at run time. "
        "Such a list has `append`, `len` and `[-1]`. If sizes alone decide its length, it has "
        "`keras.ops.stack` and `concatenate` too, once the loop has ended. If values do, make a "
        "tensor of the largest length first, and assign its rows."
    )


def length_of(items: Any) -> Any:
    counts = [item.count for item in items if type(item) is TracedItems]
    counts.append(len(items) - len(counts))
    if Number not in map(type, counts):
        return sum(counts)
    # No list is long enough to need a check for overflow.
    numbers = list(map(as_number, counts))
    low, high = (sum(range_of(number)[end] for number in numbers) for end in (0, 1))
    total = functools.reduce(operator.add, (stored(x, "int32") for x in numbers))
    return Number(total, [int], clipped((low, high), (0, SIZES[1])))


def from_end(items: Any, place: int) -> Any:
    """Give `items[-place]`, which is `UNUSED` wherever there is no such item."""
    if not items:
        return UNUSED
    *others, last = items
    if type(last) is not TracedItems:
        return last if place == 1 else from_end(others, place - 1)
    if place > len(last.tail):
        refuse(f"at `[-{place}]`")
    found = last.tail[place - 1]
    for count in range(place) if others else ():
        is_short = as_number(last.count) == count
        found = selected(is_short, from_end(others, place - count), found)
    return found


def item_from_end(items: Any, place: int) -> Any:
    is_short = as_number(length_of(items)) < place
    pred = is_short.tensor if type(is_short) is Number else is_short
    fail_with(IndexError(f"The list at {line_for_check()} has no item `[-{place}]`."), pred)
    if (found := from_end(items, place)) is UNUSED:
        refuse(f"at `[-{place}]`")
    return values.read(found)


def selected(pred: Any, a: Any, b: Any) -> Any:
    """Choose between two values that have been computed already."""
    if type(pred) is bool or a is UNUSED or b is UNUSED:
        return b if a is UNUSED or (pred is False and b is not UNUSED) else a
    spec = values.Merging(values.Meeting(f"the choice at {caller_place()}")).result(a, b)

    def chosen(left: tuple, right: tuple) -> Tensor:
        x, y = (leaf.tensor(value) for leaf, value in (left, right))
        return keep_mask(backend.ops.select(pred.tensor, x, y), y)

    left, right = (list(values.leaves_of(spec, x)) for x in (a, b))
    if any(value is UNUSED for _, value in left + right):
        refuse("in a way that mixes items of several kinds")
    return values.filled(spec, map(chosen, left, right))


def rows_of(items: Any) -> Tensor | None:
    """Stack some items along a new first axis, if that has a size."""
    parts = []
    for item in items:
        if type(item) is TracedItems:
            parts.append(item.rows)
        elif (number := as_number(item)) is not None:
            tensor = number.as_tensor() if type(number) is Number else ops.convert_to_tensor(number)
            parts.append(tensor[None])
        else:
            parts.append(
                as_tensor(item, "an item")[None] if owner_of(item).is_tensor(item) else None
            )
    if not parts or any(part is None for part in parts):
        return None
    forms = [values.Leaf(x.shape[1:], x.dtype) for x in parts]  # type: ignore[union-attr]
    if not all(f.dtype == forms[0].dtype and may_be_equal(f.shape, forms[0].shape) for f in forms):
        return None
    return backend.ops.concatenate(parts, 0) if len(parts) > 1 else parts[0]


def holds_numbers(items: Any) -> bool:
    return any(
        x.holds_numbers if type(x) is TracedItems else as_number(x) is not None for x in items
    )


def as_rows(items: Any, use: str) -> Tensor:
    """Give the tensors of a list as the rows of one. Numbers would stop being Python's there."""
    if holds_numbers(items) or (rows := rows_of(items)) is None:
        refuse(use)
    return rows


def stacked(items: Any, axis: int = 0) -> Tensor:
    if (rows := rows_of(items)) is None:
        refuse("to stack it")
    return _moved(rows, as_axis(axis, len(rows.shape)))


def concatenated(items: Any, axis: int = 0) -> Tensor:
    def joined(run: TracedItems) -> Tensor:
        rows = stacked([run])
        place = as_axis(axis, len(rows.shape) - 1)
        sizes = backend.ops.of(rows := _moved(rows, place))
        sizes[place : place + 2] = [sizes[place] * sizes[place + 1]]
        return backend.ops.reshape(rows, sizes)

    parts = [joined(x) if type(x) is TracedItems else as_tensor(x, "an item") for x in items]
    place = as_axis(axis, len(parts[0].shape))
    return backend.ops.concatenate(parts, place) if len(parts) > 1 else parts[0]


def reversed_items(items: Any) -> list[Any]:
    def flipped(run: TracedItems) -> TracedItems:
        if run.rows is None:
            refuse("in reverse")
        return TracedItems(run.count, [], backend.ops.flip(run.rows), run.holds_numbers)

    return [flipped(item) if type(item) is TracedItems else item for item in reversed(items)]


def _moved(rows: Tensor, axis: int) -> Tensor:
    order = list(range(1, len(rows.shape)))
    order.insert(axis, 0)
    return backend.ops.transpose(rows, order) if axis else rows
