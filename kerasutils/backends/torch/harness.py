"""Compiling and differentiating a layer under test, on torch."""

import contextlib
from collections.abc import Callable, Iterator

import keras
import torch

from kerasutils.backends.portable import harness
from kerasutils.backends.portable.harness import Compiled, Compiler, FlatFunction
from kerasutils.backends.types import Tensor


def _compile(function: FlatFunction, variables: list[keras.Variable]) -> Compiled:
    return Compiled(torch.compile(function), draws_differently=lambda: True)


class Harness(harness.Harness):
    has_gradients = True
    optional_compilers = (Compiler("`torch.compile`", True, _compile),)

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

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            torch.manual_seed(seed)
            with torch.inference_mode(False), torch.enable_grad():
                yield
