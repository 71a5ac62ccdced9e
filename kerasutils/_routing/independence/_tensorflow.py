"""Reading a TensorFlow graph for the proof that rows are independent.

A reshape may merge the rows with a size that is unknown, which hides them. So the shapes are
inferred anew, in a scratch graph, with a number in place of each unknown size.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasutils._compat.frames import is_library
from kerasutils._compat.patching import wrapped
from kerasutils._routing.independence import proof
from kerasutils._routing.independence.proof import Kind, Op, Value, inlined_loop, merged
from kerasutils._routing.independence.watching import (
    check_arithmetic,
    current_watch,
    note_slices,
    watching,
)
from kerasutils.backends import owner_of
from kerasutils.backends.portable.loops import Flat, Step
from kerasutils.backends.tensorflow import internals
from kerasutils.backends.tensorflow.graph_internals import custom_gradients
from kerasutils.backends.tensorflow.programs import Program
from kerasutils.backends.types import Size

_ON_IMAGES = """
    AdjustContrastv2 AvgPool AvgPool3D Conv Conv2D Conv2DBackpropInput Conv3D Conv3DBackpropInputV2
    DepthToSpace DepthwiseConv2dNative ExtractImagePatches ExtractVolumePatches FusedBatchNormV3
    ImageProjectiveTransformV3 LRN MaxPool MaxPool3D ResizeArea ResizeBicubic ResizeBilinear
    ResizeNearestNeighbor ScaleAndTranslate SpaceToDepth
"""
_ON_MATRICES = """
    Cholesky FFT2D IFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant MatrixDiagPartV3
    MatrixInverse MatrixSetDiagV3 MatrixSolve MatrixTriangularSolve Qr SelfAdjointEigV2 Svd
"""
_ON_VECTORS = """
    AdjustHue AdjustSaturation Cross DenseBincount FFT HSVToRGB IFFT IRFFT LogSoftmax LowerBound
    MatrixDiagV3 RFFT RGBToHSV Softmax SoftmaxCrossEntropyWithLogits TopKV2 UpperBound
    InTopKV2 SparseSoftmaxCrossEntropyWithLogits StatelessMultinomial
"""
_ON_GIVEN_AXES = "Cumprod Cumsum CumulativeLogsumexp GatherV2 ReverseV2 Roll"  # The last input.
_AT_INDICES = "GatherNd TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterUpdate"
_KINDS = proof.kinds(
    batched=f"""
    Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BiasAdd Bitcast BitwiseAnd
    BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs Conj Cos
    Cosh Digamma Div DivNoNan Elu EnsureShape Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv
    FloorMod Greater GreaterEqual Imag Inv Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less
    LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan
    Ndtri Neg NextAfter NotEqual OnesLike Pow Real RealDiv Reciprocal Relu
    Relu6 RightShift Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign
    Sqrt Square SquaredDifference StopGradient Sub Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py
    Xlogy ZerosLike ArgMax ArgMin EuclideanNorm Mean Prod Sum BatchMatMulV2 BatchMatMulV3 Einsum
    MatMul ConcatV2 ExpandDims MirrorPad OneHot Pack Pad PadV2 ResourceGather Slice Split SplitV
    Squeeze StridedSlice Transpose Unpack XlaDynamicSlice XlaDynamicUpdateSlice
    EluGrad FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars InvGrad LeakyReluGrad ReciprocalGrad
    Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad
    TensorListFromTensor TensorListGetItem TensorListReserve TensorListSetItem TensorListStack
    {_ON_IMAGES} {_ON_MATRICES} {_ON_VECTORS} {_ON_GIVEN_AXES} {_AT_INDICES}
    """,
    broadcast="""
    BroadcastTo Fill RandomStandardNormal RandomUniform RandomUniformInt Tile TruncatedNormal
    """,
    random="""
    StatelessRandomBinomial StatelessRandomGammaV3 StatelessRandomNormalV2
    StatelessRandomUniformIntV2 StatelessRandomUniformV2 StatelessTruncatedNormalV2
    """,
    extreme="All Any Max Min",
    reshape="Reshape",
)
# The inputs that only say what shape the result has.
_SIZES = "dims element_shape end input_sizes multiples shape size size_indices size_splits"
_MOVES = "BroadcastTo Cast ExpandDims Reshape StridedSlice"
_WITH_GRADIENTS = "kerasutils_gradients"
_ANY_SIZE = 240  # In place of an unknown one. Most windows and strides divide it.
_LONGEST_FOLDED = 64  # Sizes, axes and paddings have fewer entries.


class Reader(proof.Reader):
    def trace(self, function: Step, examples: Flat, rows: int) -> list[Value]:
        specs = [tf.TensorSpec([rows, *x.shape[1:]], x.dtype) for x in examples]
        with watching(tf.Tensor, "shape"), wrapped([custom_gradients(_tracing_the_rule)]):
            graph = Program(lambda *arguments: function(list(arguments)), specs).graph
        arguments = [Value(_shape(x), position=i) for i, x in enumerate(specs)]
        with tf.Graph().as_default():
            return _read(graph, [*arguments, *map(_captured, graph.external_captures)])

    def most_rows(self, count: Size, longest_slice: int) -> int:
        # A bound may be `_ANY_SIZE`, in place of a size that turns out to be below the count.
        return max(super().most_rows(count, longest_slice), longest_slice + 1)


def _tracing_the_rule(decorator: Callable) -> Callable:
    """Have a user's custom gradient run at once. The results stand in for their own gradients."""

    def call(function: Callable, args: tuple, kwargs: dict) -> Any:
        if current_watch.get() is None or is_library(getattr(function, "__module__", None)):
            return decorator(function, args, kwargs)
        with tf.GradientTape() as tape:
            result, rule = function(*args, **kwargs)
        ys, variables = tf.nest.flatten(result), list(tape.watched_variables())
        options = (
            {"variables": variables} if "variables" in inspect.signature(rule).parameters else {}
        )
        gradients = list(filter(tf.is_symbolic_tensor, tf.nest.flatten(rule(*ys, **options))))
        tied = [tf.identity_n([y, *gradients], name=_WITH_GRADIENTS)[0] for y in ys]
        return tf.nest.pack_sequence_as(result, tied)

    return call


def _shape(x: tf.Tensor) -> tuple:
    return tuple(_ANY_SIZE if n is None else n for n in x.shape) if x.shape.rank else ()


def _captured(x: tf.Tensor) -> Value:
    is_read = tf.is_symbolic_tensor(x) and x.op.type == "ReadVariableOp"  # Each trace reads anew.
    return Value(_shape(x), captured=x.op.inputs[0] if is_read else x)


def _read(graph: Any, arguments: Sequence[Value]) -> list[Value]:
    values = {x.name: value for x, value in zip(graph.inputs, arguments, strict=True)}
    for op in graph.get_operations():
        if op.outputs and op.outputs[0].name not in values:
            results = _results(op, [values[x.name] for x in op.inputs])
            values.update(zip((y.name for y in op.outputs), results, strict=False))
    return [values[y.name] for y in graph.outputs]


def _results(op: tf.Operation, inputs: list[Value]) -> list[Value]:
    name = op.type.removeprefix("Stateless").removeprefix("Stateful")
    if name == "Const":
        return [
            Value(_shape(op.outputs[0]), constant=np.asarray(tf.get_static_value(op.outputs[0])))
        ]
    if name == "Identity":
        return inputs
    if _WITH_GRADIENTS in op.name:
        return [proof.with_gradients(inputs[0], inputs[1:]), *inputs[1:]]
    if name in ("IdentityN", "PlaceholderWithDefault", "XlaOptimizationBarrier"):
        return [merged(name, [x], inputs) for x in inputs]
    if name in ("PartitionedCall", "If", "Case", "While") and all(graphs := _called_graphs(op)):
        if name == "PartitionedCall":
            return _read(graphs[0], inputs)
        if name == "While":
            return _while(graphs[0], graphs[1], inputs)
        branches = [_read(graph, inputs[1:]) for graph in graphs]
        return [merged(name, options, inputs[:1]) for options in zip(*branches, strict=True)]
    attrs = {key: x for key, x in op.node_def.attr.items() if not key.startswith("_")}
    results = _inferred(op, attrs, inputs)
    if inputs and all(x.constant is not None for x in inputs):
        _check_folded(op, [x.constant for x in inputs], results[0].constant)
    if name == "StridedSlice":
        for bound in (n for x in inputs[1:3] if x.constant is not None for n in x.constant):
            note_slices(slice(bound))
    if name == "StridedSlice" and results[0].shape == (0,) and np.all(inputs[2].constant == 0):
        return [Value((0,), constant=np.zeros(0))]  # `x[:0]`, which only ties a gradient to `x`.
    if name in ("SpaceToBatchND", "BatchToSpaceND") and inputs[1].constant is not None:
        return [_moved_blocks(name, inputs, int(inputs[1].constant.prod()), results[0].shape)]
    keys = dict(enumerate(x.name for x in op.op_def.input_arg))
    parts = [
        _unknown_parts(x) if keys.get(i) in _SIZES.split() else [x] for i, x in enumerate(inputs)
    ]
    used = [x for part in parts for x in part]
    if name in _AT_INDICES.split():
        used, along = proof.at_indices(used[0], _columns(used[1]), used[2:], _MOVES)
    else:
        along = _along(op, used, results[0].shape) if used else ()
    attrs.pop("shape", None)
    described = Op(op.type, _KINDS.get(op.type, Kind.UNKNOWN), used, along, attrs)
    return [Value(y.shape, described, i, y.constant) for i, y in enumerate(results)]


def _check_folded(op: tf.Operation, operands: list[Any], result: np.ndarray | None) -> None:
    """The result may have been folded, here or to choose a branch, and be of no further use."""
    if not any(x.ndim for x in operands) and not op.outputs[0].shape.rank:
        numbers = operands + [1] * op.outputs[0].dtype.is_floating
        check_arithmetic(op.type, numbers, result, op.type in ("Mul", "FloorDiv"))
    elif op.type in ("Equal", "NotEqual") and max(x.size for x in operands) <= _LONGEST_FOLDED:
        for pair in np.broadcast(*operands):  # Whole shapes.
            check_arithmetic(op.type, pair, None, False)


def _called_graphs(op: tf.Operation) -> list[Any]:
    if op.type.endswith("Case"):
        return [
            internals.called_graph(op, "branches", i) for i, _ in enumerate(op.get_attr("branches"))
        ]
    return [internals.called_graph(op, x.name) for x in op.op_def.attr if x.type == "func"]


def _unknown_parts(sizes: Value) -> list[Value]:
    """Give those of some sizes that the shape of an op's result may not show."""
    if sizes.constant is None and sizes.op and sizes.op.name in ("Pack", "ConcatV2"):
        return [x for part in sizes.op.inputs for x in _unknown_parts(part)]
    return [sizes] if sizes.constant is None else []


def _inferred(op: tf.Operation, attrs: dict, inputs: list[Value]) -> list[Value]:
    """Give the shape of each result, and its value if that follows from sizes alone."""
    outputs, known = op.outputs, [x.constant for x in inputs if x.constant is not None]
    if op.type in ("Shape", "ShapeN", "Size"):
        sizes = (np.prod(x.shape) if op.type == "Size" else x.shape for x in inputs)
        dtype = outputs[0].dtype.as_numpy_dtype
        return [Value(np.shape(x), constant=np.array(x).astype(dtype)) for x in sizes]
    if op.type == "Fill" and len(known) == 2:  # `tf.zeros` gives this or a constant, by its size.
        filled = np.broadcast_to(known[1], known[0])
        return [Value(filled.shape, constant=filled)]
    if op.type.startswith("TensorList"):
        return [Value(_list_shape(op, inputs))] * len(outputs)
    is_whole = outputs[0].dtype.is_integer or outputs[0].dtype.is_bool
    folds = is_whole and 0 < len(known) == len(inputs)
    if folds or not all(y.shape.is_fully_defined() for y in outputs):
        stand_ins = [
            tf.compat.v1.placeholder(y.dtype, x.shape)
            if x.constant is None or x.constant.size > _LONGEST_FOLDED
            else tf.constant(x.constant, y.dtype)
            for x, y in zip(inputs, op.inputs, strict=True)
        ]
        with contextlib.suppress(ValueError):  # If `_ANY_SIZE` does not fit, keep what was known.
            graph, dtypes = tf.compat.v1.get_default_graph(), [y.dtype for y in outputs]
            copies = graph.create_op(op.type, stand_ins, dtypes, attrs=attrs).outputs
            for copy, y in zip(copies, outputs, strict=True):
                copy.set_shape(y.shape)
            found = [owner_of(y).value_of(y) if folds else None for y in copies]
            return [
                Value(_shape(y), constant=x if isinstance(x, np.ndarray) else None)
                for y, x in zip(copies, found, strict=True)
            ]
    return [Value(_shape(y)) for y in outputs]


def _list_shape(op: tf.Operation, inputs: list[Value]) -> tuple:
    """Take a `TensorArray` for the stack of its items. Before any is written, it has one axis."""
    name, shape = op.type.removeprefix("TensorList"), inputs[0].shape
    if name == "Reserve":
        return (_ANY_SIZE if inputs[1].constant is None else int(inputs[1].constant),)
    if name == "SetItem":
        return shape[:1] + inputs[2].shape
    return shape[1:] or _shape(op.outputs[0]) if name == "GetItem" else shape


def _while(test: Any, body: Any, inputs: list[Value]) -> list[Value]:
    def is_same(x: tf.Tensor, y: tf.Tensor) -> bool:
        return y is x or (y.op.type == "Identity" and is_same(x, y.op.inputs[0]))

    changing = [i for i, x in enumerate(body.inputs) if not is_same(x, body.outputs[i])]

    def whole(state: list[Value]) -> list[Value]:
        changed = dict(zip(changing, state, strict=False))
        return [changed.get(i, x) for i, x in enumerate(inputs)]

    def step(state: list[Value]) -> list[Value]:
        results = _read(body, whole(state))
        return [*(results[i] for i in changing), *_read(test, whole(state))]

    return whole(inlined_loop("While", [inputs[i] for i in changing], step))


def _moved_blocks(name: str, inputs: list[Value], blocks: int, result: tuple) -> Value:
    """Read the ops around a dilated convolution, whose batch stands for (blocks, batch)."""
    x, *others = inputs
    if name == "SpaceToBatchND":
        apart = Value(
            (blocks, x.shape[0], *result[1:]), Op(name, Kind.BATCHED, inputs, x.shape[1:])
        )
        return Value(result, Op(name, Kind.RESHAPE, [apart]))
    apart = Value((blocks, result[0], *x.shape[1:]), Op(name, Kind.RESHAPE, [x]))
    return Value(result, Op(name, Kind.BATCHED, [apart, *others], x.shape[1:]))


def _columns(indices: Value) -> Sequence[Value]:
    """Give the index for each axis, if `indices` is stacked from those."""
    op, last = indices.op, (-1, len(indices.shape) - 1)
    is_stacked = op and op.name == "Pack" and op.options["axis"].i in last
    return op.inputs if op and is_stacked else [merged("Pack", [indices])] * indices.shape[-1]


def _along(op: tf.Operation, inputs: list[Value], result: tuple) -> Sequence[Any]:
    name, shape, last = op.type, inputs[0].shape, inputs[-1].constant
    if name == "FusedBatchNormV3" and op.get_attr("is_training"):
        return shape
    if name in _ON_GIVEN_AXES.split():
        return shape if last is None else [shape[axis] for axis in np.ravel(last)]
    if name.startswith("XlaDynamic"):
        return proof.partly_covered(shape, inputs[1].shape if "Update" in name else result)
    if name == "Einsum":
        return proof.summed_sizes(op.get_attr("equation").decode(), [x.shape for x in inputs])
    if name == "StridedSlice":
        return shape if last is None else _reversed_sizes(op, shape, last)
    if name == "Tile":
        return proof.tiled_sizes(shape, result)
    if name.startswith("TensorList"):
        return shape[:1]
    if name in _ON_IMAGES.split():  # Each other input is a kernel, or has a row for each image.
        return [x.shape[1:] for x in inputs]
    return (
        shape[-2:] if name in _ON_MATRICES.split() else shape[-1:] * (name in _ON_VECTORS.split())
    )


def _reversed_sizes(op: tf.Operation, shape: tuple, strides: np.ndarray) -> list[int]:
    new, ellipsis = op.get_attr("new_axis_mask"), op.get_attr("ellipsis_mask")
    items = [(1 << i, stride) for i, stride in enumerate(strides) if not new & 1 << i]
    # The items after an ellipsis count from the last axis.
    axes = [k - len(items) if 0 < ellipsis < bit else k for k, (bit, _) in enumerate(items)]
    return [shape[axis] for axis, (_, stride) in zip(axes, items, strict=True) if stride < 0]
