"""Writing ONNX from torch."""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from kerasutils._compat.patching import swapped
from kerasutils._compat.upstream import ignoring_logs, ignoring_warnings, require
from kerasutils.backends import onnx_ops
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportJob, SizeTest, Tensor
from kerasutils.export._onnx import files
from kerasutils.export._onnx.failures import nodes_in_traceback, unsupported_op
from kerasutils.export._onnx.files import Conversion
from kerasutils.export._onnx.graphs import onnx_ir
from kerasutils.export._torch import internals, programs
from kerasutils.export._torch.decomposing import decomposed
from kerasutils.export._torch.overrides import LAYER_KEY, rewrite_graph


def write_onnx(job: ExportJob) -> list[SizeTest]:
    require("onnxscript", "onnx")
    conversion, tests = Conversion(job), list[SizeTest]()
    weights = [weight.value.detach() for weight in conversion.weights]
    with targeting(has_assertions=False), onnx_ops.recorded_by(_record):
        program = programs.trace(
            job, lambda xs: conversion.run(*xs), lambda xs: ([*xs, *weights],), tests
        )
    for module in program.graph_module.modules():
        rewrite_graph(module)
    files.save(_converted(program, job), conversion)
    return tests


def _record(
    name: str, inputs: list[Tensor], results: list[onnx_ops.Result], options: dict[str, Any]
) -> Sequence[Tensor]:
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{onnx_ops.DOMAIN}::{name}",
        inputs,
        options,
        dtypes=[getattr(torch, dtype) for _, dtype in results],
        shapes=[list(sizes) for sizes, _ in results],
        version=1,
    )
    return [y.to(inputs[0].device) for y in outputs]


def _converted(program: torch.export.ExportedProgram, job: ExportJob) -> Any:
    with (
        contextlib.suppress(torch.onnx.OnnxExporterError),  # torch's own decompositions may do.
        swapped(program, "run_decompositions", functools.partial(decomposed, program)),
    ):
        return _translated(program)
    try:
        return _translated(program)
    except torch.onnx.OnnxExporterError as error:
        if not (nodes := nodes_in_traceback(error, torch.fx.Node)):
            raise
        layer = nodes[-1].meta.get("custom", {}).get(LAYER_KEY, "")
        raise unsupported_op("torch.onnx", str(nodes[-1].target), layer, job.model) from error


def _translated(program: torch.export.ExportedProgram) -> Any:
    translations = {
        torch.ops.higher_order.cond: _cond_with_versions,
        torch.ops.aten.sym_numel.default: _count,
        operator.floordiv: _floor_divide,
    }
    with (
        internals.sizes_may_be_1(),
        ignoring_warnings(".*deprecated"),  # The converter calls deprecated parts of torch.
        ignoring_logs("torch.onnx._internal.exporter._registration", "torchvision is not"),
        # Its own ops and passes set these off.
        ignoring_logs("onnx_ir._convenience", "Attribute type is ambiguous"),
        ignoring_logs("onnx_ir.passes.common.initializer_deduplication", "Skipped dedup"),
    ):
        # Its optimizer takes an epsilon of 1e-8 or less for zero, and drops the addition.
        options = {"custom_translation_table": translations, "optimize": False}
        model = torch.onnx.export(program, verbose=False, **options).model
        optimizer = require("onnxscript.optimizer", "onnx")
        optimizer.inline(model)
        optimizer.fold_constants(model)
    return model


def _count(x: Any) -> Any:
    return require("onnxscript", "onnx").opset18.Size(x)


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


def write_traced_onnx(job: ExportJob) -> list[SizeTest]:
    """Use the older converter, as Keras does, once it is clear that it would freeze no `if`."""
    tests: list[SizeTest] = []
    # A size that `torch.export` fixes is no obstacle: the older converter may keep it dynamic.
    with contextlib.suppress(internals.fixed_size_error()):
        programs.trace(job, lambda xs: job.run_flat(*xs), lambda xs: (xs,), tests)
    # This converter warns that it is deprecated, and at each of Keras's checks on a size.
    with (
        ignoring_warnings(),
        internals.no_graph_dumps(),
        torch.no_grad(),
        targeting(has_assertions=False),
    ):
        torch.onnx.export(
            programs.Module(lambda inputs: job.run_flat(*inputs), job.model),
            (programs.examples_of(job.inputs),),
            job.path,
            input_names=[x.name for x in job.inputs],
            dynamic_axes={x.name: x.symbols for x in job.inputs},
            dynamo=False,
        )
    model = onnx_ir().from_proto(require("onnx", "onnx").load(job.path))
    files.save(model, Conversion(job, keeps_weights_out=False))
    return tests
