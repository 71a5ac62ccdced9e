"""Taking a model apart into the layers to check, each with the arguments that it really gets."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._core.arguments import as_int, summarize
from kerasutils._probing.batches import Axis, Batch
from kerasutils._probing.declared import declared_inputs
from kerasutils.testing._capture import Call, Run, calls_in
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import first_not_finite, is_stock
from kerasutils.testing._checks.config import settings
from kerasutils.testing._checks.sizes import other_lengths
from kerasutils.testing._copies import config_without, copier, dynamic_axes_of, example_of
from kerasutils.testing._examination import Examination, Unmade
from kerasutils.testing._example import Arguments, Example
from kerasutils.testing._isolation import isolated
from kerasutils.testing._plan import Plan, plan_checks

# A model's outputs rightly end a mask, and stay float32 under mixed precision.
_ONLY_FOR_LAYERS = ("masks", "mixed_precision")


def examinations_in(
    model: keras.Layer,
    example: Any,
    dynamic_axes: Any,
    selection: dict[str, Any],
    expected_failures: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Examination]:
    """Give one for each distinct custom layer, innermost first, and last one for the model."""
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {summarize(model)}.")
    plan, expected = plan_checks(**selection), dict(expected_failures or {})

    def plan_for(layers: list[keras.Layer]) -> Plan:
        own = {k: why for layer in layers for k, why in expected.get(layer.name, {}).items()}
        return plan._replace(expected_failures=plan_checks(plan.names, (), own).expected_failures)

    with isolated(as_int(options.get("seed", 0), "seed", minimum=0)):
        runs = _Runs(model, example, dynamic_axes)
        if unknown := set(expected) - {layer.name for layer in flatten_layers(model)}:
            raise ValueError(
                f"`expected_failures` names {min(unknown)!r}, which is no layer's name."
            )
        found: list[tuple[list[keras.Layer], Examination]] = []
        for calls in runs.distinct_calls():
            layers = [call.layer for call in calls]
            found.append((layers, _examine_layer(calls, runs, plan_for(layers), options)))
        whole = plan_for([model])._replace(
            names=[n for n in plan.names if n not in _ONLY_FOR_LAYERS]
        )
        found.append(
            ([model], _examine(model, model.name, True, runs.data, runs.axes, whole, options))
        )
    for layers, examination in found:
        inside = set(map(id, flatten_layers(layers[0])[1:]))
        examination.inner = [
            other for own, other in found if inside & set(map(id, own)) and other is not examination
        ]
    called = {id(layer) for layers, _ in found for layer in layers}
    idle = [x for x in flatten_layers(model) if not is_stock(x) and id(x) not in called]
    never = [
        Unmade(layer.name, "outputs", "the model did not call it on the example", None)
        for layer in idle
    ]
    return [*never, *(examination for _, examination in found)]


class _Runs:
    """The calls of the model's layers on the example, and with each dynamic axis resized."""

    def __init__(self, model: keras.Layer, data: Any, dynamic_axes: Any) -> None:
        self._model = model
        if isinstance(data, Arguments):
            self.data, self.axes = data, dynamic_axes
        else:  # In the dtypes, and with the unknown sizes, that the model's inputs declare.
            declared = declared_inputs(model, data)
            batch = Batch.read(data, dynamic_axes, declared)
            names: list[dict] = [{0: None} if x.ndim else {} for x in batch.arrays]
            for axis in batch.axes:
                for i, own in axis.members:
                    spec = declared[i]
                    is_free = spec is None or spec.shape[own : own + 1] == (None,)
                    names[i][own] = (axis.name or f"size {batch.size(axis)}") if is_free else None
            self.data, self.axes = batch.data, batch.pack(names)
        self._example = Example(
            self.data, self.axes, list(inspect.signature(model.call).parameters)
        )
        batch = self._example.batch
        self.calls = self._run(batch, False).calls + self._run(batch, True).calls
        self.trials = []
        for number, axis in enumerate(batch.axes):
            size = batch.size(axis)
            self.trials.append((axis.name or f"axis {number}", size, *self._trial(batch, axis)))

    def _trial(self, batch: Batch, axis: Axis) -> tuple[int, list[Call]]:
        """Run the model at another size: one that it takes, or else the one that gets furthest."""
        size, runs = batch.size(axis), []
        for new in [size + 1] if axis.name == "batch" else other_lengths(batch, axis):
            calls, has_ended = self._run(batch.resized(axis, new), False)
            if has_ended:
                return new, calls
            runs.append((new, calls))
        return max(runs, key=lambda run: len(run[1]))

    def _run(self, batch: Batch, training: bool) -> Run:
        return calls_in(
            self._model, functools.partial(self._example.run, self._model, training, batch)
        )

    def distinct_calls(self) -> list[list[Call]]:
        """Group the first call of each custom layer with those of layers that are just like it."""
        groups: dict[str, list[Call]] = {}
        seen = {id(self._model)}
        for call in self.calls:
            if id(call.layer) not in seen and not is_stock(call.layer):
                seen.add(id(call.layer))
                groups.setdefault(_fingerprint(call), []).append(call)
        return list(groups.values())


def _fingerprint(call: Call) -> str:
    try:
        config = config_without("name", call.layer.get_config(), lambda x: isinstance(x, str))
    except Exception:  # The "config" check reports this.
        config = id(call.layer)
    arguments = keras.tree.map_structure(summarize, (call.args, call.kwargs))
    # The settings too, since a config may leave out just what tells two layers apart.
    layer = call.layer
    use = arguments, call.loop, first_not_finite(_arrays_of(call)) is None
    return repr((id(type(layer)), config, settings(layer), layer.dtype_policy.name, use))


def _arrays_of(call: Call) -> list[np.ndarray]:
    return [x for x in keras.tree.flatten((call.args, call.kwargs)) if isinstance(x, np.ndarray)]


def _examine_layer(calls: list[Call], runs: _Runs, plan: Plan, options: dict) -> Examination:
    call, name = calls[0], ", ".join(dict.fromkeys(call.layer.name for call in calls))

    def examine(with_masks: bool) -> Examination:
        def own_example(others: list[Call]) -> Arguments | None:
            return next((example_of(c, with_masks) for c in others if c.layer is call.layer), None)

        trials = [(axis, old, new, own_example(others)) for axis, old, new, others in runs.trials]
        example = example_of(call, with_masks)
        axes = dynamic_axes_of(example, trials)
        found = _examine(call.layer, name, False, example, axes, plan, options)
        if not isinstance(found, Unmade):
            found.case.loop = call.loop
        return found

    if not _arrays_of(call):
        return Unmade(name, "outputs", "it is called with no tensor", None)
    examination = examine(with_masks=False)
    has_masks = len(keras.tree.flatten(example_of(call, True)._by_name())) > len(
        keras.tree.flatten(example_of(call)._by_name())
    )
    if has_masks and call.outputs and not isinstance(examination, Unmade):
        try:
            examination.case.built_layer()
        except Exception:  # It needs the mask that the model gives it.
            return examine(with_masks=True)
    return examination


def _examine(
    layer: keras.Layer,
    name: str,
    is_whole: bool,
    example: Any,
    axes: Any,
    plan: Plan,
    options: dict,
) -> Examination:
    try:
        make_layer = copier(layer, with_weights=is_whole)
    except Exception as error:
        seen = "The layer could not be rebuilt from its config, so no copy of it could be checked."
        return Unmade(name, "config", seen, error)
    case = Case(make_layer, example, dynamic_axes=axes, **options)
    case.original = layer
    return Examination(case, plan, name)
