"""torch."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from keras import ops
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from kerasutils.backends.keras_internals import in_shape_inference
from kerasutils.backends.portable import Backend, unknown_variable
from kerasutils.backends.torch import shapes
from kerasutils.backends.torch.internals import is_batched, is_fake, is_tracing
from kerasutils.backends.types import Description, ExportJob, Size, Tensor, Unknown

_Tensor = torch.Tensor
_BOOL = torch.bool


def is_recording() -> bool:
    """Whether the ops that run now are being recorded into a program with no Python in it."""
    return is_exporting() or is_tracing()


def _holds_dummy_data() -> bool:
    # When an op has no meta kernel, Keras infers shapes by running the layer on real ones.
    return in_shape_inference() and not ops.zeros(()).is_meta


def _stands_in(x: Tensor) -> bool:
    return is_fake(x) or is_batched(x)


class TorchBackend(Backend):
    def is_tensor(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def is_symbolic(self, x: Any) -> bool:
        if not isinstance(x, torch.Tensor):
            return False
        return is_compiling() or self.is_traced(x) or _holds_dummy_data()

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
            return unknown_variable(None)
        if self.is_symbolic(x):
            return Unknown("it is a torch tensor that is being traced, or that has only a shape")
        return self.to_numpy(x)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        if x.dtype == torch.bfloat16:
            return x.float().numpy(force=True).astype("bfloat16")
        return x.numpy(force=True)

    def device_of(self, x: Tensor) -> str:
        kind = "gpu" if x.device.type == "cuda" else x.device.type
        return f"{kind}:{x.device.index or 0}"

    def is_gpu_available(self) -> bool:
        return torch.cuda.is_available() or torch.backends.mps.is_available()

    def sizes(self, x: Tensor) -> list[Size]:
        return list(x.shape)

    def is_fixed(self, size: Size) -> bool:
        return type(size) is int and not shapes.is_placeholder(size)

    def reshape(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return x.reshape(sizes)

    def split_axis(self, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
        return shapes.split_axis(x, axis, sizes)

    def round_up(self, size: Size, multiple: int) -> Size:
        # Rounded up, both placeholders could come to the same number, and pass for a fixed size.
        return size * multiple if shapes.is_placeholder(size) else super().round_up(size, multiple)

    def divide(self, size: Size, divisor: Size) -> Size:
        return shapes.divide(size, divisor)

    def pad_axis(self, x: Tensor, axis: int, size: Size, value: Any) -> Tensor:
        return shapes.pad_axis(x, axis, size, value)

    def crop_axis(self, x: Tensor, axis: int, size: Size) -> Tensor:
        return shapes.crop_axis(x, axis, size)

    def locate_extreme(
        self, x: Tensor, axis: int, keepdims: bool, largest: bool
    ) -> tuple[Tensor, Tensor]:
        return (torch.max if largest else torch.min)(x, axis, keepdims)

    def sum_integers(self, x: Tensor, axis: int | tuple[int, ...] | None, keepdims: bool) -> Tensor:
        return torch.sum(x, axis, keepdims)  # `ops.sum` would narrow int64 first.

    def exporters(self) -> dict[str, list[Callable[[ExportJob], None]]]:
        from kerasutils.backends.torch import export

        return {
            "torch": [export.write_program, export.write_program_for_size_1],
            "onnx": [export.write_onnx, export.write_traced_onnx],
        }

    def load_export(self, path: Path) -> Callable[[Any], Any]:
        from kerasutils.backends.torch import export

        return export.load(path)

    @staticmethod
    def eager_truth(pred: Any) -> bool | None:
        if type(pred) is not _Tensor or is_tracing() or is_exporting() or in_shape_inference():
            return None
        if is_dynamo_compiling():  # Which would warn of `item`.
            return None
        try:
            value = pred.item()
        except RuntimeError:  # A meta tensor, or not exactly one element: cheaper than asking.
            return None
        return value if value is True or value is False else None

    def to_scalar(self, x: Tensor) -> Tensor:
        if isinstance(x, torch.SymBool):
            x = torch.sym_ite(x, 1, 0)
        if isinstance(x, torch.SymInt | int):
            return torch.full((), x, dtype=torch.int32, device=ops.zeros(()).device)
        return super().to_scalar(x)

    def is_traced(self, pred: Tensor) -> bool:
        # `torch.compile` needs nothing: it leaves an `if` on a tensor to Python.
        return is_recording() or pred.is_meta or (not is_compiling() and _stands_in(pred))

    def select(self, pred: Tensor, a: Tensor, b: Tensor) -> Tensor:
        # `ops.where` would narrow 64-bit results.
        return super().select(pred, a, b) if a.dtype is _BOOL else torch.where(pred, a, b)

    def outside_trace(self) -> contextlib.AbstractContextManager:
        # What is made here is kept, and autograd refuses a tensor from inference mode.
        if not is_compiling() and torch.is_inference_mode_enabled():
            return torch.inference_mode(False)
        return contextlib.nullcontext()

    def omits_unused_gradients(self) -> bool:
        return torch.is_grad_enabled() and not is_recording()


BACKEND = TorchBackend()
