"""JAX's loops. It cannot differentiate one whose number of steps is known only at run time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from kerasutils.backends import backend
from kerasutils.backends.portable import loops
from kerasutils.backends.portable.loops import Flat, Step, zero_slice
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Description, Size, Tensor

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def _is_float(x: Tensor) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def specs_of(tensors: Flat) -> list[jax.core.ShapedArray]:
    # Not `ShapeDtypeStruct`, whose 64-bit dtypes JAX narrows under Keras's "explicit_x64".
    return [jax.typeof(x).update(weak_type=False) for x in tensors]


def _strongly_typed(tensors: Flat) -> Flat:
    # JAX traces a loop again when a value that came from a Python number changes its kind.
    return [
        jax.lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x for x in tensors
    ]


class _Program:
    suits_native_scan = True

    def __init__(self, step: Step, examples: Flat) -> None:
        traced = jax.make_jaxpr(lambda arguments: _strongly_typed(step(arguments)))(
            specs_of(examples)
        )
        self._jaxpr, self.captures = traced.jaxpr, list(traced.consts)

    def __call__(self, arguments: Sequence[Tensor], captures: Sequence[Tensor]) -> Flat:
        return jax.core.eval_jaxpr(self._jaxpr, captures, *arguments)

    def pull_back(
        self, arguments: Sequence[Tensor], captures: Sequence[Tensor], upstream: Sequence[Tensor]
    ) -> Flat:
        inputs = [*arguments, *captures]

        def on_floats(*floats: Tensor) -> Flat:
            remaining = iter(floats)
            values = [next(remaining) if _is_float(x) else x for x in inputs]
            return list(filter(_is_float, self(values[: len(arguments)], values[len(arguments) :])))

        return list(jax.vjp(on_floats, *filter(_is_float, inputs))[1](list(upstream)))


class Loops(loops.Loops):
    def is_tracing(self) -> bool:
        # While JAX traces, even an op on a constant gives a tracer.
        return get_opaque_trace_state() != _UNTRACED and isinstance(
            jax.lax.neg(1.0), jax.core.Tracer
        )

    def has_loops(self) -> bool:
        return True

    def abstract_eval(self, function: Callable[[Flat], Any], examples: Flat) -> None:
        jax.eval_shape(lambda arguments: function(arguments), specs_of(examples))

    def repeat(self, step: Step, carry: Flat, max_steps: Size | None = None) -> Flat:
        return jax.lax.while_loop(lambda values: values[0], step, _strongly_typed(carry))

    def scan(self, step: Step, carry: Flat, xs: Flat, length: Size, ys: list[Description]) -> Flat:
        if not current_target().is_onnx and backend.ops.smaller(length, 1) != 1:
            # JAX will not index an axis that may be empty, so each gets a row that no step uses.
            xs = [jax.lax.concatenate([x, zero_slice(x)[None]], 0) for x in xs]
            results = self._scan_by_index(step, carry, xs, length, length + 1)
            return results[: len(carry)] + [stack[:length] for stack in results[len(carry) :]]

        def split_step(carried: Flat, slices: Flat) -> tuple[Flat, Flat]:
            results = step(carried + slices[: len(xs)])
            return results[: len(carry)], results[len(carry) :]

        # `lax.scan` takes a symbolic length only from an input.
        last, stacks = jax.lax.scan(
            split_step, _strongly_typed(carry), xs or [jax.lax.iota("int32", length)]
        )
        return last + stacks

    def dry_run(self, step: Step, arguments: Flat) -> Flat:
        specs = jax.eval_shape(lambda values: step(values), specs_of(arguments))
        return [jax.lax.full(spec.shape, 0, spec.dtype) for spec in specs]

    def stage(self, step: Step, examples: Flat) -> loops.Program | None:
        return None if current_target().is_export else _Program(step, examples)

    def with_gradient(
        self,
        forward: Callable[[Flat], tuple[Flat, Any]],
        backward: Callable[[Flat, Any, Flat], Flat],
        inputs: Flat,
    ) -> Flat:
        @jax.custom_vjp
        def run(inputs: Flat) -> Flat:
            return forward(inputs)[0]

        def run_saving(inputs: Flat) -> tuple[Flat, tuple]:
            outputs, saved = forward(inputs)
            return outputs, (inputs, saved)

        def gradient(residuals: tuple, upstream: Flat) -> tuple[list[Tensor | None]]:
            inputs, saved = residuals
            found = iter(backward(inputs, saved, list(filter(_is_float, upstream))))
            return ([next(found) if _is_float(x) else None for x in inputs],)

        run.defvjp(run_saving, gradient)
        return run(_strongly_typed(list(map(jnp.asarray, inputs))))
