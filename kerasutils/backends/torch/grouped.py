"""Tasks on groups of rows on torch, which on a CPU can read the sizes and add in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kerasutils.backends import walks
from kerasutils.backends.portable import grouped
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.tasks import Axis, Groups, Task, gradients_of
from kerasutils.backends.torch.internals import in_transform
from kerasutils.backends.torch.values import is_traced
from kerasutils.backends.types import Size


def _group_by_group(task: Task, groups: Groups, inputs: Flat, keeps: bool) -> Flat:
    outputs, dtype = walks.wanted_outputs(task, groups, inputs, keeps), getattr(torch, task.dtype)
    totals = [inputs[0].new_zeros(output.sizes, dtype=dtype) for output in outputs]
    reads, start = list(zip(task.reads, inputs, strict=True)), 0
    for group, end in enumerate(groups.ends.tolist()):
        if end == start:
            continue
        rows, start = slice(start, end), end
        tokens = None if groups.tokens is None else groups.tokens[rows]
        pieces = [
            x.index_select(0, tokens)
            if axis is Axis.TOKENS
            else x[rows if axis is Axis.ROWS else group]
            for axis, x in reads
        ]
        results = task.compute([x if x.dtype is dtype else x.to(dtype) for x in pieces])
        for output, total, y in zip(outputs, totals, results, strict=False):
            if output.axis is Axis.TOKENS:
                total.index_add_(0, tokens, y)
            else:
                total[rows if output.axis is Axis.ROWS else group] = y
    return [total.to(getattr(torch, y.dtype)) for total, y in zip(totals, outputs, strict=True)]


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, walk: Callable, task: Task, groups: Groups, *inputs: Tensor) -> tuple:
        outputs = walk(task, groups, list(inputs), True)
        context.task, context.groups = task, groups
        context.save_for_backward(*inputs, *outputs[len(task.writes) :])
        return tuple(outputs[: len(task.writes)])

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple:
        known, is_wanted = list(context.saved_tensors), list(context.needs_input_grad[3:])
        found = gradients_of(context.task, context.groups, known, list(upstream), is_wanted)
        return None, None, None, *found


class Grouped(grouped.Grouped):
    def is_on_cpu(self, x: Tensor) -> bool:
        return x.is_cpu

    def run(self, task: Task, groups: Groups, inputs: Flat) -> Flat:
        if is_compiling() or in_transform() or is_traced(inputs[0]):
            return super().run(task, groups, inputs)
        walk = _group_by_group if self.is_on_cpu(inputs[0]) else walks.all_at_once
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            return list(_Run.apply(walk, task, groups, *inputs))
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
        return (a.mT if flip_a else a) @ (b.mT if flip_b else b)

    def add_at(self, total: Tensor, positions: Tensor, values: Tensor) -> Tensor:
        return total.index_add(0, positions, values)

    def sum(self, x: Tensor, axis: int) -> Tensor:
        return x.sum(axis)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def zeros(self, sizes: list[Size], dtype: str, beside: Tensor) -> Tensor:
        return beside.new_zeros(sizes, dtype=getattr(torch, dtype))
