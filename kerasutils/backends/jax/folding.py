"""Working out a predicate that JAX traces although it depends on no input.

Under `jit`, every op gives a tracer, even `jnp.asarray(5) >= 7`. A functional model compares a
known size in just that way, and the branch that the comparison rules out may not even trace.
"""

import math

import jax
from jax.core import Tracer

from kerasutils.backends import backend
from kerasutils.backends.jax import internals
from kerasutils.backends.types import Tensor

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
