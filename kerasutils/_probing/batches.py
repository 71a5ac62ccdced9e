"""An example batch, its dynamic axes, and the same batch at other sizes."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._core.arguments import as_axis, as_int, path_text, summarize, to_numpy
from kerasutils.backends import owner_of
from kerasutils.backends.types import ExportInput


class Axis(NamedTuple):
    """One size that may change: all the axes that share it, as (input, axis)."""

    members: tuple[tuple[int, int], ...]
    name: str | None  # The caller's, if any. Only axes with none may be tied together later.
    sizes: Sequence[int] = ()  # Those that must work, in order, if the caller declared any.


class Batch(NamedTuple):
    structure: Any
    arrays: list[np.ndarray]
    names: list[str]
    axes: list[Axis]

    @classmethod
    def read(
        cls, example: Any, dynamic_axes: Any, declared: Sequence[Any] | None = None
    ) -> "Batch":
        """Check a caller's example. `declared` holds the `keras.Input` of each array, or None."""
        leaves = keras.tree.flatten_with_path(example)
        if not leaves:
            raise ValueError("`example` is empty. Pass one real batch.")
        declared = declared or [None] * len(leaves)
        arrays = [_read_array(p, x, spec) for (p, x), spec in zip(leaves, declared, strict=True)]
        requests = _requests(dynamic_axes, example, ())

        groups: dict[Any, list[tuple[int, int]]] = {}
        for i, ((path, _), array, spec) in enumerate(zip(leaves, arrays, declared, strict=True)):
            # Leading axes are one batch, unless the example shows that they cannot be.
            keys: dict[int, Any] = {0: ("batch", len(array))} if array.ndim else {}
            shape = spec.shape if spec is not None and len(spec.shape) == array.ndim else ()
            keys |= {a: (i, a) for a, size in enumerate(shape) if a and size is None}
            for axis, name in requests.get(tuple(path), {}).items():
                axis = as_axis(axis, array.ndim, f"dynamic_axes{path_text(path)}")
                keys[axis] = ("own", i, axis) if name is _UNNAMED else name
            for axis, key in keys.items():
                if key == "batch" and axis == 0:
                    key = ("batch", len(array))
                if key is not None:
                    groups.setdefault(key, []).append((i, axis))

        axes = [Axis(tuple(members), _name_of(key)) for key, members in groups.items()]
        names = _input_names([path for path, _ in leaves], declared)
        batch = cls(keras.tree.map_structure(lambda _: 0, example), arrays, names, axes)
        for group in axes:
            batch._check(group)
        return batch

    def limited_to(self, sizes: Any) -> "Batch":
        """Note the sizes that a caller declares for some axes, by their names."""
        if not isinstance(sizes, Mapping | None):
            raise TypeError(
                "`sizes` must be a dict from the name of an axis to its sizes, as in "
                f'`{{"height": range(32, 1025, 32)}}`. Received: {summarize(sizes)}.'
            )
        axes = self.axes
        for name, declared in (sizes or {}).items():
            if not (named := [axis for axis in axes if name is not None and axis.name == name]):
                raise ValueError(
                    f"`sizes` names the axis {name!r}, but there is none of that name. Name it in "
                    f"`dynamic_axes`, as in `{{1: {name!r}}}`."
                )
            declared = _read_sizes(declared, f"sizes[{name!r}]")
            if outside := [axis for axis in named if self.size(axis) not in declared]:
                raise ValueError(
                    f"The example has size {self.size(outside[0])} on the axis {name!r}, which is "
                    "not among its `sizes`. Pass an example of a declared size."
                )
            axes = [a._replace(sizes=declared) if a in named else a for a in axes]
            if len(declared) == 1:  # The axis is fixed.
                axes = [axis for axis in axes if axis.name != name]
        return self._replace(axes=axes)

    def read_another(self, example: Any, name: str) -> "Batch":
        """Check a further example, which must fit the same inputs."""
        leaves = keras.tree.flatten_with_path(example)
        paths = [tuple(path) for path, _ in keras.tree.flatten_with_path(self.structure)]
        if [tuple(path) for path, _ in leaves] != paths:
            raise ValueError(f"`{name}` must be laid out like `example`, with the same inputs.")
        arrays = []
        for (path, leaf), spec in zip(leaves, self.inputs, strict=True):
            x = _read_array(path, leaf, None, name).astype(spec.example.dtype)
            if x.ndim != len(spec.shape) or any(
                isinstance(size, int) and size != own
                for size, own in zip(spec.shape, x.shape, strict=True)
            ):
                raise ValueError(
                    f"`{name}{path_text(path)}` has shape {x.shape}, and the example has "
                    f"{spec.example.shape}. They may differ only on axes in `dynamic_axes`."
                )
            arrays.append(x)
        return self._replace(arrays=arrays)

    def _check(self, axis: Axis) -> None:
        sizes = sorted({self.arrays[i].shape[a] for i, a in axis.members})
        if len(sizes) > 1:
            raise ValueError(
                f"The axes named {axis.name!r} must have one size, but in the example they have "
                f"{sizes}. Give them different names."
            )
        if sizes == [0]:
            raise ValueError(f"The example is empty on {self.describe(axis)}. Pass a real batch.")

    def pack(self, leaves: Sequence[Any]) -> Any:
        return keras.tree.pack_sequence_as(self.structure, list(leaves))

    @property
    def data(self) -> Any:
        return self.pack(self.arrays)

    @property
    def inputs(self) -> list[ExportInput]:
        symbols: list[dict[int, str]] = [{} for _ in self.arrays]
        bounds: list[dict[int, range]] = [{} for _ in self.arrays]
        for number, axis in enumerate(self.axes):
            for i, a in axis.members:
                if axis.sizes:
                    bounds[i][a] = _enclosing_range(axis.sizes)
                symbols[i][a] = f"{re.sub(r'[^A-Za-z]', '', axis.name or '') or 'size'}{number}"
        return list(map(ExportInput, self.names, self.arrays, symbols, bounds))

    def size(self, axis: Axis) -> int:
        i, a = axis.members[0]
        return self.arrays[i].shape[a]

    def describe(self, axis: Axis) -> str:
        return " and ".join(f"axis {a} of `{self.names[i]}`" for i, a in axis.members)

    def resized(self, axis: Axis, size: int) -> "Batch":
        """Cut or repeat the data, so that it stays valid input."""
        arrays = list(self.arrays)
        for i, a in axis.members:
            arrays[i] = np.take(arrays[i], np.arange(size), a, mode="wrap")
        return self._replace(arrays=arrays)

    def at(self, sizes: Mapping[Axis, int]) -> "Batch":
        return functools.reduce(lambda batch, item: batch.resized(*item), sizes.items(), self)

    def can_shrink(self, axis: Axis) -> bool:
        """Whether no other input could hold indices into `axis`, which cutting would break."""
        members = {i for i, _ in axis.members}
        return all(i in members or x.dtype.kind not in "iu" for i, x in enumerate(self.arrays))

    def tied(self, works: Callable[["Batch"], bool]) -> "Batch":
        """Join unnamed axes of equal size that the model cannot take apart, as in `a + b`."""
        joined: dict[Axis, list[Axis]] = {}
        for axis in self.axes:
            size = self.size(axis)
            twins = [other for other in self.axes if not other.name and self.size(other) == size]
            if axis.name or len(twins) == 1 or works(self._apart([axis], twins)):
                joined[axis] = [axis]
        for axis in self.axes:
            taken = [member for group in joined.values() for member in group]
            if axis not in taken:
                twins = [a for a in self.axes if not a.name and self.size(a) == self.size(axis)]
                bound = [twin for twin in twins if twin not in taken]
                groups = (g for g in _small_groups(bound) if works(self._apart(g, twins)))
                joined[axis] = next(groups, bound)
        members = {axis: sum((a.members for a in group), ()) for axis, group in joined.items()}
        return self._replace(
            axes=[a._replace(members=members[a]) for a in self.axes if a in joined]
        )

    def _apart(self, grown: list[Axis], twins: list[Axis]) -> "Batch":
        # Every twin gets a size of at least 2, since a size of 1 would broadcast and hide a tie.
        batch, size = self, self.size(grown[0])
        for twin in twins:
            batch = batch.resized(twin, max(size, 2) * (2 if twin in grown else 1))
        return batch


def _small_groups(axes: list[Axis]) -> Iterator[list[Axis]]:
    """Give ways to take the first axis and some others, smallest first, and not too many."""
    others = (c for n in range(1, len(axes) - 2) for c in itertools.combinations(axes[1:], n))
    return ([axes[0], *group] for group in itertools.islice(others, 64))


_UNNAMED = object()


def _name_of(key: Any) -> str | None:
    if isinstance(key, str):
        return key
    return {"batch": "batch", "own": "size"}.get(key[0])


def _read_sizes(sizes: Any, name: str) -> Sequence[int]:
    if not isinstance(sizes, range):
        if isinstance(sizes, str) or not isinstance(sizes, Iterable):
            raise TypeError(
                f"`{name}` must be a range or a list of ints. Received: {summarize(sizes)}."
            )
        sizes = tuple(sorted({as_int(size, name) for size in sizes}))
    elif sizes.step < 0:
        sizes = sizes[::-1]
    if not sizes or sizes[0] < 1:
        raise ValueError(f"`{name}` must hold sizes of 1 or more. Received: {summarize(sizes)}.")
    return sizes


def _enclosing_range(sizes: Sequence[int]) -> range:
    if isinstance(sizes, range):
        return sizes
    return range(sizes[0], sizes[-1] + 1, math.gcd(*(size - sizes[0] for size in sizes)))


def _read_array(path: tuple, leaf: Any, declared: Any, name: str = "example") -> np.ndarray:
    owner = owner_of(leaf)
    description = owner.describe(leaf) if owner.is_tensor(leaf) else None
    if description is None or description.sparse or description.ragged or owner.is_symbolic(leaf):
        raise TypeError(
            f"`{name}{path_text(path)}` must be a dense array or tensor that holds real data. "
            f"Received: {summarize(leaf)}. Wrap a list of numbers in `np.array`."
        )
    array = to_numpy(leaf)
    if declared is not None and declared.dtype != "string":
        return array.astype(declared.dtype)
    return array.astype(keras.config.floatx()) if array.dtype == np.float64 else array


def _requests(axes: Any, example: Any, path: tuple) -> dict[tuple, dict[int, Any]]:
    """Read `dynamic_axes` into a dict from the path of an input to the names of its axes."""
    where = f"`dynamic_axes{path_text(path)}`"
    if axes is None:
        return {}
    if not keras.tree.is_nested(example):
        if not isinstance(axes, dict):
            return {
                path: dict.fromkeys(axes if isinstance(axes, list | tuple) else [axes], _UNNAMED)
            }
        if not all(name is None or isinstance(name, str) for name in axes.values()):
            raise TypeError(f"{where} must map each axis to a name or None. Received: {axes}.")
        return {path: axes}
    keys = list(example) if isinstance(example, dict) else list(range(len(example)))
    if isinstance(axes, list | tuple) and not isinstance(example, dict) and len(axes) == len(keys):
        axes = dict(enumerate(axes))
    if not isinstance(axes, dict) or not set(axes) <= set(keys):
        raise ValueError(
            f"{where} must be laid out like the example, with an entry for some or all of the "
            f"inputs {keys}. Received: {axes}."
        )
    fields = getattr(example, "_fields", None)
    found: dict[tuple, dict[int, Any]] = {}
    for key, entry in axes.items():
        found |= _requests(entry, example[key], (*path, fields[key] if fields else key))
    return found


def _input_names(paths: list[tuple], declared: Sequence[Any]) -> list[str]:
    """Name each input after its dict key, or else its `keras.Input`, or else its position."""
    own = [
        f"input_{position}" if spec is None or spec.name.startswith("keras_tensor") else spec.name
        for position, spec in enumerate(declared)
    ]
    return unique_names(paths, own)


def unique_names(
    paths: Sequence[tuple], own: Sequence[str], taken: Sequence[str] = ()
) -> list[str]:
    """Name each leaf after the dict keys on its path, or else by `own`, as every format allows."""
    names: list[str] = []
    for position, (path, name) in enumerate(zip(paths, own, strict=True)):
        if any(isinstance(step, str) for step in path):
            name = "_".join(map(str, path))
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        while name in names or name in taken:
            name = f"{name}_{position}"
        names.append(name)
    return names


def declared_inputs(model: keras.Layer, example: Any) -> list[keras.KerasTensor | None]:
    """Give the `keras.Input` that each array of the example feeds, if the model has any."""
    leaves = keras.tree.flatten(example)
    inputs = getattr(model, "inputs", None) if isinstance(model, keras.Model) else None
    if not inputs or len(inputs) != len(leaves):
        return [None] * len(leaves)
    if isinstance(model, keras.Sequential) and isinstance(model.layers[0], keras.layers.Embedding):
        # Such a model declares a float input by itself, which would refuse the example's ids.
        ids = owner_of(leaves[0]).describe(leaves[0])
        if ids is not None and "int" in ids.dtype and "float" in inputs[0].dtype:
            return [keras.KerasTensor(inputs[0].shape, ids.dtype, name=inputs[0].name)]
    by_name = {x.name: x for x in inputs}
    if isinstance(example, dict) and set(example) == set(by_name):
        return keras.tree.flatten({name: by_name[name] for name in example})
    return list(inputs)


def output_names(model: keras.Layer, paths: Sequence[tuple], inputs: Sequence[str]) -> list[str]:
    """Name each output after its dict key, or else its layer, or else its position."""
    own = getattr(model, "output_names", None) or []
    if isinstance(model, keras.Sequential):
        own = [model.layers[-1].name]
    if len(own) != len(paths):
        own = [f"output_{position}" for position in range(len(paths))]
    return unique_names(paths, own, taken=inputs)
