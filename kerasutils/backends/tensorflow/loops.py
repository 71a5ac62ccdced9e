"""TensorFlow's loops. Under XLA, its gradient of one fails in the ways that `xla_cond` lists."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kerasutils.backends.portable import loops
from kerasutils.backends.portable.loops import Flat, Step, stack_for, zero_slice
from kerasutils.backends.tensorflow import internals, programs, replicas
from kerasutils.backends.tensorflow.internals import (
    is_being_vectorized,
    is_tape_recording,
    refuse_tangents,
)
from kerasutils.backends.tensorflow.programs import Program
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Description, Size, Tensor

_CANNOT_VECTORIZE = (
    "TensorFlow cannot compile a loop or a route with XLA inside `vectorized_map`, nor "
    "differentiate a `while` there. Use `keras.ops.map`, or loop on the whole batch."
)


def _specs(tensors: Flat) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(x.shape, x.dtype) for x in tensors]


def _shaped_like(results: Flat, carry: Flat) -> Flat:
    """Give back the static sizes that some ops forget, without which the loop is refused."""
    return [
        y if y.shape.is_subtype_of(x.shape) else tf.ensure_shape(y, x.shape)
        for y, x in zip(results, carry, strict=True)
    ]


def _bound(max_steps: Size | None) -> Size | None:
    return max_steps if internals.xla_context() else None  # Only XLA needs one.


class Loops(loops.Loops):
    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def has_loops(self) -> bool:
        return True

    def abstract_eval(self, function: Callable[[Flat], Any], examples: Flat) -> None:
        with replicas.explaining_cross_replica_ops():
            Program(lambda *arguments: function(list(arguments)), _specs(examples))

    def repeat(self, step: Step, carry: Flat, max_steps: Size | None = None) -> Flat:
        if is_tape_recording() and is_being_vectorized():
            raise ValueError(_CANNOT_VECTORIZE)

        def body(*values: Tensor) -> Flat:
            results, read = step(list(values)), tf.compat.v1.get_default_graph().external_captures
            if any(x.dtype == tf.resource for x in read):  # Forward mode fails on a variable here.
                refuse_tangents(carry + read)
            return _shaped_like(results, carry)

        return list(
            tf.while_loop(lambda go, *_: go, body, carry, maximum_iterations=_bound(max_steps))
        )

    def scan(self, step: Step, carry: Flat, xs: Flat, length: Size, ys: list[Description]) -> Flat:
        if not current_target().has_tensor_lists:
            return super().scan(step, carry, xs, length, ys)
        refuse_tangents(carry + xs)
        count, specs = len(carry), [tf.TensorSpec(y.shape, y.dtype) for y in ys]
        inputs = [tf.TensorArray(x.dtype, length, element_shape=x.shape[1:]).unstack(x) for x in xs]

        def body(index: Tensor, carried: Flat, arrays: list) -> tuple:
            results = step([*carried, *(array.read(index) for array in inputs)])
            refuse_tangents(results)
            arrays = [
                array.write(index, y) for array, y in zip(arrays, results[count:], strict=True)
            ]
            return index + 1, _shaped_like(results[:count], carry), arrays

        arrays = [tf.TensorArray(y.dtype, length, element_shape=y.shape) for y in specs]
        _, last, arrays = tf.while_loop(
            lambda index, *_: index < length,
            body,
            (0, carry, arrays),
            maximum_iterations=_bound(length),
        )

        def stacked() -> Flat:
            return [array.stack() for array in arrays]

        def empty() -> Flat:
            outputs = self.dry_run(step, [*carry, *map(zero_slice, xs)])[count:]
            return [stack_for(y, 0) for y in outputs]

        # An empty `TensorArray` cannot be stacked unless all the sizes of its elements are known.
        is_plain = type(length) is int or all(y.shape.is_fully_defined() for y in specs)
        if is_plain:
            return [*last, *stacked()]
        # tf2onnx converts a stack only beside its loop. An empty one lacks its other sizes there.
        full = functools.partial(list, stacked()) if current_target().is_onnx else stacked
        stacks = tf.nest.flatten(tf.cond(length > 0, full, empty))
        return [
            *last,
            *(tf.ensure_shape(s, [None, *y.shape]) for s, y in zip(stacks, specs, strict=True)),
        ]

    def zeros_like_results(self, step: Step, arguments: Flat) -> Flat:
        program = Program(lambda *values: step(list(values)), _specs(arguments))
        if internals.xla_context():  # It needs the true sizes, and drops the ops that give them.
            return [tf.zeros_like(y) for y in program(arguments, program.captures)]
        # Elsewhere a size may differ between branches or steps, and the ops would really run.
        blanks = [
            tf.zeros([1 if n is None else n for n in y.shape], y.dtype) for y in program.outputs
        ]
        return [
            x if y.shape.is_fully_defined() else tf.compat.v1.placeholder_with_default(x, y.shape)
            for x, y in zip(blanks, program.outputs, strict=True)
        ]

    def records_gradients(self) -> bool:
        return is_tape_recording()

    def call_traced(self, function: Callable[[], Flat]) -> Flat:
        return tf.function(function, autograph=False).get_concrete_function()()

    def stage(self, step: Step, examples: Flat, always: bool = False) -> Any:
        if internals.xla_context() and is_being_vectorized():
            raise ValueError(_CANNOT_VECTORIZE)
        if not (internals.xla_context() or (always and not current_target().is_export)):
            return None
        program = Program(lambda *arguments: step(list(arguments)), _specs(examples))
        return program if program.is_repeatable else None

    with_gradient, vjp = staticmethod(programs.with_gradient), staticmethod(programs.vjp)
