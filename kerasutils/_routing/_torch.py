"""Moving rows on torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch.overrides import TorchFunctionMode

from kerasutils._routing import portable
from kerasutils._routing.portable import Flow, Op, Role, Value
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.torch import regions
from kerasutils.backends.torch.values import is_recording
from kerasutils.backends.types import Tensor

_FEWEST_FOR_KEYS = 2048  # Fewer scores are sorted sooner than their keys are made.


class Routing(portable.Routing):
    def top_k(self, scores: Tensor, k: int) -> Tensor:
        scores = scores.detach().float()
        if is_recording():
            return self._columns_of(scores.topk(k).values, scores)
        if scores.numel() < _FEWEST_FOR_KEYS:
            return scores.sort(descending=True, stable=True).indices[:, :k].int()
        # `topk` breaks ties as it likes, so it gets integers that are in order and never equal.
        bits = scores.view(torch.int32)
        ranks = (bits & 0x7FFFFFFF) * ((bits >> 31) | 1)
        keys = (ranks.long() << 32) - torch.arange(scores.shape[1], device=scores.device)
        return keys.topk(k).indices.int()

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.gather(1, columns.long())

    def counts(self, index: Tensor, bound: int) -> Tensor:
        if is_recording():
            return super().counts(index, bound)
        flat = index.flatten()  # `bincount` would wait for a GPU.
        return flat.new_zeros(bound + 1).index_add(0, flat, torch.ones_like(flat))[:bound]

    def sorting(self, index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
        # The older ONNX converter has no stable sort. Rows of one branch may come in any order.
        order = (index.sort() if is_recording() else index.sort(stable=True)).indices.int()
        return order, order.sort().indices.int()

    def pieces(self, x: Tensor, order: Tensor, counts: Any) -> Sequence[Tensor]:
        if not (x.requires_grad and torch.is_grad_enabled()):  # Each would get a whole gradient.
            return [x.index_select(0, positions) for positions in order.split(counts)]
        # Copied, since autograd lets no branch change such a piece in place.
        return [piece.clone() for piece in x.index_select(0, order).split(counts)]

    def devices_for(self, x: Tensor) -> int:
        if not _is_spread(x):
            return 1
        sizes = zip(x.device_mesh.shape, x.placements, strict=True)
        devices = math.prod(size for size, placement in sizes if placement.is_shard(0))
        return devices if len(x) and len(x) % devices == 0 else 1

    def on_devices(
        self,
        devices: int,
        function: Callable[..., list[Tensor]],
        own: list[Tensor],
        shared: list[Tensor],
    ) -> list[Tensor]:
        if (first := next(filter(_is_spread, own + shared), None)) is None:
            return function(*own, *shared)
        from torch.distributed.tensor import DTensor, Partial, Replicate  # Slow to import.

        mesh, whole = first.device_mesh, [Replicate()] * first.device_mesh.ndim
        parted = [p if devices > 1 and p.is_shard(0) else Replicate() for p in first.placements]
        summed = [Partial() if p.is_shard() else p for p in parted]

        def local(x: Tensor, placements: list, of_gradient: list) -> Tensor:
            x = x if _is_spread(x) else DTensor.from_local(x, mesh, whole)
            return x.redistribute(mesh, placements).to_local(grad_placements=of_gradient)

        outputs = function(
            *(local(x, parted, parted) for x in own), *(local(x, whole, summed) for x in shared)
        )
        return [DTensor.from_local(y, mesh, parted) for y in outputs]


def _is_spread(x: Tensor) -> bool:
    """Whether `x` is a `DTensor`, as under Keras's `ModelParallel`."""
    return hasattr(x, "device_mesh")


_ROLES = {
    **dict.fromkeys(["amax", "amin", "max", "min", "any", "all"], Role.EXTREME),
    **dict.fromkeys(
        ["together", "reshape", "view", "new_zeros", "new_ones", "new_full"], Role.SHAPING
    ),
    **dict.fromkeys(["to", "float"], Role.CASTING),
    "arange": Role.COUNTING,
}
_ALONG_AN_AXIS = ("cumsum", "cumprod", "sort", "argsort", "flip", "roll", "softmax", "log_softmax")
_ARITHMETIC = ("add", "div", "mul", "rmul", "sub", "truediv")


class Dataflow(portable.Dataflow):
    def of(self, function: Callable[[Flat], Flat], examples: Flat) -> Flow:
        def noted(arguments: Flat) -> Flow:
            with _Notes() as notes:
                outputs = function(arguments)
            return Flow(notes.ops, notes.values(outputs))

        return regions.record_unused(noted, examples)


class _Notes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self._kept: list[torch.Tensor] = []  # So that each id stays its tensor's own.

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if outputs := self.values(args[0] if name == "__setitem__" else result):
            along: Any = ()
            if name in _ALONG_AN_AXIS:
                named = [x for key, x in (kwargs or {}).items() if key in ("dim", "dims", "axis")]
                axes = keras.tree.flatten([-1, *args[1:], *named][-1])
                along = [outputs[0].shape[axis] for axis in axes if type(axis) is int]
            inputs = self.values([args, kwargs])
            if name.strip("_") in _ARITHMETIC:
                inputs += [Value(None, (), True, x) for x in args if type(x) in (int, float)]
            self.ops.append(Op(name, inputs, outputs, _ROLES.get(name, Role.OTHER), along))
        return result

    def values(self, structure: Any) -> list[Value]:
        tensors = [x for x in keras.tree.flatten(structure) if isinstance(x, torch.Tensor)]
        self._kept += tensors
        return [Value(id(x), _shape(x), x.is_floating_point()) for x in tensors]


def _shape(x: torch.Tensor) -> tuple:
    return tuple(None if isinstance(n, torch.SymInt) else int(n) for n in x.shape)
