"""Equal forms of the ops that Keras uses and that torch's exporters refuse or get wrong."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from kerasutils.backends.types import Tensor


class KeepingSizesDynamic(torch.overrides.TorchFunctionMode):
    """A context in which `torch.take_along_dim` does not fix every size at the example's."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function in (torch.take_along_dim, torch.Tensor.take_along_dim):
            function = _take_along_dim
        return function(*args, **kwargs or {})


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        input, indices, dim = input.reshape(-1), indices.reshape(-1), 0
    size, dim = input.shape[dim], dim % input.ndim
    others = torch.broadcast_shapes(*(x.shape[:dim] + x.shape[dim + 1 :] for x in (input, indices)))
    input, indices = (x.expand(*others[:dim], -1, *others[dim:]) for x in (input, indices))
    return torch.gather(input, dim, torch.where(indices < 0, indices + size, indices))


def respell_for_onnx(module: torch.fx.GraphModule) -> None:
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
            node.update_arg(1, list(range(node.args[0].meta["val"].ndim)))
        if (
            node.target is aten.squeeze.dim
            and node.meta["val"].ndim == node.args[0].meta["val"].ndim
        ):
            # torch leaves an axis alone unless its size is 1. The converter always removes it.
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
        if node.target in (aten.sort.stable, aten.argsort.stable):  # ONNX's sort is stable anyway.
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
