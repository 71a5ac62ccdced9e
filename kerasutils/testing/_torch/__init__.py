"""Compiling a layer under test, on torch."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import torch

from kerasutils.backends import backend
from kerasutils.backends.portable.loops import NeedsLoops
from kerasutils.backends.trace import targeting
from kerasutils.backends.types import ExportInput
from kerasutils.export.portable import Export
from kerasutils.testing import portable
from kerasutils.testing._torch.internals import traced_without_guards
from kerasutils.testing.portable import Compiled, Compiler, FlatFunction


def _compile(function: FlatFunction, variables: list[keras.Variable]) -> Compiled:
    # Past eight compilations of one function, torch quietly runs it eagerly. Keras's functions are
    # shared by all layers, so a check must neither count toward that limit nor run into it.
    has_isolation = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    isolation: dict[str, Any] = {"isolate_recompiles": True} if has_isolation else {}
    # With this option it draws the very numbers that an eager call draws.
    return Compiled(torch.compile(function, options={"fallback_random": True}, **isolation))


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

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            torch.manual_seed(seed)
            with torch.inference_mode(False), torch.enable_grad():
                yield
