"""Looking at torch's tensors and symbolic sizes."""

from typing import Any

import numpy as np
import torch
from keras import ops

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils.backends.portable import values
from kerasutils.backends.torch.internals import (
    in_transform,
    is_batched,
    is_compiling,
    is_exporting,
    is_fake,
    is_tracing,
    outside_transforms,
    unbatched,
)
from kerasutils.backends.types import Description, Tensor, Unknown


def is_recording() -> bool:
    """Whether the ops that run now are being recorded into a program with no Python in it."""
    return is_exporting() or is_tracing()


def is_traced(x: Tensor) -> bool:
    """Whether a Python `if` on `x` would fail, or be frozen into a recording."""
    # `torch.compile` needs nothing: it leaves an `if` on a tensor to Python.
    return is_recording() or x.is_meta or (not is_compiling() and (is_fake(x) or is_batched(x)))


def _holds_dummy_data() -> bool:
    # When an op has no meta kernel, Keras infers shapes by running the layer on real tensors.
    return in_shape_inference() and not ops.zeros(()).is_meta


class Values(values.Values):
    def is_tensor(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def is_variable(self, x: Any) -> bool:
        return isinstance(x, torch.nn.Parameter)

    def is_symbolic(self, x: Any) -> bool:
        if not isinstance(x, torch.Tensor):
            return False
        return is_compiling() or is_traced(x) or _holds_dummy_data()

    def is_symbolic_size(self, x: Any) -> bool:
        return isinstance(x, torch.SymInt | torch.SymBool)

    def describe(self, x: Any) -> Description | None:
        if not isinstance(x, torch.Tensor):
            return None
        shape = tuple(None if isinstance(size, torch.SymInt) else int(size) for size in x.shape)
        dtype = str(x.dtype).removeprefix("torch.")
        return Description(shape, dtype, sparse=x.layout != torch.strided)

    def value_of(self, x: Tensor) -> np.ndarray | Unknown:
        if isinstance(x, torch.nn.Parameter):
            return Unknown.variable(None)
        if self.is_symbolic(x):
            return Unknown("it is a torch tensor that is being traced, or that has only a shape")
        return self.to_numpy(x)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        if not in_transform():
            return self._on_host(x)
        with outside_transforms():  # Their tensors have no memory of their own.
            return self._on_host(unbatched(x))

    def _on_host(self, x: Tensor) -> np.ndarray:
        if hasattr(x, "full_tensor"):  # Under `ModelParallel`, each process holds only a part.
            x = x.detach().full_tensor()
        if x.dtype == torch.bfloat16:
            return x.float().numpy(force=True).astype("bfloat16")
        return x.numpy(force=True)

    def device_of(self, x: Tensor) -> str:
        kind = "gpu" if x.device.type == "cuda" else x.device.type
        return f"{kind}:{x.device.index or 0}"
