"""Whether the numbers are sound in half precision and on a GPU."""

import functools
import re

import keras
from keras import ops

from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils.backends import backend
from kerasutils.testing._case import Case, is_float
from kerasutils.testing._causes import Advice
from kerasutils.testing._checks.base import (
    Failure,
    Needs,
    Skip,
    check,
    first_not_finite,
    phase,
    step,
)
from kerasutils.testing._checks.training import train
from kerasutils.testing._errors import reason_of
from kerasutils.utils import default_device, is_gpu_available

_NO_KERNEL = re.compile(
    r"not implemented for '(Half|BFloat16)'|No OpKernel|Could not find device"
    r"|precision '\w+' is not supported"
)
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


def skip_unless_steady(case: Case, layer: keras.Layer) -> None:
    if difference(case.example.run(layer), case.example.run(layer), 1e-5):
        raise Skip(
            'inference changes from call to call, so there is nothing to compare; see "outputs"'
        )


@check()
def mixed_precision(case: Case) -> None:
    finite = first_not_finite(case.example.run(case.new_layer())) is None
    missing: list[str] = []
    for half in ("float16", "bfloat16"):
        keras.config.set_dtype_policy(f"mixed_{half}")
        try:
            _run_in_half_precision(case, half, finite)
            # A wrong dtype shows in either, so training in the narrower one is enough.
            if half == "float16" or missing:
                _train_in_half_precision(case, half)
        except Failure as failure:
            if not _NO_KERNEL.search(str(failure.__cause__)):
                raise
            missing.append(half)
    if len(missing) == 2:
        raise Skip("the framework has no half-precision kernel on this device for one of the ops")


def _run_in_half_precision(case: Case, half: str, finite: bool) -> None:
    layer = case.new_layer()
    for example in case.examples:
        for training in (False, True):
            where = f"under mixed_{half}, {phase(training)}"
            inputs = example.tensors()
            if layer.compute_dtype == half:  # As they would come from the layer before.
                inputs = [ops.cast(x, half) if is_float(x) else x for x in inputs]
            with step(where, _FIXED_DTYPE, _DTYPE_SIGN):
                arrays = flat_arrays(example.call(layer, inputs, training=training))
            for position, y in enumerate(arrays):
                if layer.compute_dtype == half and is_float(y) and y.dtype.name != half:
                    raise Failure(f"Output {position} is {y.dtype.name} {where}.", _FIXED_DTYPE)
            if finite and (bad := first_not_finite(arrays)) is not None:
                raise Failure(
                    f"Output {bad} holds NaN or infinity {where}.",
                    _RANGE if half == "float16" else None,
                )


def _train_in_half_precision(case: Case, half: str) -> None:
    if not backend.harness.has_gradients:
        return
    # As `fit` would run it on a CPU.
    jit = bool(backend.harness.compilers) and backend.harness.compilers[0].is_jit
    steps = functools.partial(train, case, [case.example.batch] * 2, jit)
    try:
        steps(f"in a training step under mixed_{half}")
    except Failure as failure:
        keras.config.set_dtype_policy("float32")
        try:
            steps("")
        except Failure:  # Precision is not the trouble, and "training" says what is.
            return
        error = failure.__cause__
        if error is not None and re.search(_DTYPE_SIGN, reason_of(error)):
            failure.advice = _HALF_LOSS if _has_half_loss(case, half) else _FIXED_DTYPE
        raise


def _has_half_loss(case: Case, half: str) -> bool:
    keras.config.set_dtype_policy(f"mixed_{half}")
    case.example.run(layer := case.new_layer(), training=True)
    return any(loss.dtype.name == half for loss in flat_arrays(layer.losses))


@check(Needs.CALL | Needs.STEADY | Needs.WEIGHTS)
def gpu(case: Case) -> None:
    if not is_gpu_available():
        raise Skip("there is no GPU")
    device = default_device()
    with step(f"on {device}"):
        on_gpu = case.built_layer()
        actual = [example.run(on_gpu) for example in case.examples]
    with keras.device("cpu:0"), step("on the CPU"):
        on_cpu = case.built_layer()
        on_cpu.set_weights(on_gpu.get_weights())
        expected = [example.run(on_cpu) for example in case.examples]
    for a, b in zip(actual, expected, strict=True):
        if found := difference(a, b, case.tolerance(on_gpu)):
            raise Failure(f"On {device}, {found} from what the CPU gives.")
