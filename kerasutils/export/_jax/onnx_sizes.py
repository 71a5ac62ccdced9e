"""The rules of `onnx_rewrites` for ops that jax2onnx converts only at fixed sizes."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from kerasutils.backends.types import Size, Tensor

Replacement: TypeAlias = Callable[..., Any]
FILLERS = {"conv_general_dilated": 0.0, "reduce_window_sum": 0.0, "reduce_window_max": -jnp.inf}


def _is_dynamic(sizes: Iterable[Size]) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def _is_derived(size: Size) -> bool:
    return jax.export.is_symbolic_dim(size) and not str(size).isidentifier()


def broadcast(equation: Any) -> Replacement | None:
    """jax2onnx reads a broadcast's sizes off earlier tensors. For `iota` it computes them."""
    derived = list(filter(_is_derived, equation.params["shape"]))

    def with_sizes_computed(x: Tensor) -> Tensor:
        for size in derived:
            jax.lax.iota("int32", size)
        return equation.primitive.bind(x, **equation.params)

    return with_sizes_computed if derived else None


def window(equation: Any) -> Replacement | None:
    """JAX makes a `gather` of a slice such as `x[:, -3:]`, and jax2onnx needs its sizes fixed."""
    options, layout = equation.params, equation.params["dimension_numbers"]

    def taken(x: Tensor, starts: Tensor) -> Tensor:
        start_of = {
            axis: jax.lax.index_in_dim(starts, number, keepdims=False)
            for number, axis in enumerate(layout.start_index_map)
        }
        for axis, size in enumerate(options["slice_sizes"]):
            if size != x.shape[axis]:
                positions = jax.lax.iota(starts.dtype, size) + start_of.get(axis, 0)
                x = jnp.take(x, positions, axis=axis)
        return jax.lax.squeeze(x, layout.collapsed_slice_dims)

    is_in_bounds = options["mode"] is jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    is_one_window = is_in_bounds and equation.invars[1].aval.ndim == 1
    return taken if is_one_window and _is_dynamic(options["slice_sizes"]) else None


def pad(equation: Any) -> Replacement | None:
    """jax2onnx pads only tensors of fixed sizes, by fixed widths."""

    def padded(x: Tensor, filler: Tensor) -> Tensor:
        for axis, (before, after, between) in enumerate(equation.params["padding_config"]):
            if between:
                raise ValueError("jax2onnx cannot pad between the elements of a dynamic axis.")
            x = _pad(x, axis, before, after, filler)
        return x

    return padded if _is_dynamic(equation.outvars[0].aval.shape) else None


def padded_first(equation: Any) -> Replacement | None:
    """Pad the input of a strided "same" convolution or pooling, whose widths depend on its size."""
    options, widths = equation.params, equation.params["padding"]
    layout = options.get("dimension_numbers")
    axes = range(len(widths)) if layout is None else layout.lhs_spec[2:]

    def unpadded(x: Tensor, *others: Tensor) -> Tensor:
        for axis, (before, after) in zip(axes, widths, strict=True):
            x = _pad(x, axis, before, after, FILLERS[equation.primitive.name])
        return equation.primitive.bind(x, *others, **options | {"padding": ((0, 0),) * len(widths)})

    return unpadded if any(map(_is_dynamic, widths)) else None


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
