"""Whether a compiled layer does what the eager one does, call after call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils.backends import owner_of
from kerasutils.backends.harness import Compiled, Compiler, FlatFunction
from kerasutils.backends.keras_internals import flatten_layers
from kerasutils.testing._case import Case, Example, harness
from kerasutils.testing._checks.base import Advice, Failure, Skip, check, phase, step
from kerasutils.utils import is_symbolic_tensor
from kerasutils.utils._numbers import difference, flat_arrays, tolerance_for

_PHASES = (False, True, True, True, True, False)
_EAGER = Compiler(
    "eager execution", False, lambda function, _: Compiled(harness.uncompiled(function))
)
_FROZEN = Advice(
    "NumPy or Python randomness, or state kept outside the layer's own weights. A trace runs the "
    "Python code once and keeps what it saw.",
    "draw with `keras.random` and a `SeedGenerator` attribute, and keep state in "
    "`add_weight(trainable=False)`, changed with `assign`.",
)


class _Call(NamedTuple):
    training: bool
    outputs: list[np.ndarray]  # And last, the sum of the layer's losses.
    variables: list[np.ndarray]
    attributes: dict[str, np.ndarray]
    draws_differently: Callable[[], bool]


@check(
    "`call` needs the value of a tensor, in a Python `if`, in `int()` or in NumPy, or it draws "
    "random numbers without a `SeedGenerator`.",
    "branch with `kerasutils.smart_cond`, and compute with `keras.ops`.",
)
def compiled(case: Case) -> None:
    if not harness.compilers:
        raise Skip(
            'this backend runs layers eagerly; on torch, ask for "torch_compile" and "export"'
        )
    _compare_with_eager(case, harness.compilers)


@check(
    "`call` does something that `torch.compile` cannot trace or fall back on.",
    "compute with `keras.ops`, and keep state in weights.",
)
def torch_compile(case: Case) -> None:
    if not harness.optional_compilers:
        raise Skip("it concerns only the torch backend")
    _compare_with_eager(case, harness.optional_compilers)


@check(
    "a Python `if training:`, here or in a sublayer, has no value to go by.",
    "branch with `kerasutils.in_train_phase`, and give sublayers True or False inside each branch.",
)
def tensor_training(case: Case) -> None:
    _compare_with_eager(case, harness.compilers[:1] or (_EAGER,), tensor_training=True)


def _compare_with_eager(
    case: Case, compilers: tuple[Compiler, ...], tensor_training: bool = False
) -> None:
    layer = case.built_layer()
    tolerance = max(tolerance_for(layer), 1e-3)  # Compilers reorder sums and approximate functions.
    supports_jit = all(inner.supports_jit for inner in flatten_layers(layer))
    compilers = tuple(compiler for compiler in compilers if supports_jit or not compiler.is_jit)
    if not compilers:
        raise Skip("the layer sets `supports_jit = False`")
    for example in case.examples:
        expected = _record(case, example, _EAGER, tensor_training=False)
        for compiler in compilers:
            actual = _record(case, example, compiler, tensor_training)
            _compare(actual, expected, f"Under {compiler.name}", tolerance)


def _record(case: Case, example: Example, compiler: Compiler, tensor_training: bool) -> list[_Call]:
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
    calls = []
    with case.seeded():
        for training in _PHASES:
            run, draws_differently = steps[None if tensor_training else training]
            flag = [ops.convert_to_tensor(training)] * tensor_training
            with step(f"under {compiler.name}, {phase(training)}"):
                outputs = flat_arrays(run(example.tensors() + flag))
                state = flat_arrays(variables)
            calls.append(_Call(training, outputs, state, _attributes(layer), draws_differently))
    return calls


def _attributes(layer: keras.Layer) -> dict[str, np.ndarray]:
    """Read the numbers that a layer keeps outside its weights."""
    found = {}
    for position, inner in enumerate(flatten_layers(layer)):
        for name, value in vars(inner).items():
            is_number = isinstance(value, int | float) or owner_of(value).is_tensor(value)
            if is_number and not isinstance(value, keras.Variable):
                key = f"`{type(inner).__name__}.{name}`" + f" (layer {position})" * bool(position)
                found[key] = (
                    np.array(np.nan) if is_symbolic_tensor(value) else flat_arrays(value)[0]
                )
    return found


def _varies(calls: list[_Call]) -> bool:
    first, *others = (call.outputs for call in calls if call.training)
    return any(difference(outputs, first, 1e-6) for outputs in others)


def _compare(actual: list[_Call], expected: list[_Call], under: str, tolerance: float) -> None:
    for number, (a, b) in enumerate(zip(actual, expected, strict=True), start=1):
        found = difference(a.outputs[:-1], b.outputs[:-1], tolerance)
        if not found and difference(a.outputs[-1:], b.outputs[-1:], tolerance):
            found = f"the layer's losses sum to {a.outputs[-1]:.4g}, not {b.outputs[-1]:.4g}"
        found = found or difference(a.variables, b.variables, tolerance, noun="variable")
        if found and a.training and a.draws_differently():
            # From here on only the randomness itself can be compared.
            if _varies(expected) and not _varies(actual):
                raise Failure(f"{under}, training gives the same output at every call.", _FROZEN)
            break
        if found:
            raise Failure(
                f"{under}, call {number} ({phase(a.training)}) differs from eager: {found}.",
                _FROZEN,
            )
    # A counter may take a thousand steps to show in the output.
    for name, last in expected[-2].attributes.items():
        is_state = difference([last], [expected[-3].attributes.get(name, last)], 0)
        if is_state and difference(
            [actual[-2].attributes.get(name, np.array(np.nan))], [last], tolerance
        ):
            raise Failure(
                f"{under}, {name} does not change at each call, as it does eagerly.", _FROZEN
            )
