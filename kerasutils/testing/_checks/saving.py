"""Whether the layer survives being written down: as a config, a `.keras` file or an export."""

import inspect
import json
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasutils.backends import backend
from kerasutils.backends.keras_internals import flatten_layers
from kerasutils.export import export_model
from kerasutils.testing._case import Case, perturb, unwrapped
from kerasutils.testing._checks.base import Failure, Skip, check, phase, step
from kerasutils.testing._checks.numbers import skip_unless_steady
from kerasutils.utils._numbers import difference, flat_arrays, tolerance_for


def custom_objects(layer: keras.Layer) -> dict[str, Any]:
    """Find the classes and functions that a user would pass to `load_model`."""
    found = {}
    for inner in flatten_layers(layer):
        for value in [inner, *vars(inner).values()]:
            target = value if inspect.isfunction(value) else type(value)
            is_saved = target is value or hasattr(target, "get_config")
            if is_saved and not target.__module__.startswith("keras."):
                found[keras.saving.get_registered_name(target)] = target
    return found


@check(
    "`get_config` leaves out an argument of `__init__`, or `from_config` does not rebuild one.",
    'return `{**super().get_config(), "argument": self.argument}` for every argument. Pass layers '
    "through `keras.saving.serialize_keras_object`, and back in `from_config`.",
)
def config(case: Case) -> None:
    layer = case.new_layer()
    with step("when it was rebuilt from its config"), case.seeded():
        saved = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
        rebuilt = keras.saving.deserialize_keras_object(
            saved, custom_objects(layer), safe_mode=False
        )

    # What two fresh layers do not share, such as a name or a drawn seed, is not configuration.
    ours, twins, theirs = map(_settings, (layer, case.new_layer(offset=1), rebuilt))
    for name, value in ours.items():
        if twins.get(name) == value != theirs.get(name):
            raise Failure(
                f"`{name}` is {value}, but {theirs.get(name)} once rebuilt from the config."
            )
    if dropped := _arguments_missing_from(saved["config"], layer):
        raise Failure(
            f"The config has no entry for {', '.join(dropped)}, so only the default survives."
        )

    # An argument that is kept in no attribute shows only in what the layer does.
    with step("once rebuilt from its config"):
        for each in (layer, rebuilt):
            with case.seeded():
                case.example.run(each)
        perturb(layer, np.random.default_rng(case.seed))
        rebuilt.set_weights(layer.get_weights())
    for training in (False, True):
        with case.seeded():
            expected = case.example.run(layer, training)
        with case.seeded():
            actual = case.example.run(rebuilt, training)
        if training and len(layer.variables) > len(layer.weights):
            break  # Seed generators, which a config need not carry.
        if found := difference(actual, expected, tolerance_for(layer)):
            raise Failure(f"Rebuilt from its config, the layer differs {phase(training)}: {found}.")


def _settings(layer: keras.Layer) -> dict[str, str]:
    """Write down the plain attributes of a layer and of its sublayers."""
    base = set(vars(keras.Layer())) | {"name"}
    found = {}
    for position, inner in enumerate(flatten_layers(layer)):
        prefix = f"{type(inner).__name__} (layer {position})." if position else ""
        for name, value in vars(inner).items():
            if inspect.isfunction(value):
                value = value.__name__
            leaves = keras.tree.flatten(value)
            is_plain = all(isinstance(x, bool | int | float | str | None) for x in leaves)
            if name not in base and is_plain and leaves:
                found[prefix + name] = repr(leaves if len(leaves) > 1 else leaves[0])
    return found


def _arguments_missing_from(config: dict[str, Any], layer: keras.Layer) -> list[str]:
    kind = type(layer)
    # Only where Keras passes the config straight to `__init__` must the names be the same.
    if kind.from_config.__func__ is not keras.Layer.from_config.__func__:
        return []
    if getattr(kind.get_config, "__module__", "").startswith(
        "keras."
    ):  # Keras's own, or automatic.
        return []
    parameters = inspect.signature(kind.__init__).parameters
    ignored = {"name", "dtype", "trainable", "autocast", "activity_regularizer", *config}
    kept = [name for name in parameters if name in vars(layer) or f"_{name}" in vars(layer)]
    return [f"`{name}`" for name in kept if name not in ignored]


def used_model(case: Case) -> tuple[keras.Model, keras.Layer]:
    """Make a model whose weights and state have left their initial values."""
    layer = case.new_layer()
    try:
        model = case.example.model(layer)
    except Exception:  # For "dynamic_sizes" to report.
        layer = case.new_layer()
        model = case.example.model(layer, dynamic=False)
    for example in case.examples:
        example.run(layer, training=True)
    perturb(layer, np.random.default_rng(case.seed))
    skip_unless_steady(case, layer)
    return model, layer


def reload(case: Case, path: Path, layer: keras.Layer) -> keras.Model:
    """Load a model as another process would, with other random numbers."""
    with case.seeded(offset=1):
        return keras.saving.load_model(path, custom_objects(layer), safe_mode=False)


def predictions(case: Case, model: keras.Model) -> list[np.ndarray]:
    shapes = [x.shape for x in case.example.batch.arrays]
    alike = [e for e in case.examples if [x.shape for x in e.batch.arrays] == shapes]
    return flat_arrays([model(unwrapped(e.tensors()), training=False) for e in alike])


@check(
    "state lives outside the layer's weights, a sublayer is not built when the file is loaded, or "
    'the config is incomplete (see "config").',
    "keep every array in `add_weight`, and build each sublayer in `build`.",
)
def saving(case: Case) -> None:
    model, layer = used_model(case)
    with tempfile.TemporaryDirectory() as folder, step("when it was saved and loaded"):
        model.save(Path(folder, "model.keras"))
        actual = predictions(case, reload(case, Path(folder, "model.keras"), layer))
    if found := difference(actual, predictions(case, model), tolerance_for(layer)):
        raise Failure(f"The reloaded model answers differently: {found}.")


@check(
    "a Python `if` on a tensor or a size, or an op that the converter lacks.",
    "branch with `kerasutils.smart_cond` and `dim_size`.",
)
def export(case: Case) -> None:
    model, _ = used_model(case)
    inputs = case.example.batch.inputs
    axes = unwrapped(
        [({0: None} if x.example.ndim else {}) | _open_axes(case, i) for i, x in enumerate(inputs)]
    )
    missing = []
    for format in backend.exporters():
        with tempfile.TemporaryDirectory() as folder, step(f"when it was exported as {format!r}"):
            try:
                example = unwrapped(case.example.batch.arrays)
                export_model(
                    model, Path(folder, "model"), example, format=format, dynamic_axes=axes
                )
            except ImportError as error:
                missing.append(f"{format!r} was not tried: {error}")
    if missing:
        raise Skip("; ".join(missing))


def _open_axes(case: Case, position: int) -> dict[int, str]:
    """Name the dynamic axes that the caller named; the model's inputs declare the others."""
    return {
        axis: f"{group.name}{number}"
        for number, group in enumerate(case.example.batch.axes)
        for i, axis in group.members
        if i == position and group.name
    }
