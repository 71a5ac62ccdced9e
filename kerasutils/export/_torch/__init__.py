"""Exporting from torch. Both formats start from `torch.export`, which freezes nothing silently."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportInput, ExportJob, SizeTest, Writer
from kerasutils.export import portable
from kerasutils.export._formats import pt2
from kerasutils.export._torch import internals, programs
from kerasutils.export._torch.onnx_writer import write_onnx, write_traced_onnx
from kerasutils.export._torch.programs import trace
from kerasutils.export._torch.reference import Reference as Reference


def _trace(job: ExportJob) -> tuple[torch.export.ExportedProgram, list[SizeTest]]:
    tests: list[SizeTest] = []
    return trace(job, job.run, job.arguments, tests), tests


def write_program(job: ExportJob) -> list[SizeTest]:
    program, tests = _trace(job)
    pt2.write(program, job.path)
    return tests


def write_program_with_fewer_guards(job: ExportJob) -> list[SizeTest]:
    """Drop the checks on sizes that the program does not need in order to be right."""
    program, tests = _trace(job)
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
    pt2.write(program, job.path)
    return tests


def _writer(
    name: str, write: Callable[[ExportJob], list[SizeTest]], keeps_branches: bool
) -> Writer:
    def with_target(job: ExportJob) -> Sequence[SizeTest]:
        with targeting(has_control_flow=keeps_branches):
            return write(job)

    return Writer(name, with_target, keeps_branches, follows_one_size=True)


class Export(portable.Export):
    torch_program = tuple(
        _writer("torch.export", write, keeps_branches)
        for keeps_branches in (True, False)
        for write in (write_program, write_program_with_fewer_guards)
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

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        backends = torch.backends
        # A setting that is not made inherits from the one above, and reading it does not tell
        # which it is. From the top down, one that still differs must have been made.
        levels = (
            *(backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv),
            *(backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv),
        )
        with contextlib.ExitStack() as stack:
            for level in levels:
                if (setting := level.fp32_precision) != "ieee":
                    level.fp32_precision = "ieee"
                    stack.callback(setattr, level, "fp32_precision", setting)
            yield

    def trace_for_all_sizes(self, function: Callable, inputs: list[ExportInput]) -> Callable:
        with targeting(has_assertions=False):
            program = programs.program_of(function, lambda examples: (list(examples),), inputs)
        internals.drop_guards(program, "")
        return program.module()
