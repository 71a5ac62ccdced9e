"""Reading a TensorFlow graph as a flow of ops."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kerasutils.backends.portable import dataflow
from kerasutils.backends.portable.dataflow import Flow, Op, Role, Value
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.tensorflow import internals, replicas
from kerasutils.backends.tensorflow.programs import Program
from kerasutils.backends.tensorflow.xla_cond import follows_from_sizes
from kerasutils.backends.types import Tensor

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


class Dataflow(dataflow.Dataflow):
    def of(self, function: Callable[[Flat], Flat], examples: Flat) -> Flow:
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in examples]
        with replicas.explaining_cross_replica_ops():
            return _flow(Program(lambda *arguments: function(list(arguments)), specs).graph)

    together = staticmethod(tf.identity_n)

    def hide(self, x: Tensor) -> Tensor:
        return tf.compat.v1.placeholder_with_default(x, x.shape)

    def is_size(self, x: Any) -> bool:
        return tf.is_symbolic_tensor(x) and follows_from_sizes(x, without_op="StopGradient")

    def as_data(self, x: Any) -> Any:
        is_integer = tf.is_symbolic_tensor(x) and x.dtype.is_integer
        # An integer has no gradient to stop, so this op is only a mark.
        return tf.stop_gradient(x) if is_integer and tf.get_static_value(x) is None else x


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
