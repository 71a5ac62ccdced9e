"""What `torch.export` or its ONNX converter gets wrong: overridden as it is traced, or after.

Each fault has a strict xfail on the bare exporter in tests/export/test_converter_faults.py.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.traceback import annotate
from torch.nn import functional

from kerasutils._compat.frames import layer_methods
from kerasutils.backends import onnx_ops
from kerasutils.backends.torch.internals import write_count
from kerasutils.backends.types import Size, Tensor
from kerasutils.export._torch.internals import retyped

LAYER_KEY = "kerasutils_layer"  # Under this, a node's annotations name its layer.

_ON_SIZES: dict[str, Callable] = {
    **{x: getattr(operator, x) for x in ("add", "sub", "mul", "floordiv", "lt", "le", "gt", "ge")},
    "less": operator.lt,
    "greater": operator.gt,
}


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


class Overrides(torch.overrides.TorchFunctionMode):
    """A context in which the ops that Keras calls keep sizes and positions dynamic."""

    def __init__(self) -> None:
        super().__init__()
        # `dim_size` and Keras's `slice` put sizes into tensors, and torch would take what comes
        # out again for data. This holds, by id, each such tensor and its numbers.
        self._sizes: dict[int, tuple[Tensor, Any]] = {}
        self._overrides = _OVERRIDES | (_ONNX_OVERRIDES if onnx_ops.can_record() else {})
        self._overrides |= {torch.narrow: self._narrow, torch.Tensor.__getitem__: self._index}
        self._overrides |= {torch.Tensor.__bool__: self._truth}

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        override, kwargs = self._overrides.get(function, function), kwargs or {}
        if onnx_ops.can_record() and function.__name__ != "__get__":
            with annotate({LAYER_KEY: next((layer.name for layer, _ in layer_methods()), "")}):
                result = override(*args, **kwargs)
        else:
            result = override(*args, **kwargs)
        sizes = (
            None if kwargs.keys() - {"dtype", "device"} else self._sizes_given_by(function, *args)
        )
        if (
            sizes is not None
            and isinstance(result, torch.Tensor)
            and not result.is_floating_point()
        ):
            self._sizes[id(result)] = result, sizes
        return _for_keras(result)

    def _sizes_given_by(self, function: Callable, source: Any = None, *others: Any) -> Any:
        if function is torch.as_tensor:
            is_short = isinstance(source, np.ndarray) and source.ndim == 1 and len(source) < 16
            numbers = source.tolist() if is_short else source
            return numbers if type(numbers) is int or _are_sizes(numbers) else None
        # A start may be data, beside lengths that are not.
        if function is torch.stack and not others:
            return [self._as_size(x) for x in source]
        if function is torch.full:
            return others[0] if source == () and _are_sizes(others) and others else None
        if (sizes := self._sizes_in(source)) is None or function is torch.Tensor.to:
            return sizes
        if isinstance(sizes, int | torch.SymInt):
            compute = _ON_SIZES.get(function.__name__.strip("_"))
            operands = list(map(self._as_size, others))
            return compute(sizes, *operands) if compute and _are_sizes(operands) else None
        is_pick = function is torch.Tensor.__getitem__ and type(others[0]) is int
        return sizes[others[0]] if is_pick and _are_sizes([sizes[others[0]]]) else None

    def _sizes_in(self, x: Any) -> Any:
        return self._sizes[id(x)][1] if id(x) in self._sizes and not write_count(x) else None

    def _as_size(self, x: Any) -> Any:
        return size if isinstance(size := self._sizes_in(x), int | torch.SymInt) else x

    def _truth(self, x: Tensor) -> bool:
        """A stock `while_loop` makes a tensor of its counter, though no data goes into that."""
        return known if isinstance(known := self._sizes_in(x), bool) else bool(x)

    def _index(self, x: Tensor, key: Any) -> Tensor:
        def with_sizes(part: Any) -> Any:
            is_slice = isinstance(part, slice)
            return (
                slice(*map(self._as_size, (part.start, part.stop, part.step))) if is_slice else part
            )

        return x[tuple(map(with_sizes, key)) if type(key) is tuple else with_sizes(key)]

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


def _divide(input: Any, other: Any, **options: Any) -> Tensor:
    """The processor traps if the lowest integer is divided by -1, and rounded toward zero."""
    is_signed = getattr(other, "dtype", None) in (torch.int32, torch.int64)
    if options.get("rounding_mode") != "trunc" or not is_signed:
        return torch.div(input, other, **options)
    sign = torch.where(other == -1, other, 1)
    return torch.div(input, other * sign, **options) * sign


DIVISIONS = dict.fromkeys((torch.div, torch.divide, torch.Tensor.div, torch.Tensor.divide), _divide)


def _accurate(name: str, input: Tensor) -> Tensor:
    """The ONNX converter's `erfc` is zero from 4 on, and its `expm1` and `log1p` near zero."""
    return onnx_ops.record_like(name, input if input.is_floating_point() else input.float())


def _remainder(input: Any, other: Any) -> Tensor:
    """The converter computes `x - floor(x / y) * y`, which loses the digits of a large float."""
    if not (isinstance(input, torch.Tensor) and torch.result_type(input, other).is_floating_point):
        return torch.remainder(input, other)
    dtype = torch.result_type(input, other)
    operands = (_as_tensor(x, dtype, input.device) for x in (input, other))
    return onnx_ops.record_like("FloorMod", *torch.broadcast_tensors(*operands))


def _logaddexp(log_of_base: float, input: Tensor, other: Tensor) -> Tensor:
    """The converter exponentiates both as they are, and so overflows or underflows."""
    gap = torch.where(input == other, 0, (input - other).abs())  # Two infinities have none.
    return torch.maximum(input, other) + functional.softplus(-gap * log_of_base) / log_of_base


def _hypot(input: Tensor, other: Tensor) -> Tensor:
    low, high = (pick(input.abs(), other.abs()) for pick in (torch.minimum, torch.maximum))
    return high * torch.sqrt(1 + torch.where(low == high, 1, low / high) ** 2)


def _without_nan(pick: Callable, input: Tensor, other: Tensor) -> Tensor:
    return torch.where(
        input != input, other, torch.where(other != other, input, pick(input, other))
    )


def _each(value: Any, rank: int) -> list[Size]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * (rank // len(values))


def _same_widths(x: Tensor, kernel: Any, stride: Any, padding: Any) -> list[Size] | None:
    """Give the widths for `pad`, if `padding` is Keras's "same" and depends on a size.

    Keras hands the padding to the pooling when it is even at the example's size, which fixes it.
    """
    rank, widths = len(x.shape) - 2, list[Size]()
    if not any(isinstance(before, torch.SymInt) for before in _each(padding, rank)):
        return None
    options = (_each(values, rank) for values in (kernel, stride or kernel, padding))
    for size, window, step, before in zip(x.shape[2:], *options, strict=True):
        total = torch.sym_max(0, ((size + step - 1) // step - 1) * step + window - size)
        if not statically_known_true(before == total // 2):
            return None
        widths[:0] = before, total - before
    return widths


def _average(
    pool: Callable,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *rest: Any,
    **options: Any,
) -> Tensor:
    if (widths := _same_widths(input, kernel_size, stride, padding)) is None:
        return pool(input, kernel_size, stride or kernel_size, padding, *rest, **options)
    ones = torch.ones_like(input[:1, :1])
    padded = [functional.pad(x, widths) for x in (input, ones)]
    sums, counts = (pool(x, kernel_size, stride or kernel_size, 0) for x in padded)
    return sums / counts


def _maximum(
    pool: Callable,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *rest: Any,
    **options: Any,
) -> Tensor:
    if (widths := _same_widths(input, kernel_size, stride, padding)) is not None:
        input, padding = functional.pad(input, widths, value=-torch.inf), 0
    return pool(input, kernel_size, stride or kernel_size, padding, *rest, **options)


def _as_2d(pool: Callable) -> Callable:
    """torch's poolings over one axis fix their input's sizes, and those over two do not."""

    def pool_1d(
        x: Tensor, kernel: Any, stride: Any, padding: Any, *rest: Any, **options: Any
    ) -> Tensor:
        sizes = [[neutral, *_each(n, 1)] for neutral, n in ((1, kernel), (1, stride), (0, padding))]
        return pool(x.unsqueeze(-2), *sizes, *rest, **options).squeeze(-2)

    return pool_1d


_OVERRIDES: dict[Callable, Callable] = {
    torch.as_tensor: _as_tensor,
    torch.take_along_dim: _take_along_dim,
    torch.Tensor.take_along_dim: _take_along_dim,
    torch.Tensor.to: _to,
    **DIVISIONS,
    functional.avg_pool1d: functools.partial(_average, _as_2d(functional.avg_pool2d)),
    functional.avg_pool2d: functools.partial(_average, functional.avg_pool2d),
    functional.avg_pool3d: functools.partial(_average, functional.avg_pool3d),
    functional.max_pool1d: functools.partial(_maximum, _as_2d(functional.max_pool2d)),
    functional.max_pool2d: functools.partial(_maximum, functional.max_pool2d),
    functional.max_pool3d: functools.partial(_maximum, functional.max_pool3d),
}
_ONNX_BY_NAME: dict[str, Callable] = {
    "remainder": _remainder,
    "__mod__": _remainder,
    "logaddexp": functools.partial(_logaddexp, 1.0),
    "logaddexp2": functools.partial(_logaddexp, math.log(2)),
    # The converter lacks these three.
    "hypot": _hypot,
    "fmax": functools.partial(_without_nan, torch.maximum),
    "fmin": functools.partial(_without_nan, torch.minimum),
}
_ONNX_BY_NAME |= {x.lower(): functools.partial(_accurate, x) for x in ("Erfc", "Expm1", "Log1p")}
_ONNX_OVERRIDES = {
    getattr(owner, name): override
    for name, override in _ONNX_BY_NAME.items()
    for owner in (torch, torch.special, torch.Tensor)
    if hasattr(owner, name)
}


def rewrite_graph(module: torch.fx.GraphModule) -> None:
    """Rewrite one graph of an exported program, in place."""
    aten = torch.ops.aten
    # The converter promotes the operands' types only for the short names.
    short = {
        "greater": "gt",
        "greater_equal": "ge",
        "less": "lt",
        "less_equal": "le",
        "not_equal": "ne",
    }
    aliases = {getattr(aten, a).Tensor: getattr(aten, b).Tensor for a, b in short.items()}
    for node in module.graph.nodes:
        node.target = aliases.get(node.target, node.target)
        if node.target is aten.mean.dim and node.args[1] is None:
            # The converter writes a mean over all axes that onnxruntime refuses.
            node.update_arg(1, list(range(node.args[0].meta["val"].ndim)))
        if (
            node.target is aten.squeeze.dim
            and node.meta["val"].ndim == node.args[0].meta["val"].ndim
        ):
            # torch leaves an axis alone unless its size is 1. The converter always removes it.
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
        if node.target in (aten.sort.stable, aten.argsort.stable):
            # The converter lacks these two, and ONNX's sort is stable anyway.
            node.target = node.target.overloadpacket.default
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != "stable"}
        if node.target in (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default):
            _pad_before(node)
        if node.target is aten.conv3d.default and (*node.args, None)[2] is None:
            _add_bias(node)
    module.recompile()


def _pad_before(convolution: torch.fx.Node) -> None:
    """Move a padding that depends on a size out of a convolution, where ONNX needs a constant.

    Keras pads "same" in that way when the total is even. Here an odd one gets its due too.
    """
    padding: Any = convolution.args[4] if len(convolution.args) > 4 else ()
    if not any(isinstance(before, torch.fx.Node) for before in padding):
        return
    graph, widths = convolution.graph, []
    with graph.inserting_before(convolution):
        for before in reversed(padding):
            is_half = getattr(before, "target", None) is operator.floordiv and before.args[1] == 2
            rest = (before.args[0], before) if is_half else None
            widths += [before, graph.call_function(operator.sub, rest) if rest else before]
        pad = torch.ops.aten.constant_pad_nd.default
        convolution.update_arg(0, graph.call_function(pad, (convolution.args[0], widths)))
    convolution.update_arg(4, [0] * len(padding))


def _add_bias(convolution: torch.fx.Node) -> None:
    """In three dimensions, the converter makes up a missing bias in the wrong shape."""
    x, kernel, *others = convolution.args
    with convolution.graph.inserting_before(convolution):
        size = [kernel.meta["val"].shape[0]]
        bias = convolution.graph.call_function(torch.ops.aten.new_zeros.default, (kernel, size))
    with kernel.meta["val"].fake_mode:
        bias.meta["val"] = kernel.meta["val"].new_zeros(size)
    convolution.args = (x, kernel, bias, *others[1:])
