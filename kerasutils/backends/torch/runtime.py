"""torch's tensors and symbolic sizes, and its devices."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch
from keras import ops

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils.backends import backend
from kerasutils.backends.portable import runtime
from kerasutils.backends.torch import internals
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


class Values(runtime.Values):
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

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        backends, cudnn = torch.backends, torch.backends.cudnn
        levels = (
            *(backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn),
            *(backends.mkldnn.matmul, backends.mkldnn.conv),
        )

        def set_levels(settings: list[str]) -> None:
            # A setting that is not made inherits from the one above, and reading it does not tell
            # which it is. From the top down, one that still differs must have been made.
            for level, setting in zip(levels, settings, strict=True):
                if level.fp32_precision != setting:
                    level.fp32_precision = setting

        with contextlib.ExitStack() as stack:
            stack.callback(set_levels, [level.fp32_precision for level in levels])
            # torch's exporter and compiler read two older flags, which raise unless they agree
            # with the levels. If the user has set a level, they may raise already.
            with contextlib.suppress(RuntimeError):
                if (precision := torch.get_float32_matmul_precision()) != "highest":
                    stack.callback(torch.set_float32_matmul_precision, precision)
                    torch.set_float32_matmul_precision("highest")
            with contextlib.suppress(RuntimeError):
                if cudnn.allow_tf32:
                    stack.callback(setattr, cudnn, "allow_tf32", True)
                    cudnn.allow_tf32 = False
            set_levels(["ieee"] * len(levels))
            yield

    def outside_trace(self) -> contextlib.AbstractContextManager:
        # Callers cache what they make here, and autograd refuses a tensor from inference mode.
        if not is_compiling() and torch.is_inference_mode_enabled():
            return torch.inference_mode(False)
        return contextlib.nullcontext()

    def without_data(self) -> contextlib.AbstractContextManager:
        return _StayOnMeta()
