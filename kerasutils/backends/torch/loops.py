"""torch has a loop of its own only in an exported program."""

from collections.abc import Callable
from typing import Any

import torch

from kerasutils.backends.portable import loops
from kerasutils.backends.portable.loops import Flat, Step
from kerasutils.backends.target import current_target
from kerasutils.backends.torch import regions
from kerasutils.backends.torch.internals import is_exporting
from kerasutils.backends.torch.values import is_recording
from kerasutils.backends.types import Size, Tensor


class Loops(loops.Loops):
    def is_tracing(self) -> bool:
        return is_recording()

    def has_loops(self) -> bool:
        # Only `export_model` turns the recorded regions into loops.
        return is_exporting() and current_target().is_export and current_target().has_control_flow

    shorter = staticmethod(torch.sym_min)

    def sketch(self, function: Callable[[Flat], Any], examples: Flat) -> None:
        regions.record_unused(function, examples)

    def dry_run(self, step: Step, arguments: Flat) -> Flat:
        return regions.record_unused(step, arguments)

    def repeat(self, step: Step, carry: Flat, most: Size | None = None) -> Flat:
        return regions.record_loop(step, carry)

    # Keras's forms of these would narrow 64-bit types.
    unstack, stack = staticmethod(torch.unbind), staticmethod(torch.stack)
    concatenate = staticmethod(torch.cat)

    def take(self, stack: Tensor, index: Tensor) -> Tensor:
        return stack.index_select(0, index.reshape(1)).squeeze(0)

    def put(self, stack: Tensor, index: Tensor, value: Tensor) -> Tensor:
        return torch.index_put(stack, [index.reshape(1).long()], value[None])
