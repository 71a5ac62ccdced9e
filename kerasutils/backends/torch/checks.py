"""Failing at run time on torch."""

import math
from typing import Any

import torch
from keras import ops
from torch import Tensor

from kerasutils.backends.portable import checks
from kerasutils.backends.torch import internals
from kerasutils.backends.torch.internals import is_exporting
from kerasutils.backends.torch.values import is_recording
from kerasutils.backends.trace import current_target


class Checks(checks.Checks):
    def any(self, pred: Any) -> Tensor:
        return super().any(ops.convert_to_tensor(pred) if isinstance(pred, bool) else pred)

    def raise_if(self, failed: Tensor, message: str) -> Tensor | None:
        if not is_recording():  # Under `vmap` or `torch.compile`, the value is there to be read.
            if internals.unbatched(failed).any():
                raise ValueError(message)
            return None
        if is_exporting() and current_target().has_assertions:
            internals.assert_true(~failed, message)
        return super().raise_if(failed, message)

    def spoil(self, x: Any, failed: Tensor) -> Tensor:
        x = x if isinstance(x, Tensor) else ops.convert_to_tensor(x)
        if x.dtype is torch.bool:
            return x & ~failed
        if x.is_floating_point() or x.is_complex():
            return x * torch.where(failed, math.nan, 1.0).to(x.dtype)
        extreme = checks.extreme_of(str(x.dtype).removeprefix("torch."))
        return torch.where(failed, torch.full((), extreme, dtype=x.dtype, device=x.device), x)
