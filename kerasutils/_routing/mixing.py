"""Telling from a routed branch's ops whether a row's result depends on the other rows.

The branch is traced on a prime number of rows, so an axis holds rows if its size is a multiple of
that number. An op mixes rows if it removes such an axis, pairs two of them, or works along one.
"""

import math
from collections.abc import Iterator

from kerasutils._routing.portable import Flow, Op, Role, Value

ROW_COUNTS = (211, 223, 227, 229, 233)


def mixing_ops(flow: Flow, count: int) -> Iterator[Op]:
    """Give each op on the way to the outputs that mixes `count` rows, or computes with `count`."""
    numbering: set = set()  # The keys of the integers that follow from the count alone.
    for op in _needed(flow):
        for inner in op.inner:
            yield from mixing_ops(inner, count)
        if _uses_the_count(op, count, numbering) or _mixes(op, count):
            yield op


def _needed(flow: Flow) -> list[Op]:
    wanted, needed = {x.key for x in flow.outputs}, []
    for op in reversed(flow.ops):
        if any(y.key in wanted for y in op.outputs):
            needed.append(op)
            wanted.update(x.key for x in op.inputs)
    return needed[::-1]


def _mixes(op: Op, count: int) -> bool:
    if any(size and size % count == 0 for size in op.along):
        return True
    if op.inner or op.role is Role.SHAPING or not any(_row_axes(x, count) for x in op.inputs):
        return False
    # An op that has lost track of a size may have kept the rows there.
    unknown = max(x.shape.count(None) for x in op.inputs)
    kept = max(_row_axes(y, count) or y.shape.count(None) > unknown for y in op.outputs)
    return kept != 1


def _row_axes(x: Value, count: int) -> int:
    entries = math.prod(size for size in x.shape if size)
    return (entries % count == 0) + (entries % count**2 == 0)


def _uses_the_count(op: Op, count: int, numbering: set) -> bool:
    """Whether the number of rows, or a row's own number, becomes a float and not an index."""
    gives_floats = any(y.is_float for y in op.outputs)
    numbering.update(x.key for x in op.inputs if x.number == count and not x.is_float)
    is_numbered = [x.key in numbering for x in op.inputs if x.shape or x.key in numbering]
    if op.role is Role.COUNTING:
        is_numbered = [_row_axes(op.outputs[0], count) > 0]
    if is_numbered and all(is_numbered):
        if gives_floats:
            return op.role in (Role.COUNTING, Role.CASTING)
        numbering.update(y.key for y in op.outputs)
    floats = [x.number for x in op.inputs if x.number and (x.is_float or op.inner)]
    return gives_floats and any(
        math.isclose(number, count) or math.isclose(number * count, 1, rel_tol=1e-6)
        for number in floats
    )
