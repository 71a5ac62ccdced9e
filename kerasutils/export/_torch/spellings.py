"""Equal forms of the ops that Keras uses, for those that `torch.export` or ONNX would get wrong.

Each has a strict xfail on the bare exporter in tests/export/test_converter_faults.py.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.traceback import annotate

from kerasutils._compat.frames import layer_methods
from kerasutils.backends import onnx_ops
from kerasutils.backends.torch.internals import write_count
from kerasutils.backends.types import Size, Tensor
from kerasutils.export._torch import pooling
from kerasutils.export._torch.internals import retyped

LAYER_KEY = "kerasutils_layer"  # Under this, a node's annotations name its layer.


class _KerasSize(torch.SymInt):
    """A dynamic size that `ops.arange` takes. Keras gets a dtype from a type's `name`."""

    name = "int32"


def _for_keras(x: Any) -> Any:
    if isinstance(x, torch.Size):
        return torch.Size(map(_for_keras, x))
    return retyped(x, _KerasSize) if type(x) is torch.SymInt else x


def _stays_for_keras(name: str) -> None:
    method = getattr(torch.SymInt, name)
    setattr(_KerasSize, name, lambda *operands: _for_keras(method(*operands)))


for _name in ("add", "sub", "mul", "floordiv", "mod", "pow"):
    _stays_for_keras(f"__{_name}__")
    _stays_for_keras(f"__r{_name}__")
_stays_for_keras("__neg__")


class Respelling(torch.overrides.TorchFunctionMode):
    """A context in which the ops that Keras calls keep sizes and positions dynamic."""

    def __init__(self) -> None:
        super().__init__()
        # Keras puts the sizes of a slice into a tensor, and takes them out again. This holds, by
        # id, each such tensor and its numbers.
        self._sizes: dict[int, tuple[Tensor, Any]] = {}
        self._spellings = _SPELLINGS | (_ONNX_SPELLINGS if onnx_ops.can_record() else {})
        self._spellings |= {torch.narrow: self._narrow}

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        spelling, kwargs = self._spellings.get(function, function), kwargs or {}
        if onnx_ops.can_record() and function.__name__ != "__get__":
            with annotate({LAYER_KEY: next((layer.name for layer, _ in layer_methods()), "")}):
                result = spelling(*args, **kwargs)
        else:
            result = spelling(*args, **kwargs)
        sizes = self._sizes_given_by(function, *args)
        if sizes is not None and not result.is_floating_point():
            self._sizes[id(result)] = result, sizes
        return _for_keras(result)

    def _sizes_given_by(self, function: Callable, source: Any = None, *others: Any) -> Any:
        if function is torch.as_tensor:
            is_short = isinstance(source, np.ndarray) and source.ndim == 1 and len(source) < 16
            numbers = source.tolist() if is_short else source
            return numbers if _are_sizes(numbers) else None
        if (sizes := self._sizes_in(source)) is None or function is torch.Tensor.to:
            return sizes
        is_pick = function is torch.Tensor.__getitem__ and type(others[0]) is int
        return sizes[others[0]] if is_pick else None

    def _sizes_in(self, x: Any) -> Any:
        return self._sizes[id(x)][1] if id(x) in self._sizes and not write_count(x) else None

    def _narrow(self, input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
        """`torch.export` needs the value of a start or a length that is a tensor."""
        length = length if (known := self._sizes_in(length)) is None else known
        if not isinstance(start, torch.Tensor) or isinstance(length, torch.Tensor):
            return torch.narrow(input, dim, start, length)
        if statically_known_true(length == input.shape[dim]):
            return input
        start = torch.where(start < 0, start + input.shape[dim], start)
        return input.index_select(dim, torch.arange(length, device=input.device) + start)


def _are_sizes(x: Any) -> bool:
    return isinstance(x, list | tuple) and all(isinstance(n, int | torch.SymInt) for n in x)


def _as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """`torch.as_tensor` fixes a dynamic size at the example's."""

    def scalar(size: Size) -> Tensor:
        return torch.full((), size, dtype=dtype or torch.int64, device=device)

    if isinstance(data, torch.SymInt):
        return scalar(data)
    if _are_sizes(data) and any(isinstance(n, torch.SymInt) for n in data):
        return torch.stack(list(map(scalar, data)))
    return torch.as_tensor(data, dtype=dtype, device=device)


def _to(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Keras converts every operand, and each needless conversion would be two more nodes."""
    wanted = [*args, *kwargs.values()]
    is_needless = all(y is x.dtype or str(y) == str(x.device) for y in wanted)
    return x if is_needless else x.to(*args, **kwargs)


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`torch.take_along_dim` fixes every size at the example's."""
    if dim is None:
        input, indices, dim = input.reshape(-1), indices.reshape(-1), 0
    size, dim = input.shape[dim], dim % input.ndim
    others = torch.broadcast_shapes(*(x.shape[:dim] + x.shape[dim + 1 :] for x in (input, indices)))
    input, indices = (x.expand(*others[:dim], -1, *others[dim:]) for x in (input, indices))
    return torch.gather(input, dim, torch.where(indices < 0, indices + size, indices))


def _accurate(name: str, input: Tensor) -> Tensor:
    """The ONNX converter's `erfc` is zero from 4 on, and its `expm1` and `log1p` near zero."""
    return onnx_ops.record_like(name, input if input.is_floating_point() else input.float())


_SPELLINGS: dict[Callable, Callable] = {
    torch.as_tensor: _as_tensor,
    torch.take_along_dim: _take_along_dim,
    torch.Tensor.take_along_dim: _take_along_dim,
    torch.Tensor.to: _to,
    **pooling.SPELLINGS,
}
_ONNX_SPELLINGS: dict[Callable, Callable] = {
    getattr(owner, name.lower()): functools.partial(_accurate, name)
    for name in ("Erfc", "Expm1", "Log1p")
    for owner in (torch, torch.special, torch.Tensor)
}
