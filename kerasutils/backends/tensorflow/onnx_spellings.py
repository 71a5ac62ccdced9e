"""Other forms, equal up to rounding, of ops that tf2onnx does not convert or gets wrong."""

from typing import Any

import numpy as np

_FLOAT32, _INT8, _INT16, _INT32, _INT64, _BOOL = 1, 3, 5, 6, 7, 9  # ONNX's numbers for them.


def respell(graph: Any, nodes: list[Any]) -> list[Any]:
    """Rewrite one of tf2onnx's graphs, before it converts the ops."""
    for node in nodes:
        spell = _SPELLINGS.get(node.type)
        if spell is not None and (output := spell(graph, node)) is not None:
            graph.replace_all_inputs(node.output[0], output)
    return graph.get_nodes()


def _op(graph: Any, kind: str, *inputs: str, **attributes: Any) -> str:
    return graph.make_node(kind, list(inputs), attributes, skip_conversion=True).output[0]


def _constant(graph: Any, node: Any, value: float) -> str:
    """Make a scalar in the dtype of `node`'s input."""
    like = graph.get_dtype(node.input[0])
    name = f"{node.name}/constant_{value}"
    return _op(graph, "Cast", graph.make_const(name, np.array(value, "float32")).output[0], to=like)


def _sign_bit(graph: Any, node: Any) -> str | None:
    """`argmax` and `argmin` look at the bits of a float, but only at its sign."""

    def keeps_only_sign(reader: Any) -> bool:
        masks = [x.get_tensor_value() for x in reader.inputs if x.is_const()]
        return reader.type == "BitwiseAnd" and masks == [np.iinfo("int32").min]

    x, readers = node.input[0], graph.find_output_consumers(node.output[0])
    if graph.get_dtype(x) != _FLOAT32 or not all(map(keeps_only_sign, readers)):
        return None
    signed = _op(graph, "Add", x, _op(graph, "Reciprocal", x))  # Negative for -0.0 too.
    is_negative = _op(graph, "Less", signed, _constant(graph, node, 0))
    return _op(graph, "Neg", _op(graph, "Cast", is_negative, to=_INT32))


def _erfc(graph: Any, node: Any) -> str:
    """The exact `gelu` is made of it."""
    return _op(graph, "Sub", _constant(graph, node, 1), _op(graph, "Erf", node.input[0]))


def _expm1(graph: Any, node: Any) -> str:
    """`tanh(x / 2) * (exp(x) + 1)` keeps the digits that `exp(x) - 1` loses near zero."""
    x = node.input[0]
    half = _op(graph, "Tanh", _op(graph, "Div", x, _constant(graph, node, 2)))
    return _op(
        graph, "Mul", half, _op(graph, "Add", _op(graph, "Exp", x), _constant(graph, node, 1))
    )


def _log1p(graph: Any, node: Any) -> str:
    """Near zero, `2 * atanh(x / (x + 2))` keeps the digits that `log(1 + x)` loses."""
    x, (half, one, two) = node.input[0], (_constant(graph, node, value) for value in (0.5, 1, 2))
    ratio = _op(graph, "Div", x, _op(graph, "Add", x, two))
    near = _op(graph, "Mul", two, _op(graph, "Atanh", ratio))
    far = _op(graph, "Log", _op(graph, "Add", one, x))
    return _op(graph, "Where", _op(graph, "Less", _op(graph, "Abs", x), half), near, far)


def _floor_mod(graph: Any, node: Any) -> str | None:
    """Python's `%` and `//` round down. For integers, tf2onnx rounds them toward zero."""
    is_signed_integer = graph.get_dtype(node.input[0]) in (_INT8, _INT16, _INT32, _INT64)
    return _op(graph, "Mod", *node.input) if is_signed_integer else None


def _floor_div(graph: Any, node: Any) -> str | None:
    if (remainder := _floor_mod(graph, node)) is None:
        return None
    x, divisor = node.input
    return _op(graph, "Div", _op(graph, "Sub", x, remainder), divisor)


def _update_slice(graph: Any, node: Any) -> str:
    """`slice_update` is an op of XLA's, which moves a start back until the update fits."""
    x, update, start = node.input
    shape = _op(graph, "Shape", update)
    room = _op(graph, "Sub", _op(graph, "Shape", x), shape)
    start = _op(graph, "Min", _op(graph, "Cast", start, to=_INT64), room)
    start = _op(graph, "Max", start, _op(graph, "Sub", room, room))
    pads = _op(graph, "Concat", start, _op(graph, "Sub", room, start), axis=0)
    ones = _op(graph, "Expand", graph.make_const(f"{node.name}/one", np.int32(1)).output[0], shape)
    is_new = _op(graph, "Cast", _op(graph, "Pad", ones, pads), to=_BOOL)
    updated = _op(graph, "Where", is_new, _op(graph, "Pad", update, pads), x)
    graph.copy_shape(x, updated)
    return updated


_SPELLINGS = {
    "Bitcast": _sign_bit,
    "Erfc": _erfc,
    "Expm1": _expm1,
    "FloorDiv": _floor_div,
    "FloorMod": _floor_mod,
    "Log1p": _log1p,
    "XlaDynamicUpdateSlice": _update_slice,
}
