"""What only `kerasutils.torchlike` needs from torch."""

import torch

from kerasutils.backends.torch.runtime import ACCELERATORS, default_device
from kerasutils.backends.types import Size, Tensor
from kerasutils.torchlike import portable


class Torchlike(portable.Torchlike):
    def locate_extreme(
        self, x: Tensor, axis: int, keepdims: bool, largest: bool
    ) -> tuple[Tensor, Tensor]:
        return (torch.max if largest else torch.min)(x, axis, keepdims)

    def broadcast(self, x: Tensor, sizes: list[Size]) -> Tensor:
        return x.expand(sizes)

    def take_along(self, x: Tensor, positions: Tensor, axis: int) -> Tensor:
        return torch.gather(x, axis, positions.long())

    def running_sum(self, x: Tensor, axis: int) -> Tensor:
        return torch.cumsum(x, axis, dtype=x.dtype)

    def sum_integers(self, x: Tensor, axis: int | tuple[int, ...] | None, keepdims: bool) -> Tensor:
        return torch.sum(x, axis, keepdims)  # `ops.sum` would narrow int64 first.

    def multiply_integer_matrices(self, a: Tensor, b: Tensor) -> Tensor:
        device = default_device()
        if device.type == "meta":
            return a.to(device) @ b.to(device)
        return (a.cpu() @ b.cpu()).to(device)  # CUDA has no such kernel, and floats would round.

    def gpu_name(self, kind: str, index: int | None) -> str | None:
        present = [name for name, module in ACCELERATORS.items() if module.is_available()]
        kind = present[0] if kind == "gpu" and present else kind
        if kind not in present:
            return None
        if index is None:  # To torch, a name with no index means the current device.
            index = 0 if kind == "mps" else ACCELERATORS[kind].current_device()
        return f"{kind.replace('cuda', 'gpu')}:{index}"
