"""A traced program, in terms that are the same for every framework."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerasutils.backends.portable.loops import Flat, Step
from kerasutils.backends.types import Size


class Kind(enum.Enum):
    """What an op is known to do with an axis that is in its result, and not in `Op.along`."""

    UNKNOWN = enum.auto()
    BATCHED = enum.auto()  # It treats each position on that axis alike, and by itself.
    BROADCAST = enum.auto()  # The same, and it may add such an axis, of copies or of random draws.
    EXTREME = enum.auto()  # The same, and it is a reduction that repeated entries leave alone.
    RESHAPE = enum.auto()  # It keeps all the entries in their order.


class Op(NamedTuple):
    name: str
    kind: Kind
    inputs: Sequence["Value"]  # Without those that only say what shape the result has.
    along: Sequence[Any] = ()  # The sizes of the axes that it works along, as a running sum does.
    options: Any = None  # Whatever else decides its result.
    conditions: Sequence["Value"] = ()  # What decides whether, or how often, it runs.


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor of a program in which all calls, branches and loop bodies are inlined."""

    shape: tuple
    op: Op | None = None
    position: int | None = None  # Among the results of `op`, or else among the arguments.
    constant: np.ndarray | None = None
    captured: Any = None  # The tensor from outside that it is.


class Reader:
    def trace(self, function: Step, examples: Flat, rows: int) -> list[Value]:
        """Trace `function` on `rows` rows like those of `examples`, outside the current program."""
        raise NotImplementedError

    def most_rows(self, count: Size, longest_slice: int) -> int:
        """Give a number of rows beyond which nothing new happens, when there may be `count`."""
        return count if type(count) is int else max(longest_slice + 1, 2**14)


def kinds(**names: str) -> dict[str, Kind]:
    """Make a table of ops from their names, which are separated by spaces, for each kind."""
    return {name: Kind[kind.upper()] for kind, listed in names.items() for name in listed.split()}


def merged(name: str, values: Sequence[Value], conditions: Sequence[Value] = ()) -> Value:
    """Make the result of a conditional or a loop, which is one of `values`."""
    return Value(values[0].shape, Op(name, Kind.BATCHED, values, conditions=conditions))


def inlined_loop(
    name: str, first: Sequence[Value], step: Callable[[list[Value]], list[Value]]
) -> list[Value]:
    """Give a loop's last state and further results, as `step` does for one step.

    One step stands for all, since each gets a state of the same shapes.
    """
    results = step([merged(name, [x]) for x in first])  # No longer constants.
    return [merged(name, [y, *first[i : i + 1]], results) for i, y in enumerate(results)]


def partly_covered(shape: tuple, window: Sequence[Any]) -> list[Any]:
    """Give `Op.along` for an op that reads or writes a window of a tensor."""
    return [n if n != width else 0 for n, width in zip(shape, window, strict=True)]


def tiled_sizes(shape: tuple, result: tuple) -> list[Any]:
    """Give `Op.along` for an op that repeats a tensor. Only an axis of one entry is broadcast."""
    return [b if a not in (1, b) else 0 for a, b in zip(shape[::-1], result[::-1], strict=False)]


def summed_sizes(equation: str, shapes: Sequence[tuple]) -> list[Any]:
    """Give `Op.along` for an `einsum`."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    kept = result if arrow else [c for c in operands if c == "." or operands.count(c) == 1]
    along: list[Any] = []
    for labels, shape in zip(operands.split(","), shapes, strict=True):
        labels = labels.replace("...", "." * (len(shape) - len(labels) + 3))
        along += [n for label, n in zip(labels, shape, strict=True) if label not in kept]
    return along


def is_range(x: Value, length: Any, moves: str) -> bool:
    """Whether `x` is `arange(length)`, so that as an index it has each position look up its own.

    It may have passed through the ops that `moves` names, which cast it or add axes.
    """

    def squeezed(x: Value) -> list[Any]:
        return [n for n in x.shape if n != 1]

    while (op := x.op) and op.name in moves.split() and not any(op.along):
        if op.kind is not Kind.BROADCAST and squeezed(x) != squeezed(op.inputs[0]):
            return False
        x = op.inputs[0]
    if x.constant is None or squeezed(x) != [length]:
        return False
    return np.array_equal(x.constant.ravel(), np.arange(length))


def at_indices(
    x: Value, columns: Sequence[Value], updates: Sequence[Value], moves: str
) -> tuple[list[Value], Sequence[Any]]:
    """Give the inputs and `Op.along` of a read or a write, with an index for each leading axis."""
    pairs = zip(columns, x.shape, strict=False)
    looked_up = [(column, n) for column, n in pairs if not is_range(column, n, moves)]
    return [x, *updates, *(column for column, _ in looked_up)], [n for _, n in looked_up]
