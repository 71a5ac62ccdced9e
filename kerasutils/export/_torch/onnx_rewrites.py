"""Rewriting the nodes of an exported program that torch's ONNX converter gets wrong.

Each has a strict xfail on the bare converter in tests/export/test_converter_faults.py.
"""

import operator
from typing import Any

import torch


def rewrite_graph(module: torch.fx.GraphModule) -> None:
    """Rewrite one graph of an exported program, in place."""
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
            # The converter writes a mean over all axes that onnxruntime refuses.
            node.update_arg(1, list(range(node.args[0].meta["val"].ndim)))
        if (
            node.target is aten.squeeze.dim
            and node.meta["val"].ndim == node.args[0].meta["val"].ndim
        ):
            # torch leaves an axis alone unless its size is 1. The converter always removes it.
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
        if node.target in (aten.sort.stable, aten.argsort.stable):
            # The converter lacks these two, and ONNX's sort is stable anyway.
            node.target = node.target.overloadpacket.default
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != "stable"}
        if node.target in (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default):
            _pad_before(node)
    module.recompile()


def _pad_before(convolution: torch.fx.Node) -> None:
    """Move a padding that depends on a size out of a convolution, where ONNX needs a constant.

    Keras pads "same" in that way when the total is even. Here an odd one gets its due too.
    """
    padding: Any = convolution.args[4] if len(convolution.args) > 4 else ()
    if not any(isinstance(before, torch.fx.Node) for before in padding):
        return
    graph, widths = convolution.graph, []
    with graph.inserting_before(convolution):
        for before in reversed(padding):
            is_half = getattr(before, "target", None) is operator.floordiv and before.args[1] == 2
            rest = (before.args[0], before) if is_half else None
            widths += [before, graph.call_function(operator.sub, rest) if rest else before]
        pad = torch.ops.aten.constant_pad_nd.default
        convolution.update_arg(0, graph.call_function(pad, (convolution.args[0], widths)))
    convolution.update_arg(4, [0] * len(padding))
