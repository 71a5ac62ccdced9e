"""Serving any export as a function of NumPy arrays, by what the file says of itself."""

import ast
import base64
import contextlib
import json
import os
import threading
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._core.arguments import summarize, to_numpy
from kerasutils._probing.batches import unique_names
from kerasutils._probing.errors import reason_of
from kerasutils.backends import owner_of
from kerasutils.export._formats import Unsafe
from kerasutils.export._formats.runtimes import Arrays, Artifact
from kerasutils.export.formats import format_of


class StatePart(NamedTuple):
    """One variable that a call writes, as an export takes it and hands it back.

    >>> part = ku.export.StatePart("count", "new_count", np.array(0))
    >>> {part.input: part.initial}
    {'count': array(0)}

    Attributes:
        input: The name of its input.
        output: The name of its output, which is the input of the next call.
        initial: The input of the first call: what the variable held when the model was exported.
    """

    input: str
    output: str
    initial: np.ndarray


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
        state = []
        for name, new, x in self.state:  # Compressed, since a cache is large and starts as zeros.
            data = base64.b64encode(zlib.compress(x.tobytes())).decode()
            state.append([name, new, x.dtype.name, x.shape, data])
        axes = [
            [members, {"range": [n.start, n.stop, n.step]} if isinstance(n, range) else n]
            for members, n in self.axes
        ]
        fields = {"layout": repr(self.layout), "state": state, "axes": axes}
        return json.dumps(self._asdict() | fields)

    @classmethod
    def from_text(cls, text: str) -> "Metadata":
        fields, state = json.loads(text), []
        for name, new, dtype, shape, data in fields["state"]:
            initial = np.frombuffer(zlib.decompress(base64.b64decode(data)), dtype)
            state.append(StatePart(name, new, initial.reshape(shape)))
        axes = [
            DynamicAxis(members, range(*sizes["range"]) if isinstance(sizes, dict) else sizes)
            for members, sizes in fields.get("axes", ())  # Earlier releases recorded none.
        ]
        layout = ast.literal_eval(fields["layout"])
        return cls(fields["inputs"], fields["outputs"], layout, state, axes)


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


def load_export(filepath: str | os.PathLike, *, safe_mode: bool = True) -> "ServedModel":
    """Open what `export_model` wrote, in any format, as a function of NumPy arrays.

    >>> import tempfile
    >>> total = keras.layers.SimpleRNN(1, None, stateful=True, use_bias=False)
    >>> model = keras.Sequential([keras.Input(batch_shape=(1, 1, 1)), total])
    >>> model.set_weights([np.ones((1, 1))] * 2)
    >>> x = np.ones((1, 1, 1))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = ku.export_model(model, f"{folder}/m.onnx", x, format="onnx")
    ...     served = ku.load_export(report.path)
    >>> served(x).item(), served(x).item()
    (1.0, 2.0)
    >>> served.reset()
    >>> served(x).item()
    1.0

    It runs on the CPU, on any Keras backend, and imports only that format's runtime.

    Args:
        filepath: The file, or a SavedModel's folder.
        safe_mode: Whether to refuse a file that could run code, such as a `.pt2` with a pickled
            object in it. Pass False only for a file that you trust.

    Returns:
        A `ServedModel`, which carries the model's state from one call to the next.

    Raises:
        ValueError: If the file is no export, is damaged, or is refused by `safe_mode`.
    """
    if not isinstance(filepath, str | os.PathLike):
        raise TypeError(f"`filepath` must be a path. Received: {summarize(filepath)}.")
    format = format_of(path := Path(filepath))
    try:
        return ServedModel(format.open(path, safe_mode))
    except (ImportError, Unsafe):
        raise
    except Exception as error:  # The runtimes share no narrower class of error.
        raise ValueError(
            f"{str(path)!r} looks like {format.title}, but its runtime cannot load it. It may be "
            f"cut short or damaged. {reason_of(error)}"
        ) from error


class ServedModel:
    """An export that `load_export` has opened.

    >>> import tempfile
    >>> x, y = keras.Input((1,), name="x"), keras.Input((1,), name="y")
    >>> model, one = keras.Model([x, y], {"sum": x + y}), np.ones((1, 1))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = ku.export_model(model, f"{folder}/m.onnx", [one, one], format="onnx")
    ...     served = ku.load_export(report.path)
    >>> served(one, y=one)
    {'sum': array([[2.]], dtype=float32)}

    Call it with the model's own inputs: in order, by name, or in the model's list or dict. It
    answers in the model's structure. Any number of threads may call it. Where it has state, each
    call goes on from the one that ended last.

    Attributes:
        inputs: The names of the inputs that it takes.
        state: The arrays that the next call will start from, by the names of their inputs. Keep
            this dict and assign it later to go back, or to serve several streams. It is empty for
            a SavedModel from TensorFlow, which keeps its state inside.
    """

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._metadata = Metadata(dict.fromkeys(artifact.inputs), artifact.outputs)
        if artifact.metadata is not None:
            self._metadata = Metadata.from_text(artifact.metadata)
        self.inputs = tuple(self._metadata.inputs)
        shapes = artifact.inputs
        if set(shapes) != set(names := self._metadata.all_inputs):  # A format may not keep names.
            shapes = dict(zip(names, shapes.values(), strict=True))
        self._shapes = shapes
        is_reentrant = artifact.is_reentrant and not self._metadata.state
        self._turn = contextlib.nullcontext() if is_reentrant else threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Go back to the state that the model had when it was exported."""
        with self._turn:
            self._artifact.reset()
            self.state = {part.input: part.initial.copy() for part in self._metadata.state}

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        return laid_out(self._metadata.layout, self.flat_outputs(*arrays, **named))

    def flat_outputs(self, /, *arrays: Any, **named: Any) -> list[np.ndarray]:
        """Make a call, and give the model's own outputs as a list, in the order of the report."""
        metadata = self._metadata
        given = self._by_name(arrays, named)
        inputs = {name: _read(given[name], name, dtype) for name, dtype in metadata.inputs.items()}
        with self._turn:
            state = {part.input: self.state[part.input] for part in metadata.state}
            self._check_shapes(inputs | state)
            results = self._artifact.run(inputs | state, metadata.all_outputs)
            own = len(results) - len(state)
            # Copied, since an output may be the very same array, which its caller may then change.
            self.state = {name: np.array(y) for name, y in zip(state, results[own:], strict=True)}
        return results[:own]

    def _check_shapes(self, arrays: Arrays) -> None:
        """Not every runtime does. LiteRT makes twice the rows of twice the width."""
        for name, x in arrays.items():
            shape, given = self._shapes[name], np.shape(x)
            fits = (size in (None, own) for size, own in zip(shape, given, strict=True))
            if len(shape) != len(given) or not all(fits):
                raise ValueError(f"The input `{name}` must have shape {shape}. Received: {given}.")
        for members, declared in self._metadata.axes:
            sizes = [arrays[self.inputs[i]].shape[axis] for i, axis in members]
            if len(set(sizes)) > 1 or (declared and sizes[0] not in declared):
                axes = " and ".join(f"axis {a} of `{self.inputs[i]}`" for i, a in members)
                allowed = f" in {summarize(declared)}" if declared else ""
                raise ValueError(
                    f"The export takes one size{allowed} on {axes}. Received: {sizes}."
                )

    def _by_name(self, arrays: tuple, named: dict[str, Any]) -> dict[str, Any]:
        if len(arrays) == 1 and isinstance(arrays[0], dict) and set(arrays[0]) <= set(self.inputs):
            return self._by_name((), arrays[0] | named)
        leaves = keras.tree.flatten(arrays)
        if all(type(x) in (bool, int, float, str) for x in leaves):
            leaves = list(arrays)  # Lists of numbers stand for arrays.
        paths = [path[1:] for path, _ in keras.tree.flatten_with_path(arrays)]
        if len(leaves) <= len(self.inputs) and any(type(k) is str for path in paths for k in path):
            # A dict is flattened in the order of its keys, so a wrong key would swap two inputs.
            expected = list(self.inputs[: len(paths)])
            if (found := unique_names(paths, expected)) != expected:
                raise TypeError(
                    f"The export takes the inputs {list(self.inputs)}. Received: the keys {found}."
                )
        if len(leaves) > len(self.inputs) or set(named) != set(self.inputs[len(leaves) :]):
            raise TypeError(
                f"The export takes the inputs {list(self.inputs)}. Received: {len(leaves)} by "
                f"position, and {list(named)} by name."
            )
        return dict(zip(self.inputs, leaves, strict=False)) | named


def _read(x: Any, name: str, dtype: str | None) -> np.ndarray:
    """Give `x` in the dtype that the file takes, unless that would change an integer's value."""
    array = to_numpy(x) if owner_of(x).is_tensor(x) else np.asarray(x)
    if dtype is not None and array.dtype != dtype:
        wrong = f"The input `{name}` must be {dtype}"
        if array.dtype.kind in "OSU":
            raise TypeError(f"{wrong}. Received: {summarize(x)}.")
        with np.errstate(invalid="ignore"):
            given, array = array, array.astype(dtype)
        if array.dtype.kind in "biu" and not np.array_equal(given, array):
            raise ValueError(f"{wrong}, which cannot hold {given[given != array].flat[0]}.")
    return np.require(array, requirements=["C", "W"])  # OpenVINO refuses a read-only array.
