"""Whether the layer survives being written down: as a `.keras` file or an export."""

import functools
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils.backends.keras_internals import flatten_layers
from kerasutils.export import export_model
from kerasutils.export.formats import available_formats
from kerasutils.testing._attributes import attributes_of
from kerasutils.testing._case import Case, perturb
from kerasutils.testing._causes import NOT_BUILT
from kerasutils.testing._checks.base import Advice, Failure, Needs, Skip, check, is_stock, step
from kerasutils.testing._checks.numbers import skip_unless_steady
from kerasutils.testing._example import unwrapped

_OUTSIDE_WEIGHTS = Advice(
    "the weights came back, so the answer depends on state that lives outside them.",
    "keep every array in `add_weight`, with `trainable=False` if it is not learned.",
)


def custom_objects(layer: keras.Layer) -> dict[str, Any]:
    """Find the classes and functions that a user would pass to `load_model`."""
    found = {}
    for value in [*flatten_layers(layer), *(attribute.value for attribute in attributes_of(layer))]:
        target = value if inspect.isfunction(value) else type(value)
        is_saved = target is value or hasattr(target, "get_config")
        if is_saved and not target.__module__.startswith("keras."):
            found[keras.saving.get_registered_name(target)] = target
    return found


def used_model(case: Case) -> tuple[keras.Model, keras.Layer]:
    """Make a model whose weights and state have left their initial values."""
    layer = case.new_layer()
    try:
        model = case.example.model(layer)
    except Exception:  # The "dynamic_sizes" check reports this. Go on with fixed sizes.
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


@check(Needs.CALL | Needs.STEADY | Needs.WEIGHTS | Needs.INFERENCE | Needs.CONFIG)
def saving(case: Case) -> None:
    model, layer = used_model(case)
    _check_reload(case, model, layer, functools.partial(predictions, case))
    # A model is also saved by itself, and then no functional model builds it on loading.
    if isinstance(layer, keras.Model) and not is_stock(layer):
        alone = case.built_layer()
        perturb(alone, np.random.default_rng(case.seed))
        _check_reload(case, alone, alone, case.example.run)


def _check_reload(
    case: Case, model: keras.Model, layer: keras.Layer, answers: Callable[[Any], list[np.ndarray]]
) -> None:
    with tempfile.TemporaryDirectory() as folder, step("when it was saved and loaded"):
        model.save(Path(folder, "model.keras"))
        loaded = reload(case, Path(folder, "model.keras"), layer)
        count = len(loaded.weights)
        with case.seeded(offset=1):
            actual = answers(loaded)
    if found := difference(actual, answers(model), case.tolerance(layer)):
        advice = NOT_BUILT if count < len(model.weights) else None
        if not difference(flat_arrays(loaded.weights), flat_arrays(model.weights), 0):
            advice = _OUTSIDE_WEIGHTS
        raise Failure(f"The reloaded model answers differently: {found}.", advice)


@check(Needs.CALL | Needs.STEADY | Needs.WEIGHTS | Needs.INFERENCE | Needs.COMPILING)
def export(case: Case) -> None:
    model, _ = used_model(case)
    inputs = case.example.batch.inputs
    axes = unwrapped(
        [({0: None} if x.example.ndim else {}) | _open_axes(case, i) for i, x in enumerate(inputs)]
    )
    batch = case.example.batch
    others = [unwrapped(e.batch.arrays) for e in case.examples[1:] if _fits(batch, e.batch)]
    untried: list[str] = []
    for format in (format.name for format in available_formats() if format.is_checked):
        with tempfile.TemporaryDirectory() as folder, step(f"when it was exported as {format!r}"):
            try:
                untried += export_model(
                    model,
                    Path(folder, "model"),
                    unwrapped(batch.arrays),
                    format=format,
                    dynamic_axes=axes,
                    more_examples=others,
                ).warnings
            except ImportError as error:
                untried.append(f"{format!r} was not tried: {error}")
    if untried:
        raise Skip(" ".join(dict.fromkeys(untried)))


def _fits(batch: Batch, other: Batch) -> bool:
    """Whether an artifact made from `batch` takes `other` too."""
    try:
        batch.read_another(other.data, "more_examples")
    except ValueError:
        return False
    return True


def _open_axes(case: Case, position: int) -> dict[int, str]:
    """Name the dynamic axes that the caller named; the model's inputs declare the others."""
    return {
        axis: f"{group.name}{number}"
        for number, group in enumerate(case.example.batch.axes)
        for i, axis in group.members
        if i == position and group.name
    }
