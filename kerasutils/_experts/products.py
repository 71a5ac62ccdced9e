"""The tasks that multiply each group of rows by its own weights."""

import dataclasses
from collections.abc import Callable

from kerasutils._core.arguments import dtype_of
from kerasutils._experts.portable import Grouped
from kerasutils._experts.tasks import Axis, Groups, Output, Task, row_count
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor


def working_dtype(dtype: str, x: Tensor) -> str:
    """Give the dtype of a product's operands. Only a GPU adds half-precision ones up in float32."""
    is_widened = current_target().is_export or backend.part(Grouped).is_on_cpu(x)
    return "float32" if is_widened and dtype != "float64" else dtype


@dataclasses.dataclass(frozen=True)
class Product(Task):
    """`x @ weights[group]`. Rows may be read from their tokens, or be summed into them."""

    result_dtype: str
    source: Axis = Axis.ROWS
    target: Axis = Axis.ROWS

    @property
    def reads(self) -> tuple[Axis, ...]:
        return self.source, Axis.GROUPS

    @property
    def writes(self) -> tuple[Axis, ...]:
        return (self.target,)

    def outputs(self, groups: Groups, inputs: Flat) -> list[Output]:
        of = backend.ops.of
        count = row_count(self, groups, inputs) if self.target is Axis.ROWS else of(groups.rows)[0]
        return [Output(self.target, [count, of(inputs[1])[2]], self.result_dtype)]

    def compute(self, pieces: Flat) -> Flat:
        return [backend.part(Grouped).product(*pieces)]

    def slopes(self, pieces: Flat, kept: Flat, upstream: Flat, wanted: tuple[int, ...]) -> Flat:
        (x, weights), (by_y,), product = pieces, upstream, backend.part(Grouped).product
        return [
            product(x, by_y, flip_a=True) if i else product(by_y, weights, flip_b=True)
            for i in wanted
        ]


def activated(activation: Callable[[Tensor], Tensor], parts: Flat) -> Tensor:
    """Give the hidden units of an expert, from `[gate, up]` or `[up]`."""
    return activation(parts[0]) * parts[1] if len(parts) == 2 else activation(parts[0])


@dataclasses.dataclass(frozen=True)
class FeedForward(Task):
    """A whole expert, from `[tokens, scales, *first kernels, last kernel]` to a sum for each token.

    It gives what a `Product` for each kernel would. But a piece goes through all of them while it
    is in the cache, and no tensor with a row for each choice is made, except for the gradient.
    """

    activation: Callable[[Tensor], Tensor]  # With no weights and no state.
    is_gated: bool

    @property
    def reads(self) -> tuple[Axis, ...]:
        return Axis.TOKENS, Axis.ROWS, *[Axis.GROUPS] * (self.keeps + 1)

    @property
    def writes(self) -> tuple[Axis, ...]:
        return (Axis.TOKENS,)

    @property
    def keeps(self) -> int:
        return 1 + self.is_gated  # The products with the first kernels.

    def outputs(self, groups: Groups, inputs: Flat) -> list[Output]:
        tokens, scales, first = map(backend.ops.of, inputs[:3])
        kept = Output(Axis.ROWS, [scales[0], first[2]], self.dtype)
        return [Output(Axis.TOKENS, tokens, dtype_of(inputs[0])), *[kept] * self.keeps]

    def compute(self, pieces: Flat) -> Flat:
        (x, scales, *firsts, last), product = pieces, backend.part(Grouped).product
        kept = [product(x, kernel) for kernel in firsts]
        return [product(activated(self.activation, kept), last) * scales, *kept]

    def slopes(self, pieces: Flat, kept: Flat, upstream: Flat, wanted: tuple[int, ...]) -> Flat:
        (x, scales, *firsts, last), (by_y,), product = (
            pieces,
            upstream,
            backend.part(Grouped).product,
        )
        # The scales are applied at the ends, where a row is seldom as wide as in the middle.
        by_hidden, scaled = product(by_y, last, flip_b=True), x * scales
        (hidden,), by_kept = backend.part(Grouped).pull_back(
            lambda parts: [activated(self.activation, parts)], kept, [by_hidden]
        )

        def slope(i: int) -> Tensor:
            if i == 0:
                terms = [product(y, w, flip_b=True) for y, w in zip(by_kept, firsts, strict=True)]
                return sum(terms[1:], terms[0]) * scales
            if i == 1:
                return backend.part(Grouped).sum(by_hidden * hidden, -1)[..., None]
            if i < len(pieces) - 1:
                return product(scaled, by_kept[i - 2], flip_a=True)
            return product(hidden, by_y * scales, flip_a=True)

        return list(map(slope, wanted))
