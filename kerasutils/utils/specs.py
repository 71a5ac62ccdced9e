"""The shape and dtype of data, in the forms that exporters and models ask for."""

from typing import Any

import keras

from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import path_text, summarize
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Description

__all__ = ["get_tensor_spec", "inputs_like"]

_native_spec = backend.runtime.native_spec


@plain_python
def get_tensor_spec(t: Any, dynamic_batch: bool = False, name: str | None = None) -> Any:
    """Return the spec of a tensor, or a structure of specs for a structure of tensors.

    >>> spec = ku.get_tensor_spec(np.zeros((8, 4), "float32"), dynamic_batch=True)
    >>> tuple(spec.shape)
    (None, 4)

    On TensorFlow a spec is a `tf.TensorSpec`, `tf.SparseTensorSpec` or `tf.RaggedTensorSpec`.
    Elsewhere it is a `keras.InputSpec` that compares by value. `model.export` takes dense ones.

    Args:
        t: An array, tensor, variable, `KerasTensor` or spec, or a nested structure of them.
        dynamic_batch: Whether to set axis 0 to None. Rank 0 and unknown rank are left alone.
        name: The name of every dense spec. By default only an existing spec keeps its name.

    Returns:
        The same structure of specs, with None for each leaf that is not a tensor.
    """
    spec = _native_spec(t, dynamic_batch, name)
    if spec is not None:
        return spec
    description = owner_of(t).describe(t)
    if description is None:
        if not keras.tree.is_nested(t):
            return None
        return keras.tree.map_structure(lambda x: get_tensor_spec(x, dynamic_batch, name), t)
    if name is None and not owner_of(t).is_tensor(t):
        name = getattr(t, "name", None)
    return backend.runtime.make_spec(
        _without_batch(description) if dynamic_batch else description, name
    )


def inputs_like(example: Any) -> Any:
    """Return `keras.Input`s that fit an example batch, at any batch size.

    >>> inputs = ku.inputs_like({"ids": np.zeros((8, 12), "int32")})
    >>> inputs["ids"].shape, inputs["ids"].dtype
    ((None, 12), 'int32')

    Args:
        example: An array, tensor or spec, or a nested structure of them.

    Returns:
        The same structure of `keras.Input`s. Those of a flat dict are named after their keys.
    """
    inputs = []
    for path, leaf in keras.tree.flatten_with_path(example):
        description = owner_of(leaf).describe(leaf)
        if description is None:
            raise TypeError(
                f"`example{path_text(path)}` must be an array or a tensor. Received: "
                f"{summarize(leaf)}. Wrap a list of numbers in `np.array`."
            )
        if description.shape is None:
            raise ValueError(
                f"`example{path_text(path)}` has an unknown rank, and `keras.Input` needs one. "
                "Pass a real batch."
            )
        shape, dtype, sparse, ragged = _without_batch(description)
        keyed = len(path) == 1 and isinstance(example, dict) and isinstance(path[0], str)
        name = path[0] if keyed and "/" not in path[0] else None
        inputs.append(
            keras.Input(batch_shape=shape, dtype=dtype, sparse=sparse, ragged=ragged, name=name)
        )
    return keras.tree.pack_sequence_as(example, inputs)


def _without_batch(description: Description) -> Description:
    shape = description.shape
    return description._replace(shape=(None, *shape[1:])) if shape else description
