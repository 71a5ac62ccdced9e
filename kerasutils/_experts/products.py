"""Products with stacked weights: for rows that come in groups, and for tokens that chose theirs."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._core.arguments import as_dtype, dtype_of, to_numpy
from kerasutils._core.sizes import are_fixed
from kerasutils._experts import tiling
from kerasutils._experts.tiling import Axis, Grouped, Groups, Output, TileOp, row_count, total_along
from kerasutils._routing.portable import Routing
from kerasutils._routing.route import is_traced
from kerasutils._trace.checks import has_failed, spoiled
from kerasutils._trace.effect import only_shapes_matter
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Size, Tensor

_BAD_SIZES = "`group_sizes` must not be negative, nor add up to more than the rows of `x`."


def grouped_product(x: Tensor, weights: Tensor, sizes: Any, dtype: str) -> Tensor:
    """Do the work of `ragged_dot`. `sizes` is a tensor or an array of any integers."""
    x, weights = map(backend.runtime.to_default_device, (x, weights))
    grouped, routing, rows = backend.part(Grouped), backend.part(Routing), backend.ops.shape(x)[0]
    op = Product(working_dtype(dtype, x), (Axis.ROWS, Axis.GROUPS), (Axis.ROWS,), 0, dtype)
    if grouped.is_on_cpu(x) and not isinstance(sizes, np.ndarray) and not is_traced(sizes):
        sizes = to_numpy(sizes)
    ends, failed = _checked_ends(sizes, rows)
    if _is_empty(x) or _is_empty(weights):
        return spoiled([_zeros_with_gradients(x, weights, dtype)], failed)[0]
    devices = routing.devices_for(x)

    def multiply(x: Tensor, *others: Tensor) -> Flat:
        *own, weights = others
        if own:
            return tiling.run(op, _groups(own[0][0]), [x, weights])
        # In half precision, the tiles are cast one by one, and only those that have rows.
        if op.dtype == dtype and x.dtype == weights.dtype and grouped.takes_any_sizes(x):
            return [_slice_by_slice(x, weights, ends.tolist())]
        return tiling.run(op, _groups(ends), [x, weights])

    if devices == 1 and isinstance(ends, np.ndarray):
        return spoiled(routing.on_devices(1, multiply, [x], [weights]), failed)[0]
    own = ops.convert_to_tensor(ends)[None]
    if devices > 1:
        share = rows // devices
        own = ops.clip(own - share * backend.ops.range(devices)[:, None], 0, share)
    return spoiled(routing.on_devices(devices, multiply, [x, own], [weights]), failed)[0]


def _groups(ends: Any) -> Groups:
    if isinstance(ends, np.ndarray):
        return Groups(*map(ops.convert_to_tensor, (np.diff(ends, prepend=np.int32(0)), ends)))
    return Groups(ends - ops.concatenate([ends[:1] * 0, ends[:-1]]), ends)


def _slice_by_slice(x: Tensor, weights: Tensor, ends: list[int]) -> Tensor:
    """Multiply eagerly, with the framework's own gradient."""
    grouped, rest = backend.part(Grouped), x.shape[0] - ends[-1]
    sizes = list(map(operator.sub, ends, [0, *ends]))
    pairs = zip(grouped.split(x, [*sizes, rest]), backend.ops.unstack(weights), strict=False)
    # The first group is multiplied even if it is empty, so that both operands get a gradient.
    parts = [rows @ matrix for rows, matrix in itertools.compress(pairs, [True, *sizes[1:]])]
    parts += [backend.ops.zeros([rest, weights.shape[2]], parts[0])] if rest else []
    return backend.ops.concatenate(parts)


def _checked_ends(sizes: Any, rows: Size) -> tuple[Any, Tensor | None]:
    """Give the end of each group, which is in range even if the check of `sizes` has failed."""
    if isinstance(sizes, np.ndarray):
        listed = sizes.tolist()  # Python's ints do not wrap around.
        if are_fixed(rows):
            is_wrong = min(listed, default=0) < 0 or sum(listed) > rows
            failed = has_failed(True, _BAD_SIZES) if is_wrong else None
            ends = itertools.accumulate(max(size, 0) for size in listed)
            return np.array([min(end, rows) for end in ends], "int32"), failed
        sizes = np.array([size if 0 <= size < 2**31 else -1 for size in listed], "int32")
    sizes, most = ops.convert_to_tensor(sizes), ops.cast(backend.ops.to_scalar(rows), "int32")
    narrow = as_dtype(sizes, "int32")
    is_wrong = (narrow < 0) | (narrow > most)
    if narrow is not sizes:  # The cast may have wrapped around.
        is_wrong = is_wrong | (ops.abs(ops.cast(sizes, "float32")) >= 2.0**31)
    ends = ops.cumsum(ops.where(is_wrong, 0, narrow))
    is_over = (ends > most) | (ends < 0)
    failed = has_failed(is_wrong | is_over, _BAD_SIZES)
    return ops.where(ops.cumsum(ops.cast(is_over, "int32")) > 0, most, ends), failed


def mix_experts(
    tokens: Tensor,
    weights: Tensor,
    numbers: Tensor,
    counts: Tensor,
    kernels: Flat,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    """Give each token the weighted sum of its experts' answers.

    Args:
        tokens: `(tokens, features)`.
        weights: `(tokens, choices)`.
        numbers: The experts, in the same shape. The one after the last stands for none.
        counts: How often each expert occurs among each device's `numbers`: `(devices, experts)`.
        kernels: The stacked gate, if there is one, and the stacked up and down projections.
        activation: Applied to the product with the first kernel.
    """
    dtype = dtype_of(tokens)
    if _is_empty(tokens) or only_shapes_matter():
        return _first_expert(tokens, weights, kernels, activation)
    on_devices = functools.partial(backend.part(Routing).on_devices, counts.shape[0])
    scales, *plan = on_devices(_sorted_by_expert, [weights, numbers, counts], [])

    def run(op: TileOp, own: Flat, shared: Flat) -> Tensor:
        def here(*values: Tensor) -> Flat:
            return tiling.run(op, Groups(*values[: len(plan)]), list(values[len(plan) :]))

        return on_devices(here, plan + own, shared)[0]

    working = working_dtype(dtype, tokens)
    if getattr(keras.activations, getattr(activation, "__name__", ""), None) is activation:
        reads = Axis.TOKENS, Axis.ROWS, *[Axis.GROUPS] * len(kernels)
        op = FeedForward(working, reads, (Axis.TOKENS,), len(kernels) - 1, activation)
        return run(op, [tokens, scales], kernels)
    # Any other function may read weights or draw random numbers, which a `TileOp` must not.
    up = Product(working, (Axis.TOKENS, Axis.GROUPS), (Axis.ROWS,), 0, dtype)
    down = Product(working, (Axis.ROWS, Axis.GROUPS), (Axis.TOKENS,), 0, dtype)
    parts = [run(up, [tokens], [w]) for w in kernels[:-1]]
    hidden = activated(activation, parts) * backend.ops.cast(scales, dtype)
    return run(down, [hidden], kernels[-1:])


def _sorted_by_expert(weights: Tensor, numbers: Tensor, counts: Tensor) -> Flat:
    """Make a row of each choice. Give the weight of each row, and then the fields of `Groups`."""
    reshape, (count, choices) = backend.ops.reshape, backend.ops.shape(numbers)
    order, back = backend.part(Routing).sorting(
        reshape(numbers, [count * choices]), counts.shape[1]
    )
    scales = backend.ops.take(reshape(weights, [count * choices, 1]), order)
    sizes = counts[0]
    return [scales, sizes, ops.cumsum(sizes), order // choices, reshape(back, [count, choices])]


def _first_expert(
    tokens: Tensor, weights: Tensor, kernels: Flat, activation: Callable[[Tensor], Tensor]
) -> Tensor:
    """Stand in where no value matters. Unlike a sort, these ops plainly keep the tokens apart."""
    *firsts, last, scales = (
        backend.ops.cast(x, dtype_of(tokens)) for x in (*(w[0] for w in kernels), weights[:, :1])
    )
    return (activated(activation, [tokens @ w for w in firsts]) @ last) * scales


def _is_empty(x: Tensor) -> bool:
    return any(type(size) is int and size == 0 for size in x.shape)


def _zeros_with_gradients(x: Tensor, weights: Tensor, dtype: str) -> Tensor:
    """Give a product over an inner axis of length 0, which ties zeros to both operands."""
    cast, working = backend.ops.cast, working_dtype(dtype, x)
    nothing = total_along(weights[:, :0], 0)
    return cast(cast(x[:, :0], working) @ cast(nothing, working), dtype)


def working_dtype(dtype: str, x: Tensor) -> str:
    """Give the dtype of a product's operands. Only a GPU adds half-precision ones up in float32."""
    is_widened = current_target().is_export or backend.part(Grouped).is_on_cpu(x)
    return "float32" if is_widened and dtype != "float64" else dtype


@dataclasses.dataclass(frozen=True)
class Product(TileOp):
    """`x @ weights[group]`. Rows may be read from their tokens, or be summed into them."""

    result_dtype: str

    def outputs(self, groups: Groups, inputs: Flat) -> list[Output]:
        of, (axis,) = backend.ops.shape, self.writes
        count = row_count(self, groups, inputs) if axis is Axis.ROWS else of(groups.rows)[0]
        return [Output(axis, [count, of(inputs[1])[2]], self.result_dtype)]

    def compute(self, tiles: Flat) -> Flat:
        return [backend.part(Grouped).product(*tiles)]

    def vjp(self, tiles: Flat, residuals: Flat, upstream: Flat, wanted: tuple[int, ...]) -> Flat:
        (x, weights), (grad_y,), product = tiles, upstream, backend.part(Grouped).product
        return [
            product(x, grad_y, flip_a=True) if i else product(grad_y, weights, flip_b=True)
            for i in wanted
        ]


def activated(activation: Callable[[Tensor], Tensor], parts: Flat) -> Tensor:
    """Give the hidden units of an expert, from `[gate, up]` or `[up]`."""
    return activation(parts[0]) * parts[1] if len(parts) == 2 else activation(parts[0])


@dataclasses.dataclass(frozen=True)
class FeedForward(TileOp):
    """A whole expert, from `[tokens, scales, *first kernels, last kernel]` to a sum for each token.

    It gives what a `Product` for each kernel would. But a tile goes through all of them while it
    is in the cache, and no tensor with a row for each choice is made, except for the residuals:
    the products with the first kernels.
    """

    activation: Callable[[Tensor], Tensor]  # With no weights and no state.

    def outputs(self, groups: Groups, inputs: Flat) -> list[Output]:
        tokens, scales, first = map(backend.ops.shape, inputs[:3])
        residuals = Output(Axis.ROWS, [scales[0], first[2]], self.dtype)
        return [Output(Axis.TOKENS, tokens, dtype_of(inputs[0])), *[residuals] * self.residuals]

    def compute(self, tiles: Flat) -> Flat:
        (x, scales, *firsts, last), product = tiles, backend.part(Grouped).product
        residuals = [product(x, kernel) for kernel in firsts]
        return [product(activated(self.activation, residuals), last) * scales, *residuals]

    def vjp(self, tiles: Flat, residuals: Flat, upstream: Flat, wanted: tuple[int, ...]) -> Flat:
        (x, scales, *firsts, last), (grad_y,) = tiles, upstream
        product = backend.part(Grouped).product
        # The scales are applied at the ends, where a row is seldom as wide as in the middle.
        grad_hidden, scaled = product(grad_y, last, flip_b=True), x * scales
        (hidden,), grad_residuals = backend.part(Grouped).vjp(
            lambda parts: [activated(self.activation, parts)], residuals, [grad_hidden]
        )

        def gradient(i: int) -> Tensor:
            if i == 0:
                terms = [
                    product(y, w, flip_b=True) for y, w in zip(grad_residuals, firsts, strict=True)
                ]
                return sum(terms[1:], terms[0]) * scales
            if i == 1:
                return total_along(grad_hidden * hidden, -1)[..., None]
            if i < len(tiles) - 1:
                return product(scaled, grad_residuals[i - 2], flip_a=True)
            return product(hidden, grad_y * scales, flip_a=True)

        return list(map(gradient, wanted))
