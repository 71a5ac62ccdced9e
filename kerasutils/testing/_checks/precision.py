"""Whether the numbers are sound in half precision and on a GPU."""

import contextlib
import functools
import re
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from kerasutils._probing.advice import Advice
from kerasutils._probing.comparing import difference, flat_arrays, floor_of
from kerasutils._probing.errors import reason_of
from kerasutils.testing._case import Case, is_float
from kerasutils.testing._checks.base import (
    Failure,
    Needs,
    Skip,
    check,
    continuing_after_skip,
    first_invalid,
    first_not_finite,
    not_finite,
    phase,
    stage,
)
from kerasutils.testing._checks.gradients import gradients_of, skip_without_gradients, train
from kerasutils.testing._example import Example
from kerasutils.testing.portable import harness
from kerasutils.utils import default_device, is_gpu_available

_FIXED_DTYPE = Advice(
    "a constant, a cast or a sublayer has a fixed dtype, whatever the layer's policy.",
    "cast to `self.compute_dtype`, make tensors with `dtype=x.dtype`, and pass `**kwargs` on to "
    "`Layer.__init__`.",
)
_DTYPE_SIGN = r"(?i)(?=.*(float16|half))(?=.*float(32)?\b)"
_HALF_LOSS = Advice(
    "the layer adds a loss in half precision, which Keras cannot sum with a float32 one here.",
    'write `self.add_loss(ops.cast(loss, "float32"))`.',
)
_RANGE = Advice(
    "the outputs are finite in float32, so a number is beyond the range of float16.",
    'compute that step in "float32", or scale it. float16 holds sizes from 6e-8 to 65,504.',
)


@check(Needs.CALL | Needs.DETERMINISTIC)
def mixed_precision(case: Case) -> None:
    has_trained, answers = False, {}
    for half in ("float16", "bfloat16"):
        with continuing_after_skip(case):
            answers[half] = [_run_in_half_precision(case, e, half) for e in case.examples]
            # A wrong dtype shows in either, so training in the narrower one is enough.
            if not has_trained:
                _train_in_half_precision(case, half)
                has_trained = True
    keras.config.set_dtype_policy("float32")
    if len(answers) == 2:
        for example, narrow, wide in zip(case.examples, *answers.values(), strict=True):
            _check_range(example.run(case.new_layer()), narrow, wide)


def _check_range(exact: list[np.ndarray], narrow: list[np.ndarray], wide: list[np.ndarray]) -> None:
    """Find an overflow that a later op hides, as `x / inf` does. bfloat16 has the range for it."""

    def share_far_off(y: np.ndarray, expected: np.ndarray) -> float:
        y, expected = y.astype("float64"), expected.astype("float64")
        with np.errstate(all="ignore"):
            return np.mean(np.abs(y - expected) > (np.abs(expected) + floor_of(expected) / 10) / 4)

    for position, (y, a, b) in enumerate(zip(exact, narrow, wide, strict=False)):
        is_comparable = y.size and y.shape == a.shape == b.shape and y.dtype.kind not in "OSU"
        if is_comparable and share_far_off(a, y) > 0.5 and share_far_off(b, y) < 0.1:
            raise Failure(
                f"Most of output {position} is far off under mixed_float16, though it is right "
                "under mixed_bfloat16.",
                _RANGE,
            )


def _layer_and_inputs(case: Case, example: Example, half: str) -> tuple[keras.Layer, list]:
    keras.config.set_dtype_policy(f"mixed_{half}")
    layer, inputs = case.new_layer(), example.tensors()
    if layer.compute_dtype == half:  # As they would come from the layer before.
        inputs = [ops.cast(x, half) if is_float(x) else x for x in inputs]
    return layer, inputs


@contextlib.contextmanager
def _given_kernels(case: Case, example: Example, half: str, differentiates: bool) -> Iterator[None]:
    """Turn an error into a skip, if the device only lacks a kernel."""
    try:
        yield
    except Failure as failure:
        if failure.__cause__ is None:
            raise
        layer, inputs = _layer_and_inputs(case, example, half)

        def call(inputs: list) -> list:
            if differentiates:
                return gradients_of(case, example, layer, [], inputs)
            return [example.flat_call(layer, inputs, training=flag) for flag in (False, True)]

        if harness().lacks_kernel(call, inputs):
            reason = reason_of(failure.__cause__)
            raise Skip(f"this device has no {half} kernel for one of the ops ({reason})") from None
        raise


def _run_in_half_precision(case: Case, example: Example, half: str) -> list[np.ndarray]:
    """Give the outputs of the first call, in inference."""
    (layer, inputs), answers = _layer_and_inputs(case, example, half), []
    for training in (False, True):
        where = f"under mixed_{half}, {phase(training)}"
        with _given_kernels(case, example, half, False), stage(where, _FIXED_DTYPE, _DTYPE_SIGN):
            arrays = example.run_new_signature(layer, list(map(ops.copy, inputs)), training)
        for position, y in enumerate(arrays):
            if layer.compute_dtype == half and is_float(y) and y.dtype.name != half:
                raise Failure(f"Output {position} is {y.dtype.name} {where}.", _FIXED_DTYPE)
        if first_not_finite(arrays) is not None:
            _check_finite(case, example, arrays, training, half, flat_arrays(inputs))
        answers.append(arrays)
    return answers[0]


def _check_finite(
    case: Case,
    example: Example,
    outputs: list[np.ndarray],
    training: bool,
    half: str,
    given: list[np.ndarray],
) -> None:
    """An output may hold a mask's minus infinities, if it holds some in float32 too."""
    keras.config.set_dtype_policy("float32")
    exact = example.run(case.new_layer(), training)
    keras.config.set_dtype_policy(f"mixed_{half}")
    if first_invalid(exact) is not None:
        raise Skip('the outputs are not finite in float32 either; see "outputs"')
    for position, (y, reference) in enumerate(zip(outputs, exact, strict=False)):
        first_bad = first_not_finite if first_not_finite([reference]) is None else first_invalid
        if first_bad([y]) is not None:
            seen = f"Output {position} holds NaN or infinity under mixed_{half}, {phase(training)}."
            advice = _RANGE if half == "float16" else None
            raise not_finite(given, Failure(seen, advice, same_as=("outputs",)))


def _train_in_half_precision(case: Case, half: str) -> None:
    skip_without_gradients()
    # As `fit` would run it on a CPU.
    jit = bool(harness().compilers) and harness().compilers[0].is_jit
    example = case.example
    steps = functools.partial(train, case, example, [example.batch] * 2, jit)
    try:
        with _given_kernels(case, example, half, differentiates=True):
            steps(f"in a training step under mixed_{half}")
    except Failure as failure:
        given = flat_arrays(_layer_and_inputs(case, example, half)[1])
        keras.config.set_dtype_policy("float32")
        try:
            steps("")
        except Failure:
            raise Skip('a training step fails in float32 too; see "training"') from None
        if (error := failure.__cause__) is None:
            raise not_finite(given, failure) from None
        if failure.advice is None and re.search(_DTYPE_SIGN, reason_of(error)):
            failure.advice = _HALF_LOSS if _has_half_loss(case, half) else _FIXED_DTYPE
        raise


def _has_half_loss(case: Case, half: str) -> bool:
    keras.config.set_dtype_policy(f"mixed_{half}")
    case.example.run(layer := case.new_layer(), training=True)
    return any(loss.dtype.name == half for loss in flat_arrays(layer.losses))


@check(Needs.CALL | Needs.DETERMINISTIC | Needs.WEIGHTS)
def gpu(case: Case) -> None:
    if not is_gpu_available():
        raise Skip("there is no GPU")
    device = default_device()
    with stage(f"on {device}"):
        on_gpu = case.perturbed_layer()
        actual = [example.run(on_gpu) for example in case.examples]
    # Under "cpu:0", Keras on torch copies each new weight, and the copy is no `Parameter`.
    with keras.device("cpu"), stage("on the CPU"):
        on_cpu = case.built_layer()
        on_cpu.set_weights(on_gpu.get_weights())
        expected = [example.run(on_cpu) for example in case.examples]
    for a, b in zip(actual, expected, strict=True):
        if found := difference(a, b, case.tolerance(on_gpu)):
            raise Failure(f"On {device}, {found} from what the CPU gives.")
