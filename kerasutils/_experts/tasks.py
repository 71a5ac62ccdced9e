"""Work on rows that are sorted into groups, where each group has weights of its own.

A task says what to compute from one piece: some rows of one group, and that group's weights. A walk
cuts the pieces, and adds what the task gives into whole tensors. Reading a piece and adding one
are each other's gradient, so the gradient of a task is another task.
"""

import dataclasses
import enum
from typing import NamedTuple

from kerasutils._experts.portable import Grouped
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.types import Size, Tensor


class Axis(enum.Enum):
    """What the first axis of a tensor counts."""

    ROWS = "the sorted rows"
    TOKENS = "the tokens, each of which is behind several rows"
    GROUPS = "the groups"


class Groups(NamedTuple):
    """Which rows belong together, as int32 tensors. Rows past the last end belong to no group."""

    sizes: Tensor  # (groups,)
    ends: Tensor  # The running sum of `sizes`.
    tokens: Tensor | None = None  # (rows,): the token behind each row.
    rows: Tensor | None = None  # (tokens, rows of each): the reverse.


class Output(NamedTuple):
    axis: Axis
    sizes: list[Size]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Task:
    """Equal tasks do the same, so a compiler may keep what it has made of one."""

    dtype: str  # Of every piece.

    @property
    def reads(self) -> tuple[Axis, ...]:
        raise NotImplementedError

    @property
    def writes(self) -> tuple[Axis, ...]:
        raise NotImplementedError

    @property
    def keeps(self) -> int:
        """How many further outputs, along the rows, only spare the gradient some work."""
        return 0

    def outputs(self, groups: Groups, inputs: Flat) -> list[Output]:
        """Describe what is written, and then what is kept."""
        raise NotImplementedError

    def compute(self, pieces: Flat) -> Flat:
        """Give a piece of each output. Pieces may come stacked, along a new first axis."""
        raise NotImplementedError

    def differentiable(self, pieces: Flat) -> Flat:
        """Give a piece of each written output, without relying on anything kept."""
        return self.compute(pieces)[: len(self.writes)]

    def slopes(self, pieces: Flat, kept: Flat, upstream: Flat, wanted: tuple[int, ...]) -> Flat:
        """Give the gradients of the `wanted` pieces."""
        found = backend.part(Grouped).pull_back(self.differentiable, pieces, upstream)[1]
        return [found[i] for i in wanted]


@dataclasses.dataclass(frozen=True)
class Gradient(Task):
    """Reads the inputs of a task, what it kept, and the gradient of what it wrote."""

    task: Task
    wanted: tuple[int, ...]

    @property
    def reads(self) -> tuple[Axis, ...]:
        return (*self.task.reads, *[Axis.ROWS] * self.task.keeps, *self.task.writes)

    @property
    def writes(self) -> tuple[Axis, ...]:
        return tuple(self.task.reads[i] for i in self.wanted)

    def outputs(self, groups: Groups, inputs: Flat) -> list[Output]:
        return [
            Output(
                self.reads[i],
                backend.ops.of(inputs[i]),
                backend.part(Grouped).dtype_of(inputs[i]),
            )
            for i in self.wanted
        ]

    def compute(self, pieces: Flat) -> Flat:
        return self.task.slopes(*self._parts(pieces), self.wanted)

    def differentiable(self, pieces: Flat) -> Flat:
        return Task.slopes(self.task, *self._parts(pieces), self.wanted)

    def _parts(self, pieces: Flat) -> tuple[Flat, Flat, Flat]:
        first, last = len(self.task.reads), len(self.task.reads) + self.task.keeps
        return pieces[:first], pieces[first:last], pieces[last:]


def gradients_of(
    task: Task, groups: Groups, known: Flat, upstream: Flat, is_wanted: list[bool]
) -> list[Tensor | None]:
    """Give the gradient of each input, or None. `known` is the inputs, then what was kept."""
    wanted = tuple(i for i, wants in enumerate(is_wanted) if wants)
    gradient = Gradient(task.dtype, task, wanted)
    found = iter(backend.part(Grouped).run(gradient, groups, [*known, *upstream]))
    return [next(found) if wants else None for wants in is_wanted]


def row_count(task: Task, groups: Groups, inputs: Flat) -> Size:
    along = groups.tokens if groups.tokens is not None else inputs[task.reads.index(Axis.ROWS)]
    return backend.ops.of(along)[0]
