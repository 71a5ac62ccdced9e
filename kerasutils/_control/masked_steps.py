"""A scan whose rows stand still at the steps that a mask hides, as those of an RNN do."""

from typing import Any

from keras import ops

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._control.loop import run_scan
from kerasutils._control.state import may_be_equal, read_tensor
from kerasutils._core.arguments import as_dtype, path_text, summarize
from kerasutils._core.masks import keep_mask, with_trailing_axes
from kerasutils._core.structures import Layout, by_path
from kerasutils._trace.listening import UNHEARD
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import zero_slice
from kerasutils.backends.types import Size, Tensor


def read_step_mask(mask: Any) -> Tensor:
    mask = read_tensor(mask, "mask")
    if len(mask.shape) != 2:
        raise ValueError(
            f"`mask` must have the shape (batch, length). Received: {summarize(mask)}."
        )
    return as_dtype(mask, "bool")


def held(result: Any, before: dict[tuple, Tensor], is_real: Tensor) -> Any:
    """Put the old state back in the masked rows. `run_scan` refuses a result of the wrong form."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        return result
    after = by_path(result[0])
    for path, old in before.items():
        new: Any = after.get(path)
        if ops.is_tensor(new) and new.dtype == old.dtype and may_be_equal(old.shape, new.shape):
            after[path] = _where_real(is_real, new, old, f"state{path_text(path)}")
    return Layout(result[0]).pack(list(after.values())), result[1]


def _where_real(is_real: Tensor, new: Tensor, old: Tensor, name: str) -> Tensor:
    if not len(new.shape):
        return new
    if not may_be_equal(is_real.shape, new.shape[:1]):
        raise ValueError(
            f"With `mask`, `{name}` must have the batch as its first axis, or be a scalar. It is "
            f"{summarize(new)}, and `mask` has {is_real.shape[0]} rows."
        )
    chosen = backend.ops.select(with_trailing_axes(is_real, len(new.shape)), new, old)
    return keep_mask(chosen, new)


def repeating_at_masked_steps(stacks: list[Tensor], is_real: Tensor, length: Size) -> list[Tensor]:
    def step(last: list[Tensor], slices: list[Tensor]) -> Any:
        last = [_where_real(slices[0], *pair, "y") for pair in zip(slices[1:], last, strict=True)]
        return last, last

    if not stacks:
        return stacks
    filled = run_scan(step, list(map(zero_slice, stacks)), [is_real, *stacks], length, UNHEARD)[2]
    for new, old in zip(filled, stacks, strict=True):
        if (own := get_mask(old)) is not None and len(own.shape) > 1:
            set_mask(new, own & with_trailing_axes(is_real, len(own.shape)))
        elif len(new.shape) > 1:
            set_mask(new, is_real)
    return filled
