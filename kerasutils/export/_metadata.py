"""What an export says of itself, so that `load_export` needs nothing but the file."""

import ast
import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._core.arguments import to_numpy
from kerasutils._probing.batches import unique_names
from kerasutils.export._report import StatePart


class DynamicAxis(NamedTuple):
    """One size that may change, as far as the artifact has been verified."""

    members: Sequence[tuple[int, int]]  # All the axes that have this size, as (input, axis).
    sizes: Sequence[int]  # Those that the caller declared, if any.


class Metadata(NamedTuple):
    inputs: dict[str, str | None]  # The model's own, each with its dtype if that is known.
    outputs: Sequence[str]  # The model's own.
    layout: Any = None  # The model's result with a 0 for each tensor, or None for a flat list.
    state: Sequence[StatePart] = ()
    axes: Sequence[DynamicAxis] = ()

    def with_state(self, variables: Sequence[keras.Variable]) -> "Metadata":
        """Name an input and an output after each variable, which starts at its present value."""
        paths, taken = [()] * len(variables), [*self.inputs, *self.outputs]
        inputs = unique_names(paths, [variable.path.lower() for variable in variables], taken)
        outputs = unique_names(paths, [f"new_{name}" for name in inputs], [*taken, *inputs])
        initial = [to_numpy(variable).copy() for variable in variables]
        return self._replace(state=tuple(map(StatePart, inputs, outputs, initial)))

    @property
    def all_inputs(self) -> list[str]:
        return [*self.inputs, *(part.input for part in self.state)]

    @property
    def all_outputs(self) -> list[str]:
        return [*self.outputs, *(part.output for part in self.state)]

    def to_text(self) -> str:
        state = [[part.input, part.output, *_encoded(part.initial)] for part in self.state]
        axes = [[members, _range_fields(sizes)] for members, sizes in self.axes]
        fields = {"layout": repr(self.layout), "state": state, "axes": axes}
        return json.dumps(self._asdict() | fields)

    @classmethod
    def from_text(cls, text: str) -> "Metadata":
        fields = json.loads(text)
        state = [StatePart(name, new, _decoded(*array)) for name, new, *array in fields["state"]]
        axes = [
            DynamicAxis(members, range(*sizes["range"]) if isinstance(sizes, dict) else sizes)
            for members, sizes in fields.get("axes", ())  # Earlier releases recorded none.
        ]
        layout = ast.literal_eval(fields["layout"])
        return cls(fields["inputs"], fields["outputs"], layout, state, axes)


def _range_fields(sizes: Sequence[int]) -> Any:
    return {"range": [sizes.start, sizes.stop, sizes.step]} if isinstance(sizes, range) else sizes


def layout_of(result: Any) -> Any:
    """Copy a nested structure in Python's plain containers, with a 0 for each tensor."""
    if not keras.tree.is_nested(result):
        return None if result is None else 0
    if isinstance(result, Mapping):
        # In the order of the flat outputs, which for most dicts is that of their sorted keys.
        flat = dict.fromkeys(path[0] for path, _ in keras.tree.flatten_with_path(result))
        return {key: layout_of(result[key]) for key in flat}
    return (tuple if isinstance(result, tuple) else list)(map(layout_of, result))


def laid_out(layout: Any, leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)

    def fill(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: fill(inner) for key, inner in part.items()}
        if isinstance(part, list | tuple):
            return type(part)(map(fill, part))
        return None if part is None else next(remaining)

    if layout is None:
        return leaves[0] if len(leaves) == 1 else list(leaves)
    return fill(layout)


def _encoded(x: np.ndarray) -> tuple[str, tuple[int, ...], str]:
    # Compressed, since a cache is large and starts as zeros.
    return x.dtype.name, x.shape, base64.b64encode(zlib.compress(x.tobytes())).decode()


def _decoded(dtype: str, shape: Sequence[int], data: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(data)), dtype).reshape(shape)
