"""Whether a layer that says it handles masks does, and keeps padding out of its answer."""

import inspect
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._probing.comparing import difference, flat_arrays
from kerasutils._probing.errors import reason_of
from kerasutils.testing._case import Case, is_float
from kerasutils.testing._checks.base import (
    Advice,
    Failure,
    Skip,
    check,
    continuing_after_skip,
    first_invalid,
    phase,
    stage,
)
from kerasutils.testing._checks.rows import choices_in
from kerasutils.testing._checks.shapes import check_early_settings
from kerasutils.testing._example import Example
from kerasutils.testing._introspection import numbers_in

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
_MASKED_NAN = Advice(
    "`0 * -inf`, or a softmax over a row of minus infinity, as a padded query has.",
    "select with `ops.where`, and mask scores with a large finite number such as -1e9.",
)
_SHARED = Advice(
    "the mask is reduced with no axis, as in `ops.sum(mask)`, or one row of it serves all.",
    "count or index along axis 1, for each row.",
)


class Placement(NamedTuple):
    """A mask, and the flat inputs that carry it. The first is the one whose padding is changed."""

    inputs: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def mask(self) -> np.ndarray:
        """The first row ends one step early, the second is whole, and the third ends earlier."""
        rows = np.indices(self.shape)[0] if len(self.shape) > 1 else 0
        lengths = np.maximum(self.shape[-1] - np.take([1, 0, 2], rows, mode="wrap"), 1)
        return np.arange(self.shape[-1]) < lengths


class Padded(NamedTuple):
    """A layer, with one way to mask one of its examples."""

    case: Case
    example: Example
    layer: keras.Layer
    placement: Placement

    @property
    def data(self) -> np.ndarray:
        return self.example.batch.arrays[self.placement.inputs[0]]

    def inputs(self, mask: np.ndarray | None, data: np.ndarray | None = None) -> list[Any]:
        tensors = self.example.tensors()
        if data is not None:
            tensors[self.placement.inputs[0]] = ops.convert_to_tensor(data.copy())
        for position in self.placement.inputs if mask is not None else ():
            set_mask(tensors[position], ops.convert_to_tensor(mask))
        return tensors

    def call(self, inputs: list[Any], training: bool, what: str) -> list[Any]:
        """`what` names inputs that the checker made up, and that the layer may rightly refuse."""
        try:
            with self.case.seeded(), keras.StatelessScope():  # Each call draws the same numbers.
                return self.example.flat_call(self.layer, inputs, training=training)
        except Exception as error:
            raise Skip(f"the layer refuses {what} ({reason_of(error)})") from error


@check()
def masks(case: Case) -> None:
    check_early_settings(case, ["supports_masking"])
    for example in case.examples:
        with continuing_after_skip(case):
            _check_example(case, example)


def _check_example(case: Case, example: Example) -> None:
    layer = case.perturbed_layer(example)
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
            with continuing_after_skip(case):
                _check_finite(padded)
                leaks[position] = _leak(padded)
                if not leaks[position] and len(working) == 1:
                    _check_rows(padded)
    if not working:
        raise next(iter(failures.values()))
    # Where the inputs differ in length, or only a later one is at fault, it may never have a mask.
    has_one_length = len({placement.shape[:2] for placement in placements}) == 1
    if (found := leaks.get(next(iter(working)))) and has_one_length:
        seen = f"Values under the mask change the answer at real positions {found}."
        raise Failure(seen, _IGNORED, same_as=("rows",))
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
        with stage(where, _WRONG_FORM, r"[Ss]hape|broadcast|size of tensor|[Bb]ool"):
            outputs = example.flat_call(layer, padded.inputs(placement.mask), training=training)
        _check_output_masks(layer, outputs, placement.shape)
    with continuing_after_skip(case):
        if _discards_mask(padded):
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


def _check_finite(padded: Padded) -> None:
    for training in (False, True):
        plain, masked = (
            flat_arrays(padded.call(padded.inputs(mask), training, "the masked example"))
            for mask in (None, padded.placement.mask)
        )
        if any((y != y).any() for y in masked) and not any((y != y).any() for y in plain):
            seen = f"With a mask of shape {padded.placement.shape}, the output holds NaN"
            raise Failure(f"{seen} {phase(training)}.", _MASKED_NAN)


def _check_rows(padded: Padded) -> None:
    """Give every row the mask of one, whose own answer must stay the same."""
    mask, tolerance = padded.placement.mask, padded.case.tolerance(padded.layer, at_least=1e-3)

    def run(mask: np.ndarray) -> tuple[list[np.ndarray], list]:
        outputs: list[Any] = []
        what = "other lengths"
        choices = choices_in(lambda: outputs.extend(padded.call(padded.inputs(mask), False, what)))
        parts = [_real_part(y, padded.data, mask) for y in outputs]
        return [y for y in parts if y.shape[:1] == mask.shape[:1]], choices

    usual, choices = run(mask)
    for row in range(min(len(mask), 2)) if mask.ndim > 1 and len(mask) > 1 else ():
        parts, own = run(np.broadcast_to(mask[row], mask.shape).copy())
        if own != choices or [y.shape for y in parts] != [y.shape for y in usual]:
            continue  # It chooses, or trims its padding, for the whole batch.
        found = difference([y[row] for y in parts], [y[row] for y in usual], tolerance)
        if found and not difference(run(mask)[0], usual, 1e-5):
            seen = f"An example's answer changes with the masks of the others: {found}."
            raise Failure(seen, _SHARED, same_as=("rows",))


def _leak(padded: Padded) -> str:
    """Say how the answer at real positions changes with the values under the mask."""
    mask, doubts = padded.placement.mask, []
    if mask.all():
        raise Skip("the masked axis has length 1, so there is no padding to change")
    tolerance = padded.case.tolerance(padded.layer, at_least=1e-3)

    def answer(data: np.ndarray, training: bool, what: str) -> list[np.ndarray]:
        outputs = padded.call(padded.inputs(mask, data), training, what)
        parts = [_real_part(y, padded.data, mask) for y in outputs]
        if not any(part.size for part in parts):
            raise Skip("no output shows which of its positions are real")
        if first_invalid(parts) is not None:
            raise Skip(f"the layer gives NaN or infinity on {what}")
        return parts

    for training in (False, True):
        usual = answer(padded.data, training, "the masked example")
        for data in _other_paddings(padded.data, mask):
            try:
                found = difference(answer(data, training, "other padding"), usual, tolerance)
            except Skip as doubt:
                doubts.append(doubt)
                continue
            if found and difference(answer(padded.data, training, "a second call"), usual, 1e-5):
                raise Skip("the answer changes from call to call, whatever the padding")
            if found:
                return f"{phase(training)}: {found}"
    if doubts:
        raise doubts[0]
    return ""


def _other_paddings(x: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    """Give `x` with far-off values under the mask, and with values that it has elsewhere."""
    far, near, padding = x.copy(), x.copy(), x[~mask]
    if is_float(x):
        far[~mask] = np.where(padding == 1.25, 2, padding * -3 + 5)
    elif x.min() != x.max():  # Integers may be indices, so they stay in the example's range.
        far[~mask] = np.where(padding == x.max(), x.min(), x.max())
    else:
        far[~mask] = padding == 0
    near[~mask] = np.resize(x[mask], padding.shape)
    return [far, near]


def _real_part(y: Any, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
    values, masks = flat_arrays(y)[0], flat_arrays(get_mask(y))
    if values.shape[: mask.ndim] == mask.shape:
        masks.append(mask)
    elif not masks and not _is_summary(values, x, mask):
        return values.ravel()[:0]  # It may hold the padding in some other layout.
    for each in masks:
        is_real = each.reshape(each.shape + (1,) * (values.ndim - each.ndim))
        values = np.where(is_real, values, np.zeros_like(values))
    return values


def _is_summary(y: np.ndarray, x: np.ndarray, mask: np.ndarray) -> bool:
    """Whether an output has lost the masked axis, and has not only moved or merged it."""
    return mask.ndim > 1 and (y.size % mask.size != 0 or (y.ndim < x.ndim and y.size < x.size))


def _discards_mask(padded: Padded) -> bool:
    """Whether the mask becomes ones, though the layer neither widens it nor fills the gaps."""
    shape, mask = padded.placement.shape, padded.placement.mask

    def run(given: np.ndarray, what: str, data: Any = None) -> tuple[list[np.ndarray], bool]:
        inputs = padded.inputs(given, data)
        outputs = padded.call(inputs, False, what)
        found = [get_mask(y) for y in outputs]
        # Keras leaves the mask on an input that is returned, but wrappers ask `compute_mask`.
        if len(inputs) == len(outputs) == 1 and outputs[0] is inputs[0]:
            found = [padded.layer.compute_mask(inputs[0], found[0])]
        masks = flat_arrays(found)
        return flat_arrays(outputs), bool(masks) and all(
            m.shape == shape and m.all() for m in masks
        )

    usual, is_all_true = run(mask, "the masked example")
    # A widened mask is still all False where the input's is.
    if mask.all() or not is_all_true or not run(np.zeros(shape, bool), "a mask of zeros")[1]:
        return False
    if not difference(
        run(mask, "other padding", _other_paddings(padded.data, mask)[0])[0], usual, 1e-5
    ):
        return False
    # A layer may mask by value instead, as `Masking` does.
    fills = (np.full_like(padded.data, value) for value in _padding_values(padded))
    return all(run(mask, f"an input of {x.flat[0]}", x)[1] for x in fills)


def _padding_values(padded: Padded) -> list[float]:
    """Give the numbers that the layer may take for padding: the usual ones, and its own."""
    method = inspect.unwrap(type(padded.layer).compute_mask)
    held = [x.item() for x in numbers_in(padded.layer).values() if x.size == 1]
    names = [method.__globals__.get(name) for name in method.__code__.co_names]
    values = [0, *held, *method.__code__.co_consts, *names]
    values += [-1, np.nan] if is_float(padded.data) else []
    is_fit = (int, float) if is_float(padded.data) else (int,)
    return list(dict.fromkeys(value for value in values if type(value) in is_fit))
