"""Mending what jax2onnx writes and onnxruntime refuses or gets wrong.

Each has a strict xfail on the bare converter in tests/export/test_converter_faults.py. Two of them
go by jax2onnx's names for its nodes, which is why its version has an upper bound.
"""

from typing import Any

from kerasutils.export._onnx.graphs import Builder, Model, Value, rewrite

_OPSET_OF_BITCAST = 26


def repair(model: Model) -> None:
    """Change a model that jax2onnx has written, in place."""
    for node in model.graph.all_nodes():
        if node.op_type == "BitCast":
            model.opset_imports[""] = max(model.opset_imports[""], _OPSET_OF_BITCAST)
        for y in node.outputs:
            if not y.is_graph_output():  # Some are wrong, such as the rank after a shift.
                y.shape = y.type = None
    rewrite(model, {"Reshape": _reshape, "Div": _div, "MaxPool": _pool, "AveragePool": _pool})


def _reshape(op: Builder, x: Value, shape: Value, **_: int) -> list[Value] | None:
    """jax2onnx adds axes by a `Reshape` that reads a size of 0 as "the input's own size"."""
    return op.again(x, shape, allowzero=1) if "bcast_reshape" in op.node.outputs[0].name else None


def _div(op: Builder, size: Value, divisor: Value) -> Value | None:
    """jax2onnx rounds a division of sizes toward zero, which breaks JAX's `-(-n // 2)`."""
    if "dimexpr_div" not in op.node.outputs[0].name:
        return None
    return op.Div(op.Sub(size, op.Mod(size, divisor)), divisor)


def _pool(op: Builder, x: Value, **options: Any) -> Value | None:
    """jax2onnx puts two axes of size 1 in front, and so pools over more axes than ONNX's three."""
    rank = len(options["kernel_shape"])
    neutral = {"kernel_shape": 1, "strides": 1, "dilations": 1, "pads": 0}
    lists = {name: options[name] for name in neutral if name in options}
    idle = [
        a for a in range(rank) if all(set(v[a::rank]) == {neutral[k]} for k, v in lists.items())
    ]
    if rank <= 3 or len(idle) < 2:
        return None
    order = [idle[0], idle[-1], *(a for a in range(rank) if a not in (idle[0], idle[-1]))]
    for name, values in lists.items():
        options[name] = [values[i + a] for i in range(0, len(values), rank) for a in order[2:]]
    (pooled,) = op.again(op.Transpose(op.Squeeze(x, [0, 1]), perm=order), **options)
    return op.Unsqueeze(op.Transpose(pooled, perm=[*map(order.index, range(rank))]), [0, 1])
