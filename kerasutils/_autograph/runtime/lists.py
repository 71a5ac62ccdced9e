"""Reading a list at a traced index, or one that has grown in a traced branch or loop."""

import functools
from typing import Any

import numpy as np
from keras import ops

from kerasutils._autograph.runtime import numbers, values
from kerasutils._autograph.runtime.context import ConversionError, fail_with, line_for_check
from kerasutils._autograph.runtime.numbers import Number, as_number
from kerasutils._autograph.runtime.values import UNUSED, TracedItems, read, refuse_list
from kerasutils._compat.frames import caller_place
from kerasutils._control.state import may_be_equal, read_tensor
from kerasutils._core.arguments import as_axis, as_tensor
from kerasutils._core.masks import keep_mask
from kerasutils._indexing.entries import by_integers
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Tensor

TAIL = 3  # How many of the last items are kept, for `items[-1]` and its like.


def length_of(items: Any) -> Any:
    counts = [item.count for item in items if type(item) is TracedItems]
    counts.append(len(items) - len(counts))
    return sum(map(as_number, counts) if Number in map(type, counts) else counts)


def from_end(items: Any, place: int) -> Any:
    """Give `items[-place]`, which is `UNUSED` wherever there is no such item."""
    if not items:
        return UNUSED
    *others, last = items
    if type(last) is not TracedItems:
        return last if place == 1 else from_end(others, place - 1)
    if place > len(last.tail):
        refuse_list(f"at `[-{place}]`")
    found = last.tail[place - 1]
    for count in range(place) if others else ():
        found = selected(as_number(last.count) == count, from_end(others, place - count), found)
    return found


def selected(pred: Any, a: Any, b: Any) -> Any:
    """Choose between two values that have been computed already."""
    if type(pred) is bool or a is UNUSED or b is UNUSED:
        return b if a is UNUSED or (pred is False and b is not UNUSED) else a
    spec = values.Meeting(f"the choice at {caller_place()}").merged(a, b)

    def chosen(left: tuple, right: tuple) -> Tensor:
        both = [leaf.tensor(value) for leaf, value in (left, right) if value is not UNUSED]
        return keep_mask(backend.ops.select(pred.tensor, both[0], both[-1]), both[-1])

    return values.filled(spec, map(chosen, values.leaves_of(spec, a), values.leaves_of(spec, b)))


def position(index: Any, size: Any, is_many: bool = False) -> Tensor:
    """Give integers as int32 from 0 on, and fail if one is out of range."""
    is_bounded = type(index) is Number and type(size) is int
    if is_bounded and numbers.is_within(index.range, (0, size - 1)):
        return numbers.as_int32(index)
    index = numbers.as_int32(index)
    is_known = isinstance(index, int | list)
    index = np.asarray(index) if is_known else index if is_many else backend.ops.to_scalar(index)
    picked = by_integers(index, size, 0)
    if picked.is_wrong is not None:
        fail_with(IndexError(f"The index at {line_for_check()} is out of range."), picked.is_wrong)
    return ops.convert_to_tensor(picked.positions, "int32")


def _row(rows: Tensor, index: Any) -> Tensor:
    return backend.ops.pick(rows, 0, position(index, backend.ops.shape(rows)[0]))


def item_of(items: Any, index: Any) -> Any:
    """Index a list whose length is not known."""
    runs = [x for x in items if type(x) is TracedItems]
    known = list(map(type, items)).index(TracedItems)
    if type(index) is int and 0 <= index < known:
        return items[index]
    if type(index) is int and all(0 < -index <= len(x.tail) for x in runs):
        is_short = as_number(length_of(items)) < -index
        error = IndexError(f"The list at {line_for_check()} has no item `[{index}]`.")
        fail_with(error, getattr(is_short, "tensor", is_short))
        found = from_end(items, -index)
        return refuse_list(f"at `[{index}]`") if found is UNUSED else read(found)
    if type(index) is not slice:
        return _row(as_rows(items, "at that index"), index)
    ends = index.start, index.stop
    if index.step is None and all(x is None or (type(x) is int and 0 <= x <= known) for x in ends):
        return items[index]
    is_reversed = index.start is index.stop is None and index.step == -1
    return reversed_items(items) if is_reversed else refuse_list("with that slice")


def item_at_run_time(items: Any, index: Any) -> Any:
    """Pick from a list of numbers, or of tensors that are alike."""
    if len(items) and numbers.TYPES.keys() >= set(map(type, items)):
        return numbers.picked(list(items), position(index, len(items)))
    spec: Any = functools.reduce(values.Meeting("").merged, items, UNUSED)
    if not values.is_mixed(spec) and (spec := values.leaf_for(spec)) is None:
        raise ConversionError(
            f"The line {caller_place()} picks from a list by an index that is known only at run "
            "time, so the items must be numbers, or tensors of one shape and dtype. To call one of "
            "several layers, use `kerasutils.smart_switch`."
        )
    columns = zip(*(values.leaves_of(spec, x) for x in items), strict=True)
    stacks = ([leaf.tensor(0 if x is UNUSED else x) for leaf, x in column] for column in columns)
    return values.filled(spec, (_row(backend.ops.stack(x), index) for x in stacks))


def rows_of(items: Any) -> Tensor | None:
    """Stack some items along a new first axis, if that has a size."""

    def rows(x: Any) -> Any:
        if type(x) is TracedItems:
            return x.rows
        if type(x) in (Number, values.Mixed, values.Array) and not values.has_shape(x):
            x = values.as_plain(x)
        is_data = as_number(x) is not None or owner_of(x).is_tensor(x)
        return read_tensor(x, "an item")[None] if is_data else None

    parts = list(map(rows, items))
    if not parts or any(part is None for part in parts):
        return None
    dtype, shape = parts[0].dtype, parts[0].shape[1:]
    if not all(x.dtype == dtype and may_be_equal(x.shape[1:], shape) for x in parts):
        return None
    return backend.ops.concatenate(parts, 0) if len(parts) > 1 else parts[0]


def holds_numbers(items: Any) -> bool:
    is_pythons = lambda x: as_number(x) is not None or type(x) is values.Array  # noqa: E731
    return any(getattr(x, "holds_numbers", False) or is_pythons(x) for x in items)


def as_rows(items: Any, use: str) -> Tensor:
    """Give the tensors of a list as the rows of one. Numbers would stop being Python's there."""
    if holds_numbers(items) or (rows := rows_of(items)) is None:
        refuse_list(use)
    return rows


def stacked(items: Any, axis: int = 0) -> Tensor:
    if (rows := rows_of(items)) is None:
        refuse_list("to stack it")
    order = list(range(1, len(rows.shape)))
    order.insert(axis := as_axis(axis, len(rows.shape)), 0)
    return backend.ops.transpose(rows, order) if axis else rows


def concatenated(items: Any, axis: int = 0) -> Tensor:
    def joined(x: Any) -> Tensor:
        if type(x) is not TracedItems:
            return as_tensor(values.as_plain(x), "an item")
        place = as_axis(axis, len(stacked([x]).shape) - 1)
        sizes = backend.ops.shape(rows := stacked([x], place))
        sizes[place : place + 2] = [sizes[place] * sizes[place + 1]]
        return backend.ops.reshape(rows, sizes)

    parts = list(map(joined, items))
    place = as_axis(axis, len(parts[0].shape))
    return backend.ops.concatenate(parts, place) if len(parts) > 1 else parts[0]


def reversed_items(items: Any) -> list[Any]:
    def flipped(run: TracedItems) -> TracedItems:
        if run.rows is None:
            refuse_list("in reverse")
        return TracedItems(run.count, [], backend.ops.flip(run.rows), run.holds_numbers)

    return [flipped(item) if type(item) is TracedItems else item for item in reversed(items)]
