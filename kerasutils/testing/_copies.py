"""Fresh copies of a model's layers, and the examples that their real calls make."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import keras
import numpy as np

from kerasutils.testing._capture import Call
from kerasutils.testing._checks.saving import custom_objects
from kerasutils.testing._example import Arguments


def config_without(key: str, value: Any, is_default: Callable[[Any], bool] = lambda _: True) -> Any:
    """Drop an entry from a serialized object, at any depth."""
    if isinstance(value, list | tuple):
        return type(value)(config_without(key, item, is_default) for item in value)
    if not isinstance(value, dict):
        return value
    kept = {name: x for name, x in value.items() if name != key or not is_default(x)}
    return {name: config_without(key, x, is_default) for name, x in kept.items()}


def _is_float32_policy(value: Any) -> bool:
    return isinstance(value, dict) and value.get("config", {}).get("name") == "float32"


def copier(layer: keras.Layer, with_weights: bool) -> Callable[[], keras.Layer]:
    """Make a function that rebuilds `layer` from its config. Raises if that cannot be done."""
    saved, objects = keras.saving.serialize_keras_object(layer), custom_objects(layer)
    saved.pop("compile_config", None)
    if not with_weights:  # Unbuilt, and free to follow the dtype policy.
        saved = config_without("dtype", config_without("build_config", saved), _is_float32_policy)

    def copy() -> keras.Layer:
        # Keras takes entries out of the config that it reads.
        new = keras.saving.deserialize_keras_object(deepcopy(saved), objects, safe_mode=False)
        if with_weights and [w.shape for w in new.weights] == [w.shape for w in layer.weights]:
            new.set_weights(layer.get_weights())
        return new

    try:
        copy()
    except Exception:
        # The other checks can still run on a layer that only refuses Keras's own arguments.
        kind: Any = type(layer)
        config, parameters = layer.get_config(), inspect.signature(kind.__init__).parameters
        plain = functools.partial(kind, **{k: x for k, x in config.items() if k in parameters})
        with contextlib.suppress(Exception):
            plain()
            return plain
        raise
    return copy


def example_of(call: Call, with_masks: bool = False) -> Arguments:
    """The checks choose `training`, and attach masks of their own."""
    parameters = inspect.signature(call.layer.call).parameters
    dropped = {
        "training",
        *([] if with_masks else ["mask", *(f"{name}_mask" for name in parameters)]),
    }
    named = dict(zip(parameters, call.args, strict=False))
    count = next((i for i, name in enumerate(named) if name in dropped), len(call.args))
    kwargs = dict(list(named.items())[count:]) | call.kwargs
    return Arguments(*call.args[:count], **{k: x for k, x in kwargs.items() if k not in dropped})


def dynamic_axes_of(
    example: Arguments, trials: Sequence[tuple[str, int, int, Arguments | None]]
) -> Any:
    """Find the axes that follow the model's. A trial is a name, its two sizes, and the new call."""
    layout = example._by_name()
    leaves = keras.tree.flatten(layout)
    axes: list[Any] = [{0: None} if isinstance(x, np.ndarray) and x.ndim else None for x in leaves]
    for name, old, new, other in trials:
        others: list[Any] = keras.tree.flatten(other._by_name()) if other else leaves
        for x, y, own in zip(leaves, others, axes, strict=False):
            for axis, size in enumerate(x.shape if own is not None else ()):
                # If the model failed before it reached this layer, only a batch axis is guessed.
                follows = np.shape(y)[axis : axis + 1] == (new,) if other else name == "batch"
                if size == old and follows and (name != "batch" or axis == 0):
                    own[axis] = name
    found = keras.tree.pack_sequence_as(layout, axes)
    count = len(example.args)
    return Arguments(
        *(found[f"arg{i}"] for i in range(count)), **{k: found[k] for k in example.kwargs}
    )
