"""Whether a compiled layer does what the eager one does, call after call."""

import contextlib

import keras
import numpy as np

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._probing.comparing import difference
from kerasutils._probing.layer_outputs import first_layer_that_differs
from kerasutils.backends import backend
from kerasutils.testing._case import Case
from kerasutils.testing._checks import frozen
from kerasutils.testing._checks.base import Advice, Failure, Needs, Skip, check, going_on, phase
from kerasutils.testing._checks.freedom import Freedom, difference_on_average
from kerasutils.testing._checks.frozen import FROZEN
from kerasutils.testing._checks.records import CallRecord, record_calls
from kerasutils.testing._example import Example
from kerasutils.testing._watch import BLIND, calls_to, is_blind, stock_loop
from kerasutils.testing.portable import Compiled, Compiler, Harness

_NEEDS = Needs.CALL | Needs.STEADY | Needs.WEIGHTS
_LOSS_IN_LOOP = Advice(
    "a stock loop is traced on TensorFlow and JAX, and no loss can leave it. `fit` then fails or "
    "leaves the loss out.",
    "call `add_loss` after the loop, on its outputs or on a state that sums the loss. Or loop with "
    "`kerasutils.smart_scan`, which counts the loss of each step.",
)


@check(_NEEDS, tests=Needs.COMPILING, may_break=Needs.LOSSES)
def compiled(case: Case) -> None:
    for example in case.examples:
        _check_losses_in_loops(case, example)
    if not backend.part(Harness).compilers:
        for example in case.examples:
            frozen.check_eager_draws(record_calls(case, example, _eager(case, example)), 1e-3)
        raise Skip(
            'this backend runs layers eagerly; on torch, ask for "torch_compile" and "export"'
        )
    _compare_with_eager(case, backend.part(Harness).compilers)


@check(_NEEDS | Needs.COMPILING)
def torch_compile(case: Case) -> None:
    if not backend.part(Harness).optional_compilers:
        raise Skip("it concerns only the torch backend")
    _compare_with_eager(case, backend.part(Harness).optional_compilers)


@check(_NEEDS | Needs.COMPILING)
def tensor_training(case: Case) -> None:
    compilers = backend.part(Harness).compilers[:1] or (_eager(case, case.example),)
    _compare_with_eager(case, compilers, tensor_training=True)


def _check_losses_in_loops(case: Case, example: Example) -> None:
    layer = case.built_layer(example)
    for training in (False, True):
        with calls_to([keras.Layer.add_loss], lambda a: (a["self"], stock_loop())) as calls:
            example.run(layer, training)
        for _, (owner, loop) in calls:
            if loop := loop or case.loop:
                deed = "calls `add_loss`"
                if owner.activity_regularizer is not None:
                    deed += ", as an `activity_regularizer` does,"
                seen = f"`{type(owner).__name__}` {deed} inside {loop}, {phase(training)}."
                raise Failure(seen, _LOSS_IN_LOOP, Needs.COMPILING | Needs.LOSSES)
    if is_blind():
        case.gaps.append(BLIND.format("a loss that is added inside a stock loop"))


def _eager(case: Case, example: Example) -> Compiler:
    """Give the reference. Keeping JAX from tracing is slow, so that is done only if it would."""
    traces = []
    if backend.part(Harness).always_traced:
        layer = case.built_layer(example)
        with calls_to(backend.part(Harness).always_traced) as traces:
            for training in (False, True):
                example.run(layer, training)
    wrap = backend.part(Harness).uncompiled if traces or is_blind() else lambda function: function
    return Compiler("eager execution", False, lambda function, _: Compiled(wrap(function)))


def _compare_with_eager(
    case: Case, compilers: tuple[Compiler, ...], tensor_training: bool = False
) -> None:
    layer = case.built_layer()
    # Compilers reorder sums and approximate functions.
    tolerance = case.tolerance(layer, at_least=1e-3)
    if not all(inner.supports_jit for inner in flatten_layers(layer)):
        compilers = tuple(compiler for compiler in compilers if not compiler.is_jit)
        if not compilers:
            raise Skip("the layer sets `supports_jit = False`")
        case.notes.append("the layer sets `supports_jit = False`, so XLA was left out")
    for example in case.examples:
        expected = record_calls(case, example, _eager(case, example))
        freedom = Freedom.of(case, example)
        for compiler in compilers:
            actual = record_calls(case, example, compiler, tensor_training)
            with going_on(case):
                _compare(actual, expected, f"Under {compiler.name}", tolerance, freedom)


def _compare(
    actual: list[CallRecord],
    expected: list[CallRecord],
    under: str,
    tolerance: float,
    freedom: Freedom,
) -> None:
    def differs(outputs: list[np.ndarray], variables: list[np.ndarray], b: CallRecord) -> str:
        found = freedom.difference(outputs[:-1], b.outputs[:-1], tolerance)
        if not found and difference(outputs[-1:], b.outputs[-1:], tolerance):
            found = f"the layer's losses sum to {outputs[-1]:.4g}, not {b.outputs[-1]:.4g}"
        return found or difference(variables, b.after, tolerance, noun="variable")

    has_parted = False  # Whether other random numbers have left the two layers in other states.
    for number, (a, b) in enumerate(zip(actual, expected, strict=True), start=1):
        if has_parted and a.training:
            continue
        if has_parted:
            a.assign(b.before)
            found = differs(a.repeat(), a.values(), b)
        else:
            found = differs(a.outputs, a.after, b)
        if found and a.training and (a.draws_differently() or freedom.routes):
            frozen.check_variety(actual, expected, under)
            found, has_parted = difference_on_average(a, b, tolerance), True
        elif found:
            found += _first_layer(a, b, tolerance)
        if found:
            raise Failure(
                f"{under}, call {number} ({phase(a.training)}) differs from eager: {found}.",
                FROZEN if frozen.has_python_state(expected) else None,
            )
    frozen.check_attributes(actual, expected, under, tolerance)
    frozen.check_global_draws(actual, expected, under, tolerance)


def _first_layer(actual: CallRecord, expected: CallRecord, tolerance: float) -> str:
    with contextlib.suppress(Exception):  # The check has failed already. This only says more.
        inside = [call.layer_outputs(expected.before) for call in (actual, expected)]
        if sentence := first_layer_that_differs(inside[0], inside[1], tolerance):
            return f". {sentence.removesuffix('.')}"
    return ""
