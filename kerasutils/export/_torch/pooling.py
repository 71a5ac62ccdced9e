"""Pooling at dynamic sizes, in a program of `torch.export`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from kerasutils.backends.types import Size, Tensor


def _each(value: Any, rank: int) -> list[Size]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * (rank // len(values))


def _same_widths(x: Tensor, kernel: Any, stride: Any, padding: Any) -> list[Size] | None:
    """Give the widths for `pad`, if `padding` is Keras's "same" and depends on a size.

    Keras hands the padding to the pooling when it is even at the example's size, which fixes it.
    """
    rank, widths = len(x.shape) - 2, list[Size]()
    if not any(isinstance(before, torch.SymInt) for before in _each(padding, rank)):
        return None
    options = (_each(values, rank) for values in (kernel, stride or kernel, padding))
    for size, window, step, before in zip(x.shape[2:], *options, strict=True):
        total = torch.sym_max(0, ((size + step - 1) // step - 1) * step + window - size)
        if not statically_known_true(before == total // 2):
            return None
        widths[:0] = before, total - before
    return widths


def _average(
    pool: Callable,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *rest: Any,
    **options: Any,
) -> Tensor:
    if (widths := _same_widths(input, kernel_size, stride, padding)) is None:
        return pool(input, kernel_size, stride or kernel_size, padding, *rest, **options)
    ones = torch.ones_like(input[:1, :1])
    padded = [functional.pad(x, widths) for x in (input, ones)]
    sums, counts = (pool(x, kernel_size, stride or kernel_size, 0) for x in padded)
    return sums / counts


def _maximum(
    pool: Callable,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *rest: Any,
    **options: Any,
) -> Tensor:
    if (widths := _same_widths(input, kernel_size, stride, padding)) is not None:
        input, padding = functional.pad(input, widths, value=-torch.inf), 0
    return pool(input, kernel_size, stride or kernel_size, padding, *rest, **options)


def _as_2d(pool: Callable) -> Callable:
    """torch's poolings over one axis fix their input's sizes, and those over two do not."""

    def pool_1d(
        x: Tensor, kernel: Any, stride: Any, padding: Any, *rest: Any, **options: Any
    ) -> Tensor:
        sizes = [[neutral, *_each(n, 1)] for neutral, n in ((1, kernel), (1, stride), (0, padding))]
        return pool(x.unsqueeze(-2), *sizes, *rest, **options).squeeze(-2)

    return pool_1d


SPELLINGS: dict[Callable, Callable] = {
    functional.avg_pool1d: functools.partial(_average, _as_2d(functional.avg_pool2d)),
    functional.avg_pool2d: functools.partial(_average, functional.avg_pool2d),
    functional.avg_pool3d: functools.partial(_average, functional.avg_pool3d),
    functional.max_pool1d: functools.partial(_maximum, _as_2d(functional.max_pool2d)),
    functional.max_pool2d: functools.partial(_maximum, functional.max_pool2d),
    functional.max_pool3d: functools.partial(_maximum, functional.max_pool3d),
}
