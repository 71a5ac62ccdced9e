"""Compiling a layer under test, on TensorFlow."""

import contextlib
import functools
import inspect

import keras
import numpy as np
import tensorflow as tf

from kerasutils._compat.frames import Place, is_hidden_by_profiler, is_library
from kerasutils._compat.keras_internals import flatten_layers
from kerasutils._compat.upstream import ignoring_logs
from kerasutils.backends import backend
from kerasutils.backends.tensorflow.programs import is_random, op_types
from kerasutils.backends.types import ExportInput, Tensor
from kerasutils.export.portable import Export
from kerasutils.testing import portable
from kerasutils.testing._introspection import calls_to
from kerasutils.testing.portable import Compiled, Compiler, FlatFunction

_SIZED_BY_VALUES = ("Range", "Slice", "StridedSlice", "Tile", "Unique", "UniqueV2", "Where")
# Outside XLA, their gradient is 0 wherever the incoming one is, even at zero, where it is infinite.
_FORGIVING_OPS = (tf.raw_ops.Reciprocal, tf.raw_ops.Rsqrt, tf.raw_ops.Sqrt)


def _compile(function: FlatFunction, variables: list[keras.Variable], xla: bool) -> Compiled:
    compiled = tf.function(function, jit_compile=xla, autograph=False)
    graphs = []

    def run(inputs: list[Tensor]) -> list[Tensor]:
        concrete = compiled.get_concrete_function(inputs)
        graphs.append(concrete.graph)
        return concrete(inputs)

    def draws_differently() -> bool:
        random = filter(is_random, op_types(graphs[-1]))
        # A graph repeats the eager numbers of a seeded op. XLA has a generator of its own.
        return any(xla or not kind.startswith("Stateless") for kind in random)

    return Compiled(run, draws_differently)


class Harness(portable.Harness):
    has_gradients = True
    _no_kernel_errors = (tf.errors.NotFoundError, tf.errors.UnimplementedError)
    compilers = (
        Compiler("`tf.function`", False, functools.partial(_compile, xla=False)),
        Compiler("XLA", True, functools.partial(_compile, xla=True)),
    )

    def with_open_sizes(self, function: FlatFunction, inputs: list[ExportInput]) -> FlatFunction:
        return backend.part(Export).trace_for_all_sizes(function, inputs)

    def find_data_dependent_size(
        self, layer: keras.Layer, function: FlatFunction, inputs: list[Tensor]
    ) -> Place | None:
        methods = (inspect.unwrap(type(inner).call) for inner in flatten_layers(layer))
        files = {f.__code__.co_filename for f in methods if not is_library(f.__module__)}
        graph = tf.function(function, autograph=False).get_concrete_function(inputs).graph
        for op in graph.get_operations():
            if op.type in _SIZED_BY_VALUES and not op.outputs[0].shape.is_fully_defined():
                own = [Place(f.filename, f.lineno) for f in op.traceback if f.filename in files]
                return own[-1] if own else None
        return None

    def with_strict_gradients(self, function: FlatFunction) -> FlatFunction:
        def run(inputs: list[Tensor]) -> list[Tensor]:
            with calls_to(_FORGIVING_OPS, lambda arguments: arguments["x"]) as calls:
                results = function(inputs)
            at_zero = (tf.is_symbolic_tensor(c.arguments) or not np.all(c.arguments) for c in calls)
            if any(at_zero) or is_hidden_by_profiler():
                with contextlib.suppress(Exception):  # "training" reports what XLA refuses.
                    return _compile(lambda x: function(x), [], xla=True).run(inputs)
            return results

        return run

    def checking(self) -> contextlib.AbstractContextManager:
        # Each check traces a fresh layer, which TensorFlow takes for a mistake in a loop.
        return ignoring_logs(tf.get_logger().name, "triggered tf.function retracing")
