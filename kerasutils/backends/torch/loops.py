"""torch has a loop of its own only in an exported program."""

from collections.abc import Callable
from typing import Any

import torch

from kerasutils.backends.portable import loops
from kerasutils.backends.portable.loops import Flat, Step
from kerasutils.backends.torch import regions
from kerasutils.backends.torch.internals import is_exporting, unbatched
from kerasutils.backends.torch.runtime import is_recording
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Size, Tensor


class Loops(loops.Loops):
    def is_tracing(self) -> bool:
        return is_recording()

    def has_loops(self) -> bool:
        # Only `export_model` turns the recorded regions into loops.
        return is_exporting() and current_target().is_export and current_target().has_control_flow

    def abstract_eval(self, function: Callable[[Flat], Any], examples: Flat) -> None:
        regions.record_unused(function, examples)

    def dry_run(self, step: Step, arguments: Flat) -> Flat:
        return regions.record_unused(step, arguments)

    def records_gradients(self) -> bool:
        return torch.is_grad_enabled()

    def may_be_true(self, pred: Tensor) -> bool | None:
        return None if is_recording() else bool(unbatched(pred).any())

    def repeat(self, step: Step, carry: Flat, max_steps: Size | None = None) -> Flat:
        return regions.record_loop(step, carry)
