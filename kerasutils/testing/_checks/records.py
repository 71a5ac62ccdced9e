"""A fixed sequence of calls of a fresh layer, eager or compiled, with all that each one changed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import is_seed_state
from kerasutils._probing.comparing import flat_arrays
from kerasutils._probing.layer_outputs import Output, layer_outputs
from kerasutils.testing._attributes import numbers_in
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import phase, step
from kerasutils.testing._example import Example, variables_of
from kerasutils.testing._generators import python_generators
from kerasutils.testing.portable import Compiler

_PHASES = (False, True, True, True, True, False)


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
    layer = case.used_layer(example)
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
        with step(f"under {compiler.name}, {phase(training)}"):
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
    with case.seeded():
        for training in _PHASES:
            before = calls[-1].after if calls else flat_arrays(variables)
            generators = python_generators(layer)
            outputs = run(training)
            record = CallRecord(
                training,
                outputs,
                before,
                flat_arrays(variables),
                numbers_in(layer),
                drew_globally=python_generators(layer) != generators,
                variables=variables,
                draws_differently=compiled(key_of(training)).draws_differently,
                repeat=functools.partial(run, training),
                look_inside=functools.partial(look_inside, training),
            )
            calls.append(record)
    return calls
