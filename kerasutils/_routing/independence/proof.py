"""The proof that a routed branch treats its rows independently.

The branch is traced twice, on two rows and on many. The two programs must be the same, apart from
one axis of some values, whose size is a multiple of the number of rows: their row axis. Each op on
the way to the result must be known to pass that axis through, as it does a batch axis. A sharding
propagation, such as GSPMD's (Xu et al., 2021), follows an axis through a program in the same way.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils._routing.independence.portable import Kind, Op, Value
from kerasutils.backends.trace import Slot

Pair = tuple[Value, Value]  # One value in both traces.


class NotIndependent(Exception):
    """Says what the branch does, in words that follow its name."""


def _mixing(op_name: str) -> NotIndependent:
    return NotIndependent(
        "makes the result for one row depend on the others, or on how many there are, in the op "
        f"`{op_name}`"
    )


def _unknown(op_name: str) -> NotIndependent:
    return NotIndependent(f"uses the op `{op_name}`, which is not known to keep rows apart")


class _RowAxis(NamedTuple):
    """A reshape may merge the rows with other axes, so this one stands for (outer, rows, inner)."""

    axis: int
    multiple: Any  # outer * inner
    outer: Any = None  # None if any would do, as for an axis of copies.


def prove(trace: Callable[[int], list[Value]], most_rows: int) -> bool:
    """Raise `NotIndependent` unless each result of `trace(count)` follows from each row by itself.

    A maximum or the like over the rows is let through. Give whether there is one.
    """
    # One count is even and one odd, and any threshold that the rows can pass lies between them.
    counts = 2, max(most_rows | 1, 3)
    with wrapped(_PER_IMAGE), _is_proving.holding(True):
        results = list(zip(*map(trace, counts), strict=False))
    axes: dict[Pair, _RowAxis | None] = {}
    has_extreme = False
    for pair, name in _in_order(results):
        own, op = _row_axis(pair, counts, name), _common_op(pair)
        if op is None:
            axes[pair] = _of_leaf(pair, own, name)
            continue
        inputs = {x: found for x in _operands(pair)[: len(op.inputs)] if (found := axes[x])}
        if inputs and not own and op.kind is Kind.EXTREME and not pair[0].position:
            has_extreme = True
        elif inputs or own:
            own = _passed_on(pair, op, inputs, own)
        axes[pair] = own
    for pair in results:
        if (axes[pair] or ())[:2] != (0, 1):
            raise _mixing(pair[0].op.name if pair[0].op else "return")
    return has_extreme


def _in_order(results: list[Pair]) -> Iterator[tuple[Pair, str]]:
    """Give each value behind `results` after its operands, with the op to blame for a fault."""
    pending, seen = [(pair, "return", False) for pair in results], set()
    while pending:
        pair, name, is_ready = pending.pop()
        if is_ready:
            yield pair, name
        elif pair not in seen:
            seen.add(pair)
            name = op.name if (op := _common_op(pair)) else name
            pending += [(pair, name, True), *((x, name, False) for x in _operands(pair) if op)]


def _operands(pair: Pair) -> list[Pair]:
    few, many = ([*x.op.inputs, *x.op.conditions] if x.op else [] for x in pair)
    return list(zip(few, many, strict=False))


def _common_op(pair: Pair) -> Op | None:
    """Give the op that computes a value in both traces, or None for a constant or an input."""
    few, many = (x.op for x in pair)
    if few is None or many is None or all(x.constant is not None for x in pair):
        return None
    a, b = ((op.name, op.options, len(op.inputs), len(op.conditions)) for op in (few, many))
    if a != b or pair[0].position != pair[1].position:
        raise _unknown(few.name) if few.kind is many.kind is Kind.UNKNOWN else _mixing(many.name)
    return few


def _row_axis(pair: Pair, counts: tuple[int, int], name: str) -> _RowAxis | None:
    few, many = (x.shape for x in pair)
    if few == many:
        return None
    changed = [i for i, (a, b) in enumerate(zip(few, many, strict=False)) if a != b]
    if len(few) != len(many) or len(changed) > 1:
        raise _mixing(name)
    if few[axis := changed[0]] * counts[1] != many[axis] * counts[0]:
        raise _mixing(name)
    return _RowAxis(axis, few[axis] // counts[0])


def _of_leaf(pair: Pair, own: _RowAxis | None, name: str) -> _RowAxis | None:
    """Let through an argument, and a constant that is the same for each row and each count."""
    few, many = pair
    if few.op is many.op is None and few.position is not None and few.position == many.position:
        return own
    if few.captured is not None and few.captured is many.captured:
        return None
    if few.constant is None or many.constant is None:
        raise _mixing(name)
    row = _entries(few.constant).take([0], own.axis) if own else _entries(few.constant)
    for x in map(_entries, (few.constant, many.constant)):
        if not np.all((x == row) | ((x != x) & (row != row))):  # NaN matches NaN.
            raise _mixing(name)
    return own


def _entries(array: np.ndarray) -> np.ndarray:
    """Keep one entry along each axis that `array` is only broadcast along."""
    return np.asarray(array[tuple(slice(None if stride else 1) for stride in array.strides)])


def _passed_on(pair: Pair, op: Op, inputs: dict[Pair, _RowAxis], own: _RowAxis | None) -> _RowAxis:
    """Give the row axis of a result of `op`, from those of its inputs."""
    if op.kind is Kind.UNKNOWN:
        raise _unknown(op.name)
    few, many = (list(x.op.along) for x in pair if x.op)
    # With no rows among its inputs, any other op gives something like the first rows of a table.
    if not own or few != many or not (inputs or op.kind is Kind.BROADCAST):
        raise _mixing(op.name)
    if op.kind is Kind.RESHAPE:
        (x, _), old = next(iter(inputs.items()))
        cycles = math.prod(x.shape[: old.axis]) * (old.outer or 1)
        outer, rest = divmod(cycles, math.prod(pair[0].shape[: own.axis]) or 1)
        if len(inputs) > 1 or rest != 0 or own.multiple % (outer or 1) != 0:
            raise _mixing(op.name)
        return own._replace(outer=outer)
    outers = {found.outer for found in inputs.values()} - {None}
    if len(outers) > 1 or any(found.multiple != own.multiple for found in inputs.values()):
        raise _mixing(op.name)
    return own._replace(outer=next(iter(outers), None))


_is_proving = Slot(False)


def _within_each_image(method: Callable) -> Callable:
    def transform_images(layer: keras.Layer, images: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_proving.get():
            return method(layer, images, *args, **kwargs)
        return keras.ops.flip(keras.ops.cast(images, layer.compute_dtype), (-3, -2, -1))

    return transform_images


# These layers treat each image by itself, but on some backend through a Python loop over the batch,
# or an index into the flattened batch. In the proof, an op that mixes within an image stands in.
_IMAGE_LAYERS = """
    ContrastLimitedAdaptiveHistogramEqualization RandomElasticTransform RandomPerspective
    RandomRotation RandomShear RandomTranslation RandomZoom
"""
_PER_IMAGE = [
    Wrapping(getattr(keras.layers, name), "transform_images", _within_each_image)
    for name in _IMAGE_LAYERS.split()
    if hasattr(keras.layers, name)
]
