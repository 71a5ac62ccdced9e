"""Every use of JAX's private API. tests/compat/test_private_apis.py fails if one moves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, jaxprs_in_params

from kerasutils._compat.frames import frames, module_of
from kerasutils._compat.upstream import private_name

# The only check on symbolic sizes that waits for the real ones. It has no public name.
shape_assertion = private_name("jax._src.export.shape_poly:shape_assertion", ">=0.10.2,<0.13")

# Ops with no inputs that stand for something known only when the program runs.
_RUN_TIME_SOURCES = ("dim_as_value", "axis_index", "optimization_barrier", "platform_index")


def is_being_exported() -> bool:
    """Whether `jax.export` or jax2onnx is tracing, as in Keras's `model.export`."""
    exporters = ("jax._src.export._export", "jax2onnx.")
    return any(module_of(frame).startswith(exporters) for frame in frames())


def carry_range(scan: Any) -> tuple[int, int]:
    """Give where the carry starts and ends among the inputs of an equation of `scan`.

    The parameters that say so change between versions, so this counts what the body sees whole.
    """

    def count_whole(outer: list[Any], inner: list[Any]) -> int:
        return sum(x.aval.ndim == aval.ndim for x, aval in zip(outer, inner, strict=True))

    body = scan.params["jaxpr"]
    end = count_whole(scan.invars, body.in_avals)
    return end - count_whole(scan.outvars, body.out_avals), end


class Origin(NamedTuple):
    inputs: list[Any]
    compute: Callable[..., Any]


def origin_of(tracer: Any) -> Origin | None:
    """Say how a tracer of `jit` was computed, or give None if it is an input or may not be redone.

    Nothing public reads a trace before it has ended.
    """
    if not hasattr(tracer, "parent"):  # A tracer of `grad` or `vmap`.
        return None
    if isinstance(tracer.val, Literal):
        return Origin([], lambda: jax.numpy.asarray(tracer.val.val, tracer.dtype))
    if (captured := tracer._trace.frame.constvar_to_val.get(tracer.val)) is not None:
        return Origin([captured], lambda value: value)
    equation = tracer.parent
    if equation is None or not _is_plain(equation):
        return None

    def compute(*inputs: Any) -> Any:
        result = equation.primitive.bind(*inputs, **equation.params)
        is_list = equation.primitive.multiple_results
        return result[equation.outvars.index(tracer.val)] if is_list else result

    return Origin(list(equation.in_tracers), compute)


def _is_plain(equation: Any) -> bool:
    """Whether an equation is a pure op, or a `jnp` function made of those."""
    inner = [each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns]
    name = equation.primitive.name
    if equation.effects or name in _RUN_TIME_SOURCES or (inner and name not in ("jit", "pjit")):
        return False
    return all(map(_is_plain, inner))
