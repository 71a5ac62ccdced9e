"""One way to call the layer under test."""

import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import flat_arrays
from kerasutils.backends import owner_of
from kerasutils.backends.types import Tensor
from kerasutils.testing.portable import harness


class Arguments:
    """An example for a layer whose `call` takes more than one argument.

    >>> x = np.ones((2, 5, 4), "float32")
    >>> example = testing.Arguments(x, x, use_causal_mask=True)

    Arrays, and structures of them, are the layer's inputs. Other values are passed as they are.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def _by_name(self) -> dict[str, Any]:
        return {f"arg{i}": value for i, value in enumerate(self.args)} | self.kwargs


def _is_data(value: Any) -> bool:
    return any(owner_of(x).is_tensor(x) for x in keras.tree.flatten(value))


class Example:
    """One way to call the layer."""

    def __init__(self, example: Any, dynamic_axes: Any, parameters: Sequence[str]) -> None:
        """`parameters` names the positional parameters of the layer's `call`."""
        self._positional = len(example.args) if isinstance(example, Arguments) else None
        self._options: dict[str, Any] = {}
        self._parameters = parameters
        dynamic_axes = dynamic_axes(example) if callable(dynamic_axes) else dynamic_axes
        if isinstance(example, Arguments):
            if "training" in example.kwargs:
                raise ValueError("Leave `training` out of the example: the checks try both values.")
            named = example._by_name()
            self._options = {name: value for name, value in named.items() if not _is_data(value)}
            example = {name: value for name, value in named.items() if _is_data(value)}
        self.batch = Batch.read(example, self._laid_out(dynamic_axes, example))

    def _laid_out(self, axes: Any, data: Any) -> Any:
        """Lay out axes that are given by parameter as this example is, which may lack some."""
        if isinstance(axes, Arguments):
            axes = dict(zip(self._parameters, axes.args, strict=False)) | axes._by_name()
        elif self._positional is not None and isinstance(axes, list | tuple | int):
            return {next(iter(data)): axes}
        elif not (
            isinstance(axes, dict) and axes and all(isinstance(key, str) for key in axes)
        ) or (self._positional is None and isinstance(data, dict) and set(axes) <= set(data)):
            return axes
        keys = {name: f"arg{i}" for i, name in enumerate(self._parameters[: self._positional or 1])}
        own = {
            keys.get(name, name) if self._positional != 0 else name: x for name, x in axes.items()
        }
        known = {*self._parameters, *(data if isinstance(data, dict) else ())}
        if unknown := [n for n in axes if n not in known and not re.fullmatch(r"arg\d+", n)]:
            raise ValueError(
                f"`dynamic_axes` names {unknown[0]!r}, but the parameters of `call` are "
                f"{', '.join(self._parameters)}."
            )
        return (
            own.get("arg0") if self._positional is None else {k: own[k] for k in own if k in data}
        )

    def parameter_of(self, position: int) -> str:
        """Name the parameter of `call` that the flat input at `position` is given to."""
        if self._positional is None:
            return next(iter(self._parameters), "")
        key = keras.tree.flatten_with_path(self.batch.structure)[position][0][0]
        return {f"arg{i}": name for i, name in enumerate(self._parameters)}.get(key, key)

    def is_first_argument(self, position: int) -> bool:
        return self.parameter_of(position) in self._parameters[:1]

    def takes(self, other: "Example") -> bool:
        """Whether a model that was made from this example takes the other one too."""
        try:
            self.batch.read_another(other.batch.data, "more_examples")
        except ValueError:
            return False
        dtypes = ([x.dtype for x in each.batch.arrays] for each in (self, other))
        return repr(self._options) == repr(other._options) and next(dtypes) == next(dtypes)

    def tensors(self, batch: Batch | None = None) -> list[Tensor]:
        # Copied, since a torch tensor shares memory with its array and a layer may write to it.
        return [ops.convert_to_tensor(x.copy()) for x in (batch or self.batch).arrays]

    def symbolic(self, dynamic: bool = True, batch: Batch | None = None) -> list[keras.KerasTensor]:
        inputs = []
        for spec, tensor in zip((batch or self.batch).inputs, self.tensors(batch), strict=True):
            shape = [None if isinstance(size, str) else size for size in spec.shape]
            dtype = keras.backend.standardize_dtype(tensor.dtype)
            inputs.append(
                keras.Input(batch_shape=shape if dynamic else spec.example.shape, dtype=dtype)
            )
        return inputs

    def call(self, layer: keras.Layer, inputs: Sequence[Any], **options: Any) -> Any:
        """Call `layer` with flat `inputs` in the places of this example's arrays."""
        data = self.batch.pack(inputs)
        if self._positional is None:
            return layer(data, **options)
        named = data | self._options
        args = [named.pop(f"arg{i}") for i in range(self._positional)]
        return layer(*args, **named, **options)

    def flat_call(self, layer: keras.Layer, inputs: Sequence[Any], **options: Any) -> list[Any]:
        return [y for y in keras.tree.flatten(self.call(layer, inputs, **options)) if y is not None]

    def run(
        self, layer: keras.Layer, training: bool = False, batch: Batch | None = None
    ) -> list[np.ndarray]:
        """Call `layer` eagerly, on this example or on a `batch` that was made from it."""
        if batch is not None and batch is not self.batch:
            return self.run_new_signature(layer, self.tensors(batch), training)
        return flat_arrays(self.call(layer, self.tensors(batch), training=training))

    def run_new_signature(
        self, layer: keras.Layer, inputs: list[Tensor], training: bool = False
    ) -> list[np.ndarray]:
        """Like `run`, for inputs of new shapes or dtypes, for which JAX must compile again."""
        if (cache := harness().call_cache()) is None:
            return flat_arrays(self.call(layer, inputs, training=training))
        if not layer.built:
            self.call(layer, [keras.KerasTensor(x.shape, x.dtype) for x in inputs])
        variables = variables_of(layer)

        def call(inputs: list[Tensor]) -> list[Tensor]:
            outputs = self.flat_call(layer, inputs, training=training)
            if len(variables_of(layer)) != len(variables):
                raise RuntimeError("Weights that are made in a call need an eager one.")
            return outputs

        return flat_arrays(cache.compile_call(call, variables)(inputs))

    def model(self, layer: keras.Layer, dynamic: bool = True) -> keras.Model:
        """Put `layer` in a functional model with flat inputs and outputs."""
        inputs = self.symbolic(dynamic)
        return keras.Model(unwrapped(inputs), unwrapped(self.flat_call(layer, inputs)))


def variables_of(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer.variables, *layer.metrics_variables]


def unwrapped(values: list[Any]) -> Any:
    """Lay flat values out as a functional model of them does."""
    return values[0] if len(values) == 1 else values
