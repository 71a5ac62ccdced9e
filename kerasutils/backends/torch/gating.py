"""Keeping a branch that is evaluated but not chosen out of the gradient.

Under `vmap`, both branches run and `where` picks. The loser gets a zero gradient, but zero times
its NaN is still NaN. So each tensor enters a branch through a gate that drops its gradient there.
"""

from collections.abc import Callable
from typing import Any

import keras
import torch
from torch.overrides import TorchFunctionMode

from kerasutils.backends.torch.internals import is_batched


class GradientGate(TorchFunctionMode):
    """Lets a gradient out of the ops run in this context only where `is_taken`."""

    def __init__(self, is_taken: torch.Tensor) -> None:
        super().__init__()
        self._is_taken = is_taken
        # What each tensor is inside the context. The tensor is kept, so that its id stays its own.
        self._inside: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*self._gated(args), **self._gated(kwargs or {}))
        for x in result if isinstance(result, list | tuple) else [result]:
            if isinstance(x, torch.Tensor):
                self._inside.setdefault(id(x), (x, x))
        return result

    def _gated(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self._gated, x))
        if type(x) is dict:
            return {key: self._gated(value) for key, value in x.items()}
        x = x.value if isinstance(x, keras.Variable) else x
        if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
            return x
        # A tensor of `vmap` does not say whether it needs a gradient.
        if id(x) not in self._inside and (x.requires_grad or is_batched(x)):
            self._inside[id(x)] = x, torch.where(self._is_taken, x, x.detach())
        return self._inside.get(id(x), (x, x))[1]
