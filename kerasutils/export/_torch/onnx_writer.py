"""Writing ONNX from torch."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx

from kerasutils._compat.upstream import ignoring_logs, ignoring_warnings, require
from kerasutils.backends import onnx_ops
from kerasutils.backends.torch.internals import writes_in_place
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportJob, SizeTest, Tensor
from kerasutils.export._onnx import files
from kerasutils.export._onnx.graphs import onnx_ir
from kerasutils.export._torch import internals, programs
from kerasutils.export._torch.overrides import LAYER_KEY, rewrite_graph


def write_onnx(job: ExportJob) -> list[SizeTest]:
    require("onnxscript", "onnx")
    conversion, tests = files.Conversion(job), list[SizeTest]()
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
        ignoring_logs("torch.onnx._internal.exporter._registration", "torchvision is not"),
        contextlib.suppress(torch.onnx.OnnxExporterError),  # torch's own decompositions may do.
        internals.converting_quickly(decomposed),
    ):
        return _translated(program)
    with files.naming_the_op("torch.onnx", job, fx.Node, _op_and_layer):
        return _translated(program)


def _op_and_layer(nodes: list[fx.Node]) -> tuple[str, str]:
    return str(nodes[-1].target), nodes[-1].meta.get("custom", {}).get(LAYER_KEY, "")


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
        ignoring_logs("torch.onnx._internal.exporter._core", "nn_module_stack not found"),
        # Its own ops and passes set these off.
        ignoring_logs("onnx_ir._convenience", "Attribute type is ambiguous"),
        ignoring_logs("onnxscript.optimizer._constant_folding", "Skipping constant folding"),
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
        internals.failing_cleanly(),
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
    files.save(model, files.Conversion(job, keeps_weights_out=False))
    return tests


Table = dict[Any, Callable]


def decomposed(program: ExportedProgram, table: Table) -> ExportedProgram:
    """Do what `program.run_decompositions(table)` does, in place if no write is in the way.

    That traces the whole program twice more, and a loop's body four times, although few nodes
    change. It would take a third of the time of an export.
    """
    modules = list(program.graph_module.modules())
    writes = [x for module in modules for x in module.graph.nodes if writes_in_place(x.target)]
    are_removed = all(_remove_write(node, table) for node in writes)
    graphs: dict[str, fx.Graph] = {}  # Most ops come again in each block of a model.
    for module in modules:
        for node in list(module.graph.nodes) if are_removed else ():
            if node.target in table or internals.is_always_decomposed(node.target):
                if (key := _signature(node)) not in graphs:
                    graphs[key] = _traced([node], table)
                _replace(node, _inserted(graphs[key], [node]))
        module.recompile()
    return program if are_removed else program.run_decompositions(table)


def _signature(node: fx.Node) -> str:
    """Give all that a node's decomposition depends on. A size from the data is its own alone."""

    def describe(source: fx.Node) -> tuple:
        x, position = source.meta["val"], node.all_input_nodes.index(source)
        return position, *_layout(x), str(getattr(x, "constant", None))

    arguments = fx.map_arg((node.args, node.kwargs), describe)
    return str((node.target, arguments, _layout(node.meta["val"])))


def _layout(x: Any) -> tuple:
    return (x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else (x,)


def _memory(node: Any) -> Any:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value.untyped_storage() if isinstance(value, torch.Tensor) else None


def _remove_write(write: fx.Node, table: Table) -> bool:
    """Make a new tensor in place of a write, unless some other view of the old one would see it."""
    steps: list[Any] = [write]  # The views that lead to what is written, and then the write.
    memory = _memory(write)
    if memory is None or _memory(write.args[0]) is not memory:
        return False
    while (base := steps[0].args[0]).args and _memory(base.args[0]) is memory:
        steps.insert(0, base)
    others = [x for x in write.graph.nodes if x < write and _memory(x) is memory and x is not base]
    is_seen = any(user > write for x in others for user in x.users)
    is_own = base.op == "call_function" and not any(map(_holds_views, base.all_input_nodes))
    if is_seen or not is_own or (len(steps) > 1 and write.users):
        return False
    result = _inserted(_traced(steps, table, written=base), steps)
    base.replace_all_uses_with(write, lambda user: user > write)
    _replace(write, result)
    write.meta["val"] = base.meta["val"]  # Its later views name that memory.
    return True


def _holds_views(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), list | tuple)  # As the result of `split` may.


def _sources(steps: list[fx.Node]) -> list[fx.Node]:
    return list(dict.fromkeys(x for n in steps for x in n.all_input_nodes if x not in steps))


def _traced(steps: list[fx.Node], table: Table, written: fx.Node | None = None) -> fx.Graph:
    """Decompose `steps` into a graph that gives the last one's result, or the new `written`."""
    sources = _sources(steps)

    def run(*inputs: Any) -> Any:
        values = {x: y.clone() if x is written else y for x, y in zip(sources, inputs, strict=True)}
        for node in steps:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        return values[steps[-1] if written is None else written]

    function = run if written is None else torch.func.functionalize(run)
    traced = make_fx(function, table, "symbolic")(*(x.meta["val"] for x in sources)).graph
    traced.eliminate_dead_code()
    return traced


def _inserted(traced: fx.Graph, steps: list[fx.Node]) -> Any:
    copies = dict(zip(traced.find_nodes(op="placeholder"), _sources(steps), strict=True))
    with (graph := steps[-1].graph).inserting_before(steps[-1]):
        result = graph.graph_copy(traced, copies)
    for node in copies.values():  # The converter reads there which layer a node is from.
        node.meta.setdefault("custom", steps[-1].meta.get("custom", {}))
    return result


def _replace(node: fx.Node, result: Any) -> None:
    if isinstance(node.meta["val"], torch.Tensor):  # It stays, since outputs are listed by name.
        node.target, node.args, node.kwargs = torch.ops.aten.alias.default, (result,), {}
        return
    if isinstance(result, fx.Node):  # A number, which later sizes know by the old symbol.
        result.meta = node.meta
        node.replace_all_uses_with(result)
    for item in list(node.users):
        _replace(item, result[item.args[1]])
    node.graph.erase_node(node)
