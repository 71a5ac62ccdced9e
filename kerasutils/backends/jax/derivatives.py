"""A custom gradient that also serves forward mode, and derivatives of any order.

`jax.custom_vjp` has no forward mode, and a `jax.custom_jvp` rule that holds a `while_loop` has no
reverse mode. So the rule here gives its tangents through a primitive that stands for the transpose
of `backward`. Reverse mode transposes it back, and so runs `backward`. Forward mode evaluates it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from kerasutils.backends.portable.loops import Flat, Step, floats, is_float
from kerasutils.backends.types import Tensor


def vjp(function: Step, inputs: Flat, upstream: Flat) -> tuple[Flat, Flat]:
    """Give the float outputs, and from a gradient for each, one for each float input."""

    def on_floats(values: Flat) -> Flat:
        remaining = iter(values)
        return floats(function([next(remaining) if is_float(x) else x for x in inputs]))

    outputs, backward = jax.vjp(on_floats, floats(inputs))
    return outputs, backward(list(upstream))[0]


def transpose(linear: Step, specs: Sequence[Any], values: Sequence[Tensor]) -> Flat:
    """Apply the transpose of a linear function, whose own inputs have these `specs`."""
    return vjp(linear, [jax.lax.full(x.shape, 0, x.dtype) for x in specs], list(values))[1]


@jax.custom_jvp
def is_differentiated(tensors: Flat) -> Tensor:
    """A traced function cannot know that yet. But a derivative replaces this by its rule."""
    return jnp.asarray(False)


is_differentiated.defjvp(lambda *_: (true := jnp.asarray(True), zero_from_primal(true)))


def with_gradient(forward: Callable, backward: Callable, inputs: Flat, reports_use: bool) -> Flat:
    run = jax.custom_jvp(lambda inputs: forward(inputs))

    def rule(primals: tuple[Flat], tangents: tuple[Flat]) -> tuple[tuple, tuple]:
        (inputs,), (given,) = primals, tangents
        results = outputs, saved = run(inputs)
        residuals, tree = jax.tree.flatten((inputs, saved))
        by_float = [t for x, t in zip(inputs, given, strict=True) if is_float(x)]
        moving = [i for i, t in enumerate(by_float) if not isinstance(t, SymbolicZero)]

        def gradients(residuals: Flat, upstream: Flat) -> Flat:
            used = [{i for i, y in enumerate(upstream) if y is not None}] if reports_use else []
            pairs = zip(upstream, specs, strict=True)
            upstream = [jax.lax.full(x.shape, 0, x.dtype) if y is None else y for y, x in pairs]
            # Under `jax.checkpoint`, a constant comes back as a Python number.
            residuals = [x if hasattr(x, "dtype") else jnp.asarray(x) for x in residuals]
            found = backward(*jax.tree.unflatten(tree, residuals), upstream, *used)
            return [found[i] for i in moving]

        specs = tuple(jax.typeof(y).update(weak_type=False) for y in floats(outputs))
        found = iter(
            _tangents.bind(
                *residuals,
                *(by_float[i] for i in moving),
                backward=gradients,
                count=len(residuals),
                specs=specs,
            )
        )
        zero = functools.partial(zero_from_primal, symbolic_zeros=True)
        return results, ([next(found) if is_float(y) else zero(y) for y in outputs], zero(saved))

    run.defjvp(rule, symbolic_zeros=True)
    return run(inputs)[0]


# Takes `count` residuals and then the inputs' tangents. Gives the outputs' tangents, of `specs`.
_tangents = Primitive("kerasutils_tangents")
_tangents.multiple_results = True
_tangents.def_abstract_eval(lambda *_, specs, **__: list(specs))


@_tangents.def_impl
def _evaluate(*operands: Tensor, backward: Callable, count: int, specs: tuple) -> Flat:
    return transpose(functools.partial(backward, list(operands[:count])), specs, operands[count:])


def _transposed(
    upstream: Flat, *operands: Tensor, backward: Callable, count: int, **_: Any
) -> Flat:
    gradients = backward(
        list(operands[:count]), [None if isinstance(y, ad.Zero) else y for y in upstream]
    )
    return [*[None] * count, *gradients]


def _differentiated(primals: Flat, tangents: Flat, **options: Any) -> tuple[Flat, Flat]:
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)]

    def on_moving(*values: Tensor) -> Flat:
        given = dict(zip(moving, values, strict=True))
        return _evaluate(*(given.get(i, x) for i, x in enumerate(primals)), **options)

    return jax.jvp(on_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batched(operands: Flat, axes: list, *, backward: Callable, count: int, specs: tuple) -> tuple:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    found = _tangents.bind(
        *operands[:count],
        *(batching.bdim_at_front(x, axis, size) for x, axis in pairs[count:]),
        backward=jax.vmap(backward, (list(axes[:count]), 0)),
        count=count,
        specs=tuple(jax.core.ShapedArray((size, *x.shape), x.dtype) for x in specs),
    )
    return found, [0] * len(found)


mlir.register_lowering(_tangents, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_transposes[_tangents] = _transposed
ad.primitive_jvps[_tangents] = _differentiated
batching.primitive_batchers[_tangents] = _batched
