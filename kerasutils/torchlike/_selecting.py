"""Choosing elements: by a condition, by position, or by rank."""

from typing import Any

import keras
from keras import ops

from kerasutils._core.arguments import as_axis, as_int, as_tensor, summarize
from kerasutils._core.sizes import are_fixed, sizes_of
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor, Unknown
from kerasutils.torchlike import _reductions
from kerasutils.torchlike._conventions import (
    NUMBERS,
    cast,
    common_dtype,
    kind_of,
    operands,
    read_dim,
    read_dtype,
    real_dtype,
    recordable,
)
from kerasutils.torchlike._reductions import Extremes
from kerasutils.torchlike._shaping import flatten, transpose
from kerasutils.torchlike.portable import Torchlike


def _read_condition(x: Any, name: str) -> Tensor:
    if kind_of(x := as_tensor(x, name)):
        raise TypeError(
            f"`{name}` must be a bool tensor. Received: {summarize(x)}. Write `x != 0`."
        )
    return x


def _as(value: Any, dtype: str) -> Tensor:
    if type(value) not in NUMBERS:
        return cast(as_tensor(value, "value"), dtype)
    convert: Any = float if "float" in dtype else int if "int" in dtype else bool
    return ops.full((), convert(value), dtype)


@recordable
def where(condition: Any, input: Any, other: Any) -> Tensor:
    """Take `input` where `condition` holds, and `other` elsewhere. Either may be a number.

    >>> ku.constant_value(torchlike.where(np.array([True, False]), 1.0, 0.0)).tolist()
    [1.0, 0.0]
    """
    if type(input) in NUMBERS and type(other) in NUMBERS:
        widest = max(kind_of(input), kind_of(other))
        dtype = ("bool", read_dtype(int), keras.config.floatx())[widest]
    else:
        input, other = operands(input, other)
        dtype = common_dtype(*(x for x in (input, other) if type(x) not in NUMBERS))
    condition = _read_condition(condition, "condition")
    return backend.ops.select(condition, _as(input, dtype), _as(other, dtype))


@recordable
def masked_fill(input: Any, mask: Any, value: Any) -> Tensor:
    """Put `value` wherever the bool tensor `mask` is true.

    >>> ku.constant_value(torchlike.masked_fill(torchlike.ones(2), np.array([True, False]), 0))
    array([0., 1.], dtype=float32)
    """
    x = as_tensor(input, "input")
    return backend.ops.select(_read_condition(mask, "mask"), _as(value, real_dtype(x)), x)


def _triangle(input: Any, diagonal: int, keeps: Any) -> Tensor:
    x = as_tensor(input, "input")
    if len(x.shape) < 2:
        raise ValueError(f"A triangle needs at least two dimensions. Received: {summarize(x)}.")
    rows, columns = map(backend.ops.range, sizes_of(x)[-2:])
    distances = columns[None] - rows[:, None]
    offset = diagonal if type(diagonal) is int else backend.ops.to_scalar(diagonal)
    return backend.ops.select(keeps(distances, offset), x, _as(0, real_dtype(x)))


@recordable
def tril(input: Any, diagonal: int = 0) -> Tensor:
    """Keep what lies on and below a diagonal of the last two dimensions, and zero the rest.

    >>> ku.constant_value(torchlike.tril(torchlike.ones(2, 2))).tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    """
    return _triangle(input, diagonal, ops.less_equal)


@recordable
def triu(input: Any, diagonal: int = 0) -> Tensor:
    """Keep what lies on and above a diagonal of the last two dimensions, and zero the rest.

    >>> ku.constant_value(torchlike.triu(torchlike.ones(2, 2), diagonal=1)).tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """
    return _triangle(input, diagonal, ops.greater_equal)


@recordable
def gather(input: Any, dim: int, index: Any) -> Tensor:
    """Pick along `dim`. The result has the shape of `index`, whose entries must be in range.

    >>> picked = torchlike.gather(np.array([[1, 2], [3, 4]]), 1, np.array([[1], [0]]))
    >>> ku.constant_value(picked).tolist()
    [[2], [3]]
    """
    x, index = as_tensor(input, "input"), as_tensor(index, "index")
    if kind_of(index) != 1:
        raise TypeError(f"`index` must hold integers. Received: {summarize(index)}.")
    axis, pairs = read_dim(dim, x), list(zip(sizes_of(x), sizes_of(index), strict=False))
    others = [(i, a, b) for i, (a, b) in enumerate(pairs) if i != axis]
    if len(x.shape) != len(index.shape) or any(are_fixed(a, b) and b > a for _, a, b in others):
        raise ValueError(
            f"`index` must have the rank of `input`, and be no larger except on `dim`. Received: "
            f"{summarize(index)} and {summarize(x)}."
        )
    check_positions(index, pairs[axis][0] if pairs else 1, "index")
    for i, own, wanted in others:
        if not (are_fixed(own, wanted) and own == wanted):
            x = backend.ops.crop_axis(x, i, wanted)
    return backend.part(Torchlike).take_along(x, index, axis) if pairs else x


def check_positions(index: Tensor, size: Any, name: str) -> None:
    """Refuse positions out of range if they are known. Some backends would give NaN for them."""
    known = backend.values.value_of(index) if are_fixed(size) else Unknown("")
    if not isinstance(known, Unknown):
        for position in known[(known < 0) | (known >= size)][:1]:
            raise ValueError(f"`{name}` holds {position}, which is out of range for size {size}.")


@recordable
def _top(x: Tensor, k: int, axis: int, largest: bool) -> list[Tensor]:
    keys = ops.stop_gradient(transpose(x, axis, -1))
    if not largest:  # `-x` could overflow an integer.
        keys = -keys if kind_of(x) == 2 else ops.bitwise_invert(keys)
    positions = transpose(ops.top_k(keys, k)[1], axis, -1)
    return [
        backend.part(Torchlike).take_along(x, positions, axis),
        cast(positions, read_dtype(int)),
    ]


def topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
    """Return the `k` largest or smallest elements along `dim`, as `values` and `indices`.

    >>> ku.constant_value(torchlike.topk(keras.ops.array([3.0, 9.0, 5.0]), 2).indices).tolist()
    [1, 2]

    They are always in order, which `sorted=False` allows too.
    """
    x, k = as_tensor(input, "input"), as_int(k, "k", minimum=0)
    axis = as_axis(dim, len(x.shape), "dim")
    if are_fixed(size := sizes_of(x)[axis]) and k > size:
        raise ValueError(f"`k` is {k}, but dimension {dim} of {summarize(x)} is shorter.")
    return Extremes(*_top(x, k, axis, bool(largest)))


def argmax(input: Any, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the position of the first largest element, along `dim` or in the flattened tensor.

    >>> int(torchlike.argmax(keras.ops.array([3, 7, 7])))
    1
    """
    x = as_tensor(input, "input")
    if dim is not None:
        return _reductions.max(x, read_dim(dim, x), keepdim).indices
    position = _reductions.max(flatten(x), 0).indices
    return position[(None,) * len(x.shape)] if keepdim and len(x.shape) else position
