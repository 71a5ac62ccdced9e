"""JAX's devices and tracing state."""

import contextlib

import jax

from kerasutils.backends.portable import runtime


class Runtime(runtime.Runtime):
    def is_gpu_available(self) -> bool:
        return any(device.platform == "gpu" for device in jax.devices())

    def nearest_dtype(self, dtype: str) -> str:
        return jax.dtypes.canonicalize_dtype(dtype).name

    def outside_trace(self) -> contextlib.AbstractContextManager:
        return jax.ensure_compile_time_eval()

    def name_scope(self, name: str | None) -> contextlib.AbstractContextManager:
        return jax.named_scope(name) if name else contextlib.nullcontext()
