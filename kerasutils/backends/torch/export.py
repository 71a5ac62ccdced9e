"""Exporting from torch. Both formats start from `torch.export`, which freezes nothing silently."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import torch

from kerasutils.backends.extras import require
from kerasutils.backends.keras_internals import flatten_layers
from kerasutils.backends.torch import internals
from kerasutils.backends.types import ExportJob, Tensor


class _Inference(torch.nn.Module):
    def __init__(self, job: ExportJob, owned: torch.nn.Module | None = None) -> None:
        super().__init__()
        self.job = job
        # Only the tracer needs the model as a submodule. Keras reads its weights past torch's
        # registry, so `torch.export` would write each of them twice.
        self.owned = owned

    def run(self, inputs: Any) -> Any:
        return self.job.model(inputs, training=False)

    def forward(self, inputs: Any) -> Any:
        if self.job.format != "onnx":
            return self.run(inputs)
        # Flat, so that the file's inputs and outputs come in the order of the model's.
        outputs = keras.tree.flatten(self.run(self.job.pack(inputs)))
        return [y for y in outputs if y is not None]


def _examples(job: ExportJob) -> list[Tensor]:
    device = keras.ops.zeros(()).device
    return [torch.tensor(x.example, device=device) for x in job.inputs]


def _program(job: ExportJob) -> torch.export.ExportedProgram:
    examples, dynamic = _examples(job), torch.export.ShapesCollection()
    for example, x in zip(examples, job.inputs, strict=True):
        dynamic[example] = dict.fromkeys(x.symbols, torch.export.Dim.DYNAMIC)
    inputs = examples if job.format == "onnx" else job.pack(examples)
    with internals.sizes_may_be_1(), torch.no_grad(), _no_input_specs(job.model):
        return torch.export.export(_Inference(job), (inputs,), dynamic_shapes=dynamic)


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
    program = _program(job)
    _respell_for_onnx(program.graph_module)
    with internals.sizes_may_be_1(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # About torch's own use of torch.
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
        if node.target is aten.sort.stable:  # As `top_k` asks. ONNX's one sort is stable.
            node.target = aten.sort.default
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != "stable"}
    module.recompile()


def write_traced_onnx(job: ExportJob) -> None:
    """Use the older converter, as Keras does, once it is clear that it would freeze no `if`."""
    with contextlib.suppress(internals.fixed_size_error()):  # The tracer may yet keep it dynamic.
        _program(job)
    with warnings.catch_warnings(), torch.no_grad():
        # It warns of its own age, and of each of Keras's checks on a traced size.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Inference(job, job.model),
            (_examples(job),),
            job.path,
            input_names=[x.name for x in job.inputs],
            dynamic_axes={x.name: x.symbols for x in job.inputs},
            dynamo=False,
        )


def load(path: Path) -> Callable[[Any], Any]:
    module = torch.export.load(path).module()

    def to_numpy(y: Tensor) -> Any:
        return None if y is None else keras.ops.convert_to_numpy(y)

    def serve(inputs: Any) -> Any:
        device = keras.ops.zeros(()).device
        tensors = keras.tree.map_structure(lambda x: torch.tensor(x, device=device), inputs)
        return keras.tree.map_structure(to_numpy, module(tensors))

    return serve
