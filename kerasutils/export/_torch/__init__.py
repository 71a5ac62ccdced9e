"""Exporting from torch. Both formats start from `torch.export`, which freezes nothing silently."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportInput, ExportJob, SizeTest, Writer
from kerasutils.export import portable
from kerasutils.export._formats import pt2
from kerasutils.export._torch import internals, programs
from kerasutils.export._torch.onnx_writer import write_onnx, write_traced_onnx
from kerasutils.export._torch.overrides import DIVISIONS


def write_program(job: ExportJob, drops_guards: bool) -> list[SizeTest]:
    tests: list[SizeTest] = []
    program = programs.trace(job, job.run, job.arguments, tests)
    if drops_guards:
        _drop_needless_guards(program)
    pt2.write(program, job.path)
    return tests


def _drop_needless_guards(program: torch.export.ExportedProgram) -> None:
    """Drop the checks on sizes that the program does not need in order to be right."""
    # Some ops rule out a size of 1 only to choose their strides.
    internals.drop_guards(program, r" (!= [12]|> 1)$")
    internals.drop_guards(program, r"^\((\d+)\*(torch\.sym_)?max\(1, .* != \1$")
    # Keras's "same" padding tests for a shortcut. The general way is right at every size.
    internals.drop_guards(program, r"^\((torch\.sym_)?max\(0, .* != ")
    # So does `pad`, for widths of zero.
    internals.drop_guards(program, r"% \d+\)? != 0$")
    if any(node.target is torch.ops.higher_order.cond for node in program.graph.nodes):
        # What a branch needs, such as a length that fits its kernel, is no limit on the other.
        internals.drop_guards(program, r" >=? \d+$")
        for symbol, bounds in program.range_constraints.items():
            program.range_constraints[symbol] = type(bounds)(min(bounds.lower, 1), bounds.upper)


def _writer(
    name: str, write: Callable[[ExportJob], list[SizeTest]], keeps_branches: bool
) -> Writer:
    def with_target(job: ExportJob) -> Sequence[SizeTest]:
        with targeting(has_control_flow=keeps_branches):
            return write(job)

    return Writer(name, with_target, keeps_branches, follows_one_size=True)


class _Meter(torch.overrides.TorchFunctionMode):
    def __init__(self, work: portable.Work) -> None:
        super().__init__()
        self._work = work

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        function = DIVISIONS.get(function, function)
        if isinstance(result := function(*args, **kwargs or {}), torch.Tensor):
            self._work.add_step(result.numel())
        return result


class Export(portable.Export):
    torch_program = tuple(
        _writer(
            "torch.export", functools.partial(write_program, drops_guards=drops), keeps_branches
        )
        for keeps_branches in (True, False)
        for drops in (False, True)
    )
    onnx = (
        _writer("torch.onnx", write_onnx, keeps_branches=True),
        _writer("torch.onnx", write_onnx, keeps_branches=False),
        _writer("torch.onnx's tracer", write_traced_onnx, keeps_branches=False),
    )

    def shuffled_apart(self, axis: int, rank: int) -> range:
        return range(axis + 1)

    def stft_window(self, name: str | None, length: int, fft_length: int) -> np.ndarray:
        return np.ones(length) if name is None else super().stft_window(name, length, fft_length)

    def trace_for_all_sizes(self, function: Callable, inputs: list[ExportInput]) -> Callable:
        with targeting(has_assertions=False):
            program = programs.program_of(function, lambda examples: (list(examples),), inputs)
        internals.drop_guards(program, "")
        return program.module()

    @contextlib.contextmanager
    def metering(self, work: portable.Work) -> Iterator[None]:
        with torch.no_grad(), contextlib.nullcontext() if work.is_unlimited else _Meter(work):
            yield
