"""Moving rows on JAX, where one program runs on all the devices of a distribution."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.extend.core import Literal, jaxprs_in_params
from jax.sharding import PartitionSpec

from kerasutils._routing import portable
from kerasutils._routing.portable import Flow, Op, Role, Value
from kerasutils.backends import backend
from kerasutils.backends.jax.loops import specs_of
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor


class Routing(portable.Routing):
    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        if backend.runtime.is_for_converter():
            return super().pick(x, columns)
        return jnp.take_along_axis(x, columns, 1, mode="clip")

    def counts(self, index: Tensor, bound: int) -> Tensor:
        if backend.runtime.is_for_converter():
            return super().counts(index, bound)
        return jnp.zeros(bound, "int32").at[index].add(1, mode="drop")

    def sorting(self, index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
        (count,), numbers = index.shape, jax.lax.iota("int32", index.shape[0])
        if current_target().is_onnx:
            # jax2onnx sorts only a fixed length, so count the rows that come before each one.
            is_own = (index[:, None] == jax.lax.iota("int32", bound + 1)[None]).astype("int32")
            counts = is_own.sum(0)
            starts = jax.lax.cumsum(counts) - counts
            places = (is_own * (starts[None] + jax.lax.cumsum(is_own) - 1)).sum(1)
            return (0 * index).at[places].add(numbers), places
        if type(count) is not int or not 0 < count * (bound + 1) < 2**31:
            return super().sorting(index, bound)
        # XLA sorts plain numbers several times as fast as it sorts pairs.
        order = jax.lax.sort(index * count + numbers, is_stable=False) % count
        return order, jnp.zeros_like(order).at[order].add(numbers)

    def devices_for(self, x: Tensor) -> int:
        distribution, rows = keras.distribution.distribution(), x.shape[0]
        if (
            distribution is None
            or not backend.loops.is_tracing()
            or backend.runtime.is_for_converter()
        ):
            return 1
        axis, mesh = distribution.batch_dim_name, distribution.device_mesh.backend_mesh
        if jax.sharding.get_abstract_mesh().manual_axes:  # This is one device's code already.
            return 1
        devices = mesh.shape.get(axis, 1)
        return devices if rows and rows % devices == 0 else 1

    def on_devices(
        self,
        devices: int,
        function: Callable[..., list[Tensor]],
        own: list[Tensor],
        shared: list[Tensor],
    ) -> list[Tensor]:
        if devices == 1:
            return function(*own, *shared)
        distribution = keras.distribution.distribution()
        parted = PartitionSpec(distribution.batch_dim_name)
        # Left to itself, XLA would gather all the rows on every device in order to sort them.
        mapped = jax.shard_map(
            function,
            mesh=distribution.device_mesh.backend_mesh,
            in_specs=(*[parted] * len(own), *[PartitionSpec()] * len(shared)),
            out_specs=parted,
            axis_names={distribution.batch_dim_name},
            check_vma=False,
        )
        try:  # Or Keras would spread a layer's output, which is one device's, over all of them.
            keras.distribution.set_distribution(None)
            return mapped(*own, *shared)
        finally:
            keras.distribution.set_distribution(distribution)


_ROLES = {
    **dict.fromkeys(["reduce_max", "reduce_min", "reduce_and", "reduce_or"], Role.EXTREME),
    "iota": Role.COUNTING,
    "convert_element_type": Role.CASTING,
    "reshape": Role.SHAPING,
    "optimization_barrier": Role.SHAPING,
}


class Dataflow(portable.Dataflow):
    def of(self, function: Callable[[Flat], Flat], examples: Flat) -> Flow:
        return _flow(
            jax.make_jaxpr(lambda arguments: function(arguments))(specs_of(examples)).jaxpr
        )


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
