"""Rewriting the ops that jax2onnx cannot convert, most of them only at dynamic sizes.

With strides and `padding="same"`, how much is padded depends on the size, and jax2onnx takes only
fixed widths. So each such convolution or pooling is given an input that is padded already. Its
`rem`, of which `%` and `//` are made, takes only fixed sizes too.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from kerasutils.backends.types import Size, Tensor

_FILLERS = {"conv_general_dilated": 0.0, "reduce_window_sum": 0.0, "reduce_window_max": -jnp.inf}


def with_plain_sizes(value: Any) -> Any:
    """Rewrite a jaxpr, or the jaxprs among an op's parameters, such as the branches of a `cond`."""
    if type(value) is tuple:
        return tuple(map(with_plain_sizes, value))
    if not isinstance(value, ClosedJaxpr):
        return value
    equations = list(map(_rewritten, value.jaxpr.eqns))
    return ClosedJaxpr(value.jaxpr.replace(eqns=equations), value.consts)


def _rewritten(equation: Any) -> Any:
    options = {name: with_plain_sizes(value) for name, value in equation.params.items()}
    name = equation.primitive.name
    if name == "pad" and _is_dynamic(equation.outvars[0].aval.shape):
        return _calling(functools.partial(_padded, options["padding_config"]), equation)
    if name == "scan" and options["reverse"]:
        return _calling(functools.partial(_scan_flipped, equation, options), equation)
    if name == "rem" and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.integer):
        return _calling(lambda x, y: x - jax.lax.div(x, y) * y, equation)
    if name == "broadcast_in_dim" and any(map(_is_derived, options["shape"])):
        return _calling(functools.partial(_broadcast, equation), equation)
    if name == "gather" and _is_dynamic_window(equation):
        return _calling(functools.partial(_window, options), equation)
    widths = options["padding"] if name in _FILLERS else ()
    if not any(map(_is_dynamic, widths)):
        return equation.replace(params=options)
    layout = options.get("dimension_numbers")
    axes = range(len(widths)) if layout is None else layout.lhs_spec[2:]

    def padded_first(x: Tensor, *others: Tensor) -> Tensor:
        for axis, (before, after) in zip(axes, widths, strict=True):
            x = _pad(x, axis, before, after, _FILLERS[name])
        return equation.primitive.bind(x, *others, **options | {"padding": ((0, 0),) * len(widths)})

    return _calling(padded_first, equation)


def _is_dynamic(sizes: Iterable[Size]) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def _is_derived(size: Size) -> bool:
    return jax.export.is_symbolic_dim(size) and not str(size).isidentifier()


def _broadcast(equation: Any, x: Tensor) -> Tensor:
    # jax2onnx reads each size of a broadcast off an earlier tensor. For `iota` it computes them.
    for size in filter(_is_derived, equation.params["shape"]):
        jax.lax.iota("int32", size)
    return equation.primitive.bind(x, **equation.params)


def _is_dynamic_window(equation: Any) -> bool:
    """Whether a `gather` is what JAX makes of a slice of a dynamic axis, such as `x[:, -3:]`."""
    options = equation.params
    return (
        equation.invars[1].aval.ndim == 1
        and options["mode"] is jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
        and _is_dynamic(options["slice_sizes"])
    )


def _window(options: dict[str, Any], x: Tensor, starts: Tensor) -> Tensor:
    layout = options["dimension_numbers"]
    start_of = {
        axis: jax.lax.index_in_dim(starts, number, keepdims=False)
        for number, axis in enumerate(layout.start_index_map)
    }
    for axis, size in enumerate(options["slice_sizes"]):
        if size != x.shape[axis]:
            positions = jax.lax.iota(starts.dtype, size) + start_of.get(axis, 0)
            x = jnp.take(x, positions, axis=axis)
    return jax.lax.squeeze(x, layout.collapsed_slice_dims)


def _scan_flipped(equation: Any, options: dict[str, Any], *inputs: Tensor) -> list[Tensor]:
    """jax2onnx scans only forward. What has an axis more than in the body is scanned or stacked."""

    def flipped(outer: Iterable[Tensor], inner: list[Any]) -> list[Tensor]:
        pairs = zip(outer, inner, strict=True)
        return [jax.lax.rev(x, [0]) if x.ndim > one.ndim else x for x, one in pairs]

    body, forward = options["jaxpr"], options | {"reverse": False}
    outputs = equation.primitive.bind(*flipped(inputs, body.in_avals), **forward)
    return flipped(outputs, body.out_avals)


def _calling(function: Callable[..., Any], equation: Any) -> Any:
    """Give an equation that calls `function` in the place of `equation`."""
    specs = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
    (call,) = jax.make_jaxpr(jax.jit(function))(*specs).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _padded(widths: Iterable[tuple[Size, Size, int]], x: Tensor, filler: Tensor) -> Tensor:
    for axis, (before, after, between) in enumerate(widths):
        if between:
            raise ValueError("jax2onnx cannot pad between the elements of a dynamic axis.")
        x = _pad(x, axis, before, after, filler)
    return x


def _pad(x: Tensor, axis: int, before: Size, after: Size, filler: Any) -> Tensor:
    def fillers(count: int) -> list[Tensor]:
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return [jax.lax.full(shape, filler, x.dtype)] if count else []

    if not _is_dynamic((before, after)) and min(before, after) >= 0:
        return jax.lax.concatenate([*fillers(before), x, *fillers(after)], axis)
    # Put one filler after the end, and pick it for every position outside `x`.
    size = x.shape[axis]
    positions = jax.lax.iota("int32", size + before + after) - jnp.asarray(before, "int32")
    last = jnp.asarray(size, "int32")
    positions = jnp.where(positions < 0, last, jnp.minimum(positions, last))
    return jnp.take(jax.lax.concatenate([x, *fillers(1)], axis), positions, axis=axis)
