"""The small records that cross the backend interface."""

import contextlib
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
    nonempty: tuple[int, ...] = ()  # The axes at whose size 0 an ONNX file is to fail.

    @property
    def shape(self) -> tuple[int | str, ...]:
        return tuple(self.symbols.get(axis, size) for axis, size in enumerate(self.example.shape))


class ExportJob(NamedTuple):
    """What a writer needs. It calls the model only through `run` or `run_flat`.

    Each variable in `state` has one of the last `inputs`, and one of the last `output_names`.
    """

    model: Any
    path: Path
    inputs: list[ExportInput]
    # Puts one value for each of the model's own inputs into the structure that it takes.
    pack: Callable[[Sequence[Any]], Any]
    output_names: list[str]
    # Runs the model in inference. It takes the inputs and the state, and gives the same of outputs.
    call: Callable[[Any, Sequence[Tensor]], tuple[Any, list[Tensor]]]
    state: Sequence[keras.Variable] = ()
    # What to read in place of some variables, for a writer that keeps weights out of its graph.
    values: Sequence[tuple[keras.Variable, Tensor]] = ()

    def arguments(self, leaves: Sequence[Any]) -> tuple:
        """Arrange one value for each of `inputs` as `run` takes them."""
        own = len(leaves) - len(self.state)
        return (self.pack(leaves[:own]), *leaves[own:])

    def run(self, inputs: Any, *state: Tensor) -> Any:
        """Give the model's outputs, or if it has state, a flat tuple of those and the state."""
        with keras.StatelessScope(self.values) if self.values else contextlib.nullcontext():
            outputs, new_state = self.call(inputs, state)
        return (*_flat(outputs), *new_state) if self.state else outputs

    def run_flat(self, *inputs: Tensor) -> list[Tensor]:
        """Like `run`, from flat inputs to flat outputs, both in the model's own order."""
        return _flat(self.run(*self.arguments(inputs)))


def _flat(outputs: Any) -> list[Tensor]:
    return [y for y in keras.tree.flatten(outputs) if y is not None]


class SizeTest(NamedTuple):
    """A comparison of sizes that held while the model was traced, and so is frozen in the file."""

    holds: Callable[[Sequence[tuple[int, ...]]], bool]  # Takes one shape for each input.
    axes: tuple[tuple[int, int], ...]  # Those that it reads, each as (input, axis).
    limits: tuple[int, ...]  # The numbers in it.
    line: str | None = None  # The file and line, if the user's own code made the comparison.


class Writer(NamedTuple):
    name: str
    # Gives the comparisons of sizes that the exporter recorded, if it records any.
    write: Callable[[ExportJob], Sequence[SizeTest] | None]
    keeps_branches: bool = True  # If not, the artifact evaluates both and selects.
    keeps_state: bool = False  # Whether a variable that a served call writes stays written.
    follows_one_size: bool = False  # Whether Python that tests a size sees the example's.


class StandIn(int):
    """A number that stands for an unknown size in shape inference. So does one computed from it."""

    name = "int32"  # Keras's ops get a number's dtype from its type's `name`.


def _keep_standing_in(name: str) -> None:
    def method(self: int, other: Any) -> Any:
        result = getattr(int, name)(self, other)
        return StandIn(result) if type(result) is int else result

    setattr(StandIn, name, method)


for _operator in ("add", "sub", "mul", "floordiv", "mod"):
    _keep_standing_in(f"__{_operator}__")
    _keep_standing_in(f"__r{_operator}__")
