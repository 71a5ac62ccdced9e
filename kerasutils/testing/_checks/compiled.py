"""Whether a compiled layer does what the eager one does, call after call."""

import contextlib
import itertools
import random
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from kerasutils._compat.frames import is_hidden_by_profiler
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._probing.comparing import difference
from kerasutils._probing.layer_outputs import first_layer_that_differs
from kerasutils.testing._case import Case
from kerasutils.testing._checks.base import (
    Advice,
    Failure,
    Needs,
    Skip,
    check,
    continuing_after_skip,
    phase,
)
from kerasutils.testing._checks.probes import as_python
from kerasutils.testing._checks.records import (
    AllowedDifferences,
    CallRecord,
    difference_on_average,
    record_calls,
)
from kerasutils.testing._example import Example
from kerasutils.testing._introspection import (
    HIDDEN_BY_PROFILER,
    WatchedCall,
    calls_to,
)
from kerasutils.testing.portable import Compiled, Compiler, harness

_NEEDS = Needs.CALL | Needs.DETERMINISTIC | Needs.WEIGHTS
_STOCK_LOOPS = (
    keras.layers.RNN.inner_loop,
    ops.fori_loop,
    ops.map,
    ops.scan,
    ops.vectorized_map,
    ops.while_loop,
)
_LOSS_IN_LOOP = Advice(
    "a stock loop is traced on TensorFlow and JAX, and no loss can leave it. `fit` then fails or "
    "leaves the loss out.",
    "call `add_loss` after the loop, on its outputs or on a state that sums the loss. Or loop with "
    "`kerasutils.smart_scan`, which counts the loss of each step.",
)
_FROZEN = Advice(
    "NumPy or Python randomness, or state kept outside the layer's own weights. A trace runs the "
    "Python code once and keeps what it saw.",
    "draw with `keras.random` and a `SeedGenerator` attribute, and keep state in "
    "`add_weight(trainable=False)`, changed with `assign`.",
)
_DRAWS = 200
# The words of a Mersenne Twister's state that come out as all zeros and as all ones.
_LOWEST, _HIGHEST = 0, 0x12DD9BB3
_FORCED_WORDS = 16


@check(_NEEDS, tests=Needs.COMPILING, may_break=Needs.LOSSES)
def compiled(case: Case) -> None:
    for example in case.examples:
        _check_losses_in_loops(case, example)
    if not harness().compilers:
        for example in case.examples:
            _check_eager_draws(record_calls(case, example, _eager(case, example)), 1e-3)
        raise Skip(
            'this backend runs layers eagerly; on torch, ask for "torch_compile" and "export"'
        )
    _compare_with_eager(case, harness().compilers)


@check(_NEEDS | Needs.COMPILING)
def torch_compile(case: Case) -> None:
    if not harness().optional_compilers:
        raise Skip("it concerns only the torch backend")
    _compare_with_eager(case, harness().optional_compilers)


@check(_NEEDS | Needs.COMPILING)
def tensor_training(case: Case) -> None:
    compilers = harness().compilers[:1] or (_eager(case, case.example),)
    _compare_with_eager(case, compilers, tensor_training=True)


def _check_losses_in_loops(case: Case, example: Example) -> None:
    layer = case.built_layer(example)
    for training in (False, True):
        with calls_to([keras.Layer.add_loss, *_STOCK_LOOPS]) as calls:
            example.run(layer, training)
        for call in (call for call in calls if call.name == "add_loss"):
            if loop := _loop_around(case, call):
                owner = call.arguments["self"]
                deed = "calls `add_loss`"
                if owner.activity_regularizer is not None:
                    deed += ", as an `activity_regularizer` does,"
                seen = f"`{type(owner).__name__}` {deed} inside {loop}, {phase(training)}."
                raise Failure(seen, _LOSS_IN_LOOP, Needs.COMPILING | Needs.LOSSES)
    if is_hidden_by_profiler():
        case.untested.append(HIDDEN_BY_PROFILER.format("a loss that is added inside a stock loop"))


def _loop_around(case: Case, call: WatchedCall) -> str | None:
    for outer in reversed(call.within):
        if outer.name != "inner_loop":
            return f"the body of `keras.ops.{outer.name}`"
        if not outer.arguments["self"].unroll:
            return "an RNN cell"
    return "an RNN cell" if case.is_in_rnn else None


def _eager(case: Case, example: Example) -> Compiler:
    wrap = as_python(case, example)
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
        allowed = AllowedDifferences.of(case, example)
        for compiler in compilers:
            actual = record_calls(case, example, compiler, tensor_training)
            with continuing_after_skip(case):
                _compare(actual, expected, f"Under {compiler.name}", tolerance, allowed)


def _compare(
    actual: list[CallRecord],
    expected: list[CallRecord],
    under: str,
    tolerance: float,
    allowed: AllowedDifferences,
) -> None:
    def differs(outputs: list[np.ndarray], variables: list[np.ndarray], b: CallRecord) -> str:
        found = allowed.difference(outputs[:-1], b.outputs[:-1], tolerance)
        if not found and difference(outputs[-1:], b.outputs[-1:], tolerance):
            found = f"the layer's losses sum to {outputs[-1]:.4g}, not {b.outputs[-1]:.4g}"
        return found or difference(variables, b.after, tolerance, noun="variable")

    has_diverged = False  # Whether other random numbers have left the two layers in other states.
    for number, (a, b) in enumerate(zip(actual, expected, strict=True), start=1):
        if has_diverged and a.training:
            continue
        if has_diverged:
            a.assign(b.before)
            found = differs(a.repeat(), a.values(), b)
        else:
            found = differs(a.outputs, a.after, b)
        if found and a.training and (a.draws_differently() or allowed.routes):
            _check_variety(actual, expected, under)
            found, has_diverged = difference_on_average(a, b, tolerance), True
        elif found:
            found += _first_layer(a, b, tolerance)
        if found:
            raise Failure(
                f"{under}, call {number} ({phase(a.training)}) differs from eager: {found}.",
                _FROZEN if _has_python_state(expected) else None,
            )
    _check_attributes(actual, expected, under, tolerance)
    _check_global_draws(actual, expected, under, tolerance)


def _first_layer(actual: CallRecord, expected: CallRecord, tolerance: float) -> str:
    with contextlib.suppress(Exception):  # The check has failed already. This only says more.
        inside = [call.layer_outputs(expected.before) for call in (actual, expected)]
        if sentence := first_layer_that_differs(inside[0], inside[1], tolerance):
            return f". {sentence.removesuffix('.')}"
    return ""


def _check_attributes(
    actual: list[CallRecord], expected: list[CallRecord], under: str, tolerance: float
) -> None:
    """Look at Python state directly, since a counter may take many steps to reach the output."""
    for name, last in expected[-2].attributes.items():
        is_state = difference([last], [expected[-3].attributes.get(name, last)], 0)
        if is_state and difference(
            [actual[-2].attributes.get(name, np.array(np.nan))], [last], tolerance
        ):
            raise Failure(
                f"{under}, `{name}` does not change at each call, as it does eagerly.", _FROZEN
            )


def _check_variety(actual: list[CallRecord], expected: list[CallRecord], under: str) -> None:
    """Fail if the compiled output never changes, though the eager one often does."""
    if any(_changes(actual[-2], _DRAWS)):
        return
    if sum(_changes(expected[-2], 32)) >= 8:
        raise Failure(f"{under}, training gives the same output at every call.", _FROZEN)


def _check_global_draws(
    actual: list[CallRecord], expected: list[CallRecord], under: str, tolerance: float
) -> None:
    """Fail if a global generator changes the eager output, but not the compiled one."""
    for compiled, eager in zip(actual[-2:], expected[-2:], strict=True):
        if compiled.drew_globally or not eager.drew_globally:
            continue
        matters = _python_draws_matter(eager, tolerance)
        if matters and not _python_draws_matter(compiled, tolerance):
            raise Failure(
                f"{under}, a draw from Python's or NumPy's generator {phase(eager.training)} is "
                "made only once. Eagerly it is made at each call, and changes the output.",
                _FROZEN,
            )


def _check_eager_draws(calls: list[CallRecord], tolerance: float) -> None:
    """With no compiler at hand, fail on a draw that any compiler would make only once."""
    for call in calls[-2:]:
        if call.drew_globally and _python_draws_matter(call, tolerance):
            raise Failure(
                f"A draw from Python's or NumPy's generator {phase(call.training)} changes the "
                "output. On TensorFlow and JAX, and in an export, it would be made only once.",
                _FROZEN,
            )


def _has_python_state(calls: list[CallRecord]) -> bool:
    """Whether eager calls draw from a Python generator, or change a number in an attribute."""
    before, after = calls[-3].attributes, calls[-2].attributes
    changes = (difference([x], [before.get(name, x)], 0) for name, x in after.items())
    return any(call.drew_globally for call in calls[2:]) or any(changes)


def _changes(call: CallRecord, times: int) -> Iterator[bool]:
    """Repeat a call, and say each time whether it gave something else than the time before."""
    for before, after in itertools.pairwise(call.repeat() for _ in range(times + 1)):
        yield bool(difference(after, before, 1e-6))


def _python_draws_matter(call: CallRecord, tolerance: float) -> bool:
    """Whether a call ever gives another answer. The extreme draws show even a rare branch."""

    def answer(word: int | None) -> list[np.ndarray]:
        call.assign(call.before)  # Seed generators too, so only other randomness is left.
        if word is not None:
            _force_next_draws(word)
        return call.repeat()

    answers = map(answer, [*[None] * _DRAWS, _LOWEST, _HIGHEST])
    return any(difference(b, a, tolerance) for a, b in itertools.pairwise(answers))


def _force_next_draws(word: int) -> None:
    """Have the next few uniform draws of the global generators give the lowest or highest value."""
    version, state, _ = random.getstate()
    words = (word,) * _FORCED_WORDS + state[_FORCED_WORDS:-1]
    random.setstate((version, (*words, 0), None))
    np.random.set_state(("MT19937", np.array(words, "uint32"), 0, 0, 0.0))
