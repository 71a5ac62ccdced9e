"""Whether the config holds all that the layer was made with."""

import contextlib
import inspect
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasutils._compat.frames import is_library
from kerasutils._compat.keras_internals import flatten_layers, is_seed_state
from kerasutils._probing.advice import INCOMPLETE_CONFIG
from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils.testing._case import Case, perturb
from kerasutils.testing._checks.base import Advice, Failure, Needs, Skip, check, phase, stage
from kerasutils.testing._checks.outputs import skip_unless_deterministic
from kerasutils.testing._checks.saving import custom_objects
from kerasutils.testing._compare import allclose
from kerasutils.testing._introspection import attributes_in, values_in

_NO_SUPER = Advice(
    "`get_config` does not call `super().get_config()`, or `__init__` does not pass `**kwargs` on.",
    "return `{**super().get_config(), ...}`, and call `super().__init__(**kwargs)`.",
)
# These have a config too, but are state, or are compared in another way.
_NOT_ARGUMENTS = (
    keras.Layer,
    keras.Metric,
    keras.Optimizer,
    keras.DTypePolicy,
    keras.random.SeedGenerator,
)


@check(Needs.NOTHING, tests=Needs.CONFIG)
def config(case: Case) -> None:
    layer = case.new_layer()
    with stage("when it was rebuilt from its config"), case.seeded():
        saved = keras.saving.serialize_keras_object(source := _as_saved(case, layer))
        rebuilt = _rebuilt(saved, layer)
        # The build config may set attributes that `layer` lacks so far.
        unbuilt = _rebuilt({key: x for key, x in saved.items() if key != "build_config"}, layer)

    # What two fresh layers do not share, such as a name or a drawn seed, is not configuration.
    ours, twins, theirs, bare = map(settings, (layer, case.new_layer(offset=1), rebuilt, unbuilt))
    as_saved = settings(source)
    for name, value in ours.items():
        is_kept = {value, as_saved.get(name)} & {theirs.get(name), bare.get(name)} - {None}
        is_replaced_by_build = name not in as_saved and name not in theirs
        if twins.get(name) == value and not (is_kept or is_replaced_by_build):
            raise _lost(name, value, theirs.get(name), saved["config"])
    if case.original is not None:
        _check_original(case, case.original, ours)
    if dropped := _arguments_missing_from(saved["config"], layer):
        raise Failure(
            f"The config has no entry for {', '.join(dropped)}, so only the default survives.",
            INCOMPLETE_CONFIG,
            Needs.NOTHING,
        )
    _check_base_arguments(layer, rebuilt)

    # An argument that is kept in no attribute shows only in what the layer does.
    try:
        with case.seeded():
            case.example.run(layer)
        case.example.run(case.built_layer(), training=True)
    except Exception:
        raise Skip(
            'the layer cannot be called, so only its attributes were compared; see "outputs"'
        ) from None
    skip_unless_deterministic(case.example, layer)
    with stage("once rebuilt from its config"):
        with case.seeded():
            case.example.run(rebuilt)
        perturb(layer, np.random.default_rng(case.seed))
        rebuilt.set_weights(layer.get_weights())
    _check_objects(layer, rebuilt)
    # A config need not carry the state of a seed generator, so both layers get the same.
    seeds = [list(filter(is_seed_state, each.variables)) for each in (layer, rebuilt)]
    if len(seeds[0]) != len(seeds[1]):
        raise Failure(
            f"The layer has {len(seeds[0])} seed generators, but {len(seeds[1])} once rebuilt."
        )
    for seed, twin in zip(*seeds, strict=True):
        twin.assign(flat_arrays(seed)[0])
    for example, training in itertools.product(case.examples, (False, True)):
        with case.seeded():
            expected = example.run(layer, training)
        with case.seeded():
            actual = example.run(rebuilt, training)
        if found := difference(actual, expected, case.tolerance(layer)):
            raise Failure(f"Rebuilt from its config, the layer differs {phase(training)}: {found}.")


def _as_saved(case: Case, layer: keras.Layer) -> keras.Layer:
    """Give a built twin if `layer` has a build config of its own, which reads what `build` sets."""
    methods = (type(inner).get_build_config for inner in flatten_layers(layer))
    if all(is_library(method.__module__) for method in methods):
        return layer
    try:
        return case.built_layer()
    except Exception:
        raise Skip('the layer cannot be built, and its config needs that; see "outputs"') from None


def _rebuilt(saved: dict[str, Any], layer: keras.Layer) -> keras.Layer:
    as_in_a_file = json.loads(json.dumps(saved))
    objects = custom_objects(layer)
    return keras.saving.deserialize_keras_object(as_in_a_file, objects, safe_mode=False)


def _lost(name: str, value: str, rebuilt: str | None, config: dict[str, Any]) -> Failure:
    seen = f"`{name}` is {value}, but {rebuilt} once rebuilt from the config."
    if name.lstrip("_") in config:
        return Failure(f"{seen} The config does have an entry for it.")
    return Failure(seen, INCOMPLETE_CONFIG)


def _check_original(case: Case, original: keras.Layer, fresh: dict[str, str]) -> None:
    """Compare a model's own layer with the copies, which were made from its config."""
    copy = case.built_layer()
    ours, theirs = settings(original), settings(copy)
    for parameter in inspect.signature(type(original).__init__).parameters:
        for name in (parameter, f"_{parameter}"):
            if name in ours and ours[name] not in (fresh.get(name), theirs.get(name)):
                raise _lost(name, ours[name], fresh.get(name), original.get_config())
    _check_objects(original, copy)


def settings(layer: keras.Layer) -> dict[str, str]:
    """Write down the plain attributes of a layer and of its sublayers."""
    found = {}
    for name, value in attributes_in(layer).items():
        leaves = _leaves(value.__name__ if inspect.isfunction(value) else value)
        is_plain = all(isinstance(x, bool | int | float | str | None) for x in leaves)
        if is_plain and leaves:
            found[name] = repr(leaves if len(leaves) > 1 else leaves[0])
    return found


def _leaves(value: Any, depth: int = 8) -> list[Any]:
    """Flatten containers. Keras's own function fails on a dict whose keys cannot be sorted."""
    if isinstance(value, Mapping):
        is_by_name = all(isinstance(key, str) for key in value)
        value = [value[key] for key in (sorted(value) if is_by_name else value)]
    if not depth or not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in _leaves(item, depth - 1)]


def _arguments_missing_from(config: dict[str, Any], layer: keras.Layer) -> list[str]:
    kind = type(layer)
    # Only where Keras passes the config straight to `__init__` must the names be the same.
    if kind.from_config.__func__ is not keras.Layer.from_config.__func__:
        return []
    # Keras's own `get_config`, which includes the automatic one, lists every argument.
    if getattr(kind.get_config, "__module__", "").startswith("keras."):
        return []
    parameters = inspect.signature(kind.__init__).parameters
    ignored = {"name", "dtype", "trainable", "autocast", "activity_regularizer", *config}
    kept = [name for name in parameters if name in vars(layer) or f"_{name}" in vars(layer)]
    return [f"`{name}`" for name in kept if name not in ignored]


def _check_base_arguments(layer: keras.Layer, rebuilt: keras.Layer) -> None:
    """Check the arguments that every layer has."""
    kind = type(layer)
    if kind.get_config.__module__.startswith("keras."):
        return

    def read(each: keras.Layer) -> dict[str, Any]:
        name = re.sub(r"_\d+$", "", each.name)  # Keras numbers the names that it makes up.
        return {"dtype": each.dtype_policy.name, "trainable": each.trainable, "name": name}

    theirs = read(rebuilt)
    for name, value in read(layer).items():
        if value != theirs[name]:
            raise Failure(
                f"`{name}` is {value!r}, but {theirs[name]!r} once rebuilt from the config.",
                _NO_SUPER,
            )
    # A default value survives even an empty config, so try the other value of `trainable`.
    # A layer that overrides or refuses that argument loses nothing.
    is_lost = False
    if not {"dtype", "trainable"} & set(layer.get_config()):
        with contextlib.suppress(TypeError, ValueError):
            other = kind.from_config({**layer.get_config(), "trainable": not layer.trainable})
            is_lost = kind.from_config(other.get_config()).trainable != other.trainable
    if is_lost:
        raise Failure("The config has no entry for `dtype` or `trainable`.", _NO_SUPER)


def _check_objects(layer: keras.Layer, rebuilt: keras.Layer) -> None:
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
    found = values_in(layer)
    if any(isinstance(x, keras.Model) and x.compiled for x in flatten_layers(layer)):
        # A loss comes from `compile`, and is no argument of the model.
        found = {k: x for k, x in found.items() if not re.search(r"\b(loss\b|_compile)", k)}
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
