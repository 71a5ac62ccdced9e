"""Running the live model on torch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kerasutils.export import portable
from kerasutils.export._torch.overrides import DIVISIONS
from kerasutils.export.portable import Work


class _Meter(torch.overrides.TorchFunctionMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        function = DIVISIONS.get(function, function)
        if isinstance(result := function(*args, **kwargs or {}), torch.Tensor):
            self._work.add_step(result.numel())
        return result


class Reference(portable.Reference):
    @contextlib.contextmanager
    def metering(self, work: Work) -> Iterator[None]:
        with torch.no_grad(), contextlib.nullcontext() if work.is_unlimited else _Meter(work):
            yield
