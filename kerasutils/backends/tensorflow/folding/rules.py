"""What is known of an op's outputs, by op type. `RULES`, at the end, is the table to extend.

A rule is a generator. It yields a tensor to learn what is known of it, or a `FunctionCall` to learn
of a function's outputs, and returns one fact for each output of its op, or one `Unknown` for all.
An op with no entry gets `constant_inputs`.
"""

import functools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from kerasutils.backends.tensorflow.folding import kernels
from kerasutils.backends.tensorflow.folding.kernels import (
    MAX_ELEMENTS,
    TOO_LARGE,
    Fact,
    Partial,
    as_partial,
    as_unknown,
    is_unknown,
    simplest,
)
from kerasutils.backends.tensorflow.internals import called_graph
from kerasutils.backends.types import Unknown


class FunctionCall(NamedTuple):
    """Asks for the outputs of a function, given what is known of its arguments."""

    graph: Any
    arguments: list[Fact]


Steps: TypeAlias = Generator[Any, Any, Sequence[Fact] | Unknown]
Rule: TypeAlias = Callable[[tf.Operation], Steps]


def _facts_of(tensors: Sequence[tf.Tensor]) -> Generator[tf.Tensor, Fact, list[Any]]:
    facts = []
    for tensor in tensors:
        facts.append((yield tensor))
    return facts


def _first_unknown(facts: Sequence[Fact]) -> Unknown | None:
    return next(filter(None, map(as_unknown, facts)), None)


def constant_inputs(op: tf.Operation) -> Steps:
    """Any pure op is known when all its inputs are."""
    kernels.find_kernel(op)
    inputs = []
    for tensor in op.inputs:
        inputs.append((yield tensor))
        if unknown := as_unknown(inputs[-1]):
            return unknown
    return kernels.run(op, inputs)


def literal(op: tf.Operation) -> Steps:
    yield from ()
    return [tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)]


def unchanged(op: tf.Operation) -> Steps:
    return (yield from _facts_of(op.inputs))


def variable_read(op: tf.Operation) -> Steps:
    """Never known. What is said of the handle names the variable."""
    return (yield op.inputs[0])


def function_call(op: tf.Operation) -> Steps:
    return (yield from _call(op, "f", op.inputs))


def taken_branch(op: tf.Operation) -> Steps:
    pred = yield op.inputs[0]
    if unknown := as_unknown(pred):
        return unknown
    if pred.dtype != tf.bool or pred.shape.rank:
        return Unknown(f"it comes out of the conditional `{op.name}`")
    return (yield from _call(op, "then_branch" if pred else "else_branch", op.inputs[1:]))


def _call(op: tf.Operation, attr: str, inputs: Sequence[tf.Tensor]) -> Steps:
    graph = called_graph(op, attr)
    if graph is None or len(graph.inputs) != len(inputs) or len(graph.outputs) < len(op.outputs):
        return Unknown(f"it comes out of `{op.name}`, whose body is not at hand")
    return (yield FunctionCall(graph, (yield from _facts_of(inputs))))


def _sizes(tensor: tf.Tensor) -> Generator[tf.Tensor, Fact, list[int | Unknown] | Unknown]:
    """Learn each size of `tensor`, from its static shape or else from its value."""
    shape = tensor.shape
    if not shape.is_fully_defined():
        fact = yield tensor
        if not isinstance(fact, Unknown):
            shape = (fact.values if isinstance(fact, Partial) else fact).shape
    name = tensor.name.removesuffix(":0")
    if shape.rank is None:
        return Unknown(f"the rank of `{name}` is dynamic")
    return [
        Unknown(f"axis {axis} of `{name}` is dynamic") if size is None else size
        for axis, size in enumerate(shape)
    ]


def shape_of(op: tf.Operation) -> Steps:
    facts: list[Fact] = []
    for tensor, output in zip(op.inputs, op.outputs, strict=True):
        sizes = yield from _sizes(tensor)
        if isinstance(sizes, Unknown):
            facts.append(sizes)
            continue
        values = [1 if isinstance(size, Unknown) else size for size in sizes]
        reasons = [size.reason.encode() if isinstance(size, Unknown) else b"" for size in sizes]
        facts.append(simplest(_integer(values, output.dtype), np.array(reasons, object)))
    return facts


def size_of(op: tf.Operation) -> Steps:
    sizes = yield from _sizes(op.inputs[0])
    if isinstance(sizes, Unknown):
        return sizes
    known = [size for size in sizes if isinstance(size, int)]
    if 0 in known or len(known) == len(sizes):
        return [_integer(math.prod(known), op.outputs[0].dtype)]
    return next(size for size in sizes if isinstance(size, Unknown))


def rank_of(op: tf.Operation) -> Steps:
    sizes = yield from _sizes(op.inputs[0])
    return sizes if isinstance(sizes, Unknown) else [tf.constant(len(sizes))]


def _integer(value: Any, dtype: tf.DType) -> tf.Tensor:
    if max(np.ravel(value).tolist(), default=0) > dtype.max:
        raise kernels.NotFoldable(Unknown(f"a size does not fit in {dtype.name}"))
    return tf.constant(value, dtype)


def filled_like(op: tf.Operation) -> Steps:
    """`zeros_like` and `ones_like` read only a shape."""
    sizes = yield from _sizes(op.inputs[0])
    if unknown := sizes if isinstance(sizes, Unknown) else _first_unknown(sizes):
        return unknown
    fill = tf.zeros if op.type == "ZerosLike" else tf.ones
    return [fill(sizes, op.outputs[0].dtype)]


def moved(op: tf.Operation, data: slice) -> Steps:
    """An op that only moves elements moves their reasons too. `data` picks the inputs that move."""
    facts = yield from _facts_of(op.inputs)
    unknown = _first_unknown(facts)
    if unknown is None:
        return kernels.run(op, facts)
    positions = range(len(facts))[data]
    if steering := _first_unknown([f for i, f in enumerate(facts) if i not in positions]):
        return steering
    if all(isinstance(facts[i], Unknown) for i in positions):
        return unknown
    values, reasons = list(facts), list(facts)
    for i in positions:
        partial = as_partial(facts[i], op.inputs[i].shape, op.inputs[i].dtype)
        if partial is None:
            return facts[i]
        values[i], reasons[i] = partial.values, tf.constant(partial.reasons, tf.string)
    outputs = zip(kernels.run(op, values), kernels.run(op, reasons, bounded=True), strict=True)
    return [simplest(value, np.asarray(reason.numpy(), object)) for value, reason in outputs]


def _broadcast_operands(op: tf.Operation, facts: list[Fact]) -> tuple[list[Partial], tuple]:
    """Spell out the operands of a broadcasting op, and give the shape of its output."""
    partials = []
    for fact, tensor in zip(facts, op.inputs, strict=True):
        partial = as_partial(fact, tensor.shape, tensor.dtype)
        # An operand of unknown shape is unknown at every element of an output of known shape.
        partial = partial or as_partial(fact, op.outputs[0].shape, tensor.dtype)
        if partial is None:
            raise kernels.NotFoldable(fact)
        partials.append(partial)
    return partials, _broadcast_shape([partial.values for partial in partials])


def _broadcast_shape(tensors: list[tf.Tensor]) -> tuple[int, ...]:
    try:
        shape = np.broadcast_shapes(*(tuple(tensor.shape) for tensor in tensors))
    except ValueError as error:
        raise kernels.NotFoldable(Unknown("its operands' shapes do not match")) from error
    if math.prod(shape) > MAX_ELEMENTS:
        raise kernels.NotFoldable(TOO_LARGE)
    return shape


def _absorbs(op: tf.Operation, absorbing: Any) -> bool:
    # Zero times NaN is NaN, so a float product is never settled by one side.
    dtype = op.outputs[0].dtype
    return absorbing is not None and (dtype.is_bool or dtype.is_integer)


def elementwise(op: tf.Operation, absorbing: Any = None) -> Steps:
    """An element is known if its operands are, or if one of them is the `absorbing` value."""
    absorbs = _absorbs(op, absorbing)
    facts = []
    for tensor in op.inputs:
        facts.append((yield tensor))
        if isinstance(facts[-1], Unknown) and not absorbs:
            return facts[-1]
    if _first_unknown(facts) is None:
        if not op.outputs[0].shape.is_fully_defined():
            _broadcast_shape(facts)
        return kernels.run(op, facts, bounded=True)
    if all(isinstance(fact, Unknown) for fact in facts):
        return facts[0]
    partials, shape = _broadcast_operands(op, facts)
    (values,) = kernels.run(op, [partial.values for partial in partials], bounded=True)
    reasons, settled = np.full(shape, b"", object), np.zeros(shape, bool)
    for partial in reversed(partials):
        unknown = is_unknown(partial.reasons)
        reasons = np.where(unknown, partial.reasons, reasons)
        if absorbs:
            settled = settled | (~unknown & (partial.values.numpy() == absorbing))
    reasons[settled] = b""
    return [simplest(values, reasons)]


def reduced(op: tf.Operation, absorbing: Any = None) -> Steps:
    """A result is known if all that it reduces is, or if any of that is the `absorbing` value."""
    fact, axes = yield from _facts_of(op.inputs)
    if isinstance(fact, Unknown) or as_unknown(axes):
        return _first_unknown([fact, axes])  # type: ignore[return-value]
    if not isinstance(fact, Partial):
        return kernels.run(op, [fact, axes], bounded=True)
    (values,) = kernels.run(op, [fact.values, axes], bounded=True)
    axis = tuple({int(a) % fact.reasons.ndim for a in axes.numpy().flat})
    known: Any = b""
    reasons = np.array(fact.reasons.max(axis, initial=known), dtype="O").reshape(values.shape)
    if _absorbs(op, absorbing):
        settles = ~is_unknown(fact.reasons) & (fact.values.numpy() == absorbing)
        reasons[settles.any(axis).reshape(values.shape)] = b""
    return [simplest(values, reasons)]


def selected(op: tf.Operation) -> Steps:
    """`where` is known wherever its condition and the chosen side are."""
    facts = yield from _facts_of(op.inputs)
    if isinstance(facts[0], Unknown):
        return facts[0]
    if _first_unknown(facts) is None:
        return kernels.run(op, facts)
    if op.type == "Select" and op.inputs[0].shape.rank not in (0, op.outputs[0].shape.rank):
        # Such a condition picks whole rows, where the rule below would broadcast it.
        return _first_unknown(facts)  # type: ignore[return-value]
    (condition, x, y), _ = _broadcast_operands(op, facts)
    (values,) = kernels.run(op, [condition.values, x.values, y.values], bounded=True)
    chosen = np.where(condition.values.numpy(), x.reasons, y.reasons)
    return [simplest(values, np.where(is_unknown(condition.reasons), condition.reasons, chosen))]


def _each(names: str, rule: Callable[..., Steps], **options: Any) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), functools.partial(rule, **options))


RULES: dict[str, Rule] = {
    "Const": literal,
    "Size": size_of,
    "Rank": rank_of,
    **_each("Shape ShapeN", shape_of),
    **_each("ZerosLike OnesLike", filled_like),
    **_each("Identity IdentityN PreventGradient Snapshot StopGradient", unchanged),
    **_each("ReadVariableOp ResourceGather ResourceGatherNd", variable_read),
    **_each("PartitionedCall StatefulPartitionedCall", function_call),
    **_each("If StatelessIf", taken_branch),
    **_each("Select SelectV2", selected),
    **_each("Gather GatherNd GatherV2 Slice StridedSlice SplitV Unpack", moved, data=slice(1)),
    **_each("BroadcastTo EnsureShape ExpandDims Reshape ReverseV2", moved, data=slice(1)),
    **_each("Squeeze Tile Transpose", moved, data=slice(1)),
    **_each("Concat Fill Split", moved, data=slice(1, None)),
    **_each("ConcatV2", moved, data=slice(-1)),
    **_each("Pack", moved, data=slice(None)),
    **_each("Abs Add AddV2 Cast Ceil Floor Maximum Minimum Neg Sign Square Sub", elementwise),
    **_each("Exp Log Log1p Reciprocal Rint Round Rsqrt Sqrt", elementwise),
    **_each("Div FloorDiv FloorMod Mod RealDiv TruncateDiv TruncateMod", elementwise),
    **_each("Equal Greater GreaterEqual Less LessEqual LogicalNot NotEqual", elementwise),
    **_each("LogicalAnd Mul", elementwise, absorbing=0),
    **_each("LogicalOr", elementwise, absorbing=1),
    **_each("Max Min Sum", reduced),
    **_each("All Prod", reduced, absorbing=0),
    **_each("Any", reduced, absorbing=1),
}
