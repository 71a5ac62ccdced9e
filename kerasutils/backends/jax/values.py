"""Looking at JAX's arrays, tracers and symbolic sizes."""

from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from kerasutils.backends.portable import values
from kerasutils.backends.types import Description, Tensor, Unknown


def _is_sparse(x: Any) -> bool:
    return type(x).__module__.startswith("jax.experimental.sparse") and hasattr(x, "nse")


class Values(values.Values):
    def is_tensor(self, x: Any) -> bool:
        return isinstance(x, jax.Array) or _is_sparse(x)

    def is_symbolic(self, x: Any) -> bool:
        return isinstance(x.data if _is_sparse(x) else x, Tracer)

    def is_symbolic_size(self, x: Any) -> bool:
        return jax.export.is_symbolic_dim(x)

    def describe(self, x: Any) -> Description | None:
        if not (self.is_tensor(x) or isinstance(x, jax.ShapeDtypeStruct)):
            return None
        shape = tuple(size if isinstance(size, int) else None for size in x.shape)
        return Description(shape, x.dtype.name, sparse=_is_sparse(x))

    def value_of(self, x: Tensor) -> np.ndarray | Unknown:
        return Unknown("it is a JAX tracer") if isinstance(x, Tracer) else np.asarray(x)

    def device_of(self, x: Tensor) -> str:
        device = min((x.data if _is_sparse(x) else x).devices(), key=lambda device: device.id)
        return f"{device.platform}:{device.id}"
