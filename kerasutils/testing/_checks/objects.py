"""Whether a layer that was rebuilt from its config holds the same objects."""

import re
from collections.abc import Mapping
from typing import Any

import keras

from kerasutils.testing._attributes import attributes_of
from kerasutils.testing._causes import INCOMPLETE_CONFIG
from kerasutils.testing._checks.base import Failure
from kerasutils.testing._compare import allclose

# These have a config too, but are state, or are compared in another way.
_NOT_ARGUMENTS = (
    keras.Layer,
    keras.Metric,
    keras.Optimizer,
    keras.DTypePolicy,
    keras.random.SeedGenerator,
)


def check_objects(layer: keras.Layer, rebuilt: keras.Layer) -> None:
    """Compare initializers, regularizers and their like, which one call's output does not show."""
    theirs = _holdings(rebuilt)
    for name, value in _holdings(layer).items():
        other = theirs.get(name)
        # A layer may keep an argument as it came, and from a config it comes as a name or a dict.
        if not _is_object(value) or not (other is None or _is_object(other)):
            continue
        if other is None or not _is_same(value, other):
            raise Failure(
                f"`{name}` is {_text(value)}, but {_text(other)} once rebuilt from the config.",
                INCOMPLETE_CONFIG,
            )


def _holdings(layer: keras.Layer) -> dict[str, Any]:
    """List what a built layer, its sublayers and its weights hold."""
    found = {}
    for attribute in attributes_of(layer):
        if isinstance(attribute.owner, keras.Model) and re.match(r"loss$|_compile", attribute.name):
            continue  # It comes from `compile`, and is no argument of the model.
        found[attribute.label] = value = attribute.value
        if isinstance(value, list | tuple | Mapping):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            found |= {f"{attribute.label}[{key!r}]": x for key, x in items}
    for position, weight in enumerate(layer.weights):
        found[f"weights[{position}].regularizer"] = weight.regularizer
        found[f"weights[{position}].constraint"] = weight.constraint
    return found


def _is_object(value: Any) -> bool:
    return hasattr(type(value), "get_config") and not isinstance(value, _NOT_ARGUMENTS)


def _scalars(value: Any) -> dict[str, Any]:
    """Give the scalars in an object's config, but for the two that may be made up afresh."""
    try:
        entries = dict(value.get_config())
    except NotImplementedError:  # The base classes have a `get_config` that only raises.
        return {}
    return {
        name: x
        for name, x in entries.items()
        if isinstance(x, bool | int | float | str) and name not in ("name", "seed")
    }


def _is_same(a: Any, b: Any) -> bool:
    ours, theirs = _scalars(a), _scalars(b)
    shared = ours.keys() & theirs.keys()
    return type(a).__name__ == type(b).__name__ and all(
        allclose(ours[k], theirs[k], 1e-6, 0, equal_nan=True) for k in shared
    )


def _text(value: Any) -> str:
    if value is None:
        return "None"
    arguments = ", ".join(f"{name}={x!r}" for name, x in _scalars(value).items())
    return f"{type(value).__name__}({arguments})"
