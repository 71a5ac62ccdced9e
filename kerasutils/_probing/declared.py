"""The inputs and outputs that a model declares."""

from collections.abc import Sequence
from typing import Any

import keras

from kerasutils._probing.batches import unique_names
from kerasutils.backends import owner_of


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
