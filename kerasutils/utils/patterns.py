"""Reshaping and transposing by an einops pattern, at sizes that may not be known yet."""

from typing import Any

import keras
from keras import ops

from kerasutils._core.arguments import as_tensor, summarize
from kerasutils._core.masks import carry_mask
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils._core.patterns import Groups, Plan, plan_for
from kerasutils._core.sizes import are_fixed, complete_split, product, read_size, sizes_of
from kerasutils.backends import backend_for, owner_of
from kerasutils.backends.marks import plain_python
from kerasutils.backends.types import Size, Tensor

__all__ = ["rearrange"]


@plain_python
def rearrange(x: Tensor, pattern: str, /, **sizes: Size) -> Tensor:
    """Split, reorder and merge axes, as `einops.rearrange` does.

    >>> images = keras.Input((None, None, 3))
    >>> ku.rearrange(images, "b (h p) (w q) c -> b (h w) (p q c)", p=4, q=4).shape
    (None, None, 48)

    Known sizes stay known. A mask goes along if the axes that it covers stay in front, and is
    otherwise dropped with a warning.

    Args:
        x: An array, tensor, variable or `KerasTensor`. A list of tensors is stacked first.
        pattern: The axes before and after an arrow. Parentheses join axes, `1` is an axis of size
            1, and `...` stands for any number of axes.
        **sizes: Sizes by name: all but one in each group on the left. Inside a layer, they may
            come from `shape_list`.
    """
    if not isinstance(pattern, str):
        raise TypeError(f"`pattern` must be a string. Received: {summarize(pattern)}.")
    if isinstance(x, list | tuple) and x and owner_of(x[0]).is_tensor(x[0]):
        x = ops.stack([as_tensor(each, "x") for each in x])
    x = as_tensor(x, "x")
    sizes = {name: read_size(size, name) for name, size in sizes.items()}
    for name, size in sizes.items():
        if is_keras_tensor(size) or (is_keras_tensor(x) and type(size) is not int):
            raise TypeError(
                f"In a functional model, `{name}` must be an int. Received: {summarize(size)}. "
                "Rearrange inside a layer's `call`, where sizes can come from `shape_list`."
            )
    return _follow(x, plan_for(pattern, len(sizes_of(x)), frozenset(sizes)), sizes)


def _all_sizes(x: Tensor, groups: Groups, given: dict[str, Size]) -> dict[str, Size]:
    found: dict[str, Size] = {}
    for axis, (total, group) in enumerate(zip(sizes_of(x), groups, strict=True)):
        if len(group) == 1 and group[0] not in given:
            found[group[0]] = total
            continue
        try:
            parts = complete_split(total, axis, [given.get(name, -1) for name in group])
        except ValueError:
            known = ", ".join(f"{name}={given[name]}" for name in group if name in given)
            raise ValueError(
                f"Axis {axis} of {summarize(x)} does not fit `({' '.join(group) or 1})`"
                f"{known and ' with '}{known}. Pass other sizes, or call `pad_to_multiple` first."
            ) from None
        found |= dict(zip(group, parts, strict=True))
    return found


def _follow(x: Tensor, plan: Plan, given: dict[str, Size]) -> Tensor:
    sizes = _all_sizes(x, plan.inputs, given)
    if is_keras_tensor(x):
        own = {name: size for name, size in given.items() if name in sizes}
        y = Rearrange(inputs=plan.inputs, outputs=plan.outputs, sizes=own)(x)
    else:
        y = _rearranged(x, plan, sizes, given)

    def moved(mask: Tensor) -> Tensor | None:
        own = plan.for_leading_axes(len(mask.shape))
        return (
            None
            if own is None
            else mask
            if own.inputs == own.outputs
            else _follow(mask, own, given)
        )

    return carry_mask(y, x, moved)


def _rearranged(x: Tensor, plan: Plan, sizes: dict[str, Size], given: dict[str, Size]) -> Tensor:
    kernels, before = backend_for(x).sizes, sizes_of(x)
    for axis, group in reversed(list(enumerate(plan.inputs))):
        parts = [sizes[name] for name in group]
        # Each axis is split by itself, so that one which does not fit fails at run time.
        if len(group) != 1 or (group[0] in given and not are_fixed(before[axis], *parts)):
            x = kernels.split_axis(x, axis, parts)
    if (order := plan.order) != sorted(order):
        x = kernels.transpose(x, order)
    if any(len(group) != 1 for group in plan.outputs):
        x = kernels.reshape(x, [product([sizes[name] for name in group]) for group in plan.outputs])
    return x


@register
class Rearrange(Operation):
    @property
    def plan(self) -> Plan:
        return Plan(*(tuple(map(tuple, self.options[side])) for side in ("inputs", "outputs")))

    def call(self, x: Tensor) -> Tensor:
        return _follow(as_tensor(x, "x"), self.plan, self.options["sizes"])

    def compute_output_spec(self, x: Any) -> keras.KerasTensor:
        sizes = _all_sizes(x, self.plan.inputs, self.options["sizes"])
        shape = [product([sizes[name] for name in group]) for group in self.plan.outputs]
        return keras.KerasTensor(shape, x.dtype)
