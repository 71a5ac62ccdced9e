"""Mending what jax2onnx writes and onnxruntime refuses or gets wrong.

Each has a strict xfail on the bare converter in tests/export/test_converter_faults.py. Two of them
go by jax2onnx's names for its nodes, which is why its version has an upper bound.
"""

from typing import Any

from kerasutils.export._onnx.graphs import Steps, graphs_in, nodes_in, options_of, replace_nodes
from kerasutils.export._onnx.repairs import choose_bools_by_logic

# jax2onnx writes this op into a file of an older opset.
_OPSET_OF_BITCAST = 26


def respell(model: Any) -> None:
    """Change an `onnx.ModelProto` in place."""
    (standard,) = (opset for opset in model.opset_import if not opset.domain)
    if any(node.op_type == "BitCast" for node in nodes_in(model.graph)):
        standard.version = max(standard.version, _OPSET_OF_BITCAST)
    choose_bools_by_logic(model)  # While the types are still there.
    for graph in graphs_in(model.graph):
        del graph.value_info[:]  # Some are wrong, such as the rank after a shift. None is needed.
    replace_nodes(
        model, lambda node: _spatial_pooling(node) or _floored(node) or _empty_axes_kept(node)
    )


def _empty_axes_kept(node: Any) -> list[Any]:
    """jax2onnx adds axes by a `Reshape` that reads a size of 0 as "the input's own size"."""
    if node.op_type != "Reshape" or "bcast_reshape_out" not in node.output[0]:
        return []
    op = Steps(node)
    return op.giving(op.Reshape(*node.input, allowzero=1))


def _floored(node: Any) -> list[Any]:
    """jax2onnx rounds a division of sizes toward zero, which breaks JAX's `-(-n // 2)`."""
    if node.op_type != "Div" or "dimexpr_div" not in node.output[0]:
        return []
    op, (size, divisor) = Steps(node), node.input
    return op.giving(op.Div(op.Sub(size, op.Mod(size, divisor)), divisor))


def _spatial_pooling(node: Any) -> list[Any]:
    """jax2onnx puts two axes of size 1 in front, and so pools over more axes than ONNX's three."""
    if node.op_type not in ("MaxPool", "AveragePool"):
        return []
    options = options_of(node)
    rank = len(options["kernel_shape"])
    neutral = {"kernel_shape": 1, "strides": 1, "dilations": 1, "pads": 0}
    lists = {name: options[name] for name in neutral if name in options}
    idle = [
        a for a in range(rank) if all(set(v[a::rank]) == {neutral[k]} for k, v in lists.items())
    ]
    if rank <= 3 or len(idle) < 2:
        return []
    order = [idle[0], idle[-1], *(a for a in range(rank) if a not in (idle[0], idle[-1]))]
    for name, values in lists.items():
        options[name] = [values[i + a] for i in range(0, len(values), rank) for a in order[2:]]
    op = Steps(node)
    moved = op.Transpose(op.Squeeze(node.input[0], [0, 1]), perm=order)
    pooled = getattr(op, node.op_type)(moved, **options)
    back = op.Transpose(pooled, perm=[*map(order.index, range(rank))])
    return op.giving(op.Unsqueeze(back, [0, 1]))
