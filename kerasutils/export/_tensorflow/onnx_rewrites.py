"""Putting our own operators in the place of ops that tf2onnx lacks or gets wrong.

Each has a strict xfail on the bare converter in tests/export/test_converter_faults.py.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kerasutils._compat.upstream import require
from kerasutils.backends import onnx_ops
from kerasutils.backends.types import Tensor
from kerasutils.export._onnx.graphs import UNORDERED

# Marks our operators inside tf2onnx, which forgets a node's domain when it copies a branch.
_PREFIX = f"{onnx_ops.DOMAIN}_"


def record(
    name: str, inputs: list[Tensor], results: list[onnx_ops.Result], options: dict[str, Any]
) -> list[Tensor]:
    """Trace one of our operators as a call of Python, which TensorFlow cannot look into."""
    shapes = [[n if isinstance(n, int) else None for n in sizes] for sizes, _ in results]
    token = onnx_ops.DOMAIN + json.dumps({"name": name, "options": options, "shapes": shapes})
    outputs = tf.raw_ops.PyFuncStateless(input=inputs, token=token, Tout=[x for _, x in results])
    return list(map(tf.ensure_shape, outputs, shapes))


def _read(token: bytes) -> dict[str, Any]:
    """Give what `record` wrote, or nothing for a call of Python that the model makes itself."""
    before, _, text = token.decode().partition(onnx_ops.DOMAIN)
    return {} if before else json.loads(text)


def prepare(node: Any) -> None:
    """Change a `NodeDef` of the frozen graph in place, before tf2onnx reads it."""
    if node.op == "PlaceholderWithDefault":
        # It only hides the size of a blank, and tf2onnx would make an input of it.
        node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
        del node.attr["dtype"], node.attr["shape"]
    if node.op == "PyFuncStateless" and (recorded := _read(node.attr["token"].s)):
        shapes = node.attr["_output_shapes"].list.shape
        del shapes[:]
        shapes.extend(tf.TensorShape(shape).as_proto() for shape in recorded["shapes"])


def rewrite_graph(graph: Any, nodes: list[Any]) -> list[Any]:
    """Rewrite one of tf2onnx's graphs, before it converts the ops."""
    for node in list(nodes):
        rule = _RULES.get(node.type)
        if rule is not None and (outputs := rule(graph, node)):
            for old, new in zip(node.output, outputs, strict=True):
                graph.replace_all_inputs(old, new)
    return graph.get_nodes()


def restore_domain(node: Any) -> None:
    """Change a node that tf2onnx has written in place, for the passes that follow."""
    node.meta[UNORDERED] = True
    if node.op_type.startswith(_PREFIX):
        node.domain, node.op_type = onnx_ops.DOMAIN, node.op_type.removeprefix(_PREFIX)


def _dtype_of(graph: Any, tensor: str) -> np.dtype:
    return require("onnx", "onnx").helper.tensor_dtype_to_np_dtype(graph.get_dtype(tensor))


def _ours(name: str, graph: Any, node: Any, count: int | None = None, **options: Any) -> list[str]:
    """Add our operator `name`, on the first `count` inputs of `node`."""
    return graph.make_node(
        _PREFIX + name,
        node.input[:count],
        {"dtype": _dtype_of(graph, node.input[0]).name} | options,
        output_count=len(node.output),
        shapes=list(map(graph.get_shape, node.output)),
        dtypes=list(map(graph.get_dtype, node.output)),
        op_name_scope=node.name,
        infer_shape_dtype=False,
    ).output


def _recorded(graph: Any, node: Any) -> list[str]:
    recorded = _read(node.get_attr("token").s)
    return _ours(recorded["name"], graph, node, **recorded["options"]) if recorded else []


def _floor_div(graph: Any, node: Any) -> list[str]:
    """Python's `//` rounds down. For integers, tf2onnx rounds toward zero."""
    return _ours("FloorDiv", graph, node) if _dtype_of(graph, node.input[0]).kind == "i" else []


def _select(graph: Any, node: Any) -> list[str]:
    """Unless told, tf2onnx selects by a product, which lets in a NaN that was not chosen."""
    if "float" in _dtype_of(graph, node.input[1]).name:
        node.set_attr("handles_nan", True)
    return []


def _reshape(graph: Any, node: Any) -> list[str]:
    """Unless told, ONNX reads a size of 0 as "the input's own size"."""
    node.set_attr("allowzero", 1)
    return []


def _roll(graph: Any, node: Any) -> list[str]:
    """tf2onnx gives the shift of a single axis one dimension too many."""
    if not node.inputs[2].is_const():
        return []
    return _ours("Roll", graph, node, 2, axes=np.ravel(node.inputs[2].get_tensor_value()).tolist())


def _one_hot(graph: Any, node: Any) -> list[str]:
    """tf2onnx gives integers only for a vector of indices."""
    return _ours("OneHot", graph, node, axis=node.get_attr_value("axis", -1))


def _nearest_resize(graph: Any, node: Any) -> list[str]:
    """ONNX's `Resize` rounds in other steps, and at some sizes picks the next pixel."""
    return _ours("NearestResize", graph, node) if node.get_attr_value("half_pixel_centers") else []


def _smooth_resize(graph: Any, node: Any) -> list[str]:
    """TensorFlow gives float32 for any image. ONNX's `Resize` keeps the dtype, and truncates."""
    if _dtype_of(graph, node.input[0]) != np.float32:
        to = require("onnx", "onnx").TensorProto.FLOAT
        cast = graph.make_node("Cast", node.input[:1], {"to": to}, op_name_scope=node.name)
        graph.replace_input(node, node.input[0], cast.output[0], 0)
    return []


def _update_slice(graph: Any, node: Any) -> list[str]:
    whole, part, (rank,) = map(graph.get_shape, node.input)
    pairs = zip(whole or [-1] * rank, part or [-1] * rank, strict=True)
    depth = max((axis + 1 for axis, (n, m) in enumerate(pairs) if not n == m >= 0), default=0)
    return _ours("UpdateWindow", graph, node, depth=depth)


_RULES: dict[str, Callable[[Any, Any], list[str]]] = {
    "PyFuncStateless": _recorded,
    # It keeps one of the updates that meet at an index, where TensorFlow adds them.
    "ScatterNd": lambda graph, node: _ours("ScatterSum", graph, node),
    # It takes the logarithm of a softmax, which underflows.
    "SparseSoftmaxCrossEntropyWithLogits": functools.partial(_ours, "SparseCrossentropy"),
    "FloorDiv": _floor_div,
    "OneHot": _one_hot,
    "Reshape": _reshape,
    "ResizeBilinear": _smooth_resize,
    "ResizeNearestNeighbor": _nearest_resize,
    "Roll": _roll,
    "Select": _select,
    "SelectV2": _select,
    # tf2onnx computes `x - floor(x / y) * y`, which is wrong for negative ints and large floats.
    "FloorMod": functools.partial(_ours, "FloorMod"),
    # It has none of these.
    "Erfc": functools.partial(_ours, "Erfc"),
    "TruncateMod": functools.partial(_ours, "Remainder"),
    "Expm1": functools.partial(_ours, "Expm1"),
    "Log1p": functools.partial(_ours, "Log1p"),
    "XlaDynamicUpdateSlice": _update_slice,
    # It counts a negative id from the end, where TensorFlow drops the row.
    **{
        f"UnsortedSegment{name}": functools.partial(_ours, "Segments", reduction=reduction)
        for name, reduction in {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}.items()
    },
}
