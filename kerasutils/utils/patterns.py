"""Reshaping, reducing and repeating by an einops pattern, at sizes that may not be known yet."""

import functools
from typing import Any

from kerasutils._compat.upstream import plain_python
from kerasutils._core.arguments import as_tensor, as_tensor_beside, dtype_of, summarize
from kerasutils._core.sizes import as_size, sizes_of
from kerasutils._shapes.arranging import REDUCTIONS, Steps, check_reduction, follow, solve
from kerasutils._shapes.patterns import plan_for
from kerasutils.backends import backend, owner_of
from kerasutils.backends.types import Size, Tensor
from kerasutils.utils.packing import pack
from kerasutils.utils.sequences import with_mask

__all__ = ["rearrange", "reduce", "repeat"]


@plain_python
def rearrange(x: Tensor, pattern: str, /, **sizes: Size) -> Tensor:
    """Split, reorder and merge axes, as `einops.rearrange` does.

    >>> images = keras.Input((None, None, 3))
    >>> ku.rearrange(images, "b (h p) (w q) c -> b (h w) (p q c)", p=4, q=4).shape
    (None, None, 48)

    Known sizes stay known. A mask goes along, so the axes that it covers must stay in front.

    Args:
        x: An array, tensor, variable or `KerasTensor`. A list of tensors is stacked first.
        pattern: The axes before and after an arrow. Parentheses join axes, `1` is an axis of size
            1, and `...` stands for any number of axes.
        **sizes: Sizes by name: all but one in each group on the left. They may come from
            `dim_size` or `shape_list`.
    """
    return _arranged("rearrange", x, pattern, sizes)


@plain_python
def reduce(
    x: Tensor, pattern: str, /, reduction: str, *, mask: Tensor | None = None, **sizes: Size
) -> Tensor:
    """Reduce the axes that the right of `pattern` leaves out, as `einops.reduce` does.

    >>> x = np.float32([[1, 3, 100], [7, 7, 7]])
    >>> mean = ku.reduce(x, "batch time -> batch", "mean", mask=ku.sequence_mask([2, 0], 3))
    >>> keras.ops.convert_to_numpy(mean)
    array([2., 0.], dtype=float32)

    Masked positions are left out, whatever they hold. Where none is left the result is 0, and so
    is its gradient. The result has a mask only if a masked axis other than the batch remains.

    Args:
        x: An array, tensor, variable or `KerasTensor`. A list of tensors is stacked first.
        pattern: As for `rearrange`. On the left, a number is an axis of that size.
        reduction: "mean", "sum", "max", "min", "prod", "any" or "all". The mean of integers is a
            float, and the sum or product of those narrower than int32 is an int32.
        mask: Which positions count, with the leading sizes of `x`. By default, its Keras mask.
        **sizes: Sizes by name, as for `rearrange`.
    """
    if type(reduction) is not str or reduction not in REDUCTIONS:
        check_reduction(reduction)
    if mask is not None:
        if (pooled := _pooled(x, mask, pattern, reduction, sizes)) is not None:
            return pooled
        x = with_mask(_stacked(x), mask)
    return _arranged("reduce", x, pattern, sizes, reduction)


@plain_python
def repeat(x: Tensor, pattern: str, /, **sizes: Size) -> Tensor:
    """Repeat `x` along the axes that the right of `pattern` adds, as `einops.repeat` does.

    >>> summary, tokens = keras.Input((8,)), keras.Input((None, 8))
    >>> ku.repeat(summary, "b d -> b n (2 d)", n=ku.dim_size(tokens, 1)).shape
    (None, None, 16)

    A mask is repeated with the axes that it covers.

    Args:
        x: An array, tensor, variable or `KerasTensor`. A list of tensors is stacked first.
        pattern: As for `rearrange`. On the right, a number is an axis of that size.
        **sizes: Sizes by name: that of each new axis, and those that `rearrange` would need.
    """
    return _arranged("repeat", x, pattern, sizes)


def _arranged(
    verb: str, x: Any, pattern: str, sizes: dict[str, Size], reduction: str | None = None
) -> Tensor:
    if not isinstance(pattern, str):
        raise TypeError(f"`pattern` must be a string. Received: {summarize(pattern)}.")
    if isinstance(x, (list, tuple)):
        x = _stacked(x)
    # The commonest eager call, with fixed sizes and no mask, reuses its steps.
    shape = backend.ops.plain_shape(x)
    if shape is not None and (not sizes or {*map(type, sizes.values())} == {int}):
        return _fixed_steps(verb, pattern, shape, *sizes.items()).run(backend, x, reduction)
    x = as_tensor_beside(x, "x", sizes.values())
    sizes = {name: as_size(size, name) for name, size in sizes.items()}
    plan = plan_for(verb, pattern, len(sizes_of(x)), frozenset(sizes))
    return follow(x, plan, sizes | plan.numbers, reduction)


@functools.lru_cache(maxsize=1024)
def _fixed_steps(verb: str, pattern: str, shape: tuple[int, ...], *sizes: tuple[str, int]) -> Steps:
    given = {name: as_size(size, name) for name, size in sizes}
    plan = plan_for(verb, pattern, len(shape), frozenset(given))
    return Steps.of(plan, solve(list(shape), plan.inputs, given | plan.numbers))


def _pooled(x: Any, mask: Any, pattern: str, reduction: str, sizes: dict) -> Tensor | None:
    """Take the commonest masked reduction, which leaves no mask, by its cached steps."""
    shape, covered = backend.ops.plain_shape(x), backend.ops.plain_shape(mask)
    if not (shape and covered) or sizes or type(pattern) is not str or dtype_of(mask) != "bool":
        return None
    steps, plan = (
        _fixed_steps("reduce", pattern, shape),
        plan_for("reduce", pattern, len(shape), frozenset()),
    )
    is_plain = steps.split is None and covered == shape[: len(covered)]
    return (
        steps.run(backend, x, reduction, mask)
        if is_plain and plan.pools_leading_axes(len(covered))
        else None
    )


def _stacked(x: Any) -> Tensor:
    if not (isinstance(x, list | tuple) and x and owner_of(x[0]).is_tensor(x[0])):
        return x
    shape, *others = {*map(backend.ops.plain_shape, x)}
    if shape and not others and len({each.dtype for each in x}) == 1:
        return backend.ops.reshape(backend.ops.concatenate(list(x), 0), [len(x), *shape])
    if len(ranks := {len(sizes_of(as_tensor(each, "x"))) for each in x}) > 1:
        raise ValueError(f"The tensors in `x` must have one rank. Received: {sorted(ranks)}.")
    return pack(x, " ".join(["*", *(f"axis{i}" for i in range(*ranks))]))[0]
