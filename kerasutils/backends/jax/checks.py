"""Failing at run time on JAX, by a call to the host that is made only on failure."""

from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend.core import get_opaque_trace_state

from kerasutils.backends import backend
from kerasutils.backends.jax import internals
from kerasutils.backends.portable import checks
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor


class Checks(checks.Checks):
    def current_program(self) -> Any:
        return get_opaque_trace_state()

    def raise_if(self, failed: Tensor, message: str) -> Tensor | None:
        # A file cannot hold a call to the host.
        if current_target().is_export or internals.is_being_exported():
            return super().raise_if(failed, message)

        def on_host(failed: np.ndarray) -> np.ndarray:
            if np.any(failed):  # Under `vmap`, JAX takes both branches and this gets every row.
                raise ValueError(message)
            return failed

        def call_host(failed: Tensor) -> Tensor:
            spec = jax.ShapeDtypeStruct((), bool)
            return jax.pure_callback(on_host, spec, failed, vmap_method="broadcast_all")

        distribution = keras.distribution.distribution()
        if distribution is not None and not jax.sharding.get_abstract_mesh().manual_axes:
            # Every device must raise. If one alone did, the others would wait for it, and abort.
            mesh, whole = distribution.device_mesh.backend_mesh, jax.sharding.PartitionSpec()
            call_host = jax.shard_map(
                call_host, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
            )
        # A comparison drops the empty tangent that a bool may have, which a callback refuses.
        failed = failed.astype("int32") > 0
        return jax.lax.cond(failed, call_host, lambda failed: failed, failed)

    def spoil(self, x: Tensor, failed: Tensor) -> Tensor:
        if jnp.issubdtype(x.dtype, jnp.integer):  # Keras's ops would narrow 64-bit integers.
            extreme = backend.runtime.to_tensor(checks.extreme_of(x.dtype.name), x.dtype.name)
            return jax.lax.select(failed, jax.lax.full_like(x, extreme), x)
        return super().spoil(x, failed)

    def can_raise(self) -> bool:
        return not (current_target().is_export or internals.is_being_exported())
