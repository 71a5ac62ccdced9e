"""The small records that cross the backend interface."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import keras

Tensor: TypeAlias = Any
Size: TypeAlias = Any  # An int, a scalar tensor, or an export's symbol.
Effect: TypeAlias = Any  # A `_trace.effect.Effect`. A backend only passes it on.
Shape: TypeAlias = tuple[int | None, ...]
Function = TypeVar("Function", bound=Callable[..., Any])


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

    @classmethod
    def variable(cls, name: str | None) -> "Unknown":
        return cls(f"it reads the variable `{name}`" if name else "it reads a variable")


class Outcome(NamedTuple):
    """What a piece of traced code gives: its result, and the effects that were held back."""

    result: Any
    effects: dict[Effect, Tensor]

    def carried(self, effects: list[Effect], other: "Outcome") -> list[Tensor]:
        """Give a tensor for each of `effects`: a neutral one where only `other` has the effect."""
        return [self.effects[e] if e in self.effects else e.neutral(self, other) for e in effects]


class Conditional(NamedTuple):
    """A two-way branch on a predicate that is known only at run time."""

    pred: Tensor
    true_fn: Callable[[], Outcome]
    false_fn: Callable[[], Outcome]
    # Raises unless the two results agree in structure, shapes and dtypes.
    check: Callable[[Any, Any], None]
    name: str | None


class ExportInput(NamedTuple):
    """One tensor that an exported model takes."""

    name: str
    example: Any  # A NumPy array, at least 2 long on each dynamic axis.
    symbols: dict[int, str]  # Dynamic axes. Those that share a symbol share their size.
    # For each axis whose sizes were declared, a range that holds them all.
    bounds: Mapping[int, range] = MappingProxyType({})

    @property
    def shape(self) -> tuple[int | str, ...]:
        return tuple(self.symbols.get(axis, size) for axis, size in enumerate(self.example.shape))


class ExportJob(NamedTuple):
    model: Any
    path: Path
    inputs: list[ExportInput]
    # Puts one value for each of `inputs` into the structure that the model takes.
    pack: Callable[[Sequence[Any]], Any]
    output_names: list[str]

    def run(self, inputs: Any) -> Any:
        """Run the model in inference, and drop its writes, which would change the live model."""
        with keras.StatelessScope():
            return self.model(inputs, training=False)

    def run_flat(self, *inputs: Tensor) -> list[Tensor]:
        """Like `run`, from flat inputs to flat outputs, both in the model's own order."""
        return [y for y in keras.tree.flatten(self.run(self.pack(inputs))) if y is not None]


class Writer(NamedTuple):
    name: str
    write: Callable[[ExportJob], None]
    keeps_branches: bool = True  # If not, the artifact evaluates both and selects.
    keeps_state: bool = False  # Whether a variable that a served call writes stays written.
    follows_one_size: bool = False  # Whether Python that tests a size sees the example's.


class StandIn(int):
    """A number that stands for an unknown size in shape inference. So does one computed from it."""


def _keep_standing_in(name: str) -> None:
    def method(self: int, other: Any) -> Any:
        result = getattr(int, name)(self, other)
        return StandIn(result) if type(result) is int else result

    setattr(StandIn, name, method)


for _operator in ("add", "sub", "mul", "floordiv", "mod"):
    _keep_standing_in(f"__{_operator}__")
    _keep_standing_in(f"__r{_operator}__")
