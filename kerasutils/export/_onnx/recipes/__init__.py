"""How each operator of `onnx_ops` is spelled in standard ONNX, at opset 18 or later.

A recipe takes a `Steps`, the names of the operator's inputs and its options, and gives the name of
each output.
"""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from kerasutils.backends.onnx_ops import DOMAIN
from kerasutils.export._onnx.graphs import Steps, nodes_in, options_of, replace_nodes
from kerasutils.export._onnx.recipes import arithmetic, indexing, recurrent


def _check(op: Steps, failed: str, message: str) -> str:
    """ONNX has no assertion, but onnxruntime refuses an index out of range and names the node."""
    found = op.Gather(np.zeros(1, "int32"), op.Reshape(op.cast(failed, "int64"), [1]), name=message)
    return op.Or(failed, op.cast(op.Squeeze(found, [0]), "bool"))


RECIPES: dict[str, Callable[..., Any]] = {
    "Check": _check,
    "Erfc": arithmetic.erfc,
    "ErfcOfGelu": arithmetic.erfc_of_gelu,
    "ExactReshape": indexing.reshape,
    "Expm1": arithmetic.expm1,
    "FloorDiv": arithmetic.floor_div,
    "FloorMod": arithmetic.floor_mod,
    "Largest": indexing.largest,
    "Log1p": arithmetic.log1p,
    "OnePerStep": indexing.one_per_step,
    "Recurrent": recurrent.recurrent,
    "Remainder": arithmetic.remainder,
    "Roll": indexing.roll,
    "Segments": indexing.segments,
    "SignBit": arithmetic.sign_bit,
    "SizesDiffer": indexing.sizes_differ,
    "Sort": indexing.sort,
    "Tiles": indexing.tiles,
    "Unchanged": lambda op, x: x,
    "UpdateWindow": indexing.update_window,
    "Window": indexing.window,
}


def expand(model: Any) -> None:
    """Replace each of our operators in an `onnx.ModelProto` by its recipe."""

    def steps_for(node: Any) -> list[Any]:
        if node.domain != DOMAIN:
            return []
        options = options_of(node)
        op = Steps(node, options.pop("dtype"))
        results = RECIPES[node.op_type](op, *node.input, **options)
        return op.giving(*[results] if isinstance(results, str) else results)

    replace_nodes(model, steps_for)
    for position, opset in reversed(list(enumerate(model.opset_import))):
        if opset.domain == DOMAIN:
            del model.opset_import[position]
    # Checks may share a message, but onnxruntime refuses two nodes of one name.
    seen: collections.Counter[str] = collections.Counter()
    for node in nodes_in(model.graph):
        seen[node.name] += 1
        if node.name and seen[node.name] > 1:
            node.name += f" ({seen[node.name]})"
