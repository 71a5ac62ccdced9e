"""JAX's devices and tracing state."""

import contextlib
from typing import Any

import jax
import numpy as np

from kerasutils.backends.jax.internals import is_being_exported
from kerasutils.backends.portable import runtime
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Tensor


class Runtime(runtime.Runtime):
    def is_gpu_available(self) -> bool:
        return any(device.platform == "gpu" for device in jax.devices())

    def nearest_dtype(self, dtype: str) -> str:
        is_explicit = jax.config.jax_explicit_x64_dtypes.name == "ALLOW"
        return dtype if is_explicit else jax.dtypes.canonicalize_dtype(dtype).name

    def to_tensor(self, x: Any, dtype: str | None = None) -> Tensor:
        # Under Keras's "explicit_x64", JAX keeps 64 bits only of an array whose dtype is named.
        if dtype is None and isinstance(x, np.ndarray | np.generic):
            dtype = self.nearest_dtype(x.dtype.name)
        is_wide = dtype is not None and dtype.endswith("64") and np.isscalar(x)
        return super().to_tensor(np.asarray(x, dtype) if is_wide else x, dtype)

    def outside_trace(self) -> contextlib.AbstractContextManager:
        return jax.ensure_compile_time_eval()

    def name_scope(self, name: str | None) -> contextlib.AbstractContextManager:
        return jax.named_scope(name) if name else contextlib.nullcontext()

    def is_for_converter(self) -> bool:
        return current_target().is_export or is_being_exported()
