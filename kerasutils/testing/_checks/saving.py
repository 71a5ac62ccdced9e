"""Whether the layer survives being saved as a `.keras` file, and being exported."""

import functools
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._probing.advice import NOT_BUILT
from kerasutils._probing.batches import Batch
from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils.export import export_model
from kerasutils.export.formats import FormatName, available_formats
from kerasutils.testing._case import Case, perturb
from kerasutils.testing._checks.base import Advice, Failure, Needs, check, is_stock, stage
from kerasutils.testing._checks.outputs import skip_unless_deterministic
from kerasutils.testing._checks.sizes import check_size_branches
from kerasutils.testing._example import Example, unwrapped
from kerasutils.testing._introspection import values_in

_OUTSIDE_WEIGHTS = Advice(
    "the weights came back, so the answer depends on state that lives outside them.",
    "keep every array in `add_weight`, with `trainable=False` if it is not learned.",
)


def custom_objects(layer: keras.Layer) -> dict[str, Any]:
    """Find the classes and functions that a user would pass to `load_model`."""
    found = {}
    layers = flatten_layers(layer)
    for value in [*layers, *(inner.dtype_policy for inner in layers), *values_in(layer).values()]:
        target = value if inspect.isfunction(value) else type(value)
        is_saved = target is value or hasattr(target, "get_config")
        if is_saved and not target.__module__.startswith("keras."):
            found[keras.saving.get_registered_name(target)] = target
    return found


def perturbed_model(case: Case, group: list[Example]) -> tuple[keras.Model, keras.Layer]:
    """Make a model for some examples, whose weights and state have left their initial values."""
    layer = case.new_layer()
    try:
        model = group[0].model(layer)
    except Exception:  # The "dynamic_sizes" check reports this.
        layer = case.new_layer()
        model = group[0].model(layer, dynamic=False)
        case.notes.append(
            "the model has the example's sizes, since the layer takes no unknown ones"
        )
    for example in group:
        example.run(layer, training=True)
    perturb(layer, np.random.default_rng(case.seed))
    skip_unless_deterministic(group[0], layer)
    return model, layer


def reload(case: Case, path: Path, layer: keras.Layer) -> keras.Model:
    """Load a model as another process would, with other random numbers."""
    with case.seeded(offset=1):
        return keras.saving.load_model(path, custom_objects(layer), safe_mode=False)


def predictions(group: list[Example], model: keras.Model) -> list[np.ndarray]:
    def fits(example: Example) -> bool:
        shapes = zip(model.inputs, example.batch.arrays, strict=True)
        return all(n in (None, m) for x, y in shapes for n, m in zip(x.shape, y.shape, strict=True))

    # A model of fixed sizes refuses the other examples, which its layer may well take.
    layer = model.layers[-1]
    return flat_arrays(
        [model(unwrapped(e.tensors()), training=False) if fits(e) else e.run(layer) for e in group]
    )


@check(Needs.CALL | Needs.DETERMINISTIC | Needs.WEIGHTS | Needs.INFERENCE | Needs.CONFIG)
def saving(case: Case) -> None:
    for group in case.example_groups():
        model, layer = perturbed_model(case, group)
        _check_reload(case, model, layer, functools.partial(predictions, group))
    # A model is also saved by itself, and then no functional model builds it on loading.
    if isinstance(layer, keras.Model) and not is_stock(layer):
        alone = case.perturbed_layer()
        _check_reload(case, alone, alone, case.example.run)


def _check_reload(
    case: Case, model: keras.Model, layer: keras.Layer, answers: Callable[[Any], list[np.ndarray]]
) -> None:
    with tempfile.TemporaryDirectory() as folder, stage("when it was saved and loaded"):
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


@check(
    Needs.CALL
    | Needs.DETERMINISTIC
    | Needs.WEIGHTS
    | Needs.INFERENCE
    | Needs.COMPILING
    | Needs.OPEN_SIZES
)
def export(case: Case) -> None:
    for group in case.example_groups():
        check_size_branches(case, group[0])
        model, _ = perturbed_model(case, group)
        for format in (format.name for format in available_formats() if format.is_checked):
            with stage(f"when it was exported as {format!r}"):
                _export(case, model, group, format)


def _export(case: Case, model: keras.Model, group: list[Example], format: FormatName) -> None:
    batch = group[0].batch
    try:
        with tempfile.TemporaryDirectory() as folder:
            report = export_model(
                model,
                Path(folder, "model"),
                unwrapped(batch.arrays),
                format=format,
                dynamic_axes=unwrapped([_axes(batch, i) for i in range(len(batch.arrays))]),
                more_examples=[unwrapped(other.batch.arrays) for other in group[1:]],
            )
    except ImportError as error:
        raise Failure(f"The check was asked for, but cannot try {format!r}. {error}") from error
    case.untested += report.warnings
    case.notes += report.left_out


def _axes(batch: Batch, position: int) -> dict[int, str | None]:
    """Name the dynamic axes of one input, and fix its first if that is not among them."""
    fixed: dict[int, str | None] = {0: None} if batch.arrays[position].ndim else {}
    return fixed | {
        axis: f"{group.name}{number}"
        for number, group in enumerate(batch.axes)
        for i, axis in group.members
        if i == position
    }
