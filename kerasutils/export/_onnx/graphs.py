"""Replacing the nodes of an ONNX graph, on onnx-ir, whichever converter wrote it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from kerasutils._compat.upstream import require

# These are onnx-ir's classes. It is optional, so it is imported only when it is used.
Model: TypeAlias = Any
Node: TypeAlias = Any
Value: TypeAlias = Any
# Takes a `Builder`, a node's inputs and its attributes. Gives its new outputs, or None to keep it.
Rule: TypeAlias = Callable[..., Any]
# In a node's `meta`: its framework skips a NaN in `argmax`, or does not always rank it highest.
UNORDERED = "nan_is_unordered"


def onnx_ir() -> ModuleType:
    return require("onnx_ir", "onnx")


def passes() -> ModuleType:
    return require("onnx_ir.passes.common", "onnx")


def rewrite(model: Model, rules: Mapping[str, Rule], domain: str = "") -> None:
    """Apply to each node the rule for its op type. Inner graphs and later nodes go first."""
    numbers = model.meta.setdefault("numbers", itertools.count())
    nodes = [x for x in model.graph.all_nodes() if x.domain == domain and x.op_type in rules]
    for node in reversed(nodes):
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        dtype = attributes.pop("dtype") if domain else dtype_of(node.inputs[0])
        op = Builder(node, dtype, numbers)
        if (results := rules[node.op_type](op, *node.inputs, **attributes)) is not None:
            outputs = op.as_outputs(results)
            onnx_ir().convenience.replace_nodes_and_values(
                node.graph, node, [node], op.nodes, node.outputs, outputs
            )


def infer_types(model: Model) -> None:
    passes().ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)


def dtype_of(x: Value) -> str:
    """Give the NumPy name of the dtype of `x`, or "" if it is not known."""
    return x.dtype.numpy().name if x is not None and x.dtype else ""


def onnx_type(dtype: str) -> Any:
    return onnx_ir().DataType.from_numpy(np.dtype(dtype))


def origin(x: Value) -> Value:
    """Give the value of which `x` is a copy."""
    while (node := x.producer()) is not None and node.op_type == "Identity":
        x = node.inputs[0]
    return x


def constant(x: Value) -> np.ndarray | None:
    tensor = onnx_ir().convenience.get_const_tensor(origin(x))
    return None if tensor is None else tensor.numpy()


class Builder:
    """Makes the nodes that replace `node`. `op.Add(x, 1.0)` adds one and gives its output.

    An input may be a value, None if it is optional, an array, a float (which gets `dtype`), or an
    int or a list of them (which get int64, as sizes and axes must).
    """

    def __init__(self, node: Node, dtype: str, numbers: Iterator[int]) -> None:
        self.node, self.dtype = node, dtype
        self.nodes: list[Node] = []
        self._ir, self.numbers = onnx_ir(), numbers

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return functools.partial(self._one, op_type)

    def _one(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(
        self, count: int, op_type: str, *inputs: Any, name: str = "", **attributes: Any
    ) -> list[Value]:
        """Add a node that has `count` outputs."""
        values, unique = list(map(self._value, inputs)), self._new_name(op_type)
        outputs = [self._ir.Value(name=f"{unique}:{i}") for i in range(count)]
        node = self._ir.node(op_type, values, attributes, outputs=outputs, name=name or unique)
        self.nodes.append(node)
        return outputs

    def _new_name(self, kind: str) -> str:
        return f"{self.node.outputs[0].name}/{kind}_{next(self.numbers)}"

    def _value(self, x: Any) -> Value | None:
        if x is None or isinstance(x, self._ir.Value):
            return x
        dtype = getattr(x, "dtype", self.dtype if isinstance(x, float) else "int64")
        return self.Constant(value=self._ir.tensor(np.asarray(x, dtype)))

    def again(self, *inputs: Any, **changes: Any) -> list[Value]:
        """Add a node like the one that is being replaced, on other inputs."""
        attributes = {name: attribute.value for name, attribute in self.node.attributes.items()}
        count = len(self.node.outputs)
        return self.several(count, self.node.op_type, *inputs, **attributes | changes)

    def cast(self, x: Value, dtype: str) -> Value:
        return self.Cast(x, to=onnx_type(dtype))

    def size(self, x: Value, axis: int) -> Value:
        return self.Gather(self.Shape(x), axis)

    def vector(self, scalars: Sequence[Value]) -> Value:
        """Join integer scalars into an int64 vector."""
        return self.Concat(*(self.Reshape(self.cast(x, "int64"), [1]) for x in scalars), axis=0)

    def cond(self, pred: Value, true_fn: Callable, false_fn: Callable) -> list[Value]:
        """Add an `If`, whose branches hold the nodes that the two functions add."""
        outer, branches = self.nodes, {}
        for key, function in (("then_branch", true_fn), ("else_branch", false_fn)):
            self.nodes = []
            outputs = self.as_outputs(function())
            branches[key] = self._ir.Graph([], outputs, nodes=self.nodes, name=self._new_name(key))
        self.nodes = outer
        return self.several(len(outputs), "If", pred, **branches)

    def loop(self, count: Value, step: Callable[[Value, Value], Value], x: Value) -> Value:
        """Add a `Loop`, whose body holds the nodes that `step(number, x)` adds."""
        ir, outer, self.nodes = self._ir, self.nodes, []
        types: tuple = (
            (ir.DataType.INT64, []),
            (ir.DataType.BOOL, []),
            (onnx_type(self.dtype), None),
        )
        number, goes_on, state = inputs = [ir.val(self._new_name("state"), *each) for each in types]
        outputs = self.as_outputs([goes_on, step(number, state)])
        body = ir.Graph(inputs, outputs, nodes=self.nodes, name=self._new_name("body"))
        self.nodes = outer
        return self.Loop(count, np.array(True), x, body=body)

    def as_outputs(self, results: Value | Sequence[Value]) -> list[Value]:
        """Copy each result that is not new or that comes twice, since it will be renamed."""
        outputs: list[Value] = []
        for y in results if isinstance(results, Sequence) else [results]:
            is_own = y.producer() in self.nodes and y not in outputs
            outputs.append(y if is_own else self.Identity(y))
        return outputs
