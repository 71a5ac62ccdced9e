"""Masks for padded sequences."""

from typing import Any

import keras
import numpy as np

from kerasutils._compat.keras_internals import get_mask, set_mask
from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import as_tensor_beside, dtype_of, summarize
from kerasutils._core.operations import is_keras_tensor, register
from kerasutils._core.sizes import as_size, known_sizes, sizes_of
from kerasutils._shapes.arranging import check_covers, covering
from kerasutils._shapes.expressions import SizedOperation
from kerasutils.backends import backend_for, owner_of
from kerasutils.backends.types import Size, Tensor, Unknown

__all__ = ["sequence_mask", "with_mask"]


@plain_python
def sequence_mask(lengths: Tensor, maxlen: Size | None = None, dtype: Any = "bool") -> Tensor:
    """Return a mask of the first `lengths[i]` positions of each row, as `tf.sequence_mask` does.

    >>> keras.ops.convert_to_numpy(ku.sequence_mask([1, 3], 4, "int32"))
    array([[1, 0, 0, 0],
           [1, 1, 1, 0]], dtype=int32)

    Args:
        lengths: An array, tensor or `KerasTensor` of any rank. Floats are rounded toward zero.
        maxlen: The size of the new last axis, such as `dim_size(x, 1)`. By default it is the
            largest length, which XLA, and exports from JAX and torch, cannot use.
        dtype: The dtype of the mask.
    """
    dtype = keras.backend.standardize_dtype(dtype)
    if maxlen is not None:
        maxlen = as_size(maxlen, "maxlen")
    lengths = _read_lengths(lengths, maxlen)
    if maxlen is None and not is_keras_tensor(lengths):
        maxlen = _longest(lengths)
    if is_keras_tensor(lengths, maxlen):
        return SequenceMask.record(x=lengths, maxlen=maxlen, dtype=dtype)
    lengths = as_tensor_beside(lengths, "lengths", [maxlen])
    framework = backend_for(lengths)
    cast, counted_in = framework.ops.cast, "int64" if dtype_of(lengths) == "int64" else "int32"
    ends = framework.ops.append_axes(cast(lengths, counted_in), 1)
    return cast(cast(framework.ops.range(maxlen), counted_in) < ends, dtype)


def _read_lengths(lengths: Any, maxlen: Size) -> Tensor:
    """Give numbers as an array, so that they stay known in a traced function."""
    leaves = keras.tree.flatten(lengths)
    if all(isinstance(x, int | float | np.ndarray | np.generic) for x in leaves):
        lengths = np.asarray(lengths)
    else:
        lengths = as_tensor_beside(lengths, "lengths", [maxlen])
        sizes_of(lengths)  # Refuses what is not dense.
    dtype = owner_of(lengths).describe(lengths).dtype  # type: ignore[union-attr]
    if "int" not in dtype and "float" not in dtype:
        raise TypeError(f"`lengths` must hold integers. Received: {summarize(lengths)}.")
    if isinstance(lengths, np.ndarray):
        return np.asarray(lengths.astype("float64").clip(0, 2**31 - 1), "int32")
    return lengths


def _longest(lengths: Tensor) -> Size:
    if not isinstance(values := owner_of(lengths).value_of(lengths), Unknown):
        return int(values.max(initial=0))
    framework = backend_for(lengths)
    if not framework.runtime.has_run_time_sizes():
        raise ValueError(
            "`sequence_mask` needs `maxlen` here, since the shapes of compiled or exported code "
            "cannot depend on data. Pass the padded length, as in "
            "`sequence_mask(lengths, dim_size(x, 1))`."
        )
    lengths = framework.ops.cast(lengths, "int32")
    longest = framework.ops.reduce(lengths, tuple(range(len(lengths.shape))), "max")
    return framework.ops.where(longest > 0, longest, 0)


@plain_python
def with_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return `x` with `mask` as its Keras mask, which later layers then honour.

    >>> x = ku.with_mask(np.float32([[[1], [3], [9]]]), ku.sequence_mask([2], 3))
    >>> keras.ops.convert_to_numpy(keras.layers.GlobalAveragePooling1D()(x))
    array([[2.]], dtype=float32)

    Go on with what it returns: `x` itself keeps the mask that it had.

    Args:
        x: An array, tensor, variable or `KerasTensor`.
        mask: True, or any number but 0, at the real positions. It has the leading sizes of `x`,
            or 1 along an axis on which it repeats. None removes the mask.
    """
    x = as_tensor_beside(x, "x", [mask])
    if mask is not None:
        mask = as_tensor_beside(mask, "mask", [x])
    if is_keras_tensor(x, mask):
        y = WithMask.record(x=x, mask=mask)
        set_mask(y[0], None if mask is None else y[1])
        return y[0]
    sizes_of(x)  # Refuses what is not dense.
    y = backend_for(x).ops.alias(x)
    set_mask(y, None if mask is None else covering(mask, x))
    return y


@register
class SequenceMask(SizedOperation):
    def run(self, **options: Any) -> Tensor:
        return sequence_mask(options["x"], options["maxlen"], options["dtype"])

    def infer(self, **options: Any) -> keras.KerasTensor:
        shape = [*options["x"].shape, *known_sizes([options["maxlen"]])]
        return keras.KerasTensor(shape, options["dtype"])


@register
class WithMask(SizedOperation):
    """Gives the tensor and, for the layers that take it as an argument, its mask."""

    input_options = ("x", "mask")

    def run(self, **options: Any) -> list[Tensor]:
        y = with_mask(options["x"], options["mask"])
        return [y] if options["mask"] is None else [y, get_mask(y)]

    def infer(self, **options: Any) -> list[keras.KerasTensor]:
        x, mask = (options[name] for name in self.input_options)
        y = keras.KerasTensor(x.shape, x.dtype)
        if mask is None:
            return [y]
        check_covers(*(keras.KerasTensor(each.shape) for each in (mask, x)))
        return [y, keras.KerasTensor(x.shape[: len(mask.shape)], "bool")]
