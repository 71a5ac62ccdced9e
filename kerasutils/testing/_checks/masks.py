"""Whether a layer that says it handles masks does."""

import inspect
from typing import Any

import keras
import numpy as np

from kerasutils._compat.keras_internals import get_mask
from kerasutils.testing._case import Case, is_float
from kerasutils.testing._checks.base import Advice, Failure, Skip, check, going_on, phase, step
from kerasutils.testing._checks.early_settings import check_early_settings
from kerasutils.testing._checks.padding import Padded, Placement, discards_mask, leak
from kerasutils.testing._example import Example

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


@check()
def masks(case: Case) -> None:
    check_early_settings(case, ["supports_masking"])
    for example in case.examples:
        with going_on(case):
            _check_example(case, example)


def _check_example(case: Case, example: Example) -> None:
    layer = case.used_layer(example)
    parameters = inspect.signature(layer.call).parameters
    # Keras fills in `mask`, and `query_mask` beside `query`. A `padding_mask` is the caller's.
    filled = {"mask", *(f"{name}_mask" for name in parameters)} & set(parameters)
    if not (layer.supports_masking or filled):
        raise Skip(
            "the layer declares no mask: it has no `supports_masking` and no `mask` argument"
        )
    if filled & set(map(example.parameter_of, range(len(example.batch.arrays)))):
        raise Skip("the example passes a mask itself; leave it out to have masks checked")
    if not (placements := _placements(case, example)):
        raise Skip("no input has an axis to mask")
    # Keras has no one rule for which axes a mask covers, so any usual one will do.
    failures: dict[Placement, Failure] = {}
    working: dict[int, Placement] = {}
    leaks: dict[int, str] = {}
    for placement in placements:
        if (position := placement.inputs[0]) not in working:
            padded = Padded(case, example, layer, placement)
            try:
                _check_mask(padded)
            except Failure as failure:
                failures[placement] = failure
                continue
            working[position] = placement
            with going_on(case):
                leaks[position] = leak(padded)
    if not working:
        raise next(iter(failures.values()))
    # Where the inputs differ in length, or only a later one is at fault, it may never have a mask.
    has_one_length = len({placement.shape[:2] for placement in placements}) == 1
    if (found := leaks.get(next(iter(working)))) and has_one_length:
        seen = f"Values under the mask change the answer at real positions {found}."
        raise Failure(seen, _IGNORED)
    doubts = [f"values under a mask on input {i} reach the answer" for i in leaks if leaks[i]]
    doubts += [
        f"the layer fails with a mask on input {' and '.join(map(str, sorted(placement.inputs)))}"
        for placement in failures
        if not any(set(placement.inputs) <= set(other.inputs) for other in working.values())
    ]
    if doubts:
        raise Skip(
            f"{doubts[0]}, but that input may never have one; name the one that does in "
            "`masked_input`"
        )


def _placements(case: Case, example: Example) -> list[Placement]:
    arrays, found = example.batch.arrays, []
    positions = list(range(len(arrays)))
    if case.masked_input is not None:
        name = case.example.batch.names[case.masked_input]
        positions = [i for i in positions if len(arrays) == 1 or example.batch.names[i] == name]
    for i in sorted(positions, key=lambda i: -len(_mask_shapes(arrays[i])[0])):
        for shape in _mask_shapes(arrays[i]) if arrays[i].ndim > 1 else ():
            alike = [
                j for j in positions if j != i and _mask_shapes(arrays[j])[0][: len(shape)] == shape
            ]
            found += [Placement((i, *alike), shape), Placement((i,), shape)]
    is_sequence = any(len(_mask_shapes(arrays[i])[0]) > 1 for i in positions)
    return [
        p for p in dict.fromkeys(found) if len(_mask_shapes(arrays[p.inputs[0]])[0]) > is_sequence
    ]


def _mask_shapes(x: np.ndarray) -> list[tuple[int, ...]]:
    return [x.shape[:-1] if is_float(x) else x.shape, x.shape[:2]]


def _check_mask(padded: Padded) -> None:
    case, example, layer, placement = padded
    for training in (False, True):
        where = f"on a mask of shape {placement.shape}, {phase(training)}"
        with step(where, _WRONG_FORM, r"[Ss]hape|broadcast|size of tensor|[Bb]ool"):
            outputs = example.flat_call(layer, padded.inputs(placement.mask), training=training)
        _check_output_masks(layer, outputs, placement.shape)
    with going_on(case):
        if discards_mask(padded):
            raise Failure(
                "The output's mask is all True whatever the input's is, so later layers see "
                "padding.",
                _ALL_TRUE,
            )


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
