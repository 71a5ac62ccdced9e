"""Exporting from torch. Both formats start from `torch.export`, which freezes nothing silently."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

from kerasutils.backends.extras import require
from kerasutils.backends.keras_internals import flatten_layers
from kerasutils.backends.portable import export
from kerasutils.backends.torch import internals
from kerasutils.backends.types import ExportJob, Tensor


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
    device = keras.ops.zeros(()).device
    return [torch.tensor(x.example, device=device) for x in job.inputs]


def _program(job: ExportJob, flat: bool = False) -> torch.export.ExportedProgram:
    examples, dynamic = _examples(job), torch.export.ShapesCollection()
    for example, x in zip(examples, job.inputs, strict=True):
        dynamic[example] = dict.fromkeys(x.symbols, torch.export.Dim.DYNAMIC)
    if flat:
        module, inputs = _Module(lambda inputs: job.run_flat(*inputs)), examples
    else:
        module, inputs = _Module(lambda x: job.model(x, training=False)), job.pack(examples)
    with internals.sizes_may_be_1(), torch.no_grad(), _no_input_specs(job.model):
        return torch.export.export(module, (inputs,), dynamic_shapes=dynamic)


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


def write_program_for_size_1(job: ExportJob) -> None:
    program = _program(job)
    internals.drop_layout_guards(program)
    torch.export.save(program, job.path)


def write_onnx(job: ExportJob) -> None:
    require("onnxscript", "onnx")
    program = _program(job, flat=True)
    _respell_for_onnx(program.graph_module)
    with internals.sizes_may_be_1(), warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", FutureWarning
        )  # The converter calls deprecated parts of torch.
        converted = torch.onnx.export(
            program, input_names=[x.name for x in job.inputs], verbose=False
        )
    converted.save(job.path, external_data=False)


def _respell_for_onnx(module: torch.fx.GraphModule) -> None:
    """Replace the spellings that Keras uses and the converter gets wrong with equal ones."""
    aten = torch.ops.aten
    # The converter promotes the operands' types only for the short names.
    short = {
        "greater": "gt",
        "greater_equal": "ge",
        "less": "lt",
        "less_equal": "le",
        "not_equal": "ne",
    }
    aliases = {getattr(aten, a).Tensor: getattr(aten, b).Tensor for a, b in short.items()}
    for node in module.graph.nodes:
        node.target = aliases.get(node.target, node.target)
        if node.target is aten.mean.dim and node.args[1] is None:
            node.update_arg(1, list(range(node.args[0].meta["val"].ndim)))
        if node.target is aten.sort.stable:  # Keras's `top_k` uses it; the converter lacks it.
            node.target = aten.sort.default
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != "stable"}
    module.recompile()


def write_traced_onnx(job: ExportJob) -> None:
    """Use the older converter, as Keras does, once it is clear that it would freeze no `if`."""
    # A size that `torch.export` fixes is no obstacle: the older converter may keep it dynamic.
    with contextlib.suppress(internals.fixed_size_error()):
        _program(job, flat=True)
    with warnings.catch_warnings(), torch.no_grad():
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


class Export(export.Export):
    torch_program = (write_program, write_program_for_size_1)
    onnx = (write_onnx, write_traced_onnx)
