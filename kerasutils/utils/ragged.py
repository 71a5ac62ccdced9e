"""A matrix product in which each group of rows has weights of its own."""

import numbers
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import as_tensor, dtype_of, summarize
from kerasutils._core.masks import keep_mask
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils._core.sizes import are_fixed, sizes_of
from kerasutils.backends.types import Size

__all__ = ["ragged_dot"]

_SHAPES = {"x": "(rows, in)", "weights": "(groups, in, out)", "group_sizes": "(groups,)"}
_FLOATS = ("float16", "bfloat16", "float32", "float64")


@plain_python
def ragged_dot(x: Any, weights: Any, group_sizes: Any) -> Any:
    """Multiply each group of consecutive rows of `x` by its own matrix.

    >>> x = keras.ops.ones((4, 1))
    >>> weights = keras.ops.array([[[2.0]], [[3.0]], [[5.0]]])
    >>> ku.constant_value(ku.ragged_dot(x, weights, [2, 0, 1])).tolist()
    [[2.0], [2.0], [5.0], [0.0]]

    It means what `jax.lax.ragged_dot` does, but the work follows the rows, however many groups
    there are. It has gradients in `x` and `weights`, which are exactly zero for an empty group. A
    NaN in one group stays out of the others. Half precision is added up in float32.

    Args:
        x: Floats of shape `(rows, in)`: the rows of group 0, then those of group 1, and so on.
        weights: Floats of shape `(groups, in, out)`.
        group_sizes: Integers of shape `(groups,)`. Rows past the last group give zeros. A negative
            size, or more rows than `x` has, fails as `error_if` does. On a GPU, where raising would
            mean waiting for the host, sizes that are a tensor then make the result NaN.

    Returns:
        A tensor of shape `(rows, out)`, with the mask of `x`. Its dtype is the wider of the two.
    """
    is_recorded = is_keras_tensor(x, weights, *keras.tree.flatten(group_sizes))
    x, (_, features) = _read(x, "x", is_recorded)
    weights, (count, inner, _) = _read(weights, "weights", is_recorded)
    sizes, (groups,) = _read(_joined(group_sizes), "group_sizes", is_recorded)
    for a, b, rule in (
        (features, inner, "The last axis of `x` must be as long as axis 1 of `weights`"),
        (count, groups, "`group_sizes` must hold a size for each matrix of `weights`"),
    ):
        if are_fixed(a, b) and a != b:
            raise ValueError(
                f"{rule}. Received: {summarize(x)} for `x`, {summarize(weights)} for `weights` "
                f"and {summarize(sizes)} for `group_sizes`."
            )
    if is_recorded:
        if isinstance(sizes, np.ndarray):  # One that int32 cannot hold must stay wrong.
            sizes = ops.convert_to_tensor(sizes.astype(float).clip(-1, 2**31 - 1).astype("int32"))
        return keep_mask(RaggedDot()(x, weights, sizes), x)

    from kerasutils._experts.products import grouped_product  # Keeps the import light.

    return keep_mask(grouped_product(x, weights, sizes, _wider(x, weights)), x)


def _joined(sizes: Any) -> Any:
    if not isinstance(sizes, list | tuple):
        return sizes
    if all(isinstance(size, numbers.Number) for size in sizes):
        return np.array(sizes, None if sizes else "int32")
    return ops.stack([as_tensor(size, "group_sizes") for size in sizes])


def _read(x: Any, name: str, is_recorded: bool) -> tuple[Any, list[Size]]:
    """Give an argument and its sizes. Group sizes that are on the host stay there."""
    is_sizes = name == "group_sizes"
    # A functional model must keep a variable itself, since its value may change.
    is_kept = is_recorded and isinstance(x, keras.Variable)
    is_kept |= is_sizes and isinstance(x, np.ndarray)
    x = x if is_kept else as_tensor(x, name)
    if is_sizes and "int" not in dtype_of(x):
        raise TypeError(f"`group_sizes` must hold integers. Received: {summarize(x)}.")
    if not is_sizes and dtype_of(x) not in _FLOATS:
        raise TypeError(f"`{name}` must hold floats. Received: {summarize(x)}. Cast it first.")
    sizes = list(x.shape) if is_kept else sizes_of(x)
    if len(sizes) != len(_SHAPES[name].split()):
        raise ValueError(f"`{name}` must have the shape {_SHAPES[name]}. Received: {summarize(x)}.")
    return x, sizes


def _wider(x: Any, weights: Any) -> str:
    dtypes = {dtype_of(x), dtype_of(weights)}
    return dtypes.pop() if len(dtypes) == 1 else "float64" if "float64" in dtypes else "float32"


@register
class RaggedDot(Operation):
    def call(self, x: Any, weights: Any, group_sizes: Any) -> Any:
        return ragged_dot(x, weights, group_sizes)

    def compute_output_spec(self, x: Any, weights: Any, group_sizes: Any) -> keras.KerasTensor:
        return keras.KerasTensor((x.shape[0], weights.shape[2]), _wider(x, weights))
