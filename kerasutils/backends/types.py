"""The small records that cross the backend interface."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

Tensor: TypeAlias = Any
Size: TypeAlias = Any  # An int, a scalar tensor, or an export's symbol.
Shape: TypeAlias = tuple[int | None, ...]


class Description(NamedTuple):
    """What a tensor looks like. `shape` is None when even the rank is unknown."""

    shape: Shape | None
    dtype: str
    sparse: bool = False
    ragged: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}{'[...]' if self.shape is None else list(self.shape)}"


class Unknown(NamedTuple):
    """Stands for a value that is not known now. `reason` completes "it is unknown because"."""

    reason: str


class Outcome(NamedTuple):
    """What one traced branch gives: its result, and the tensors that must leave beside it."""

    result: Any
    extras: dict[Hashable, Tensor]


# Gives an outcome the extra that only the other branch has: (key, outcome, other) -> tensor.
Filler: TypeAlias = Callable[[Any, Outcome, Outcome], Tensor]


class Conditional(NamedTuple):
    """A two-way branch on a predicate that is known only at run time."""

    pred: Tensor
    true_fn: Callable[[], Outcome]
    false_fn: Callable[[], Outcome]
    fill: Filler
    # Raises unless the two results agree in structure, shapes and dtypes.
    check: Callable[[Any, Any], None]
    name: str | None


class ExportInput(NamedTuple):
    """One tensor that an exported model takes."""

    name: str
    example: Any  # A NumPy array, at least 2 long on each dynamic axis.
    symbols: dict[int, str]  # Dynamic axes. Those that share a symbol share their size.

    @property
    def shape(self) -> tuple[int | str, ...]:
        return tuple(self.symbols.get(axis, size) for axis, size in enumerate(self.example.shape))


class ExportJob(NamedTuple):
    model: Any
    path: Path
    format: str
    inputs: list[ExportInput]
    # Puts one value for each of `inputs` into the structure that the model takes.
    pack: Callable[[Sequence[Any]], Any]
