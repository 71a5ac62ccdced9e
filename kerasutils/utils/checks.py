"""Checks on values and sizes that hold eagerly, compiled, saved and exported."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import as_list, as_tensor, summarize
from kerasutils._core.masks import keep_mask
from kerasutils._core.operations import Operation, is_keras_tensor, register
from kerasutils._core.sizes import are_fixed, read_size, sizes_of
from kerasutils._core.structures import map_flat
from kerasutils._routing.independence.watching import watched
from kerasutils._shapes.patterns import matched
from kerasutils._trace.checks import has_failed, spoiled
from kerasutils.backends import backend, backend_for, owner_of
from kerasutils.backends.types import Size
from kerasutils.utils.shapes import dim_size

__all__ = ["assert_shapes", "error_if"]


@plain_python
def error_if(x: Any, pred: Any, message: str) -> Any:
    """Return `x`, and fail with `message` if any element of `pred` is true.

    >>> variance = keras.ops.array([4.0, -9.0])
    >>> ku.error_if(variance, variance < 0, "A variance is negative.")
    Traceback (most recent call last):
    ValueError: A variance is negative.

    Go on with what it returns. The check fires only on a path that is really taken, and its
    gradient is the identity's.

    An eager call raises a ValueError. So do `fit`, `evaluate` and `predict`, which leave the model
    as it was before that step. Other compiled or exported code raises its runtime's own error.
    Where the runtime cannot, as under XLA on TensorFlow, every output is spoiled: floats are NaN,
    integers are the value of their dtype that is furthest from zero, and bools are False.

    Args:
        x: Tensors or `KerasTensor`s, in any nesting. They keep their masks.
        pred: A bool, or a bool array or tensor of any shape. One that is known to be false while
            tracing adds nothing to the program.
        message: What the error says.
    """
    if not isinstance(message, str):
        raise TypeError(f"`message` must be a string. Received: {summarize(message)}.")
    if pred is False:
        return x
    pred = _read_pred(pred)
    if is_keras_tensor(pred):
        return map_flat(lambda leaves: _recorded(leaves, pred, message), x)
    if (failed := has_failed(pred, message, must_run=True)) is None:
        return x
    return map_flat(lambda leaves: spoiled([as_tensor(leaf, "x") for leaf in leaves], failed), x)


@plain_python
def assert_shapes(shapes: Iterable[tuple[Any, str]], /, **sizes: Any) -> dict[str, Size]:
    """Check that tensors have the shapes that their patterns give, and return the sizes by name.

    >>> q, k = np.ones((2, 5, 64)), np.ones((2, 7, 64))
    >>> ku.assert_shapes([(q, "batch n d"), (k, "batch m d")], d=64)
    {'d': 64, 'batch': 2, 'n': 5, 'm': 7}

    Sizes that are known now raise a ValueError at once. Others fail at run time, as `error_if`
    does, and stay open in an export. The unknown sizes of `KerasTensor`s can be checked only by a
    model that goes on to use the size that this returns for them.

    Args:
        shapes: Pairs of a tensor and a pattern, with one word for each axis: a name, which stands
            for the same size wherever it occurs, an int, or `_` for any size. `...` stands for any
            number of axes.
        **sizes: The size that a name must have: an int, or a size from `dim_size`.

    Returns:
        Each name's size, as `dim_size` gives it.
    """
    claims = {
        name: [_Claim(read_size(n, name), f"the argument `{name}`")] for name, n in sizes.items()
    }
    for position, pair in enumerate(as_list(shapes, "shapes")):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], str)):
            raise TypeError(
                f'`shapes[{position}]` must be a pair such as `(x, "batch n d")`. Received: '
                f"{summarize(pair)}."
            )
        x, pattern = as_tensor(pair[0], f"shapes[{position}][0]"), pair[1]
        label, own = f"tensor {position}, {summarize(x)},", sizes_of(x)
        for word, axis in matched(pattern, own, label.capitalize()):
            size = dim_size(x, axis) if own[axis] is None else own[axis]
            start = [_Claim(word, f"the pattern {pattern!r}")] if isinstance(word, int) else []
            claims.setdefault(word, start).append(
                _Claim(size, f"axis {axis} of {label} as {pattern!r}")
            )
    if unused := [name for name, own in claims.items() if name in sizes and len(own) == 1]:
        raise ValueError(f"`{unused[0]}` is given a size, but it is in none of the patterns.")
    agreed = {word: _agreed(word, own) for word, own in claims.items()}
    names = [word for word in agreed if isinstance(word, str)]
    return dict(zip(names, watched([agreed[name] for name in names]), strict=True))


class _Claim(NamedTuple):
    size: Size
    source: str


def _agreed(word: str | int, claims: list[_Claim]) -> Size:
    first, *others = sorted(claims, key=lambda claim: not are_fixed(claim.size))
    size, subject = first.size, f"`{word}`" if isinstance(word, str) else "A size"
    for other in others:
        if are_fixed(first.size, other.size):
            if first.size != other.size:
                raise ValueError(
                    f"{subject} is {first.size} in {first.source}, but {other.size} in "
                    f"{other.source}."
                )
            continue
        message = f"{subject} in {first.source} differs from that in {other.source}."
        if is_keras_tensor(first.size, other.size):
            if is_keras_tensor(size):
                size = error_if(size, ops.not_equal(size, other.size), message)
        elif not in_shape_inference():
            a, b = (backend_for(n).ops.to_scalar(n) for n in (first.size, other.size))
            has_failed(a != b, message, must_run=True)
    return backend.control.comparable(size) if owner_of(size).is_symbolic_size(size) else size


def _read_pred(pred: Any) -> Any:
    owner = owner_of(pred)
    if isinstance(pred, bool) or owner.is_symbolic_size(pred):
        return pred
    if isinstance(pred, list | tuple):
        pred = np.array(pred, None if pred else bool)
    description = owner.describe(pred)
    if description is None or description.dtype != "bool" or description.sparse:
        raise TypeError(
            f"`pred` must be a bool, or a dense tensor of bools. Received: {summarize(pred)}. Say "
            "what you mean with a comparison, such as `x < 0`."
        )
    return as_tensor(pred, "pred") if owner.is_variable(pred) else pred


def _recorded(leaves: list[Any], pred: keras.KerasTensor, message: str) -> list[Any]:
    if not leaves or not all(map(is_keras_tensor, leaves)):
        raise TypeError(
            "`pred` is a `KerasTensor`, so `x` must be made of those too, for the check to be a "
            f"step of the model. Received: {list(map(summarize, leaves))}."
        )
    return list(map(keep_mask, ErrorIf(message=message)(leaves, pred), leaves))


@register
class ErrorIf(Operation):
    def call(self, tensors: list[Any], pred: Any) -> list[Any]:
        return error_if(list(tensors), pred, self.options["message"])

    def compute_output_spec(self, tensors: list[Any], pred: Any) -> list[Any]:
        return [keras.KerasTensor(x.shape, x.dtype, sparse=x.sparse) for x in tensors]
