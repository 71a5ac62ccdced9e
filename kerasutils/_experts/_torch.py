"""Tasks on groups of rows on torch, which on a CPU can read the sizes and add in place."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerasutils._experts import portable, tiling
from kerasutils._experts.tiling import Axis, Gradient, Groups, Task, gradients_of, row_count
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.torch.internals import in_transform, is_compiling
from kerasutils.backends.torch.values import is_traced
from kerasutils.backends.types import Size

_MOST_ROWS = 1280  # What a longer piece computes on the way would not stay in the cache.


def _pieces(ends: list[int]) -> Iterator[tuple[int, int, int, bool]]:
    """Give each piece's group, its first row and its end, and whether it starts the group."""
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        count = math.ceil((end - start) / _MOST_ROWS)
        cuts = [start + (end - start) * i // count for i in range(count)]
        for first, last in itertools.pairwise([*cuts, end]):
            yield group, first, last, first == start


def _group_by_group(task: Task, groups: Groups, inputs: list[Any], keeps: bool) -> list[Any]:
    """What is kept stays in a dict of pieces, by first row. One tensor would cost page faults."""
    outputs, dtype = tiling.wanted_outputs(task, groups, inputs, False), getattr(torch, task.dtype)
    totals = [inputs[0].new_empty(output.sizes, dtype=dtype) for output in outputs]
    kept: list[dict[int, Tensor]] = [{} for _ in range(task.keeps * keeps)]
    reads, ends = list(zip(task.reads, inputs, strict=True)), groups.ends.tolist()
    for (axis, *_), total in zip(outputs, totals, strict=True):
        if axis is Axis.GROUPS:
            total[groups.sizes == 0] = 0
        else:
            total[ends[-1] if axis is Axis.ROWS else 0 :] = 0
    for group, start, end, is_first in _pieces(ends):
        tokens = None if groups.tokens is None else groups.tokens[start:end]
        pieces = []
        for axis, x in reads:
            if axis is Axis.TOKENS:
                x = x.index_select(0, tokens)
            elif axis is Axis.GROUPS:
                x = x[group]
            else:
                x = x[start] if type(x) is dict else x[start:end]
            pieces.append(x if x.dtype is dtype else x.to(dtype))
        results = task.compute(pieces)
        for (axis, *_), total, y in zip(outputs, totals, results, strict=False):
            if axis is Axis.TOKENS:
                total.index_add_(0, tokens, y.to(dtype))  # `torch.autocast` may have narrowed it.
            elif axis is Axis.ROWS or is_first:
                total[group if axis is Axis.GROUPS else slice(start, end)] = y
            else:
                total[group].add_(y)
        for by_start, y in zip(kept, results[len(totals) :], strict=False):
            by_start[start] = y
    return [x.to(getattr(torch, y.dtype)) for x, y in zip(totals, outputs, strict=True)] + kept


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


def _row_by_row(task: Task, groups: Groups, inputs: Flat) -> Flat:
    """Run a task with one output in one step, which pays when a group has about one row."""
    numbers = torch.repeat_interleave(groups.sizes)
    count, (output,) = len(numbers), tiling.wanted_outputs(task, groups, inputs, False)
    rows = torch.arange(count) if groups.tokens is None else groups.tokens[:count]
    pieces = [
        _Picked(x, numbers)
        if axis is Axis.GROUPS
        else x[rows]
        if axis is Axis.TOKENS
        else x[:count]
        for axis, x in zip(task.reads, inputs, strict=True)
    ]
    y, total = task.compute(pieces)[0], inputs[0].new_zeros(output.sizes)
    return [total.index_add_(0, rows if output.axis is Axis.TOKENS else torch.arange(count), y)]


def _has_few_rows(task: Task, groups: Groups, inputs: Flat) -> bool:
    if isinstance(task, Gradient) or row_count(task, groups, inputs) > len(groups.sizes):
        return False
    return all(x.dtype is torch.float32 and x.is_contiguous() for x in inputs)


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, walk: Callable, task: Task, groups: Groups, *inputs: Any) -> tuple:
        outputs = walk(task, groups, list(inputs), True)
        known = [*inputs, *outputs[len(task.writes) :]]
        context.task, context.groups = task, groups
        context.keys = [list(x) if type(x) is dict else None for x in known]
        context.save_for_backward(
            *(y for x in known for y in (x.values() if type(x) is dict else [x]))
        )
        return tuple(outputs[: len(task.writes)])

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple:
        saved, is_wanted = iter(context.saved_tensors), list(context.needs_input_grad[3:])
        known = [
            next(saved) if keys is None else {k: next(saved) for k in keys} for keys in context.keys
        ]
        found = gradients_of(context.task, context.groups, known, list(upstream), is_wanted)
        return None, None, None, *found


class Grouped(portable.Grouped):
    def is_on_cpu(self, x: Tensor) -> bool:
        return x.is_cpu

    def run(self, task: Task, groups: Groups, inputs: Flat) -> Flat:
        if is_compiling() or in_transform() or is_traced(inputs[0]):
            return super().run(task, groups, inputs)
        walk = _group_by_group if self.is_on_cpu(inputs[0]) else tiling.all_at_once
        if torch.is_grad_enabled() and any(type(x) is not dict and x.requires_grad for x in inputs):
            return list(_Run.apply(walk, task, groups, *inputs))
        if walk is _group_by_group and _has_few_rows(task, groups, inputs):
            return _row_by_row(task, groups, inputs)
        return walk(task, groups, inputs, False)

    def pull_back(
        self, function: Callable[[Flat], Flat], inputs: Flat, upstream: Flat
    ) -> tuple[Flat, Flat]:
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

    def sum(self, x: Tensor, axis: int) -> Tensor:
        return x.sum(axis)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def zeros(self, sizes: list[Size], dtype: str, beside: Tensor) -> Tensor:
        return beside.new_zeros(sizes, dtype=getattr(torch, dtype))
