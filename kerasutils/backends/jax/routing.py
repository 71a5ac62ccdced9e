"""Moving rows on JAX, where one program runs on all the devices of a distribution."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import keras
from jax.sharding import PartitionSpec

from kerasutils.backends import backend
from kerasutils.backends.jax.internals import is_being_exported
from kerasutils.backends.portable import routing
from kerasutils.backends.target import current_target
from kerasutils.backends.types import Size, Tensor


class Routing(routing.Routing):
    def counts(self, index: Tensor, bound: int) -> Tensor:
        if current_target().is_export or is_being_exported():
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

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        return jnp.take(x, positions, axis=0, mode="clip")  # The default checks every element.

    def devices_for(self, rows: Size) -> int:
        distribution = keras.distribution.distribution()
        if distribution is None or type(rows) is not int or not backend.loops.is_tracing():
            return 1
        axis, mesh = distribution.batch_dim_name, distribution.device_mesh.backend_mesh
        is_on_one = axis in jax.sharding.get_abstract_mesh().manual_axes
        if is_on_one or current_target().is_export or is_being_exported():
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
        return jax.shard_map(
            function,
            mesh=distribution.device_mesh.backend_mesh,
            in_specs=(*[parted] * len(own), *[PartitionSpec()] * len(shared)),
            out_specs=parted,
            axis_names={distribution.batch_dim_name},
            check_vma=False,
        )(*own, *shared)
