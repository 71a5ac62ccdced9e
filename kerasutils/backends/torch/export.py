"""Exporting from torch. Both formats start from `torch.export`, which freezes nothing silently."""

import contextlib
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch
from torch.export.passes import move_to_device_pass
from torch.fx.traceback import preserve_node_meta

from kerasutils.backends import onnx_graphs
from kerasutils.backends.extras import require
from kerasutils.backends.keras_internals import counted_as_int, flatten_layers
from kerasutils.backends.portable import export
from kerasutils.backends.target import current_target, targeting
from kerasutils.backends.torch import internals, regions, spellings
from kerasutils.backends.torch.runtime import default_device
from kerasutils.backends.types import ExportJob, Tensor, Writer


class _Module(torch.nn.Module):
    """A function of one argument, as the module that torch's exporters ask for."""

    def __init__(
        self, function: Callable[[Any], Any], owned: torch.nn.Module | None = None
    ) -> None:
        super().__init__()
        self.function = function
        # Only the older tracer needs the model as a submodule. Keras reads its weights past
        # torch's registry, so `torch.export` would write each of them twice.
        self.owned = owned

    def forward(self, inputs: Any) -> Any:
        return self.function(inputs)


def _examples(job: ExportJob) -> list[Tensor]:
    return [torch.tensor(x.example, device=default_device()) for x in job.inputs]


def _program(job: ExportJob, flat: bool = False) -> torch.export.ExportedProgram:
    examples, dynamic = _examples(job), torch.export.ShapesCollection()
    for example, x in zip(examples, job.inputs, strict=True):
        dynamic[example] = {axis: _dimension(x.bounds.get(axis)) for axis in x.symbols}

    def run(inputs: Any) -> Any:
        for tensor, x in zip(keras.tree.flatten(inputs), job.inputs, strict=True):
            for axis, bounds in x.bounds.items():
                internals.assume(tensor.shape[axis] % bounds.step == bounds.start % bounds.step)
        with spellings.KeepingSizesDynamic():
            return job.run_flat(*inputs) if flat else job.run(inputs)

    inputs = examples if flat else job.pack(examples)
    with (
        internals.sizes_may_be_1(),
        torch.no_grad(),
        _no_input_specs(job.model),
        counted_as_int(torch.SymInt),  # Or `ops.arange` refuses a dynamic size.
        preserve_node_meta(),
    ):
        program = torch.export.export(_Module(run), (inputs,), dynamic_shapes=dynamic)
    if current_target().has_control_flow:
        regions.outline(program.graph_module)
    # Most nodes name their device, and every machine has a CPU.
    return program if default_device().type == "cpu" else move_to_device_pass(program, "cpu")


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


def write_program(job: ExportJob) -> None:
    torch.export.save(_program(job), job.path)


def write_program_with_fewer_guards(job: ExportJob) -> None:
    """Drop the checks on sizes that the program does not need in order to be right."""
    program = _program(job)
    # Some ops rule out a size of 1 only to choose their strides.
    internals.drop_guards(program, r" (!= [12]|> 1)$")
    internals.drop_guards(program, r"^\((\d+)\*max\(1, .* != \1$")
    # Keras's "same" padding tests for a shortcut. The general way is right at every size.
    internals.drop_guards(program, r"^\(max\(0, .* != ")
    if any(node.target is torch.ops.higher_order.cond for node in program.graph.nodes):
        # What a branch needs, such as a length that fits its kernel, is no limit on the other.
        internals.drop_guards(program, r" >=? \d+$")
        for symbol, bounds in program.range_constraints.items():
            program.range_constraints[symbol] = type(bounds)(min(bounds.lower, 1), bounds.upper)
    torch.export.save(program, job.path)


def write_onnx(job: ExportJob) -> None:
    require("onnxscript", "onnx")
    with targeting(has_assertions=False):
        program = _program(job, flat=True)
    for module in program.graph_module.modules():
        spellings.respell_for_onnx(module)
    with internals.sizes_may_be_1(), warnings.catch_warnings():
        # The converter calls deprecated parts of torch.
        warnings.simplefilter("ignore", FutureWarning)
        converted = torch.onnx.export(
            program,
            input_names=[x.name for x in job.inputs],
            verbose=False,
            custom_translation_table={
                torch.ops.higher_order.cond: _cond_with_versions,
                operator.floordiv: _floor_divide,
            },
        )
    model = converted.model_proto
    onnx_graphs.widen_scatter_indices(model)
    onnx_graphs.save(model, job)


def _floor_divide(size: Any, divisor: Any) -> Any:
    """The converter rounds a division of sizes toward zero, which breaks `-(-n // 2)`."""
    op = require("onnxscript", "onnx").opset18
    return op.Div(op.Sub(size, op.Mod(size, divisor)), divisor)


def _cond_with_versions(cond: Any, true_func: Any, false_func: Any, inputs: Any) -> Any:
    """torch versions a loop's calls but not a branch's, and then refuses a branch inside a loop."""
    outputs = internals.onnx_cond()(cond, true_func, false_func, inputs)
    node = outputs[0].producer()
    for branch in node.attributes.values():
        for call in branch.value:
            call.version = node.version
    return outputs


def write_traced_onnx(job: ExportJob) -> None:
    """Use the older converter, as Keras does, once it is clear that it would freeze no `if`."""
    # A size that `torch.export` fixes is no obstacle: the older converter may keep it dynamic.
    with contextlib.suppress(internals.fixed_size_error()):
        _program(job, flat=True)
    with warnings.catch_warnings(), torch.no_grad(), targeting(has_assertions=False):
        # This converter warns that it is deprecated, and at each of Keras's checks on a size.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Module(lambda inputs: job.run_flat(*inputs), job.model),
            (_examples(job),),
            job.path,
            input_names=[x.name for x in job.inputs],
            dynamic_axes={x.name: x.symbols for x in job.inputs},
            dynamo=False,
        )
    onnx_graphs.save(require("onnx", "onnx").load(job.path), job)


def _writer(name: str, write: Callable[[ExportJob], None], keeps_branches: bool) -> Writer:
    def with_target(job: ExportJob) -> None:
        with targeting(has_control_flow=keeps_branches):
            write(job)

    return Writer(name, with_target, keeps_branches, follows_one_size=True)


class Export(export.Export):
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
    keeps_cudnn_ops = False

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        backends = torch.backends
        kernels = (
            backends.cuda.matmul,
            backends.cudnn.conv,
            backends.cudnn.rnn,
            backends.mkldnn.matmul,
        )
        settings = [kernel.fp32_precision for kernel in kernels]
        try:
            for kernel in kernels:
                kernel.fp32_precision = "ieee"
            yield
        finally:
            for kernel, setting in zip(kernels, settings, strict=True):
                kernel.fp32_precision = setting
