"""Finding the custom layers of a model, each with the arguments that it really gets."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.keras_internals import flatten_layers, get_mask
from kerasutils._core.arguments import as_int, summarize
from kerasutils._probing.batches import Axis, Batch, declared_inputs
from kerasutils._probing.comparing import flat_arrays
from kerasutils._trace.listening import CallListener, observing_calls
from kerasutils.backends import owner_of
from kerasutils.backends.trace import Purpose
from kerasutils.testing._case import Case, isolated
from kerasutils.testing._checks.base import first_not_finite, is_stock
from kerasutils.testing._checks.config import settings
from kerasutils.testing._checks.saving import custom_objects
from kerasutils.testing._checks.sizes import other_lengths
from kerasutils.testing._example import Arguments, Example
from kerasutils.testing._suite import CheckSuite, PlaceholderSuite, Plan, plan_checks
from kerasutils.testing.portable import harness

# A model's outputs rightly end a mask, and stay float32 under mixed precision.
_ONLY_FOR_LAYERS = ("masks", "mixed_precision")


class CapturedCall(NamedTuple):
    layer: keras.Layer
    args: tuple  # With arrays in place of tensors.
    kwargs: dict[str, Any]  # With the masks that Keras fills in.
    outputs: list[np.ndarray]  # Empty if the call raised.
    is_in_rnn: bool  # Whether it was made in the loop of a recurrent layer.


class CapturedRun(NamedTuple):
    calls: list[CapturedCall]  # In the order that they ended.
    has_ended: bool  # If not, the model raised, and its checks will say why.


def _is_tensor(x: Any) -> bool:
    return owner_of(x).is_tensor(x)


def _to_host(x: Any) -> Any:
    return flat_arrays(x)[0] if _is_tensor(x) else x


def _filled_masks(layer: keras.Layer, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give the arguments in which Keras hands `call` the masks of its inputs."""
    parameters = inspect.signature(layer.call).parameters
    given = dict(zip(parameters, args, strict=False)) | kwargs
    inputs = {k: x for k, x in given.items() if any(map(_is_tensor, keras.tree.flatten(x)))}
    masks = {
        f"{name}_mask" if len(inputs) > 1 else "mask": keras.tree.map_structure(get_mask, x)
        for name, x in inputs.items()
    }
    return {name: x for name, x in masks.items() if name in parameters and given.get(name) is None}


class _Recorder(CallListener):
    def __init__(self) -> None:
        self.calls: list[CapturedCall] = []
        self._running: list[keras.Layer] = []

    def around(self, layer: keras.Layer, run: Callable, args: tuple, kwargs: dict) -> Any:
        if any(owner_of(x).is_symbolic(x) for x in keras.tree.flatten((args, kwargs))):
            return run(*args, **kwargs)
        arguments = args, kwargs | _filled_masks(layer, args, kwargs)
        host_args, host_kwargs = keras.tree.map_structure(_to_host, arguments)
        is_in_rnn = any(isinstance(x, keras.layers.RNN) and not x.unroll for x in self._running)
        call = CapturedCall(layer, host_args, host_kwargs, [], is_in_rnn)
        self._running.append(layer)
        try:
            result = run(*args, **kwargs)
            call.outputs.extend(flat_arrays(list(filter(_is_tensor, keras.tree.flatten(result)))))
            return result
        finally:
            self._running.pop()
            self.calls.append(call)


def calls_in(model: keras.Layer, run: Callable[[], Any]) -> CapturedRun:
    """Give the calls that `run` makes of `model` and its layers. The model keeps its state."""
    hearing = observing_calls(recorder := _Recorder(), model, Purpose.CHECK)
    with hearing, contextlib.suppress(Exception), keras.StatelessScope():
        harness().uncompiled(lambda _: run())([])
        return CapturedRun(recorder.calls, has_ended=True)
    return CapturedRun(recorder.calls, has_ended=False)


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


def example_of(call: CapturedCall, with_masks: bool = False) -> Arguments:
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


def suites_for_model(
    model: keras.Layer,
    example: Any,
    dynamic_axes: Any,
    selection: dict[str, Any],
    expected_failures: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[CheckSuite]:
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
        found: list[tuple[list[keras.Layer], CheckSuite]] = []
        for calls in runs.distinct_calls():
            layers = [call.layer for call in calls]
            found.append((layers, _suite_for_calls(calls, runs, plan_for(layers), options)))
        whole = plan_for([model])._replace(
            names=[n for n in plan.names if n not in _ONLY_FOR_LAYERS]
        )
        found.append(
            (
                [model],
                _suite_for_copies(model, model.name, True, runs.data, runs.axes, whole, options),
            )
        )
    for layers, suite in found:
        inside = set(map(id, flatten_layers(layers[0])[1:]))
        suite.inner = [
            other for own, other in found if inside & set(map(id, own)) and other is not suite
        ]
    called = {id(layer) for layers, _ in found for layer in layers}
    idle = [x for x in flatten_layers(model) if not is_stock(x) and id(x) not in called]
    never = [
        PlaceholderSuite(layer.name, "outputs", "the model did not call it on the example", None)
        for layer in idle
    ]
    return [*never, *(suite for _, suite in found)]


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

    def _trial(self, batch: Batch, axis: Axis) -> tuple[int, list[CapturedCall]]:
        """Run the model at another size: one that it takes, or else the one that gets furthest."""
        size, runs = batch.size(axis), []
        for new in [size + 1] if axis.name == "batch" else other_lengths(batch, axis):
            calls, has_ended = self._run(batch.resized(axis, new), False)
            if has_ended:
                return new, calls
            runs.append((new, calls))
        return max(runs, key=lambda run: len(run[1]))

    def _run(self, batch: Batch, training: bool) -> CapturedRun:
        return calls_in(
            self._model, functools.partial(self._example.run, self._model, training, batch)
        )

    def distinct_calls(self) -> list[list[CapturedCall]]:
        """Group the first call of each custom layer with those of layers that are just like it."""
        groups: dict[str, list[CapturedCall]] = {}
        seen = {id(self._model)}
        for call in self.calls:
            if id(call.layer) not in seen and not is_stock(call.layer):
                seen.add(id(call.layer))
                groups.setdefault(_fingerprint(call), []).append(call)
        return list(groups.values())


def _fingerprint(call: CapturedCall) -> str:
    try:
        config = config_without("name", call.layer.get_config(), lambda x: isinstance(x, str))
    except Exception:  # The "config" check reports this.
        config = id(call.layer)
    arguments = keras.tree.map_structure(summarize, (call.args, call.kwargs))
    # The settings too, since a config may leave out just what tells two layers apart.
    layer = call.layer
    use = arguments, call.is_in_rnn, first_not_finite(_arrays_of(call)) is None
    return repr((id(type(layer)), config, settings(layer), layer.dtype_policy.name, use))


def _arrays_of(call: CapturedCall) -> list[np.ndarray]:
    return [x for x in keras.tree.flatten((call.args, call.kwargs)) if isinstance(x, np.ndarray)]


def _suite_for_calls(
    calls: list[CapturedCall], runs: _Runs, plan: Plan, options: dict
) -> CheckSuite:
    call, name = calls[0], ", ".join(dict.fromkeys(call.layer.name for call in calls))

    def suite_for(with_masks: bool) -> CheckSuite:
        def own_example(others: list[CapturedCall]) -> Arguments | None:
            return next((example_of(c, with_masks) for c in others if c.layer is call.layer), None)

        trials = [(axis, old, new, own_example(others)) for axis, old, new, others in runs.trials]
        example = example_of(call, with_masks)
        axes = dynamic_axes_of(example, trials)
        found = _suite_for_copies(call.layer, name, False, example, axes, plan, options)
        if not isinstance(found, PlaceholderSuite):
            found.case.is_in_rnn = call.is_in_rnn
        return found

    if not _arrays_of(call):
        return PlaceholderSuite(name, "outputs", "it is called with no tensor", None)
    suite = suite_for(with_masks=False)
    has_masks = len(keras.tree.flatten(example_of(call, True)._by_name())) > len(
        keras.tree.flatten(example_of(call)._by_name())
    )
    if has_masks and call.outputs and not isinstance(suite, PlaceholderSuite):
        try:
            suite.case.built_layer()
        except Exception:  # It needs the mask that the model gives it.
            return suite_for(with_masks=True)
    return suite


def _suite_for_copies(
    layer: keras.Layer,
    name: str,
    is_whole: bool,
    example: Any,
    axes: Any,
    plan: Plan,
    options: dict,
) -> CheckSuite:
    try:
        make_layer = copier(layer, with_weights=is_whole)
    except Exception as error:
        seen = "The layer could not be rebuilt from its config, so no copy of it could be checked."
        return PlaceholderSuite(name, "config", seen, error)
    case = Case(make_layer, example, dynamic_axes=axes, **options)
    case.original = layer
    return CheckSuite(case, plan, name)
