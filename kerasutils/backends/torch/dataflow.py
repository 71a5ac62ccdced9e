"""Noting the calls of torch's functions as a flow of ops."""

from collections.abc import Callable
from typing import Any

import keras
import torch
from torch.overrides import TorchFunctionMode, wrap_torch_function

from kerasutils.backends.portable import dataflow
from kerasutils.backends.portable.dataflow import Flow, Op, Role, Value
from kerasutils.backends.portable.loops import Flat
from kerasutils.backends.torch import regions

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


class Dataflow(dataflow.Dataflow):
    def of(self, function: Callable[[Flat], Flat], examples: Flat) -> Flow:
        def noted(arguments: Flat) -> Flow:
            with _Notes() as notes:
                outputs = function(arguments)
            return Flow(notes.ops, notes.values(outputs))

        return regions.record_unused(noted, examples)

    @staticmethod
    @wrap_torch_function(lambda tensors: tensors)
    def together(tensors: Flat) -> Flat:
        return tensors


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
