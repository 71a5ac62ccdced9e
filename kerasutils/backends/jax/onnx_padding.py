"""Strided "same" padding over a dynamic size, which jax2onnx cannot convert.

How much is padded then depends on the size, and jax2onnx takes only fixed widths. So each such
convolution or pooling is given an input that is padded already.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from kerasutils.backends.types import Tensor

_FILLERS = {"conv_general_dilated": 0.0, "reduce_window_sum": 0.0, "reduce_window_max": -jnp.inf}


def with_fixed_padding(value: Any) -> Any:
    """Rewrite a jaxpr, or the jaxprs among an op's parameters, such as the branches of a `cond`."""
    if type(value) is tuple:
        return tuple(map(with_fixed_padding, value))
    if not isinstance(value, ClosedJaxpr):
        return value
    equations = list(map(_rewritten, value.jaxpr.eqns))
    return ClosedJaxpr(value.jaxpr.replace(eqns=equations), value.consts)


def _rewritten(equation: Any) -> Any:
    options = {name: with_fixed_padding(value) for name, value in equation.params.items()}
    widths = options["padding"] if equation.primitive.name in _FILLERS else ()
    if not any(jax.export.is_symbolic_dim(width) for pair in widths for width in pair):
        return equation.replace(params=options)
    layout = options.get("dimension_numbers")
    axes = range(len(widths)) if layout is None else layout.lhs_spec[2:]

    def padded_first(x: Tensor, *others: Tensor) -> Tensor:
        for axis, (before, after) in zip(axes, widths, strict=True):
            if any(map(jax.export.is_symbolic_dim, (before, after))) or before or after:
                x = _pad(x, axis, before, after, _FILLERS[equation.primitive.name])
        return equation.primitive.bind(x, *others, **options | {"padding": ((0, 0),) * len(widths)})

    specs = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
    (call,) = jax.make_jaxpr(jax.jit(padded_first))(*specs).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _pad(x: Tensor, axis: int, before: Any, after: Any, filler: float) -> Tensor:
    """Put one filler after the end, and pick it for every position outside `x`."""
    size, end = (
        x.shape[axis],
        jax.lax.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), filler, x.dtype),
    )
    positions = jax.lax.iota("int32", size + before + after) - jnp.asarray(before, "int32")
    last = jnp.asarray(size, "int32")
    positions = jnp.where(positions < 0, last, jnp.minimum(positions, last))
    return jnp.take(jax.lax.concatenate([x, end], axis), positions, axis=axis)
