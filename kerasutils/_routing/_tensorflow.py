"""Moving rows on TensorFlow, whose graphs take sizes that depend on data unless XLA runs them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasutils._routing import portable
from kerasutils._routing.portable import Flow, Op, Role, Value
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.tensorflow import internals, replicas
from kerasutils.backends.tensorflow.internals import xla_context
from kerasutils.backends.tensorflow.programs import Program
from kerasutils.backends.types import Tensor


class Routing(portable.Routing):
    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        if (
            backend.runtime.is_for_converter() or xla_context()
        ):  # XLA fuses those ops into one pass.
            return super().pick(x, columns)
        return tf.gather(x, columns, batch_dims=1)

    def counts(self, index: Tensor, bound: int) -> Tensor:
        if backend.runtime.is_for_converter():
            return super().counts(index, bound)
        return tf.math.unsorted_segment_sum(tf.ones_like(index), index, bound + 1)[:bound]

    def sorting(self, index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
        # `tf.argsort` first looks for the smallest element, which an empty vector lacks.
        order = tf.math.top_k(-index, tf.size(index)).indices
        if backend.runtime.is_for_converter():
            return order, tf.math.top_k(-order, tf.size(index)).indices
        return order, tf.math.invert_permutation(order)

    def pieces(self, x: Tensor, order: Tensor, counts: Any) -> Sequence[Tensor]:
        return tf.split(tf.gather(x, order), counts)


_ROLES = {
    **dict.fromkeys(["Max", "Min", "Any", "All"], Role.EXTREME),
    **dict.fromkeys(["IdentityN", "Reshape", "Shape", "ShapeN", "Size", "Rank"], Role.SHAPING),
    # A recurrent layer keeps its steps in lists, which have no shape.
    **dict.fromkeys(["TensorListFromTensor", "TensorListSetItem"], Role.SHAPING),
    "Range": Role.COUNTING,
    "Cast": Role.CASTING,
}
_ALONG_LAST_INPUT = ("Cumsum", "Cumprod", "CumulativeLogsumexp", "ReverseV2", "Roll")
_ALONG_LAST_AXIS = ("Softmax", "LogSoftmax", "TopKV2", "FFT", "IFFT", "RFFT", "IRFFT")
_ALONG_ALL_BUT_FIRST = ("Conv", "DepthwiseConv", "AvgPool", "MaxPool")


class Dataflow(portable.Dataflow):
    def of(self, function: Callable[[Flat], Flat], examples: Flat) -> Flow:
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in examples]
        with replicas.explaining_cross_replica_ops():
            return _flow(Program(lambda *arguments: function(list(arguments)), specs).graph)


def _flow(graph: Any) -> Flow:
    return Flow(list(map(_op, graph.get_operations())), list(map(_value, graph.outputs)))


def _op(op: tf.Operation) -> Op:
    inputs, outputs = list(map(_value, op.inputs)), list(map(_value, op.outputs))
    called = [internals.called_graph(op, x.name) for x in op.op_def.attr if x.type == "func"]
    inner = [_flow(graph) for graph in called if graph is not None]
    along = _along(op, inputs[0].shape) if inputs else ()
    return Op(op.type, inputs, outputs, _ROLES.get(op.type, Role.OTHER), along, inner)


def _along(op: tf.Operation, shape: tuple) -> Any:
    if op.type in _ALONG_LAST_INPUT:
        axes = tf.get_static_value(op.inputs[-1])
        return shape if axes is None else [shape[axis] for axis in np.ravel(axes)]
    if op.type.startswith(_ALONG_ALL_BUT_FIRST):
        return shape[1:]
    return shape[-1:] if op.type in _ALONG_LAST_AXIS else ()


def _value(x: tf.Tensor) -> Value:
    shape = (None,) * 8 if x.shape.rank is None else tuple(x.shape)
    is_float = x.dtype.is_floating or x.dtype.is_complex
    is_number = x.op.type == "Const" and not shape and x.dtype.is_numeric
    return Value(x.name, shape, is_float, abs(tf.get_static_value(x)) if is_number else None)
