"""Reading a jaxpr as a flow of ops."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from kerasutils.backends.jax.loops import specs_of
from kerasutils.backends.portable import dataflow
from kerasutils.backends.portable.dataflow import Flow, Op, Role, Value
from kerasutils.backends.portable.loops import Flat

_ROLES = {
    **dict.fromkeys(["reduce_max", "reduce_min", "reduce_and", "reduce_or"], Role.EXTREME),
    "iota": Role.COUNTING,
    "convert_element_type": Role.CASTING,
    "reshape": Role.SHAPING,
    "optimization_barrier": Role.SHAPING,
}


class Dataflow(dataflow.Dataflow):
    def of(self, function: Callable[[Flat], Flat], examples: Flat) -> Flow:
        return _flow(
            jax.make_jaxpr(lambda arguments: function(arguments))(specs_of(examples)).jaxpr
        )

    together = hide = staticmethod(jax.lax.optimization_barrier)


def _flow(jaxpr: Any) -> Flow:
    return Flow(list(map(_op, jaxpr.eqns)), list(map(_value, jaxpr.outvars)))


def _op(equation: Any) -> Op:
    name, params = equation.primitive.name, equation.params
    inputs, outputs = list(map(_value, equation.invars)), list(map(_value, equation.outvars))
    along = _along(name, params, inputs[0].shape) if inputs else []
    inner = list(map(_flow, jaxprs_in_params(params)))
    return Op(name, inputs, outputs, _ROLES.get(name, Role.OTHER), along, inner)


def _along(name: str, params: dict, shape: tuple) -> list:
    if name == "scan":
        return [params["length"]] if params.get("num_carry", True) else []
    if name.startswith("cum"):
        return [shape[params["axis"]]]
    if name.startswith("reduce_window"):
        return [n for n, width in zip(shape, params["window_dimensions"], strict=True) if width > 1]
    if name == "conv_general_dilated":
        return [shape[axis] for axis in params["dimension_numbers"].lhs_spec[2:]]
    if name in ("sort", "top_k", "fft"):
        return [shape[params.get("dimension", params.get("axis", -1))]]
    return [shape[axis] for axis in params["dimensions"]] if name == "rev" else []


def _value(var: Any) -> Value:
    shape = tuple(n if isinstance(n, int) else None for n in getattr(var.aval, "shape", ()))
    is_float = hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.inexact)
    number = abs(var.val) if isinstance(var, Literal) and not shape else None
    return Value(id(var), shape, is_float, number)
