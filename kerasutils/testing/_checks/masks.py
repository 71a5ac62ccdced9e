"""Whether a layer that says it handles masks does."""

import inspect
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils.backends.keras_internals import get_mask, set_mask
from kerasutils.testing._case import Case, is_float
from kerasutils.testing._checks.base import Advice, Failure, Skip, check, phase, step

_ALL_TRUE = Advice("`compute_mask` makes a new mask of ones.", "return the mask that it was given.")
_LOST = Advice(
    "`supports_masking` is not set, or `compute_mask` returns None.",
    "set `self.supports_masking = True`, and have any `compute_mask` return the mask.",
)
_STALE = Advice(
    "`supports_masking = True` passes the input's mask on as it is.",
    "write `compute_mask`: crop or pool the mask as `call` does, or return None once the sequence "
    "is gone.",
)


@check(
    "`call` takes the mask for a float tensor with the rank of the input. It is bool, and has no "
    "feature axis.",
    "use `ops.cast(mask, x.dtype)[..., None]`. With several inputs, `mask` is a list.",
)
def masks(case: Case) -> None:
    layer = case.built_layer()
    parameters = inspect.signature(layer.call).parameters
    if not (layer.supports_masking or any(name.endswith("mask") for name in parameters)):
        raise Skip(
            "the layer declares no mask: it has no `supports_masking` and no `mask` argument"
        )
    x = max(case.example.batch.arrays, key=np.ndim)
    if x.ndim < 2:
        raise Skip("no input has an axis to mask")
    # Keras has no one rule for the axes that a mask covers, so any of the usual ones will do.
    shapes = [x.shape[:-1] if is_float(x) else x.shape, x.shape[:2]]
    failures = []
    for shape in dict.fromkeys(shapes):
        try:
            return _check_mask(case, layer, shape)
        except Failure as failure:
            failures.append(failure)
    raise failures[0]


def _check_mask(case: Case, layer: keras.Layer, shape: tuple[int, ...]) -> None:
    mask = np.ones(shape, bool)
    mask[..., max(shape[-1] - 1, 1) :] = False
    for training in (False, True):
        with step(f"on a mask of shape {shape}, {phase(training)}"):
            outputs = case.example.flat_call(layer, _masked(case, mask), training=training)
        _check_output_masks(layer, outputs, shape)
    if _discards_mask(case, layer, mask):
        raise Failure(
            "The output's mask is all True whatever the input's is, so later layers see padding.",
            _ALL_TRUE,
        )


def _masked(case: Case, mask: np.ndarray | None) -> list[Any]:
    inputs = case.example.tensors()
    for x in inputs:
        if mask is not None and tuple(x.shape[: mask.ndim]) == mask.shape:
            set_mask(x, ops.convert_to_tensor(mask))
    return inputs


def _discards_mask(case: Case, layer: keras.Layer, mask: np.ndarray) -> bool:
    """Whether the mask becomes ones, in a layer that does not widen it or fill the gaps."""

    def run(given: np.ndarray | None) -> tuple[list[np.ndarray], list[np.ndarray]]:
        inputs = _masked(case, given)
        outputs = case.example.flat_call(layer, inputs, training=False)
        found = [get_mask(y) for y in outputs]
        # Keras leaves the mask on an input that is returned, but wrappers ask `compute_mask`.
        if len(inputs) == len(outputs) == 1 and outputs[0] is inputs[0]:
            found = [layer.compute_mask(inputs[0], found[0])]
        return flat_arrays(outputs), flat_arrays(found)

    try:
        # A widened mask is still all False where the input's is.
        masked, found = run(np.zeros_like(mask))
        if not found or not all(m.shape == mask.shape and m.all() for m in found):
            return False
        unmasked, from_the_data = run(None)
    except Exception:  # The layer may refuse an all-false mask, or a call with no mask.
        return False
    return not from_the_data and not difference(masked, unmasked, 1e-5)


def _check_output_masks(layer: keras.Layer, outputs: list[Any], shape: tuple[int, ...]) -> None:
    found = [get_mask(y) for y in outputs]
    for position, (y, mask) in enumerate(zip(outputs, found, strict=True)):
        if mask is not None and tuple(mask.shape) != tuple(y.shape)[: len(mask.shape)]:
            raise Failure(
                f"Output {position} has shape {tuple(y.shape)}, but its mask has shape "
                f"{tuple(mask.shape)}.",
                _STALE,
            )
    is_sequence = [
        len(y.shape) > len(shape) > 1 and tuple(y.shape[: len(shape)]) == shape for y in outputs
    ]
    # Those of Keras's own layers that end a mask, such as the recurrent ones, do so on purpose.
    is_stock = type(layer).call.__module__.startswith("keras.")
    if any(is_sequence) and all(mask is None for mask in found) and not is_stock:
        raise Failure(
            "The output has the input's length but no mask, so later layers see padding.", _LOST
        )
