"""Whether the numbers are sound in half precision and on a GPU."""

import re

import keras
from keras import ops

from kerasutils._probing.comparing import difference, flat_arrays, tolerance_for
from kerasutils.testing._case import Case, is_float
from kerasutils.testing._checks.base import (
    Failure,
    Skip,
    check,
    first_not_finite,
    phase,
    step,
)
from kerasutils.utils import default_device, is_gpu_available

_NO_KERNEL = re.compile(r"not implemented for '(Half|BFloat16)'|No OpKernel|Could not find device")


def skip_unless_steady(case: Case, layer: keras.Layer) -> None:
    if difference(case.example.run(layer), case.example.run(layer), 1e-5):
        raise Skip(
            'inference changes from call to call, so there is nothing to compare; see "outputs"'
        )


@check(
    "a constant or a cast that is always float32, or a number too large for float16.",
    "cast to `self.compute_dtype`, make tensors with `dtype=x.dtype`, and pass `**kwargs` on to "
    "`Layer.__init__`.",
)
def mixed_precision(case: Case) -> None:
    finite = first_not_finite(case.example.run(case.new_layer())) is None
    missing = []
    for half in ("bfloat16", "float16"):
        keras.config.set_dtype_policy(f"mixed_{half}")
        try:
            _run_in_half_precision(case, half, finite)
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
            with step(where):
                arrays = flat_arrays(example.call(layer, inputs, training=training))
            for position, y in enumerate(arrays):
                if layer.compute_dtype == half and is_float(y) and y.dtype.name != half:
                    raise Failure(f"Output {position} is {y.dtype.name} {where}.")
            if finite and (bad := first_not_finite(arrays)) is not None:
                raise Failure(f"Output {bad} holds NaN or infinity {where}.")


@check(
    "a tensor that is made on, or copied to, one fixed device.",
    "make tensors with `keras.ops`, and keep constants in weights.",
)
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
        if found := difference(a, b, tolerance_for(on_gpu)):
            raise Failure(f"On {device}, {found} from what the CPU gives.")
