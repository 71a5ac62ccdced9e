"""Moving rows on JAX, where one program runs on all the devices of a distribution."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.sharding import PartitionSpec

from kerasutils._routing import portable
from kerasutils.backends import backend
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor


def _partition(x: Tensor, order: Tensor, counts: tuple[int, ...]) -> Sequence[Tensor]:
    return jax.lax.split(backend.ops.take(x, order), counts)


_stitch = portable.Routing().stitch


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

    def partition(self, x: Tensor, order: Any, counts: Any) -> Sequence[Tensor]:
        return backend.ops.fused(_partition, (x, order.astype("int32")), tuple(counts))

    def stitch(self, parts: list[Tensor], positions: Any) -> Tensor:
        return backend.ops.fused(_stitch, (parts, positions.astype("int32")))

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
