"""Ops on groups of rows on torch, which on a CPU can read the sizes and add in place."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from kerasutils._compat.patching import swapped_on
from kerasutils._experts import tiling
from kerasutils._experts.tiling import Axis, Gradient, Groups, Schedule, TileOp, row_count
from kerasutils.backends.portable.loops import Flat, Step
from kerasutils.backends.torch.internals import in_transform, is_batched_gradient, is_compiling
from kerasutils.backends.torch.runtime import is_traced

_MOST_ROWS = 1280  # What a longer tile computes on the way would not stay in the cache.


def _tiles(ends: list[int]) -> Iterator[tuple[int, int, int, bool]]:
    """Give each tile's group, its first row and its end, and whether it starts the group."""
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        count = math.ceil((end - start) / _MOST_ROWS)
        cuts = [start + (end - start) * i // count for i in range(count)]
        for first, last in itertools.pairwise([*cuts, end]):
            yield group, first, last, first == start


def _group_by_group(op: TileOp, groups: Groups, inputs: list[Any], saves: bool) -> list[Any]:
    """The residuals stay in a dict of tiles, by first row. One tensor would cost page faults."""
    outputs, dtype = tiling.wanted_outputs(op, groups, inputs, False), getattr(torch, op.dtype)
    totals = [inputs[0].new_empty(output.sizes, dtype=dtype) for output in outputs]
    residuals: list[dict[int, Tensor]] = [{} for _ in range(op.residuals * saves)]
    reads, ends = list(zip(op.reads, inputs, strict=True)), groups.ends.tolist()
    for (axis, *_), total in zip(outputs, totals, strict=True):
        if axis is Axis.GROUPS:
            total[groups.sizes == 0] = 0
        else:
            total[ends[-1] if axis is Axis.ROWS else 0 :] = 0
    for group, start, end, is_first in _tiles(ends):
        tokens = None if groups.tokens is None else groups.tokens[start:end]
        tiles = []
        for axis, x in reads:
            if axis is Axis.TOKENS:
                x = x.index_select(0, tokens)
            elif axis is Axis.GROUPS:
                x = x[group]
            else:
                x = x[start] if type(x) is dict else x[start:end]
            tiles.append(x if x.dtype is dtype else x.to(dtype))
        results = op.compute(tiles)
        for (axis, *_), total, y in zip(outputs, totals, results, strict=False):
            if axis is Axis.TOKENS:
                total.index_add_(0, tokens, y.to(dtype))  # `torch.autocast` may have narrowed it.
            elif axis is Axis.ROWS or is_first:
                total[group if axis is Axis.GROUPS else slice(start, end)] = y
            else:
                total[group].add_(y)
        for by_start, y in zip(residuals, results[len(totals) :], strict=False):
            by_start[start] = y
    return [x.to(getattr(torch, y.dtype)) for x, y in zip(totals, outputs, strict=True)] + residuals


class _Picked(NamedTuple):
    """A matrix for each row, left where it is in the stack."""

    stack: Tensor
    numbers: Tensor

    def times(self, x: Tensor) -> Tensor:
        # A vector times a matrix is a weighted sum of the matrix's rows.
        inner = self.stack.shape[1]
        positions = self.numbers[:, None] * inner + torch.arange(inner, dtype=self.numbers.dtype)
        table = self.stack.detach().flatten(0, 1)
        return torch.nn.functional.embedding_bag(positions, table, mode="sum", per_sample_weights=x)


def _row_by_row(op: TileOp, groups: Groups, inputs: Flat) -> Flat:
    """Run an op with one output in one step, which pays when a group has about one row."""
    numbers = torch.repeat_interleave(groups.sizes)
    count, (output,) = len(numbers), tiling.wanted_outputs(op, groups, inputs, False)
    rows = torch.arange(count) if groups.tokens is None else groups.tokens[:count]
    tiles = [
        _Picked(x, numbers)
        if axis is Axis.GROUPS
        else x[rows]
        if axis is Axis.TOKENS
        else x[:count]
        for axis, x in zip(op.reads, inputs, strict=True)
    ]
    y, total = op.compute(tiles)[0], inputs[0].new_zeros(output.sizes)
    return [total.index_add_(0, rows if output.axis is Axis.TOKENS else torch.arange(count), y)]


def _has_few_rows(op: TileOp, groups: Groups, inputs: Flat) -> bool:
    if isinstance(op, Gradient) or row_count(op, groups, inputs) > len(groups.sizes):
        return False
    return all(x.dtype is torch.float32 and x.is_contiguous() for x in inputs)


class _HalfSums:
    """cuBLAS's setting, on by default, to add up the parts of a long product in half precision."""

    def __init__(self, kind: str) -> None:
        self._name = f"allow_{kind}_reduced_precision_reduction"

    @property
    def allowed(self) -> Any:
        settings = torch.backends.cuda.matmul
        is_allowed = getattr(settings, self._name)
        return is_allowed if getattr(settings, self._name + "_split_k", True) else (False, False)

    @allowed.setter
    def allowed(self, value: Any) -> None:
        setattr(torch.backends.cuda.matmul, self._name, value)


_HALF_SUMS = {"bfloat16": [_HalfSums("bf16")], "float16": [_HalfSums("fp16")]}


def _batched(op: TileOp, groups: Groups, inputs: Flat, saves: bool) -> Flat:
    with swapped_on(_HALF_SUMS.get(op.dtype, ()), "allowed", False):
        return tiling.batched(op, groups, inputs, saves)


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, schedule: Schedule, op: TileOp, groups: Groups, *inputs: Any
    ) -> tuple:
        outputs = schedule(op, groups, list(inputs), True)
        known = [*inputs, *outputs[len(op.writes) :]]
        context.op, context.groups = op, groups
        context.keys = [list(x) if type(x) is dict else None for x in known]
        context.save_for_backward(
            *(y for x in known for y in (x.values() if type(x) is dict else [x]))
        )
        return tuple(outputs[: len(op.writes)])

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple:
        # The forward pass was not compiled, and its residuals are not in a form that can be.
        gradients = torch.compiler.disable(_gradients) if is_compiling() else _gradients
        return None, None, None, *gradients(context, list(upstream))


def _gradients(context: Any, upstream: Flat) -> list[Tensor | None]:
    saved, is_wanted, op = iter(context.saved_tensors), context.needs_input_grad[3:], context.op
    known: list[Any] = [
        next(saved) if keys is None else {k: next(saved) for k in keys} for keys in context.keys
    ]
    wanted = tuple(i for i, wants in enumerate(is_wanted) if wants)
    is_plain = _needs_plain_ops(upstream)  # As when `vmap` finds a whole Jacobian at once.
    if is_plain and isinstance(op, Gradient):  # Its own gradient reads no residual.
        blank = known[0].new_zeros((row_count(op, context.groups, known), 1))
        known = [blank if type(x) is dict else x for x in known]
    elif is_plain:
        inputs = known[: len(op.reads)]
        found = torch.func.vjp(lambda x: tiling.run(op, context.groups, x), inputs)[1](upstream)[0]
        return [x if wants else None for x, wants in zip(found, is_wanted, strict=True)]
    gradients = iter(tiling.run(op.gradient(wanted), context.groups, known + upstream))
    return [next(gradients) if wants else None for wants in is_wanted]


def _needs_plain_ops(inputs: list[Any]) -> bool:
    """Whether a compiler, a tracer, one of `torch.func`'s transforms or forward mode is at work."""
    tensors = [x for x in inputs if type(x) is not dict]
    if is_compiling() or in_transform() or is_traced(tensors[0]):
        return True
    return any(is_batched_gradient(x) or unpack_dual(x).tangent is not None for x in tensors)


class Grouped(tiling.Grouped):
    def is_on_cpu(self, x: Tensor) -> bool:
        return x.is_cpu

    def takes_any_sizes(self, x: Tensor) -> bool:
        return self.is_on_cpu(x) and not (is_compiling() or is_traced(x))

    split = staticmethod(torch.split_with_sizes)

    def run(self, op: TileOp, groups: Groups, inputs: Flat) -> Flat | None:
        if _needs_plain_ops(inputs):
            return None
        schedule: Schedule = _group_by_group if self.is_on_cpu(inputs[0]) else _batched
        if torch.is_grad_enabled() and any(type(x) is not dict and x.requires_grad for x in inputs):
            return list(_Run.apply(schedule, op, groups, *inputs))
        if schedule is _group_by_group and _has_few_rows(op, groups, inputs):
            return _row_by_row(op, groups, inputs)
        return schedule(op, groups, inputs, False)

    def vjp(self, function: Step, inputs: Flat, upstream: Flat) -> tuple[Flat, Flat]:
        is_nested = torch.is_grad_enabled()  # Then these gradients are differentiated in turn.
        with torch.enable_grad():
            inputs = [
                x.view_as(x) if is_nested and x.requires_grad else x.detach().requires_grad_()
                for x in inputs
            ]
            outputs = function(inputs)
            found = torch.autograd.grad(
                outputs, inputs, upstream, create_graph=is_nested, materialize_grads=True
            )
        return outputs, list(found)

    def product(self, a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False) -> Tensor:
        if type(b) is _Picked:
            return b.times(a)
        return (a.mT if flip_a else a) @ (b.mT if flip_b else b)

    def add_at(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        return total.index_add(0, positions, values)
