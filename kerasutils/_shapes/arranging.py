"""Following a pattern's plan, on tensors and `KerasTensor`s and on their masks."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasutils._compat.keras_internals import get_mask
from kerasutils._core.arguments import as_tensor, dtype_of, summarize
from kerasutils._core.masks import carry_mask, masks_as_saved, with_trailing_axes
from kerasutils._core.operations import is_keras_tensor, register
from kerasutils._core.sizes import (
    are_fixed,
    as_size,
    complete_split,
    known_sizes,
    product,
    sizes_of,
)
from kerasutils._shapes.expressions import SizedOperation
from kerasutils._shapes.patterns import Groups, Plan, names_in
from kerasutils.backends import Backend, backend_for
from kerasutils.backends.types import Size, Tensor

REDUCTIONS = ("mean", "sum", "max", "min", "prod", "any", "all")

_NARROW = ("bool", "int8", "int16", "uint8", "uint16")


def check_reduction(reduction: Any) -> None:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise (ValueError if isinstance(reduction, str) else TypeError)(
            f"`reduction` must be one of {REDUCTIONS}. Received: {summarize(reduction)}."
        )


def reduced_dtype(dtype: str, reduction: str) -> str:
    if reduction in ("any", "all"):
        return "bool"
    if reduction == "mean" and (dtype == "bool" or "int" in dtype):
        return keras.config.floatx()
    return "int32" if reduction in ("sum", "prod") and dtype in _NARROW else dtype


def reduced(x: Tensor, axes: tuple[int, ...], reduction: str, keep: Tensor | None = None) -> Tensor:
    """Reduce `x` where `keep`, which has its leading axes, is true. With nothing left, give 0."""
    kernels, given = backend_for(x).ops, dtype_of(x)
    dtype = reduced_dtype(given, reduction)
    if dtype != given:
        x = kernels.cast(x, dtype)
    if dtype == "bool":  # Not every runtime reduces bools.
        numbers = kernels.cast(x, "int32")
        if reduction in ("any", "max"):
            return reduced(numbers, axes, "sum", keep) > 0
        zeros = reduced(1 - numbers, axes, "sum", keep)
        return (
            zeros < 1 if keep is None else (zeros < 1) & (reduced(numbers, axes, "sum", keep) > 0)
        )
    if keep is None:
        return kernels.reduce(x, axes, reduction) if axes else x
    return kernels.fused(_masked_reduction, (x, keep), axes, reduction)


def _masked_reduction(x: Tensor, keep: Tensor, axes: tuple[int, ...], reduction: str) -> Tensor:
    kernels, dtype = backend_for(x).ops, dtype_of(x)
    sizes, covered = sizes_of(x), len(keep.shape)
    keep = with_trailing_axes(keep, len(sizes))
    # A select, since NaN in the padding would survive a product with 0.
    x = kernels.where(keep, x, _neutral(reduction, dtype))
    if reduction == "sum" or any(type(sizes[axis]) is int and not sizes[axis] for axis in axes):
        return reduced(x, axes, "sum")
    wide = "float32" if dtype in ("float16", "bfloat16") else dtype
    count = reduced(kernels.cast(keep, "int32"), axes, "sum")
    if reduction != "mean":
        return kernels.where(count > 0, reduced(x, axes, reduction), 0)
    if others := [sizes[axis] for axis in axes if axis >= covered]:
        count = count * product(others)
    total = reduced(kernels.cast(x, wide), axes, "sum")
    return kernels.cast(total / kernels.cast(kernels.where(count > 0, count, 1), wide), dtype)


def _neutral(reduction: str, dtype: str) -> float:
    if reduction not in ("max", "min"):
        return int(reduction == "prod")
    low, high = (
        (np.iinfo(dtype).min, np.iinfo(dtype).max) if "int" in dtype else (-math.inf, math.inf)
    )
    return low if reduction == "max" else high


Sizes = dict[str, Size]


class Steps(NamedTuple):
    """A plan at some sizes, as the ops that it takes. None is an op that is not needed."""

    split: list[Size] | None
    reduced: tuple[int, ...]
    order: list[int] | None
    repeated: dict[int, Size] | None
    merged: list[Size] | None

    @classmethod
    def of(cls, plan: Plan, sizes: Sizes) -> "Steps":
        old, new = names_in(plan.inputs), names_in(plan.outputs)
        kept = [name for name in old if name in new]
        order = [kept.index(name) for name in new if name in kept]
        splits, merges = (any(len(group) != 1 for group in side) for side in plan)
        return cls(
            [sizes[name] for name in old] if splits else None,
            tuple(axis for axis, name in enumerate(old) if name not in new),
            None if order == sorted(order) else order,
            {axis: sizes[name] for axis, name in enumerate(new) if name not in old} or None,
            _shape(plan.outputs, sizes) if merges else None,
        )

    def run(self, framework: Backend, x: Tensor, reduction: str | None, keep: Any = None) -> Tensor:
        split, axes, order, repeated, merged = self
        if split is not None:
            x = framework.ops.reshape(x, split)
        if reduction is not None:
            x = reduced(x, axes, reduction, keep)
        if order is not None:
            x = framework.ops.transpose(x, order)
        if repeated is not None:
            x = framework.ops.repeat(x, repeated)
        return x if merged is None else framework.ops.reshape(x, merged)


def _shape(groups: Groups, sizes: Sizes) -> list[Size]:
    return [product([sizes[name] for name in group]) for group in groups]


def solve(shape: list[Size], groups: Groups, given: Sizes) -> Sizes:
    """Give the size of every name, and check that all fit if that can be told now."""
    found = dict(given)
    for axis, (total, group) in enumerate(zip(shape, groups, strict=True)):
        if len(group) == 1 and given.get(group[0]) is None:
            found[group[0]] = total
            continue
        try:
            parts = complete_split(total, axis, [given.get(name, -1) for name in group])
        except ValueError:
            named = [name for name in group if name in given and name.isidentifier()]
            known = ", ".join(f"{name}={given[name]}" for name in named)
            written = " ".join(name.rstrip("'") for name in group)
            raise ValueError(
                f"Axis {axis} of the shape {tuple(shape)} does not fit `({written or 1})`"
                f"{known and ' with '}{known}. Pass other sizes, or call `pad_to_multiple` first."
            ) from None
        found |= dict(zip(group, parts, strict=True))
    return found


def follow(x: Tensor, plan: Plan, given: Sizes, reduction: str | None = None) -> Tensor:
    """Give `x` arranged by `plan`, with its mask. A reduction leaves out what that mask hides."""
    names, mask = names_in(plan.inputs + plan.outputs), get_mask(x)
    given = {name: size for name, size in given.items() if name in names}
    if is_keras_tensor(x, *given.values()):
        y = _recorded(x, plan, given, reduction)
    else:
        sizes = solve(sizes_of(x), plan.inputs, given)
        split = _split(x, plan.inputs, sizes, given)
        keep = None
        if reduction is not None and mask is not None:
            keep = covering(mask, x)
            keep = _split(keep, plan.inputs[: len(keep.shape)], sizes, given={})
        y = Steps.of(plan, sizes)._replace(split=None).run(backend_for(x), split, reduction, keep)
    if mask is None or plan.pools_leading_axes(len(mask.shape)):
        return y

    def moved(mask: Tensor) -> Tensor | None:
        if (own := plan.for_leading_axes(len(mask.shape))) is None:
            return None
        if own.inputs == own.outputs:
            return mask
        return follow(mask, own, given, None if reduction is None else "any")

    return carry_mask(y, x, moved)


def _split(x: Tensor, groups: Groups, sizes: Sizes, given: Sizes) -> Tensor:
    """Split each axis by itself, so that one which does not fit fails at run time."""
    kernels, before = backend_for(x).ops, sizes_of(x)
    for axis, group in reversed(list(enumerate(groups))):
        parts = [sizes[name] for name in group]
        if len(group) != 1 or (group[0] in given and not are_fixed(before[axis], *parts)):
            x = kernels.split_axis(x, axis, parts)
    return x


def check_covers(mask: Tensor, x: Tensor) -> None:
    own, sizes = sizes_of(mask), sizes_of(x)
    pairs = zip(own, sizes, strict=False)
    if len(own) > len(sizes) or any(are_fixed(a, b) and a not in (1, b) for a, b in pairs):
        raise ValueError(
            f"A mask must have the leading sizes of its tensor, or 1. Received: a mask of shape "
            f"{tuple(mask.shape)} for a tensor of shape {tuple(x.shape)}."
        )


def covering(mask: Tensor, x: Tensor) -> Tensor:
    """Give `mask` as bools with the leading sizes of `x`, or fail now or at run time."""
    check_covers(mask, x)
    framework = backend_for(x)
    if dtype_of(mask) != "bool":
        mask = framework.ops.cast(mask, "bool")
    for axis, (own, size) in enumerate(zip(sizes_of(mask), sizes_of(x), strict=False)):
        if are_fixed(own, size) and own == size:
            continue
        if are_fixed(own) and own == 1:
            mask = framework.ops.repeat(framework.ops.split_axis(mask, axis, []), {axis: size})
        else:
            mask = framework.ops.split_axis(mask, axis, [size])
    return mask


def _recorded(x: Tensor, plan: Plan, given: Sizes, reduction: str | None) -> keras.KerasTensor:
    inputs, outputs = (list(map(list, side)) for side in plan)
    options = {"x": x, "inputs": inputs, "outputs": outputs, "sizes": given, "keeps_mask": True}
    if reduction is not None:
        return Reduce.record(**options, reduction=reduction)
    repeats = len(names_in(plan.outputs)) > len(names_in(plan.inputs))
    return (RepeatAxes if repeats else Rearrange).record(**options)


@register
class Rearrange(SizedOperation):
    @property
    def plan(self) -> Plan:
        return Plan(*(tuple(map(tuple, self.options[side])) for side in ("inputs", "outputs")))

    @property
    def reduction(self) -> str | None:
        return None

    def run(self, **options: Any) -> Tensor:
        sizes = {name: as_size(size, name) for name, size in options["sizes"].items()}
        with masks_as_saved(options):
            return follow(as_tensor(options["x"], "x"), self.plan, sizes, self.reduction)

    def infer(self, **options: Any) -> keras.KerasTensor:
        x, given = options["x"], options["sizes"]
        given = dict(zip(given, known_sizes(given.values()), strict=True))
        shape = _shape(self.plan.outputs, solve(list(x.shape), self.plan.inputs, given))
        dtype = dtype_of(x)
        return keras.KerasTensor(
            shape, reduced_dtype(dtype, self.reduction) if self.reduction else dtype
        )


@register
class RepeatAxes(Rearrange):
    """The same steps, under a name that suits them in a model's summary."""


@register
class Reduce(Rearrange):
    @property
    def reduction(self) -> str:
        # The name comes from a file, and a backend looks its kernel up by it.
        check_reduction(self.options["reduction"])
        return self.options["reduction"]
