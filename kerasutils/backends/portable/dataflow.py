"""What a traced value follows from, in terms that are the same for every framework."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from kerasutils.backends import owner_of
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Shape, Tensor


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

    def hide(self, x: Tensor) -> Tensor:
        """Give a traced `x` as a tensor whose value neither `value_of` nor `fold` can tell."""
        return x

    def is_size(self, x: Any) -> bool:
        """Whether a scalar that is no int follows from sizes alone, and not from data."""
        return owner_of(x).is_symbolic_size(x)

    def as_data(self, x: Any) -> Any:
        """Give the result of an op in a form that `is_size` denies, as it does in an eager call."""
        return x
