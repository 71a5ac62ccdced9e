"""torch's devices and tracing state."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch
from keras import ops

from kerasutils.backends import backend
from kerasutils.backends.portable import runtime
from kerasutils.backends.torch import internals
from kerasutils.backends.torch.internals import is_compiling

ACCELERATORS = {"cuda": torch.cuda, "mps": torch.backends.mps, "xpu": torch.xpu}


def default_device() -> torch.device:
    return ops.zeros(()).device


class _StayOnMeta(torch.overrides.TorchFunctionMode):
    """On the meta device, Keras's poolings make an empty tensor on the CPU, and really pool it."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        device = {"device": "meta"} if function is torch.empty else {}
        return function(*args, **(kwargs or {}) | device)


class Runtime(runtime.Runtime):
    def is_gpu_available(self) -> bool:
        return any(accelerator.is_available() for accelerator in ACCELERATORS.values())

    def to_default_device(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or x.is_meta:
            return x
        return x.to(default_device())

    def to_tensor(self, x: Any, dtype: str | None = None) -> torch.Tensor:
        # Unless its dtype is named, Keras narrows even a tensor that has 64 bits already.
        return super().to_tensor(x, dtype or (x.dtype if isinstance(x, torch.Tensor) else None))

    own_copy = staticmethod(torch.clone)

    def random_state(self) -> Callable[[], None]:
        host = torch.get_rng_state()
        devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

        def restore() -> None:
            torch.set_rng_state(host)
            torch.cuda.set_rng_state_all(devices)

        return restore

    def draw_uniform(self, generator: keras.random.SeedGenerator) -> Any:
        if backend.values.is_symbolic(seed := generator.next()):
            return keras.random.uniform((), dtype="float32", seed=seed)
        # Keras would wait for the seed, and the caller again for the draw. This is the number that
        # torch's Mersenne Twister gives on a CPU.
        bits = np.random.RandomState(sum(seed.tolist()) % 2**32).randint(2**32, dtype="uint32")
        return np.float32(bits % 2**24 / 2**24)

    def checkpointed_run(self) -> tuple[int, bool] | None:
        if is_compiling() or not internals.has_saved_tensor_hooks():
            return None
        # A checkpoint puts torch's own generator back before it runs again.
        return int(torch.randint(2**62, (), device="cpu")), internals.in_backward()

    def outside_trace(self) -> contextlib.AbstractContextManager:
        # Callers cache what they make here, and autograd refuses a tensor from inference mode.
        if not is_compiling() and torch.is_inference_mode_enabled():
            return torch.inference_mode(False)
        return contextlib.nullcontext()

    def without_data(self) -> contextlib.AbstractContextManager:
        return _StayOnMeta()
