"""Recording a fixed sequence of calls, eager or compiled, and comparing two such records."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._compat.frames import is_hidden_by_profiler
from kerasutils._compat.keras_internals import is_seed_state
from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils._probing.layer_outputs import Output, layer_outputs
from kerasutils._trace.listening import Listener, Site, listening
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import Skip, phase, stage
from kerasutils.testing._example import Example, variables_of
from kerasutils.testing._introspection import (
    HIDDEN_BY_PROFILER,
    calls_to,
    numbers_in,
    python_generators,
)
from kerasutils.testing.portable import Compiler

_PHASES = (False, True, True, True, True, False)
_SAMPLES = 32
_STANDARD_ERRORS = 7  # Chance parts two means this far less than once in a hundred million times.


class CallRecord(NamedTuple):
    training: bool
    outputs: list[np.ndarray]  # And last, the sum of the layer's losses.
    before: list[np.ndarray]  # The values of `variables`.
    after: list[np.ndarray]
    attributes: dict[str, np.ndarray]
    drew_globally: bool  # From a generator of Python's or NumPy's.
    variables: list[keras.Variable]
    draws_differently: Callable[[], bool]
    repeat: Callable[[], list[np.ndarray]]  # Calls the layer once more, with no new trace.
    look_inside: Callable[[], dict[Output, np.ndarray]]  # The same, with a trace of its own.

    def values(self) -> list[np.ndarray]:
        return flat_arrays(self.variables)

    def assign(self, values: list[np.ndarray], with_seeds: bool = True) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            if with_seeds or not is_seed_state(variable):
                variable.assign(value.copy())

    def layer_outputs(self, values: list[np.ndarray]) -> dict[Output, np.ndarray]:
        """Give the output of each layer call, when the variables start from `values`."""
        self.assign(values)
        return self.look_inside()


def record_calls(
    case: Case, example: Example, compiler: Compiler, tensor_training: bool = False
) -> list[CallRecord]:
    """`tensor_training` passes `training` as the last input, so one trace serves both phases."""
    layer = case.perturbed_layer(example)
    variables = variables_of(layer)

    def call(training: bool | None, inputs: list[Any]) -> list[Any]:
        flag, inputs = (inputs[-1], inputs[:-1]) if training is None else (training, inputs)
        outputs = example.flat_call(layer, inputs, training=flag)
        losses = [ops.sum(ops.cast(loss, "float32")) for loss in layer.losses]
        return [*outputs, sum(losses, ops.zeros((), "float32"))]

    @functools.cache
    def compiled(training: bool | None) -> Any:
        return compiler.compile(lambda inputs: call(training, inputs), variables)

    def key_of(training: bool) -> bool | None:
        return None if tensor_training else training

    def inputs_for(training: bool) -> list[Any]:
        return example.tensors() + [ops.convert_to_tensor(training)] * tensor_training

    def run(training: bool) -> list[np.ndarray]:
        with stage(f"under {compiler.name}, {phase(training)}"):
            return flat_arrays(compiled(key_of(training)).run(inputs_for(training)))

    def look_inside(training: bool) -> dict[Output, np.ndarray]:
        names: list[Output] = []

        def every_output(inputs: list[Any]) -> list[Any]:
            found = layer_outputs(layer, lambda: call(key_of(training), inputs))
            names[:] = found
            return list(found.values())

        with case.seeded():
            tensors = compiler.compile(every_output, variables).run(inputs_for(training))
        return dict(zip(names, flat_arrays(tensors), strict=True))

    calls: list[CallRecord] = []
    read_generators = python_generators(layer)
    with case.seeded():
        for training in _PHASES:
            before = calls[-1].after if calls else flat_arrays(variables)
            generators = read_generators()
            outputs = run(training)
            record = CallRecord(
                training,
                outputs,
                before,
                flat_arrays(variables),
                numbers_in(layer),
                drew_globally=read_generators() != generators,
                variables=variables,
                draws_differently=compiled(key_of(training)).draws_differently,
                repeat=functools.partial(run, training),
                look_inside=functools.partial(look_inside, training),
            )
            calls.append(record)
    return calls


class _Kinds(Listener):
    def __init__(self) -> None:
        self.seen: set[str] = set()

    def began(self, site: Site) -> None:
        self.seen.add(site.kind)


class AllowedDifferences(NamedTuple):
    is_unsorted: bool  # It calls `top_k(sorted=False)`, whose order is each kernel's own.
    routes: bool  # It may draw in a routed branch, which gets its rows in other batches.

    @classmethod
    def of(cls, case: Case, example: Example) -> "AllowedDifferences":
        layer = case.built_layer(example)
        with listening(kinds := _Kinds()), calls_to([ops.top_k]) as calls:
            example.run(layer, training=True)
        is_unsorted = any(not call.arguments["sorted"] for call in calls)
        return cls(is_unsorted, "route" in kinds.seen and any(map(is_seed_state, layer.variables)))

    def difference(
        self, actual: list[np.ndarray], expected: list[np.ndarray], tolerance: float
    ) -> str:
        found = difference(actual, expected, tolerance)
        if found and not difference(_sorted(actual), _sorted(expected), tolerance):
            if is_hidden_by_profiler():
                raise Skip(
                    HIDDEN_BY_PROFILER.format(
                        "whether the outputs' order comes from an unsorted `top_k`"
                    )
                )
            return "" if self.is_unsorted else found
        return found


def _sorted(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Sort all that belongs to one example."""
    return [
        np.sort(x.reshape(len(x) if x.ndim > 1 else 1, -1).astype("float64"))
        if x.size and x.dtype.kind not in "OSU"
        else x
        for x in arrays
    ]


def difference_on_average(actual: CallRecord, expected: CallRecord, tolerance: float) -> str:
    """Compare two calls that draw other numbers. What no draw reaches must still match closely."""
    states = zip(actual.variables, expected.before, expected.after, actual.after, strict=True)
    changed = [
        position
        for position, (variable, before, *after) in enumerate(states)
        if not is_seed_state(variable) and difference(after, [before, before], 0)
    ]
    if [y.shape for y in actual.outputs] != [y.shape for y in expected.outputs]:
        raise Skip("the layer draws other numbers once it is compiled, and gives other shapes")

    def sample(call: CallRecord) -> list[np.ndarray]:
        call.assign(expected.before, with_seeds=False)
        outputs = [y.astype("float64") for y in call.repeat()]
        # The mean size of an output varies far less than any one element.
        sizes = [np.abs(y).sum() / max(y.size, 1) for y in outputs[:-1]]
        values = call.values() if changed else []
        return [*outputs, np.array(sizes), *(values[i].astype("float64") for i in changed)]

    ours, theirs = (
        list(map(np.array, zip(*(sample(call) for _ in range(_SAMPLES)), strict=True)))
        for call in (actual, expected)
    )
    if all((x == x[0]).all() for x in ours + theirs) and not expected.drew_globally:
        raise Skip("the layer draws the same numbers at each call, but others once it is compiled")
    nouns = [f"output {position}" for position in range(len(actual.outputs) - 1)]
    nouns += ["the sum of the losses", "the mean size of an output"]
    nouns += [f"the variable `{actual.variables[position].path}`" for position in changed]
    for noun, a, b in zip(nouns, ours, theirs, strict=True):
        with np.errstate(all="ignore"):
            chance = _STANDARD_ERRORS * np.sqrt((a.var(0) + b.var(0)) / (_SAMPLES - 1))
            by_chance = np.nan_to_num(np.clip(a.mean(0) - b.mean(0), -chance, chance))
        if found := difference([a.mean(0) - by_chance], [np.asarray(b.mean(0))], tolerance):
            return f"over {_SAMPLES} draws, {noun} {found.removeprefix('output 0 ')} beyond chance"
    return ""
