"""What a `for` runs over, when that is a tensor or has a length that is known only at run time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasutils._autograph.values import is_dynamic
from kerasutils._control.selectors import read_selector
from kerasutils._core.arguments import as_tensor
from kerasutils.backends import backend, framework_of, owner_of
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Size, Tensor


class Steps(NamedTuple):
    length: Size
    xs: Flat  # Each step gets one row of each.
    item: Callable[[Any, Flat], Any]  # From the number of the step and those rows.
    is_data: bool = False  # Whether a tensor's value, and not a size, sets the length.
    is_read: bool = True  # Whether the body reads the item.

    def items(self) -> Iterator[Any]:
        """Give each item, if the length is an int."""
        rows = [backend.loops.unstack(x) for x in self.xs if self.length]
        return (self.item(i, [x[i] for x in rows]) for i in range(self.length))


def steps_of(x: Any) -> Steps | None:
    """Give None for what stays a plain Python iterable."""
    if type(x) is Steps:
        return x
    is_own = isinstance(x, keras.Variable) or (framework_of(x) is backend and is_dynamic(x))
    if not is_own or not len(getattr(x, "shape", ())):
        return None
    x = as_tensor(x, "x")
    return Steps(
        x.shape[0] if type(x.shape[0]) is int else backend.sizes.of(x)[0],
        [x],
        lambda number, rows: rows[0],
    )


def iterable(is_read: bool, function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call `range`, `enumerate`, `zip` or `reversed`, which may be given tensors."""
    if function is range:
        return _range(is_read, *arguments, **options)
    parts = list(map(steps_of, arguments))
    if parts and parts[0] is not None and function is enumerate:
        first, start = parts[0], sum(arguments[1:], options.get("start", 0))
        return first._replace(item=lambda i, rows: (i + start, first.item(i, rows)))
    if parts and parts[0] is not None and function is reversed:
        first = parts[0]
        flipped = list(map(backend.sizes.flip, first.xs))
        last = _scalar(first.length) - 1
        return first._replace(xs=flipped, item=lambda i, rows: first.item(last - i, rows))
    if function is zip and any(part and type(part.length) is not int for part in parts):
        return _zipped(parts, **options)
    plain = (part.items() if part else x for part, x in zip(parts, arguments, strict=True))
    return function(*plain, **options)


def _scalar(size: Size) -> int | Tensor:
    return size if type(size) is int else ops.cast(backend.control.to_scalar(size), "int32")


def _range(is_read: bool, *arguments: Any) -> Steps:
    is_data = any(is_dynamic(x) and not backend.sizes.is_size(x) for x in arguments)
    bounds = [
        read_selector(x, "an argument of `range`") if owner_of(x).is_tensor(x) else x
        for x in arguments
    ]
    bounds = [
        int(x) if ops.is_tensor(x) and not backend.control.is_traced(x) else x for x in bounds
    ]
    if all(isinstance(x, int) or not is_dynamic(x) for x in bounds):
        numbers = range(*bounds)
        return Steps(
            len(numbers), [], lambda i, _: numbers.start + i * numbers.step, is_data, is_read
        )
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    length, first, stride = stop, _scalar(start), _scalar(step)
    if is_data:
        length = ops.maximum(-((first - _scalar(stop)) // stride), 0)
    elif len(bounds) > 1:  # In sizes, since JAX and torch cannot crop or scan by a tensor.
        length = -backend.loops.shorter((start - stop) // step, 0)
    return Steps(length, [], lambda i, _: first + i * stride, is_data)


def _zipped(parts: list[Any], strict: bool = False) -> Steps:
    if None in parts or any(part.is_data for part in parts):
        raise TypeError(
            "Where a length is known only at run time, `zip` can join only tensors, and ranges of "
            "sizes. Loop over one `range`, and index the rest."
        )
    length = functools.reduce(backend.loops.shorter, (part.length for part in parts))
    xs = [
        backend.sizes.split_axis(x, 0, [length])
        if strict
        else backend.sizes.crop_axis(x, 0, length)
        for part in parts
        for x in part.xs
    ]

    def item(number: Any, rows: Flat) -> tuple:
        remaining = iter(rows)
        return tuple(part.item(number, [next(remaining) for _ in part.xs]) for part in parts)

    return Steps(length, xs, item)
