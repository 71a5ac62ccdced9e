"""Control flow on torch, which is plain Python unless the ops are being recorded."""

from collections.abc import Callable
from typing import Any

import keras
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import wrap_torch_function

from kerasutils._compat.keras_internals import in_shape_inference
from kerasutils.backends import backend
from kerasutils.backends.portable import control
from kerasutils.backends.torch import regions
from kerasutils.backends.torch.internals import is_batched, is_exporting, is_tracing
from kerasutils.backends.torch.runtime import is_recording, is_traced
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Conditional, Outcome

# Some builds of torch have no `distributed`.
is_distributed = getattr(torch.distributed, "is_initialized", bool)


class Control(control.Control):
    @staticmethod
    def eager_truth(pred: Any) -> bool | None:
        if type(pred) is not Tensor or is_tracing() or is_exporting() or in_shape_inference():
            return None
        # `torch.compile` warns of every call of `item`. See also `waits_for_every_gradient`.
        if is_dynamo_compiling() or is_distributed():
            return None
        try:
            value = pred.item()
        except RuntimeError:  # A meta tensor, or not one element. Asking first would cost more.
            return None
        return bool(value) if isinstance(value, int) else None

    def read_together(self, preds: list[Any]) -> list[Any]:
        known = {
            id(x): x.reshape(())
            for x in preds
            if type(x) is Tensor and x.dtype is torch.bool and not backend.values.is_symbolic(x)
            if x.numel() == 1
        }
        if len(known) < 2 or len({x.device for x in known.values()}) > 1:
            return preds
        values = dict(zip(known, torch.stack(list(known.values())).tolist(), strict=True))
        return [values.get(id(x), x) for x in preds]

    def is_traced(self, pred: Tensor) -> bool:
        return is_traced(pred)

    def cond(self, conditional: Conditional) -> Outcome:
        pred = conditional.pred
        if is_exporting():
            # Only `export_model` goes on to replace the selects, and needs them as one op.
            target = current_target()
            is_outlined = target.is_export and target.has_control_flow
            select = torch.where if is_outlined else backend.ops.select
            return regions.record_cond(conditional, select)
        if is_batched(pred) and torch.is_grad_enabled():
            true, false = _gated(conditional.true_fn, pred), _gated(conditional.false_fn, ~pred)
            conditional = conditional._replace(true_fn=true, false_fn=false)
        return super().cond(conditional)

    def omits_unused_gradients(self) -> bool:
        return torch.is_grad_enabled() and not is_recording()

    def waits_for_every_gradient(self) -> bool:
        if not (is_distributed() and self.omits_unused_gradients()):
            return False
        return not isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)

    @staticmethod
    @wrap_torch_function(lambda tensors: tensors)
    def together(tensors: list[Tensor]) -> list[Tensor]:
        return tensors


def _gated(branch: Callable[[], Outcome], is_taken: Tensor) -> Callable[[], Outcome]:
    """Let a gradient out of a branch only where it is taken: zero times its NaN is still NaN."""

    def enter(x: Tensor) -> Tensor:
        # A tensor of `vmap` does not say whether it needs a gradient.
        has_gradient = x.is_floating_point() and (x.requires_grad or is_batched(x))
        return torch.where(is_taken, x, x.detach()) if has_gradient else x

    def run() -> Outcome:
        with regions.Boundary(enter):
            return branch()

    return run
