"""Copying a model's variables on torch."""

from collections.abc import Callable

import torch

from kerasutils.backends.types import Tensor
from kerasutils.callbacks import portable


@torch.no_grad()
def _copies_and_sums(values: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    sums = [x.sum(dtype=torch.float32) for x in values if x.is_floating_point()]
    return [x.clone() for x in values], torch.stack(sums) if sums else torch.zeros(0)


class Fitting(portable.Fitting):
    def copier(self) -> Callable[[list[Tensor]], tuple[list[Tensor], Tensor]]:
        return _copies_and_sums
