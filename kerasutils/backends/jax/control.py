"""`lax.cond` for branches whose effects are not known until both have been traced.

Under `jit`, every op gives a tracer, even `jnp.asarray(5) >= 7`. A functional model compares a
known size in just that way, and the branch that the comparison rules out may not even trace. So a
predicate that depends on no input is folded first.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax.core import Tracer
from jax.extend.core import jaxpr_as_fun

from kerasutils.backends import backend
from kerasutils.backends.jax import internals
from kerasutils.backends.jax.comparable import comparable
from kerasutils.backends.portable import control
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Conditional, Effect, Outcome, Size, Tensor


class Control(control.Control):
    has_mutable_variables = False

    def eager_truth(self, pred: Any) -> bool | None:
        if isinstance(pred, Tracer) or not isinstance(pred, jax.Array):
            return None
        return bool(pred) if pred.dtype == np.bool_ and not pred.shape else None

    def comparable(self, size: Size) -> Any:
        return comparable(size)

    def fold(self, pred: Tensor) -> Tensor:
        value = fold(pred)
        return pred if value is None else value

    def is_traced(self, pred: Tensor) -> bool:
        return isinstance(pred, Tracer)

    def cond(self, conditional: Conditional) -> Outcome:
        if not current_target().has_control_flow:
            return super().cond(conditional)
        (true, a), (false, b) = _staged(conditional.true_fn), _staged(conditional.false_fn)
        conditional.check(a.result, b.result)
        effects = list(a.effects | b.effects)

        def completed(outcome: Outcome, other: Outcome) -> tuple[list, list]:
            return keras.tree.flatten(outcome.result), outcome.carried(effects, other)

        with backend.runtime.name_scope(conditional.name):
            leaves, values = jax.lax.cond(
                conditional.pred, lambda: completed(true(), b), lambda: completed(false(), a)
            )
        result = keras.tree.pack_sequence_as(a.result, leaves)
        return Outcome(result, dict(zip(effects, values, strict=True)))

    def branch_output(self, leaf: Any) -> Any:
        x = super().branch_output(leaf)
        if not current_target().is_onnx or x.dtype != np.float64:
            return x
        # jax2onnx's stand-ins for some `jnp` functions claim a float64 that JAX does not have.
        return jax.lax.convert_element_type(x, backend.runtime.nearest_dtype("float64"))

    together = hide = staticmethod(jax.lax.optimization_barrier)


def _staged(branch: Callable[[], Outcome]) -> tuple[Callable[[], Outcome], Outcome]:
    """Trace a branch. Give a way to run it again without its Python, and its outcome's specs."""
    skeleton: Any = None
    effects: list[Effect] = []

    def function() -> tuple[list, list]:
        nonlocal skeleton
        outcome = branch()
        # Only the layout is kept: a tracer must not outlive its trace.
        skeleton, effects[:] = (
            keras.tree.map_structure(lambda _: 0, outcome.result),
            outcome.effects,
        )
        return keras.tree.flatten(outcome.result), list(outcome.effects.values())

    def packed(leaves: list, values: list) -> Outcome:
        result = keras.tree.pack_sequence_as(skeleton, leaves)
        return Outcome(result, dict(zip(effects, values, strict=True)))

    jaxpr, specs = jax.make_jaxpr(function, return_shape=True)()
    tree = jax.tree.structure(specs)
    return lambda: packed(*tree.unflatten(jaxpr_as_fun(jaxpr)())), packed(*specs)


# Arithmetic on sizes is short and scalar. These limits keep the search away from real work.
_MAX_DEPTH, _MAX_ELEMENTS = 32, 8


def fold(x: Tensor) -> Tensor | None:
    """Give the value of `x` if it follows from constants by a few small ops, and else None."""
    values: dict[int, Tensor | None] = {}

    def value_of(x: Tensor, depth: int) -> Tensor | None:
        if not isinstance(x, Tracer):
            return x
        if id(x) not in values:
            is_small = (
                all(isinstance(n, int) for n in x.shape) and math.prod(x.shape) <= _MAX_ELEMENTS
            )
            # A 64-bit number of `autograph` would be narrowed here.
            is_wide = (name := str(x.dtype)).endswith("64") and backend.runtime.nearest_dtype(
                name
            ) != name
            origin = internals.origin_of(x) if depth and is_small and not is_wide else None
            values[id(x)] = None if origin is None else evaluate(origin, depth)
        return values[id(x)]

    def evaluate(origin: internals.Origin, depth: int) -> Tensor | None:
        inputs = []
        for each in origin.inputs:
            if (value := value_of(each, depth - 1)) is None:
                return None
            inputs.append(value)
        with jax.ensure_compile_time_eval():
            return origin.compute(*inputs)

    return value_of(x, _MAX_DEPTH)
