"""Mending what jax2onnx writes and onnxruntime refuses or gets wrong."""

from typing import Any

import onnx
from onnx import helper

from kerasutils.backends.onnx_graphs import graphs_in, replace_nodes

# Keras's `argmax` needs this op, and jax2onnx writes it into a file of an older opset.
_OPSET_OF_BITCAST = 26


def respell(model: Any) -> None:
    """Change an `onnx.ModelProto` in place."""
    (standard,) = (opset for opset in model.opset_import if not opset.domain)
    graphs = list(graphs_in(model.graph))
    if any(node.op_type == "BitCast" for graph in graphs for node in graph.node):
        standard.version = max(standard.version, _OPSET_OF_BITCAST)
    values = [x for graph in graphs for x in (*graph.value_info, *graph.output)]
    bools = {x.name for x in values if x.type.tensor_type.elem_type == onnx.TensorProto.BOOL}
    replace_nodes(
        model,
        lambda node: (
            _spatial_pooling(node)
            or _choice_of_bools(node, bools)
            or _floored(node)
            or _empty_axes_kept(node)
        ),
    )


def _empty_axes_kept(node: Any) -> list[Any]:
    """Give a `Reshape` that adds axes to a tensor which may be empty, or nothing.

    By default ONNX reads a size of 0 as "whatever the input has at this position".
    """
    if node.op_type != "Reshape" or "bcast_reshape_out" not in node.output[0]:
        return []
    return [helper.make_node("Reshape", node.input, node.output, allowzero=1)]


def _floored(node: Any) -> list[Any]:
    """Give the steps that stand for a division of sizes, or none.

    JAX rounds such a division down, and writes `ceil(n / 2)` as `-(-n // 2)`. `Div` rounds to zero.
    """
    if node.op_type != "Div" or "dimexpr_div" not in node.output[0]:
        return []
    (size, divisor), (rest, whole) = node.input, (f"{node.output[0]}_step{i}" for i in range(2))
    return [
        helper.make_node("Mod", [size, divisor], [rest]),
        helper.make_node("Sub", [size, rest], [whole]),
        helper.make_node("Div", [whole, divisor], [node.output[0]]),
    ]


def _choice_of_bools(node: Any, bools: set[str]) -> list[Any]:
    """Give the steps that stand for a `Where` between bools, or none."""
    if node.op_type != "Where" or node.output[0] not in bools:
        return []
    condition, x, y = node.input
    otherwise, from_x, from_y = (f"{node.output[0]}_step{i}" for i in range(3))
    return [
        helper.make_node("Not", [condition], [otherwise]),
        helper.make_node("And", [condition, x], [from_x]),
        helper.make_node("And", [otherwise, y], [from_y]),
        helper.make_node("Or", [from_x, from_y], [node.output[0]]),
    ]


def _spatial_pooling(node: Any) -> list[Any]:
    """Give the steps that stand for a pooling over more than three axes, or none.

    jax2onnx puts two axes of size 1 in front, and so pools over the batch and the channels too.
    """
    if node.op_type not in ("MaxPool", "AveragePool"):
        return []
    options = {field.name: helper.get_attribute_value(field) for field in node.attribute}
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
    axes, bare, moved, pooled, back = (f"{node.output[0]}_step{i}" for i in range(5))
    return [
        helper.make_node("Constant", [], [axes], value_ints=[0, 1]),
        helper.make_node("Squeeze", [node.input[0], axes], [bare]),
        helper.make_node("Transpose", [bare], [moved], perm=order),
        helper.make_node(node.op_type, [moved], [pooled], **options),
        helper.make_node("Transpose", [pooled], [back], perm=[*map(order.index, range(rank))]),
        helper.make_node("Unsqueeze", [back, axes], [node.output[0]]),
    ]
