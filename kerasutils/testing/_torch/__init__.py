"""Compiling a layer under test, on torch."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

from kerasutils._compat.frames import Place, user_place
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import NeedsLoops
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportInput, Tensor
from kerasutils.export.portable import Export
from kerasutils.testing import portable
from kerasutils.testing._torch.internals import (
    is_ending_a_functional_derivative,
    traced_without_guards,
)
from kerasutils.testing.portable import Compiled, Compiler, FlatFunction


def _compile(function: FlatFunction, variables: list[keras.Variable]) -> Compiled:
    # Past eight compilations of one function, torch quietly runs it eagerly. Keras's functions are
    # shared by all layers, so a check must neither count toward that limit nor run into it.
    has_isolation = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    isolation: dict[str, Any] = {"isolate_recompiles": True} if has_isolation else {}
    # With this option it draws the very numbers that an eager call draws.
    return Compiled(torch.compile(function, options={"fallback_random": True}, **isolation))


class _InnerGradients(torch.overrides.TorchFunctionMode):
    """Makes each detached gradient a leaf, so that its way to a loss shows."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[torch.Tensor, Place] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.numpy, torch.Tensor.__array__):  # These refuse our leaves.
            args = args[0].detach(), *args[1:]
        result = func(*args, **(kwargs or {}))
        is_detached = func is torch.autograd.grad and not kwargs["create_graph"]
        is_detached |= func is torch.Tensor.detach and is_ending_a_functional_derivative()
        if (is_detached or func == torch.Tensor.grad.__get__) and torch.is_grad_enabled():
            return keras.tree.map_structure(self._through_leaf, result)
        return result

    def _through_leaf(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or gradient.requires_grad:
            return gradient
        file, _, line = user_place().rpartition(":")
        self.leaves[leaf := gradient.detach().requires_grad_()] = Place(file, int(line))
        return leaf.clone()  # Autograd refuses writes to a leaf.


class Harness(portable.Harness):
    has_gradients = True
    optional_compilers = (Compiler("`torch.compile`", True, _compile),)

    def as_exported(self, function: FlatFunction, inputs: list[ExportInput]) -> FlatFunction:
        examples = [keras.ops.convert_to_tensor(x.example.copy()) for x in inputs]
        try:
            with torch.no_grad(), targeting(has_control_flow=False, has_assertions=False):
                return traced_without_guards(lambda tensors: function(tensors), examples)
        except NeedsLoops:  # An export is slower than a plain trace, but it has loops.
            return backend.part(Export).trace_for_all_sizes(function, inputs)

    def find_detached_gradient(self, loss: Callable[[], Tensor]) -> Place | None:
        with _InnerGradients() as inner:
            value = loss()
        if not (inner.leaves and value.requires_grad):
            return None
        found = torch.autograd.grad(value, list(inner.leaves), allow_unused=True)
        used = zip(inner.leaves.values(), found, strict=True)
        return next((place for place, slope in used if slope is not None and slope.any()), None)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            torch.manual_seed(seed)
            with torch.inference_mode(False), torch.enable_grad():
                yield
