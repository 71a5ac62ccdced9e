"""JAX's loops. It cannot differentiate one whose number of steps is known only at run time."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var, get_opaque_trace_state

from kerasutils.backends import backend
from kerasutils.backends.jax.derivatives import is_differentiated, transpose, vjp, with_gradient
from kerasutils.backends.portable import loops
from kerasutils.backends.portable.loops import (
    Flat,
    Step,
    floats,
    is_float,
    stopped,
    with_tangents,
    zero_slice,
)
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Description, Size, Tensor

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def specs_of(tensors: Flat) -> list[jax.core.ShapedArray]:
    # Not `ShapeDtypeStruct`, whose 64-bit dtypes JAX narrows under Keras's "explicit_x64".
    return [jax.typeof(x).update(weak_type=False) for x in tensors]


def _strongly_typed(tensors: Flat) -> Flat:
    # JAX traces a loop again when a value that came from a Python number changes its kind.
    return [
        jax.lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x for x in tensors
    ]


class _Program:
    has_native_gradient = True

    def __init__(self, function: Step, inputs: Flat, captures: Sequence[Tensor] = ()) -> None:
        """`inputs` are the specs of all that `function` takes."""
        self._function, self._inputs, self.captures = function, inputs, list(captures)

    def __call__(self, *inputs: Iterable[Tensor]) -> Flat:
        return self._function(list(itertools.chain(*inputs)))

    @functools.cached_property
    def _traced(self) -> Any:
        return jax.make_jaxpr(lambda inputs: floats(self(inputs)))(self._inputs)

    def reached_from(self, outputs: set[int]) -> set[int]:
        jaxpr = self._traced.jaxpr
        live = {id(jaxpr.outvars[i]) for i in outputs}
        for equation in reversed(jaxpr.eqns):
            if not live.isdisjoint(map(id, equation.outvars)):
                live |= {id(var) for var in equation.invars if is_float(var.aval)}
        sources = [var for var in jaxpr.invars if is_float(var.aval)]
        return {i for i, var in enumerate(sources) if id(var) in live}

    def restricted_to(self, outputs: set[int]) -> "_Program":
        return _Program(lambda inputs: stopped(self(inputs), outputs), self._inputs)

    @functools.cached_property
    def pull_back(self) -> "_Program":
        count = len(self._inputs)
        return _Program(
            lambda values: vjp(self, values[:count], values[count:])[1],
            self._inputs + list(self._traced.out_avals),
        )

    @functools.cached_property
    def push_forward(self) -> "_Program":
        def function(values: Flat) -> Flat:
            remaining, inputs, tangents = iter(values), list[Tensor](), list[Tensor]()
            for x in remaining:
                inputs.append(x)
                tangents += [next(remaining)] if is_float(x) else []
            # Not `jax.jvp`, which refuses a body that uses `keras.ops.custom_gradient`.
            found = transpose(
                functools.partial(self.pull_back, inputs), list(self._traced.out_avals), tangents
            )
            return with_tangents(self(inputs), found)

        return _Program(function, with_tangents(self._inputs, floats(self._inputs)))

    def gradients(self, inputs: Flat, outputs: Flat, upstream: Flat) -> Flat:
        traced = jax.make_jaxpr(functools.partial(vjp, self))(inputs, upstream)
        jaxpr, count = traced.jaxpr, len(upstream)
        # The equations that make an output give way to its known value.
        made = {e.outvars[0] for e in jaxpr.eqns if len(e.outvars) == 1 and not e.effects}
        pairs = zip(jaxpr.outvars, floats(outputs), strict=False)
        known = {var: y for var, y in pairs if isinstance(var, Var) and var in made}
        jaxpr = jaxpr.replace(
            constvars=[*jaxpr.constvars, *known],
            eqns=[e for e in jaxpr.eqns if known.keys().isdisjoint(e.outvars)],
        )
        consts = [*traced.consts, *known.values()]
        return jax.core.eval_jaxpr(jaxpr, consts, *inputs, *upstream)[count:]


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

    def records_gradients(self) -> bool:
        return get_opaque_trace_state() != _UNTRACED

    def stage(self, step: Step, examples: Flat, always: bool = False) -> loops.Program | None:
        if current_target().is_export:
            return None
        count, specs = len(examples), specs_of(examples)
        traced = jax.make_jaxpr(lambda arguments: _strongly_typed(step(arguments)))(specs)
        jaxpr = traced.jaxpr  # The program must not hold the captures, which are tracers.
        return _Program(
            lambda values: jax.core.eval_jaxpr(jaxpr, values[count:], *values[:count]),
            specs + specs_of(traced.consts),
            traced.consts,
        )

    def with_gradient(
        self, forward: Callable, backward: Callable, inputs: Flat, reports_use: bool = False
    ) -> Flat:
        inputs = _strongly_typed(list(map(jnp.asarray, inputs)))
        return with_gradient(forward, backward, inputs, reports_use)

    vjp, is_differentiated = staticmethod(vjp), staticmethod(is_differentiated)
