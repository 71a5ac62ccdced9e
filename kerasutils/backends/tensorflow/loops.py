"""TensorFlow's loops. Its own gradient of one keeps every step, and under XLA needs a bound."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kerasutils.backends.portable import loops
from kerasutils.backends.portable.loops import Flat, Step, is_float, stack_for, zero_slice
from kerasutils.backends.tensorflow import programs
from kerasutils.backends.tensorflow.internals import (
    has_tangents,
    is_being_vectorized,
    is_higher_order,
    is_tape_recording,
    refuse_tangents,
    xla_context,
)
from kerasutils.backends.tensorflow.programs import CANNOT_VECTORIZE, Program, Pruning
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Description, Size, Tensor

_CANNOT_REPEAT = (
    "The gradient of this loop runs steps again, and its body would not do the same twice: it "
    "writes to a `tf.Variable`, or uses an unseeded `tf.random` op, a `tf.py_function` or another "
    "op with state. Use `keras.Variable` and `keras.random`. Or leave `checkpoints` out, and give "
    "XLA `max_steps`."
)


def _traced(step: Callable[[Flat], Any], examples: Flat) -> Program:
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in examples]
    return Program(lambda *arguments: step(list(arguments)), specs)


def _shaped_like(results: Flat, carry: Flat) -> Flat:
    """Give back the static sizes that some ops forget, without which the loop is refused."""
    return [
        y if y.shape.is_subtype_of(x.shape) else tf.ensure_shape(y, x.shape)
        for y, x in zip(results, carry, strict=True)
    ]


class Loops(loops.Loops):
    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def has_loops(self) -> bool:
        return True

    def abstract_eval(self, function: Callable[[Flat], Any], examples: Flat) -> None:
        _traced(function, examples)

    def repeat(self, step: Step, carry: Flat, max_steps: Size | None = None) -> Flat:
        if is_tape_recording() and is_being_vectorized():
            raise ValueError(CANNOT_VECTORIZE)

        def body(*values: Tensor) -> Flat:
            results, read = step(list(values)), tf.compat.v1.get_default_graph().external_captures
            if any(x.dtype == tf.resource for x in read):  # Forward mode fails on a variable here.
                refuse_tangents(carry + read)
            return pruning.inside(_shaped_like(results, carry), values)

        pruning, bound = Pruning(), max_steps if xla_context() else None
        last = list(tf.while_loop(lambda go, *_: go, body, carry, maximum_iterations=bound))
        if bound is None and xla_context() and is_tape_recording():
            refuse = functools.partial(tf.raw_ops.PreventGradient, message=_CANNOT_REPEAT)
            return [refuse(input=x) if is_float(x) else x for x in last]
        return pruning.outside(last)

    def scan(self, step: Step, carry: Flat, xs: Flat, length: Size, ys: list[Description]) -> Flat:
        if not current_target().has_tensor_lists:
            return super().scan(step, carry, xs, length, ys)
        refuse_tangents(carry + xs)
        pruning = Pruning()
        count, specs = len(carry), [tf.TensorSpec(y.shape, y.dtype) for y in ys]
        inputs = [tf.TensorArray(x.dtype, length, element_shape=x.shape[1:]).unstack(x) for x in xs]

        def body(index: Tensor, carried: Flat, arrays: list) -> tuple:
            results = step([*carried, *(array.read(index) for array in inputs)])
            refuse_tangents(results)
            results = pruning.inside(results, carried)
            arrays = [
                array.write(index, y) for array, y in zip(arrays, results[count:], strict=True)
            ]
            return index + 1, _shaped_like(results[:count], carry), arrays

        arrays = [tf.TensorArray(y.dtype, length, element_shape=y.shape) for y in specs]
        _, last, arrays = tf.while_loop(
            lambda index, *_: index < length,
            body,
            (0, carry, arrays),
            maximum_iterations=length if xla_context() else None,
        )

        def stacked() -> Flat:
            return [array.stack() for array in arrays]

        def empty() -> Flat:
            outputs = self.dry_run(step, [*carry, *map(zero_slice, xs)])[count:]
            return [stack_for(y, 0) for y in outputs]

        # An empty `TensorArray` cannot be stacked unless all the sizes of its elements are known.
        if type(length) is int or all(y.shape.is_fully_defined() for y in specs):
            return pruning.outside([*last, *stacked()])
        # tf2onnx converts a stack only beside its loop. An empty one lacks its other sizes there.
        full = functools.partial(list, stacked()) if current_target().is_onnx else stacked
        stacks = tf.nest.flatten(tf.cond(length > 0, full, empty))
        stacks = [tf.ensure_shape(x, [None, *y.shape]) for x, y in zip(stacks, specs, strict=True)]
        return pruning.outside([*last, *stacks])

    def zeros_like_results(self, step: Step, arguments: Flat) -> Flat:
        program = _traced(step, arguments)
        if xla_context():  # It needs the true sizes, and drops the ops that give them.
            return [tf.zeros_like(y) for y in program(arguments, program.captures)]
        # Elsewhere a size may differ between branches or steps, and the ops would really run.
        blanks = [
            tf.zeros([1 if n is None else n for n in y.shape], y.dtype) for y in program.outputs
        ]
        return [
            x if y.shape.is_fully_defined() else tf.compat.v1.placeholder_with_default(x, y.shape)
            for x, y in zip(blanks, program.outputs, strict=True)
        ]

    def call_traced(self, function: Callable[[], Any]) -> Any:
        if self.is_tracing():
            return function()
        return tf.function(lambda: function(), autograph=False).get_concrete_function()()

    def stage(
        self, step: Step, examples: Flat, length: Size | None = None, checkpoints: int | None = None
    ) -> Any:
        is_export, is_mapped = current_target().is_export, is_being_vectorized()
        if xla_context() and is_mapped:
            raise ValueError(CANNOT_VECTORIZE)
        is_needed = xla_context() or (checkpoints and not is_export)
        if not is_needed and (is_export or is_mapped or not is_tape_recording()):
            return None
        program = _traced(step, examples)
        is_storable = all(
            y.shape.rank is not None and y.dtype != tf.string for y in program.outputs
        )
        # TensorFlow's own gradient needs a bound under XLA, and fails on `keras.remat`.
        is_beyond = (xla_context() and length is None) or "IdentityN" in program.kinds
        must_repeat = not is_export and (checkpoints or is_beyond)
        if not (
            is_storable and (program.is_repeatable or (must_repeat and program.admit_variables()))
        ):
            if checkpoints and not is_export:
                raise ValueError(_CANNOT_REPEAT)
            return None
        # Forward mode can follow only TensorFlow's own loop.
        is_forward = has_tangents(examples + program.captures) and not is_higher_order()
        return None if is_forward and not is_needed else program

    # Without XLA, the size of a carried tensor may change from step to step, which a list allows.

    def new_store(self, like: Tensor, slots: Size) -> Tensor:
        if xla_context():
            return super().new_store(like, slots)
        return tf.raw_ops.TensorListReserve(
            element_shape=-1, num_elements=slots, element_dtype=like.dtype
        )

    def store(self, store: Tensor, slot: Tensor, x: Tensor) -> Tensor:
        if store.dtype != tf.variant:
            return super().store(store, slot, x)
        return tf.raw_ops.TensorListSetItem(input_handle=store, index=slot, item=x)

    def load(self, store: Tensor, slot: Tensor, like: Tensor) -> Tensor:
        if store.dtype != tf.variant:
            return super().load(store, slot, like)
        x = tf.raw_ops.TensorListGetItem(
            input_handle=store, index=slot, element_shape=-1, element_dtype=like.dtype
        )
        x.set_shape(like.shape)
        return x

    records_gradients = staticmethod(is_tape_recording)
    with_gradient, vjp = staticmethod(programs.with_gradient), staticmethod(programs.vjp)
