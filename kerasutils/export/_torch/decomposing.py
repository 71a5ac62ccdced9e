"""Lowering the ops that torch's ONNX converter lacks, one node at a time.

`ExportedProgram.run_decompositions` traces the whole program twice more, and a loop's body four
times, although few nodes change. That is a third of the time of an export.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx

from kerasutils.backends.torch.internals import writes_in_place
from kerasutils.export._torch.internals import is_always_decomposed

Table = dict[Any, Callable]


def decomposed(program: ExportedProgram, table: Table) -> ExportedProgram:
    """Do what `program.run_decompositions(table)` does, in place if no write is in the way."""
    modules = list(program.graph_module.modules())
    writes = [x for module in modules for x in module.graph.nodes if writes_in_place(x.target)]
    are_removed = all(_remove_write(node, table) for node in writes)
    for module in modules:
        for node in list(module.graph.nodes) if are_removed else ():
            if node.target in table or is_always_decomposed(node.target):
                _replace(node, _traced([node], table))
        module.recompile()
    return program if are_removed else ExportedProgram.run_decompositions(program, table)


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
    result = _traced(steps, table, written=base)
    base.replace_all_uses_with(write, lambda user: user > write)
    _replace(write, result)
    write.meta["val"] = base.meta["val"]  # Its later views name that memory.
    return True


def _holds_views(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), list | tuple)  # As the result of `split` may.


def _traced(steps: list[fx.Node], table: Table, written: fx.Node | None = None) -> Any:
    """Insert the decomposed form of `steps`. Give the last one's result, or the new `written`."""
    sources = list(dict.fromkeys(x for n in steps for x in n.all_input_nodes if x not in steps))

    def run(*inputs: Any) -> Any:
        values = {x: y.clone() if x is written else y for x, y in zip(sources, inputs, strict=True)}
        for node in steps:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        return values[steps[-1] if written is None else written]

    function = run if written is None else torch.func.functionalize(run)
    traced = make_fx(function, table, "symbolic")(*(x.meta["val"] for x in sources)).graph
    traced.eliminate_dead_code()
    copies = dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True))
    with (graph := steps[-1].graph).inserting_before(steps[-1]):
        result = graph.graph_copy(traced, copies)
    for node in copies.values():  # The converter reads there which layer a node is from.
        for key in ("custom", "nn_module_stack"):
            node.meta.setdefault(key, steps[-1].meta.get(key, {}))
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
