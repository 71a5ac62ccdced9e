"""Standing between a branch and the tensors that it reads from outside.

When torch records or vectorizes a conditional, both branches run, so neither may affect the other.
"""

from collections.abc import Callable
from typing import Any

import keras
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kerasutils.backends.torch.internals import is_batched, write_count


class Boundary(TorchFunctionMode):
    """Inside this context, ops see `enter(x)` in place of each tensor `x` from outside."""

    def __init__(self, enter: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._enter = enter
        # Pairs of a tensor and its stand-in. The tensor is kept, so that its id stays its own.
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}
        self._originals: dict[int, Tensor] = {}

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*self._inside(args), **self._inside(kwargs or {}))
        for x in result if isinstance(result, list | tuple) else [result]:
            if isinstance(x, Tensor):
                self._pairs.setdefault(id(x), (x, x))
        # An op that returns its input must still do so, since Keras keeps a mask on that object.
        return self._originals.get(id(result), result)

    def written(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Give the tensors whose stand-ins were changed in place, with those stand-ins, by id."""
        pairs = self._pairs.items()
        return {key: (x, own) for key, (x, own) in pairs if own is not x and write_count(own)}

    def _inside(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self._inside, x))
        if type(x) is dict:
            return {key: self._inside(value) for key, value in x.items()}
        x = x.value if isinstance(x, keras.Variable) else x
        if not isinstance(x, Tensor):
            return x
        if id(x) not in self._pairs:
            own = self._enter(x)
            self._pairs[id(x)], self._originals[id(own)] = (x, own), x
        return self._pairs[id(x)][1]


def gradient_gate(is_taken: Tensor) -> Boundary:
    """Let a gradient out of a branch only where it is taken: zero times its NaN is still NaN."""

    def enter(x: Tensor) -> Tensor:
        # A tensor of `vmap` does not say whether it needs a gradient.
        if x.is_floating_point() and (x.requires_grad or is_batched(x)):
            return torch.where(is_taken, x, x.detach())
        return x

    return Boundary(enter)
