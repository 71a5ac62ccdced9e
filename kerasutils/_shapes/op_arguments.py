"""The sizes that `keras.ops` is given, written so that every backend reads them alike."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any

from keras import ops

from kerasutils._core.arguments import as_tensor
from kerasutils._core.sizes import is_rest
from kerasutils._shapes.expressions import usable_sizes
from kerasutils.backends import owner_of

# The argument of each op that holds sizes.
_SIZES = {
    **dict.fromkeys(
        (ops.broadcast_to, ops.empty, ops.full, ops.ones, ops.slice, ops.zeros), "shape"
    ),
    ops.image.resize: "size",
    ops.pad: "pad_width",
    ops.reshape: "newshape",
    ops.tile: "repeats",
}


def with_plain_sizes(op: Callable[..., Any], args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Keras takes one int for a tuple of one, but does not know a run-time size for an int."""
    if not inspect.isfunction(op) or (name := _SIZES.get(op)) is None:
        return args, kwargs
    call = inspect.signature(op).bind(*args, **kwargs)
    sizes = call.arguments[name]
    if op is ops.pad:
        sizes = (sizes, sizes) if _is_one_size(sizes) else sizes
        if isinstance(sizes, list | tuple) and len(sizes) == 2 and _is_one_size(sizes[0]):
            sizes = (tuple(sizes),) * len(as_tensor(call.arguments["x"], "x").shape)
    elif _is_one_size(sizes):
        sizes = [sizes] if op is ops.tile else (sizes,)  # Keras 3.12 adds `repeats` to a list.
    elif isinstance(sizes, list | tuple):
        if any(size is None for size in sizes):
            raise ValueError(
                f"`{name}` holds None, as the shape of a `KerasTensor` does for a size that is not "
                f"known. Received: {sizes}. Use `dim_size(x, axis)` in its place."
            )
        if op is ops.slice and any(map(is_rest, sizes)):  # On torch, -1 would cut one entry off.
            whole = usable_sizes(as_tensor(call.arguments["inputs"], "inputs"))
            starts = call.arguments["start_indices"]
            sizes = [whole[i] - starts[i] if is_rest(n) else n for i, n in enumerate(sizes)]
    call.arguments[name] = sizes
    return call.args, call.kwargs


def _is_one_size(value: Any) -> bool:
    if isinstance(value, numbers.Integral) or owner_of(value).is_symbolic_size(value):
        return True
    description = owner_of(value).describe(value)
    return description is not None and description.shape == ()
