"""JAX's arrays, tracers and symbolic sizes, and its devices."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from kerasutils.backends.jax.internals import is_being_exported
from kerasutils.backends.portable import runtime
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Description, Tensor, Unknown

# These make XLA compile about seven times as fast, for a program that runs only a few times.
_QUICKLY = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
_UNOPTIMIZED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


@functools.cache
def quick_compile_options(unoptimized: bool = False) -> dict[str, Any]:
    """Give the options under which XLA compiles soonest, of those that this release of it has."""
    trivial, known = jax.jit(lambda: 0).lower(), {}
    for name, value in (_QUICKLY | _UNOPTIMIZED if unoptimized else _QUICKLY).items():
        try:
            trivial.compile({name: value})
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known


def _is_sparse(x: Any) -> bool:
    return type(x).__module__.startswith("jax.experimental.sparse") and hasattr(x, "nse")


class Values(runtime.Values):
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
        return Description(shape, runtime.name_of(x.dtype), sparse=_is_sparse(x))

    def value_of(self, x: Tensor) -> np.ndarray | Unknown:
        return Unknown("it is a JAX tracer") if isinstance(x, Tracer) else np.asarray(x)

    def device_of(self, x: Tensor) -> str:
        device = min((x.data if _is_sparse(x) else x).devices(), key=lambda device: device.id)
        return f"{device.platform}:{device.id}"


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

    def full_precision(self) -> contextlib.AbstractContextManager:
        return jax.default_matmul_precision("highest")

    def outside_trace(self) -> contextlib.AbstractContextManager:
        return jax.ensure_compile_time_eval()

    def name_scope(self, name: str | None) -> contextlib.AbstractContextManager:
        return jax.named_scope(name) if name else contextlib.nullcontext()

    def is_for_converter(self) -> bool:
        return current_target().is_export or is_being_exported()
