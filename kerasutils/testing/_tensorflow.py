"""Compiling a layer under test, on TensorFlow."""

import contextlib
import functools

import keras
import tensorflow as tf

from kerasutils._compat.upstream import ignoring_logs
from kerasutils.backends import backend
from kerasutils.backends.tensorflow.programs import is_random, op_types
from kerasutils.backends.types import ExportInput, Tensor
from kerasutils.export.portable import Export
from kerasutils.testing import portable
from kerasutils.testing.portable import Compiled, Compiler, FlatFunction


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

    def checking(self) -> contextlib.AbstractContextManager:
        # Each check traces a fresh layer, which TensorFlow takes for a mistake in a loop.
        return ignoring_logs(tf.get_logger().name, "triggered tf.function retracing")
