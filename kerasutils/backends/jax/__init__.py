"""JAX."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from kerasutils.backends import saved_model
from kerasutils.backends.jax import cond, shapes
from kerasutils.backends.portable import Backend
from kerasutils.backends.target import target
from kerasutils.backends.types import (
    Conditional,
    Description,
    ExportJob,
    Outcome,
    Size,
    Tensor,
    Unknown,
)


def _is_sparse(x: Any) -> bool:
    return type(x).__module__.startswith("jax.experimental.sparse") and hasattr(x, "nse")


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _locate_extreme(x: Tensor, axis: int, keepdims: bool, largest: bool) -> tuple[Tensor, Tensor]:
    positions = (jax.numpy.argmax if largest else jax.numpy.argmin)(x, axis, keepdims=True)
    found = jax.numpy.take_along_axis(x, positions, axis), positions
    return found if keepdims else (found[0].squeeze(axis), found[1].squeeze(axis))


class JaxBackend(Backend):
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

    def nearest_dtype(self, dtype: str) -> str:
        return jax.dtypes.canonicalize_dtype(dtype).name

    def freezes_state(self) -> bool:
        return isinstance(jax.lax.neg(1.0), Tracer)

    def is_gpu_available(self) -> bool:
        return any(device.platform == "gpu" for device in jax.devices())

    def sizes(self, x: Tensor) -> list[Size]:
        return list(x.shape)

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return shapes.reshape(x, sizes)

    def split_axis(self, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
        return shapes.split_axis(x, axis, sizes)

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        return shapes.pad_axis(x, axis, size, value)

    def crop_axis(self, x: Tensor, axis: int, size: Size) -> Tensor:
        return shapes.crop_axis(x, axis, size)

    def locate_extreme(
        self, x: Tensor, axis: int, keepdims: bool, largest: bool
    ) -> tuple[Tensor, Tensor]:
        locate = super().locate_extreme if target.is_export else _locate_extreme
        return locate(x, axis, keepdims, largest)

    def exporters(self) -> dict[str, list[Callable[[ExportJob], None]]]:
        from kerasutils.backends.jax import export

        return {"tf_saved_model": [export.write_saved_model], "onnx": export.ONNX_WRITERS}

    def load_export(self, path: Path) -> Callable[[Any], Any]:
        return saved_model.load(path)

    def eager_truth(self, pred: Any) -> bool | None:
        if isinstance(pred, Tracer) or not isinstance(pred, jax.Array):
            return None
        return bool(pred) if pred.dtype == np.bool_ and not pred.shape else None

    def to_scalar(self, x: Tensor) -> Tensor:
        return jax.numpy.asarray(x) if self.is_symbolic_size(x) else super().to_scalar(x)

    def is_traced(self, pred: Tensor) -> bool:
        return isinstance(pred, Tracer)

    def cond(self, conditional: Conditional) -> Outcome:
        return cond.cond(conditional) if target.has_control_flow else super().cond(conditional)

    def branch_output(self, leaf: Any) -> Any:
        x = super().branch_output(leaf)
        # jax2onnx's stand-ins for some `jnp` functions claim a float64 that JAX does not have.
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        return x if x.dtype == dtype else jax.lax.convert_element_type(x, dtype)

    def outside_trace(self) -> contextlib.AbstractContextManager:
        return jax.ensure_compile_time_eval()


BACKEND = JaxBackend()
