"""What a `for` runs over, when that is a range or a tensor, whose length may not be known."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kerasutils._autograph.runtime import arrays, calls, conditions, items, lists, numbers, values
from kerasutils._autograph.runtime.arrays import Array
from kerasutils._autograph.runtime.context import ConversionError, current
from kerasutils._autograph.runtime.numbers import INT32, Number, is_size
from kerasutils._autograph.runtime.values import Storage, is_tensor
from kerasutils._compat.frames import caller_place
from kerasutils._control.cond import read_selector
from kerasutils._core.arguments import as_tensor
from kerasutils._indexing.entries import scalar
from kerasutils.backends import backend, framework_of
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Size


@dataclasses.dataclass(frozen=True)
class LoopItems:
    length: Size
    xs: Flat  # Each step gets one row of each.
    # From the number of the step, an int or an int32 tensor, and those rows.
    item: Callable[[Any, Flat], Any]
    is_by_value: bool = False  # Whether `length` is a tensor, and not a size.
    is_by_tensor: bool = False  # Whether that was a tensor in Python too, so `max_steps` applies.
    longest: int | None = None  # What such a length cannot pass.
    # For each tensor, from the number of a step, the part of it that later steps will read.
    unread: tuple[Callable[[Any], Storage], ...] = ()

    replaced = dataclasses.replace

    def __len__(self) -> int:
        return int(self.length)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, number: int) -> Any:
        return self.item(number, [x[number] for x in self.xs])

    def __iter__(self) -> Iterator[Any]:
        """Give each item, if the length is an int."""
        rows = [backend.ops.unstack(x) for x in self.xs if self.length]
        return (self.item(i, [x[i] for x in rows]) for i in range(self.length))


def loop_items(x: Any) -> LoopItems | None:
    """Give None for what stays a plain Python iterable."""
    if type(x) is LoopItems:
        return x
    if type(x) is range:
        return _known_range(x)
    if type(x) is Array and x.ndim:
        length = backend.ops.shape(x.tensor)[0]
        return LoopItems(length, [x.tensor], lambda _, rows: arrays.result(rows[0], x.dtype))
    if values.has_traced_length(x := values.resolved(x)):
        x = lists.as_rows(x, "in a `for`")
    is_own = isinstance(x, keras.Variable) or (framework_of(x) is backend and is_tensor(x))
    if not is_own or not len(x.shape):
        return None
    storage = values.storage_of(x := as_tensor(x, "x"))

    def row(number: Any, rows: Flat) -> Any:
        if len(x.shape) > 1:
            items.note_view(rows[0], x, (number,))
        return rows[0]

    unread = (lambda number: storage.part((slice(number + 1, None),)),)
    return LoopItems(backend.ops.shape(x)[0], [x], row, unread=unread)


def comprehended(x: Any) -> Any:
    """Give what a comprehension or an unpacking runs over. TensorFlow cannot iterate a tensor."""
    if not current().is_traced:
        return x
    if not is_tensor(x) or (steps := loop_items(x)) is None:
        return values.iterated(x)
    if not _is_known(steps):
        raise ConversionError(
            f"The line {caller_place()} runs over an axis whose size is known only at "
            "run time. Write a `for` statement that appends, or compute on the whole tensor."
        )
    return iter(steps)


def iterable(function: Any, /, *arguments: Any, **options: Any) -> Callable[[], Any]:
    """Call what is named `range`, `enumerate`, `zip` or `reversed` in the line of a `for`."""
    if function is range and not options and 0 < len(arguments) < 4:
        is_plain = not current().is_traced and set(map(type, arguments)) == {int}
        return functools.partial(range if is_plain else _range, *arguments)
    is_joining = function is enumerate or function is reversed or function is zip
    parts: list[Any] = [loop_items(x) if is_joining else None for x in arguments]
    if any(parts[:1]) and function is not zip:
        joined = _enumerated if function is enumerate else _reversed
        return functools.partial(joined, parts[0], *arguments[1:], **options)
    are_known = all(_is_known(part) for part in parts if part)
    if function is zip and any(parts) and (all(parts) or not are_known):
        return functools.partial(_zipped, parts, **options)
    plain = (iter(part) if part else x for part, x in zip(parts, arguments, strict=True))
    return calls.call(function, *plain, **options)


def _is_known(steps: LoopItems) -> bool:
    return isinstance(steps.length, int)


def _counted(number: Any, start: Any, step: Any, span: tuple) -> Any:
    """Give `start + number * step`, which lies in `span`."""
    if all(type(x) is int for x in (number, start, step)):
        return start + number * step
    if not numbers.is_within(span, INT32):
        return start + Number(number, [int], numbers.SIZES) * step
    is_plain = type(step) is int and step == 1 and type(start) is int and start == 0
    return Number(number if is_plain else start + number * step, [int], span)


def _known_range(known: range, **fields: Any) -> LoopItems:
    ends = (known[0], known[-1]) if known else (0, 0)
    span = min(ends), max(ends)
    length = max(-((known.start - known.stop) // known.step), 0)
    return LoopItems(length, [], lambda i, _: _counted(i, known.start, known.step, span), **fields)


def _enumerated(steps: LoopItems, start: Any = 0) -> LoopItems:
    span = 0, steps.length - 1 if type(steps.length) is int else numbers.SIZES[1]

    def item(number: Any, rows: Flat) -> tuple:
        index = _counted(number, 0, 1, span)
        index = index if type(start) is int and not start else index + start
        return index, steps.item(number, rows)

    return steps.replaced(item=item)


def _reversed(steps: LoopItems) -> LoopItems:
    def place(number: Any) -> Any:
        is_known = type(number) is int and _is_known(steps)
        return int(steps.length) - 1 - number if is_known else scalar(steps.length) - 1 - number

    def unread(forward: Callable, number: Any) -> Storage:
        is_rows = type((storage := forward(number)).region) is tuple and len(steps.xs) == 1
        region = (slice(None, place(number)),) if is_rows else values.SOMEWHERE
        return storage._replace(region=region)

    return steps.replaced(
        xs=list(map(backend.ops.flip, steps.xs)),
        item=lambda number, rows: steps.item(place(number), rows),
        unread=tuple(functools.partial(unread, x) for x in steps.unread),
    )


def _range(*arguments: Any) -> LoopItems | range:
    arguments = tuple(map(values.resolved, arguments))
    is_by_tensor = any(is_tensor(x) and not is_size(x) for x in arguments)
    if is_by_tensor:
        conditions.note_decision()
    bounds = list(map(_as_bound, arguments))
    if not any(type(x) is Number or is_tensor(x) or is_size(x) for x in bounds):
        return _known_range(range(*bounds), is_by_tensor=True) if is_by_tensor else range(*bounds)
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    span = _span(start, stop, step)
    first, last, stride = (
        x if type(x) is int else scalar(numbers.as_int32(x)) for x in (start, stop, step)
    )
    item = lambda i, _: _counted(i, first, stride, span)  # noqa: E731
    if all(type(x) is int or is_size(x) for x in bounds):
        # In sizes, since JAX and torch cannot scan by a tensor.
        return LoopItems(-backend.ops.min_size((start - stop) // step, 0), [], item)
    is_simple = type(step) is int and step == 1
    length = ops.maximum(last - first if is_simple else -((first - last) // stride), 0)
    longest = int(span[1] - span[0]) if span[1] - span[0] < 2**16 else None
    return LoopItems(length, [], item, True, is_by_tensor, longest)


def _span(*bounds: Any) -> tuple[float, float]:
    """Give the least and the most that an item of `range(start, stop, step)` may be."""
    known = map(numbers.as_number, bounds)
    start, stop, step = (INT32 if x is None else numbers.range_of(x) for x in known)
    span = (start[0], max(start[0], stop[1])) if step[0] > 0 else numbers.joined(start, stop)
    return numbers.clipped(span, INT32)


def _as_bound(x: Any) -> Any:
    if type(x) is Number or numbers.is_open_size(x):
        return numbers.checked_size(x)
    if not is_tensor(x):
        return int(operator.index(x))
    x = read_selector(x, "an argument of `range`")
    if type(x) is int:
        return x
    x = x if backend.control.is_traced(folded := backend.control.fold(x)) else folded
    return x if backend.control.is_traced(x) else int(x)


def _zipped(parts: list[Any], strict: bool = False) -> LoopItems:
    if None in parts or any(part.is_by_value for part in parts):
        raise TypeError(
            "Where a length is known only at run time, `zip` can join only tensors, and ranges of "
            "sizes. Loop over one `range`, and index the rest."
        )
    lengths = [part.length for part in parts]
    if strict and all(type(n) is int for n in lengths) and len(set(lengths)) > 1:
        raise ValueError(f"zip() has arguments of different lengths: {lengths}")
    length = functools.reduce(backend.ops.min_size, lengths)
    cut, size = (backend.ops.split_axis, [length]) if strict else (backend.ops.crop_axis, length)
    xs = [cut(x, 0, size) for part in parts for x in part.xs]

    def item(number: Any, rows: Flat) -> tuple:
        remaining = iter(rows)
        return tuple(part.item(number, [next(remaining) for _ in part.xs]) for part in parts)

    unread = tuple(x for part in parts for x in part.unread)
    return LoopItems(length, xs, item, False, any(x.is_by_tensor for x in parts), unread=unread)
