"""Real values and their gradients, on torch."""

import contextlib
from collections.abc import Callable, Iterator

import keras
import numpy as np
import torch

from kerasutils._compat.keras_internals import flatten_layers
from kerasutils.backends import owner_of
from kerasutils.backends.torch.internals import write_count
from kerasutils.backends.torch.runtime import is_traced
from kerasutils.backends.types import Tensor
from kerasutils.inspection import portable


class Inspection(portable.Inspection):
    def stored_values(self, x: Tensor) -> np.ndarray | None:
        if isinstance(x, torch.Tensor):
            if is_traced(x):
                return None
            if x.layout != torch.strided:
                x = (x.coalesce() if x.is_sparse else x).values()
        return owner_of(x).to_numpy(x)

    def version(self, x: Tensor) -> object:
        if not isinstance(x, torch.Tensor):
            return None
        return object() if x.is_inference() else write_count(x)  # Those count no writes.

    def gradients(
        self, loss: Callable[[list[Tensor]], Tensor], weights: list[keras.Variable], inputs: list
    ) -> list[Tensor | None]:
        inputs = [x.detach().requires_grad_() for x in inputs]
        sources = [weight.value for weight in weights] + inputs
        with torch.enable_grad():
            value = loss([x.clone() for x in inputs])  # Autograd refuses writes to a leaf.
        if not value.requires_grad:
            return [None] * len(sources)
        return list(torch.autograd.grad(value, sources, allow_unused=True))

    def tapped(self, x: Tensor, note: Callable[[Tensor], None], is_output: bool) -> Tensor:
        if not (isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled()):
            return x
        # A layer's `+=` on its input must reach its caller's tensor, as it does through a view. But
        # that drops the view's hook, and `+=` on an output is too common to pay that price.
        y = x.clone() if is_output else x.view_as(x)
        y.register_hook(note)
        return y

    @contextlib.contextmanager
    def own_state_restored(self, model: keras.Layer) -> Iterator[None]:
        wrapper = keras.layers.TorchModuleWrapper
        modules = [layer.module for layer in flatten_layers(model) if isinstance(layer, wrapper)]
        buffers = [(x, x.clone()) for module in modules for x in module.buffers()]
        # Dropout with no seed draws from torch's own generator. Asking a GPU's would start CUDA.
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        try:
            with torch.random.fork_rng(devices):
                yield
        finally:
            with torch.no_grad():
                for buffer, saved in buffers:
                    buffer.copy_(saved)
