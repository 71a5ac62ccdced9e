"""The ops that a function is made of, in terms that are the same for every framework."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Shape


class Role(enum.Enum):
    OTHER = enum.auto()
    EXTREME = enum.auto()  # A maximum, minimum, `any` or `all`, which repeated entries leave alone.
    COUNTING = enum.auto()  # It gives 0, 1, 2 and so on.
    CASTING = enum.auto()
    SHAPING = enum.auto()  # It reads only sizes, or keeps every entry and only moves it.


class Value(NamedTuple):
    key: Hashable
    shape: Shape
    is_float: bool
    number: float | None = None  # If it is a scalar constant.


class Op(NamedTuple):
    name: str
    inputs: list[Value]
    outputs: list[Value]
    role: Role = Role.OTHER
    # The sizes of the axes that it works along without removing them, as a running sum does.
    along: Sequence[int | None] = ()
    inner: Sequence["Flow"] = ()  # Its branches, loop bodies or called functions.


class Flow(NamedTuple):
    ops: list[Op]  # Each comes after those that it reads.
    outputs: list[Value]


class Dataflow:
    def of(self, function: Callable[[Flat], Flat], examples: Flat) -> Flow:
        """Trace `function` on tensors like `examples`, without adding to the current program."""
        function(examples)
        return Flow([], [])

    def together(self, tensors: Flat) -> Flat:
        """Give `tensors` through one op, so that each seems to follow from all of them."""
        return tensors
