"""The Keras masks of the tensors that enter and leave traced code."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._core.heap import reachable_tensors
from kerasutils._trace.effect import Effect, Region
from kerasutils.backends.types import Outcome, Tensor


class Mask(Effect):
    """The mask of the output at one position among the flat ones."""

    suits_rows = True

    def __str__(self) -> str:
        return "gives an output a mask"

    def neutral(self, outcome: Outcome, other: Outcome) -> Tensor:
        """Make an all-true mask that covers the same axes of this output as the other's does."""
        output, other_output = (
            keras.tree.flatten(o.result)[self.subject] for o in (outcome, other)
        )
        own_sizes = ops.shape(ops.convert_to_tensor(output))
        sizes = list(other.effects[self].shape)
        for axis, (own, theirs) in enumerate(zip(own_sizes, other_output.shape, strict=False)):
            if axis < len(sizes) and (
                sizes[axis] is None or theirs is None or sizes[axis] == theirs
            ):
                sizes[axis] = own
        return ops.ones(sizes, "bool")

    def resume(self, value: Tensor, region: Region, inputs: list[Tensor]) -> None:
        self.apply(value, inputs)

    def after_step(self, outcome: Outcome, before: Outcome) -> Tensor:
        return outcome.carried([self], before)[0]  # A step that drops the mask hides nothing.

    def apply(self, value: Tensor, outputs: list[Tensor]) -> None:
        set_mask(outputs[self.subject], value)


def masks_of(tensors: Sequence[Any]) -> dict[Effect, Tensor]:
    masks = enumerate(map(get_mask, tensors))
    return {Mask(position): ops.cast(mask, "bool") for position, mask in masks if mask is not None}


@contextlib.contextmanager
def masks_restored(function: Callable[..., Any]) -> Iterator[None]:
    """Undo what `function` does to the masks of the tensors that it closes over.

    Keras keeps a mask on the tensor itself. A layer that returns its input therefore puts its mask
    on the caller's tensor, where the other branch and all later code would find it.
    """
    masks = [(x, get_mask(x)) for x in reachable_tensors(function)]
    try:
        yield
    finally:
        for x, mask in masks:
            if get_mask(x) is not mask:
                set_mask(x, mask)
