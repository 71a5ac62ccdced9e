"""Tracing a model with `torch.export`, with its sizes dynamic and its control flow real."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import sympy  # type: ignore[import-untyped]  # It comes with torch.
import torch
import torch.fx.config
from torch.export.passes import move_to_device_pass
from torch.fx.traceback import preserve_node_meta

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._compat.patching import swapped_on
from kerasutils.backends.torch import regions
from kerasutils.backends.torch.runtime import default_device
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import ExportInput, ExportJob, SizeTest, Tensor
from kerasutils.export._torch import internals
from kerasutils.export._torch.overrides import Overrides


class Module(torch.nn.Module):
    """A function, as the module that torch's exporters ask for."""

    def __init__(self, function: Callable[..., Any], owned: torch.nn.Module | None = None) -> None:
        super().__init__()
        self.function = function
        # Only the older tracer needs the model as a submodule. Keras reads its weights past
        # torch's registry, so `torch.export` would write each of them twice.
        self.owned = owned

    def forward(self, inputs: Any, *others: Tensor) -> Any:
        return self.function(inputs, *others)


def examples_of(inputs: list[ExportInput]) -> list[Tensor]:
    return [torch.tensor(x.example, device=default_device()) for x in inputs]


def trace(
    job: ExportJob,
    function: Callable[..., Any],
    arguments: Callable[[Sequence[Tensor]], tuple],
    tests: list[SizeTest],
) -> torch.export.ExportedProgram:
    """Trace `function(*arguments(examples))`. The arguments begin with the job's inputs.

    The comparisons of sizes that it made are added to `tests`, even if torch refuses the program.
    """

    def run(*values: Any) -> Any:
        shapes = [x.shape for x in keras.tree.flatten(values)[: len(job.inputs)]]
        for shape, x in zip(shapes, job.inputs, strict=True):
            for axis, bounds in x.bounds.items():
                internals.assume(shape[axis] % bounds.step == bounds.start % bounds.step)
        with Overrides():
            outputs = function(*values)
        tests.extend(size_tests(shapes))
        return outputs

    with _no_input_specs(job.model):
        program = program_of(run, arguments, job.inputs)
    if default_device().type != "cpu":  # Most nodes name their device, and every machine has a CPU.
        program = move_to_device_pass(program, "cpu")
    return program


def program_of(
    function: Callable[..., Any],
    arguments: Callable[[Sequence[Tensor]], tuple],
    inputs: list[ExportInput],
) -> torch.export.ExportedProgram:
    examples, dynamic = examples_of(inputs), torch.export.ShapesCollection()
    for example, x in zip(examples, inputs, strict=True):
        dynamic[example] = {axis: _dimension(x.bounds.get(axis)) for axis in x.symbols}
    flag = "do_not_emit_stack_traces"  # They are slow to take. torch 2.11 has no such flag.
    no_stacks = swapped_on([torch.fx.config] if hasattr(torch.fx.config, flag) else [], flag, True)
    with internals.sizes_may_be_1(), torch.no_grad(), preserve_node_meta(), no_stacks:
        program = torch.export.export(Module(function), arguments(examples), dynamic_shapes=dynamic)
    if current_target().has_control_flow:
        regions.outline(program.graph_module)
    return program


def _dimension(bounds: range | None) -> Any:
    dynamic = torch.export.Dim.DYNAMIC
    return dynamic if bounds is None else dynamic(min=bounds[0], max=bounds[-1])


@contextlib.contextmanager
def _no_input_specs(model: keras.Layer) -> Iterator[None]:
    """Skip Keras's checks, which the example has passed. In Keras 3.12 they fix every size."""
    specs = [(layer, layer.input_spec) for layer in flatten_layers(model) if layer.input_spec]
    try:
        for layer, _ in specs:
            layer.input_spec = None
        yield
    finally:
        for layer, spec in specs:
            layer.input_spec = spec


def size_tests(shapes: Sequence[torch.Size]) -> list[SizeTest]:
    """Give the guards of a trace in which the inputs had these `shapes`."""
    sizes = {
        (number, axis): size
        for number, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if isinstance(size, torch.SymInt)
    }
    if not sizes:
        return []
    axes = {internals.symbol_of(size): place for place, size in sizes.items()}
    return [_test(guard, axes) for guard in internals.guards_of(next(iter(sizes.values())))]


def _test(guard: internals.Guard, all_axes: dict[Any, tuple[int, int]]) -> SizeTest:
    axes = {symbol: all_axes[symbol] for symbol in guard.fact.free_symbols}

    def holds(shapes: Sequence[tuple[int, ...]]) -> bool:
        sizes = {symbol: sympy.Integer(shapes[i][axis]) for symbol, (i, axis) in axes.items()}
        try:
            return bool(guard.fact.xreplace(sizes))
        except ZeroDivisionError:
            return False

    return SizeTest(
        holds=holds,
        axes=tuple(sorted(axes.values())),
        limits=tuple(sorted({abs(int(x)) for x in guard.fact.atoms(sympy.Number) if x.is_finite})),
        line=f"{guard.file}:{guard.line}" if _is_the_users(guard.file) else None,
    )


def _is_the_users(file: str) -> bool:
    packages = [sys.modules[name] for name in ("keras", "kerasutils", "torch")]
    folders = tuple(folder + os.sep for package in packages for folder in package.__path__)
    return bool(file) and not file.startswith(folders)
