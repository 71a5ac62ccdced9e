"""Whether a compiled layer does what the eager one does, call after call."""

import functools
from typing import Any

import numpy as np
from keras import ops

from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils.backends import backend
from kerasutils.backends.keras_internals import flatten_layers
from kerasutils.backends.portable.harness import Compiled, Compiler, FlatFunction
from kerasutils.testing._case import Case
from kerasutils.testing._checks import frozen
from kerasutils.testing._checks.base import Failure, Needs, Skip, check, phase, step
from kerasutils.testing._checks.freedom import Freedom
from kerasutils.testing._checks.frozen import FROZEN, CallRecord
from kerasutils.testing._example import Example

_PHASES = (False, True, True, True, True, False)
_EAGER = Compiler(
    "eager execution", False, lambda function, _: Compiled(backend.harness.uncompiled(function))
)


@check(Needs.CALL | Needs.STEADY | Needs.WEIGHTS, tests=Needs.COMPILING)
def compiled(case: Case) -> None:
    if not backend.harness.compilers:
        for example in case.examples:
            frozen.check_eager_draws(_record(case, example, _EAGER, tensor_training=False), 1e-3)
        raise Skip(
            'this backend runs layers eagerly; on torch, ask for "torch_compile" and "export"'
        )
    _compare_with_eager(case, backend.harness.compilers)


@check(Needs.CALL | Needs.STEADY | Needs.WEIGHTS | Needs.COMPILING)
def torch_compile(case: Case) -> None:
    if not backend.harness.optional_compilers:
        raise Skip("it concerns only the torch backend")
    _compare_with_eager(case, backend.harness.optional_compilers)


@check(Needs.CALL | Needs.STEADY | Needs.WEIGHTS | Needs.COMPILING)
def tensor_training(case: Case) -> None:
    _compare_with_eager(case, backend.harness.compilers[:1] or (_EAGER,), tensor_training=True)


def _compare_with_eager(
    case: Case, compilers: tuple[Compiler, ...], tensor_training: bool = False
) -> None:
    layer = case.built_layer()
    # Compilers reorder sums and approximate functions.
    tolerance = case.tolerance(layer, at_least=1e-3)
    supports_jit = all(inner.supports_jit for inner in flatten_layers(layer))
    compilers = tuple(compiler for compiler in compilers if supports_jit or not compiler.is_jit)
    if not compilers:
        raise Skip("the layer sets `supports_jit = False`")
    for example in case.examples:
        expected = _record(case, example, _EAGER, tensor_training=False)
        freedom = Freedom.of(case, example)
        for compiler in compilers:
            actual = _record(case, example, compiler, tensor_training)
            _compare(actual, expected, f"Under {compiler.name}", tolerance, freedom)


def _record(
    case: Case, example: Example, compiler: Compiler, tensor_training: bool
) -> list[CallRecord]:
    """Make a layer, and note all that a fixed sequence of calls gives and changes."""
    layer = case.built_layer()
    if example is not case.example:
        with case.seeded():
            example.run(layer)
    variables = [*layer.variables, *layer.metrics_variables]

    def function(training: bool | None) -> FlatFunction:
        def call(inputs: list[Any]) -> list[Any]:
            flag, inputs = (inputs[-1], inputs[:-1]) if training is None else (training, inputs)
            outputs = example.flat_call(layer, inputs, training=flag)
            losses = [ops.sum(ops.cast(loss, "float32")) for loss in layer.losses]
            return [*outputs, sum(losses, ops.zeros((), "float32"))]

        return call

    keys = [None] if tensor_training else [False, True]
    steps = {key: compiler.compile(function(key), variables) for key in keys}

    def run(training: bool) -> list[np.ndarray]:
        flag = [ops.convert_to_tensor(training)] * tensor_training
        with step(f"under {compiler.name}, {phase(training)}"):
            compiled = steps[None if tensor_training else training]
            return flat_arrays(compiled.run(example.tensors() + flag))

    def rewind() -> None:
        for variable, value in zip(variables, calls[-1].variables, strict=True):
            variable.assign(value)

    calls: list[CallRecord] = []
    with case.seeded():
        for training in _PHASES:
            generators = frozen.python_generators(layer)
            outputs = run(training)
            call = CallRecord(
                training,
                outputs,
                flat_arrays(variables),
                frozen.attributes(layer),
                drew_globally=frozen.python_generators(layer) != generators,
                draws_differently=steps[None if tensor_training else training].draws_differently,
                repeat=functools.partial(run, training),
                rewind=rewind,
            )
            calls.append(call)
    return calls


def _compare(
    actual: list[CallRecord],
    expected: list[CallRecord],
    under: str,
    tolerance: float,
    freedom: Freedom,
) -> None:
    for number, (a, b) in enumerate(zip(actual, expected, strict=True), start=1):
        found = freedom.difference(a.outputs[:-1], b.outputs[:-1], tolerance)
        if not found and difference(a.outputs[-1:], b.outputs[-1:], tolerance):
            found = f"the layer's losses sum to {a.outputs[-1]:.4g}, not {b.outputs[-1]:.4g}"
        found = found or difference(a.variables, b.variables, tolerance, noun="variable")
        if found and a.training and (a.draws_differently() or freedom.routes):
            # From here on only the randomness itself can be compared.
            frozen.check_variety(actual, expected, under)
            break
        if found:
            raise Failure(
                f"{under}, call {number} ({phase(a.training)}) differs from eager: {found}.",
                FROZEN if frozen.has_python_state(expected) else None,
            )
    frozen.check_attributes(actual, expected, under, tolerance)
    frozen.check_global_draws(actual, expected, under, tolerance)
