"""torch's devices and tracing state."""

import contextlib

import torch
from torch.compiler import is_compiling

from kerasutils.backends.portable import runtime


class Runtime(runtime.Runtime):
    def is_gpu_available(self) -> bool:
        return torch.cuda.is_available() or torch.backends.mps.is_available()

    def outside_trace(self) -> contextlib.AbstractContextManager:
        # Callers cache what they make here, and autograd refuses a tensor from inference mode.
        if not is_compiling() and torch.is_inference_mode_enabled():
            return torch.inference_mode(False)
        return contextlib.nullcontext()
