"""Whether a layer that says it handles masks does."""

import contextlib
import inspect
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._probing.batches import Batch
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
_WRONG_FORM = Advice(
    "the call works without a mask. A mask is bool, and has no feature axis.",
    "use `ops.cast(mask, x.dtype)[..., None]`. With several inputs, `mask` is a list.",
)
_IGNORED = Advice(
    "an op mixes positions without the mask. Arithmetic such as `x * 2` gives a tensor with no "
    "mask, so a sublayer after it sees none.",
    "give `call` a `mask` argument, and use it there or pass it to the sublayer.",
)


class _Placement(NamedTuple):
    """A mask, and the flat inputs that carry it. The first is the one whose padding is changed."""

    inputs: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def mask(self) -> np.ndarray:
        mask = np.ones(self.shape, bool)
        mask[..., max(self.shape[-1] - 1, 1) :] = False
        return mask


@check()
def masks(case: Case) -> None:
    layer = case.built_layer()
    parameters = inspect.signature(layer.call).parameters
    # Keras fills in `mask`, and `query_mask` beside `query`. A `padding_mask` is the caller's.
    filled = {"mask", *(f"{name}_mask" for name in parameters)} & set(parameters)
    if not (layer.supports_masking or filled):
        raise Skip(
            "the layer declares no mask: it has no `supports_masking` and no `mask` argument"
        )
    given = set(map(case.example.parameter_of, range(len(case.example.batch.arrays))))
    if given & filled:
        raise Skip("the example passes a mask itself; leave it out to have masks checked")
    if not (placements := _placements(case)):
        raise Skip("no input has an axis to mask")
    # Keras has no one rule for which inputs and axes a mask covers, so any usual one will do.
    failures, leaks = [], {}
    for placement in placements:
        if placement.inputs[0] not in leaks:
            try:
                _check_mask(case, layer, placement)
                leaks[placement.inputs[0]] = _leak(case, layer, placement)
            except Failure as failure:
                failures.append(failure)
    if not leaks:
        raise failures[0]
    # Where the inputs differ in length, or only a later one leaks, it may never have a mask.
    has_one_length = len({placement.shape[:2] for placement in placements}) == 1
    if (found := next(iter(leaks.values()))) and has_one_length:
        seen = f"Values under the mask change the answer at real positions {found}."
        raise Failure(seen, _IGNORED)
    for position in filter(leaks.get, leaks):
        raise Skip(
            f"values under a mask on input {position} reach the answer, but that input may never "
            "have one; name the one that does in `masked_input`"
        )


def _placements(case: Case) -> list[_Placement]:
    arrays, found = case.example.batch.arrays, []
    positions = range(len(arrays)) if case.masked_input is None else [case.masked_input]
    for i in sorted(positions, key=lambda i: -len(_mask_shapes(arrays[i])[0])):
        for shape in _mask_shapes(arrays[i]) if arrays[i].ndim > 1 else ():
            alike = [
                j for j in positions if j != i and _mask_shapes(arrays[j])[0][: len(shape)] == shape
            ]
            found += [_Placement((i, *alike), shape), _Placement((i,), shape)]
    is_sequence = any(len(_mask_shapes(arrays[i])[0]) > 1 for i in positions)
    return [
        p for p in dict.fromkeys(found) if len(_mask_shapes(arrays[p.inputs[0]])[0]) > is_sequence
    ]


def _mask_shapes(x: np.ndarray) -> list[tuple[int, ...]]:
    return [x.shape[:-1] if is_float(x) else x.shape, x.shape[:2]]


def _check_mask(case: Case, layer: keras.Layer, placement: _Placement) -> None:
    for training in (False, True):
        where = f"on a mask of shape {placement.shape}, {phase(training)}"
        with step(where, _WRONG_FORM, r"[Ss]hape|broadcast|size of tensor|[Bb]ool"):
            inputs = _masked(case.example.tensors(), placement, placement.mask)
            outputs = case.example.flat_call(layer, inputs, training=training)
        _check_output_masks(layer, outputs, placement.shape)
    if _discards_mask(case, layer, placement):
        raise Failure(
            "The output's mask is all True whatever the input's is, so later layers see padding.",
            _ALL_TRUE,
        )


def _masked(inputs: list[Any], placement: _Placement, mask: np.ndarray | None) -> list[Any]:
    for position in placement.inputs if mask is not None else ():
        set_mask(inputs[position], ops.convert_to_tensor(mask))
    return inputs


def _leak(case: Case, layer: keras.Layer, placement: _Placement) -> str:
    """Say how the answer at real positions changes with the values under the mask."""
    batch, mask, position = case.example.batch, placement.mask, placement.inputs[0]
    x = batch.arrays[position].copy()
    # Integers may be indices, so they are replaced only by others from the example.
    x[~mask] = x[~mask] * -3 + 5 if is_float(x) else np.where(x[~mask] == x.max(), x.min(), x.max())
    changed = batch._replace(arrays=[*batch.arrays[:position], x, *batch.arrays[position + 1 :]])

    def real_part(y: Any) -> np.ndarray:
        values = flat_arrays(y)[0]
        masks = flat_arrays(get_mask(y))
        if values.shape[: mask.ndim] == mask.shape:
            masks.append(mask)
        elif not masks and not _is_summary(values, x, mask):
            return values.ravel()[:0]  # It may hold the padding in some other layout.
        for each in masks:
            values = np.where(
                each.reshape(each.shape + (1,) * (values.ndim - each.ndim)), values, 0
            )
        return values

    def run(inputs: Batch, training: bool) -> list[np.ndarray]:
        with case.seeded(), keras.StatelessScope():  # Each call draws the same numbers.
            tensors = _masked(case.example.tensors(inputs), placement, mask)
            return list(map(real_part, case.example.flat_call(layer, tensors, training=training)))

    for training in (False, True):
        with contextlib.suppress(Exception):  # The changed values may not be valid input.
            usual = run(batch, training)
            found = difference(run(changed, training), usual, case.tolerance(layer, at_least=1e-3))
            if found and not difference(run(batch, training), usual, 1e-5):
                return f"{phase(training)}: {found}"
    return ""


def _is_summary(y: np.ndarray, x: np.ndarray, mask: np.ndarray) -> bool:
    """Whether an output has lost the masked axis, and has not only moved or merged it."""
    return mask.ndim > 1 and (y.size % mask.size != 0 or (y.ndim < x.ndim and y.size < x.size))


def _discards_mask(case: Case, layer: keras.Layer, placement: _Placement) -> bool:
    """Whether the mask becomes ones, in a layer that does not widen it or fill the gaps."""

    def run(given: np.ndarray | None) -> tuple[list[np.ndarray], list[np.ndarray]]:
        inputs = _masked(case.example.tensors(), placement, given)
        outputs = case.example.flat_call(layer, inputs, training=False)
        found = [get_mask(y) for y in outputs]
        # Keras leaves the mask on an input that is returned, but wrappers ask `compute_mask`.
        if len(inputs) == len(outputs) == 1 and outputs[0] is inputs[0]:
            found = [layer.compute_mask(inputs[0], found[0])]
        return flat_arrays(outputs), flat_arrays(found)

    try:
        # A widened mask is still all False where the input's is.
        masked, found = run(np.zeros(placement.shape, bool))
        if not found or not all(m.shape == placement.shape and m.all() for m in found):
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
