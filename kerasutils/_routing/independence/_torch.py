"""Noting the calls of torch's functions, for the proof that rows are independent."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import torch
from torch.overrides import TorchFunctionMode, wrap_torch_function

from kerasutils._compat.patching import swapped
from kerasutils._routing.independence import proof
from kerasutils._routing.independence.proof import Kind, Op, Value, merged
from kerasutils._routing.independence.watching import check_len, note_slices, watched
from kerasutils.backends import backend
from kerasutils.backends.portable.loops import Flat, Step
from kerasutils.backends.torch import regions
from kerasutils.backends.types import Size

_ON_IMAGES = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d grid_sample group_norm
    interpolate max_pool1d max_pool2d max_pool3d pixel_shuffle pixel_unshuffle prelu stft unfold
"""
_ON_MATRICES = """
    det fft_fft2 fft_ifft2 linalg_cholesky linalg_det linalg_eigh linalg_inv linalg_qr linalg_solve
    linalg_svd scaled_dot_product_attention tril triu
"""
_RECURRENT = "gru lstm rnn_relu rnn_tanh"
# The argument that names the axis is the second of the first functions, and the third of the rest.
_DIM_SECOND = """
    argsort cummax cummin cumprod cumsum flip gather glu index_select log_softmax logcumsumexp
    scatter scatter_add softmax sort
"""
_DIM_THIRD = "diff fft_fft fft_ifft fft_irfft fft_rfft normalize roll take_along_dim topk"
_FILLING = "full new_full normal randint"  # These take numbers besides their sizes.
_SIZED = f"""
    broadcast_to empty expand new_empty new_ones new_zeros ones rand randn repeat repeat_interleave
    tile zeros {_FILLING}
"""
# Besides these, all the functions that torch tags as pointwise are batched.
_KINDS = proof.kinds(
    batched=f"""
    absolute and arccos arccosh arcsin arcsinh arctan arctan2 arctanh divide floor_divide floordiv
    greater greater_equal hardswish imag invert isclose less less_equal log_sigmoid lshift mod
    multiply negative not_equal or radd rdiv real rfloordiv rmod rmul ror rpow rshift rsub rtruediv
    softsign special_erf special_expit subtract tanhshrink truediv xor
    as_tensor bool contiguous copy cpu cuda data detach double float half int long tensor to type
    type_as bernoulli dropout empty_like fill full_like ones_like rand_like randn_like zero
    zeros_like argmax argmin count_nonzero linalg_norm linalg_vector_norm logsumexp mean median
    nansum norm prod std sum var bmm bucketize einsum embedding layer_norm linear matmul one_hot
    rms_norm tensordot T cat chunk concat concatenate getitem mT moveaxis movedim narrow pad permute
    select setitem split squeeze stack swapaxes t tensor_split transpose unbind unsqueeze
    binary_cross_entropy binary_cross_entropy_with_logits complex cross_entropy diagonal
    hstack inner linalg_cross multinomial quantile rot90 searchsorted standard_gamma
    {_ON_IMAGES} {_ON_MATRICES} {_RECURRENT} {_DIM_SECOND} {_DIM_THIRD}
    """,
    broadcast=f"broadcast_tensors expand_as {_SIZED}",
    extreme="all amax amin any max min",
    reshape="flatten ravel reshape unflatten view",
)
_MOVES = "as_tensor expand getitem long reshape to unsqueeze"
_HOST_READS = ["array", "bool", "float", "index", "int", "item", "numpy", "tolist"]


class Reader(proof.Reader):
    def trace(self, function: Step, examples: Flat, rows: int) -> list[Value]:
        def noted(copies: Flat) -> list[Value]:
            arguments = [x.new_zeros((rows, *x.shape[1:])) for x in copies]
            with _Notes(arguments) as notes:
                outputs = function(arguments)
            return [merged("return", [notes.value(y)], notes.escaped) for y in outputs]

        # `at` is made of these two, which flatten the leading axes. So each is noted as one op.
        with _as_one_op("gather"), _as_one_op("scatter"):
            return regions.record_unused(noted, examples)

    def most_rows(self, count: Size, longest_slice: int) -> int:
        if torch.is_tensor(count):  # `torch.jit.trace` really computes what it traces.
            return max(int(count), longest_slice + 1, 256)
        return super().most_rows(count, longest_slice)


def _as_one_op(name: str) -> AbstractContextManager:
    method = getattr(type(backend.ops), name).__get__(backend.ops)
    return swapped(backend.ops, name, wrap_torch_function(lambda x, *_: (x,))(method))


class _Notes(TorchFunctionMode):
    def __init__(self, arguments: Flat) -> None:
        super().__init__()
        # Each tensor is kept, so that its id stays its own.
        self._values = {id(x): (x, Value(_shape(x), position=i)) for i, x in enumerate(arguments)}
        self.escaped: list[Value] = []  # What may reach any result: through Python, or a view.

    def value(self, x: torch.Tensor) -> Value:
        return self._values.setdefault(id(x), (x, Value(_shape(x), captured=x)))[1]

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        result = function(*args, **kwargs)
        args = (kwargs.pop("input"), *args) if "input" in kwargs else args
        name = getattr(function, "__name__", "")
        if name == "__get__":  # A property, such as `T`.
            name = getattr(function, "__self__").__name__  # noqa: B009
        if name.startswith("__i") and hasattr(torch.Tensor, "__r" + name[3:]):
            name = name[3:-1]  # `__iadd__` is `add_`.
        is_write = name == "__setitem__" or (name.endswith("_") and not name.startswith("_"))
        is_write = is_write or bool(kwargs.get("inplace")) or kwargs.get("out") is not None
        if (name := name.strip("_")) in ("getitem", "setitem") and type(args[1]) is not tuple:
            args = args[0], (args[1],), *args[2:]
        if name in ("shape", "size", "numel", "nelement", "len") and not torch.jit.is_tracing():
            return check_len(result) if name == "len" else watched(result)
        if name in ("getitem", "setitem"):
            note_slices(args[1])
        elif name in ("split", "tensor_split"):
            note_slices(tuple(map(slice, keras.tree.flatten([args[1:], kwargs]))))
        listed = result if isinstance(result, list | tuple) else [result]
        outputs = [args[0]] if name == "setitem" else list(filter(torch.is_tensor, listed))
        if not outputs and name in _HOST_READS:
            self.escaped.append(Value((), Op(name, Kind.UNKNOWN, [self.value(args[0])])))
        elif outputs and (is_write or not args or result is not args[0]):
            values = _results(name, self._described(args), self._described(kwargs), outputs)
            self._values.update((id(y), (y, x)) for y, x in zip(outputs, values, strict=True))
            self.escaped += values if is_write else []
        return result

    def _described(self, x: Any) -> Any:
        """Put values in place of the tensors among some arguments, and numbers for open sizes."""
        if isinstance(x, list | tuple):
            return list(map(self._described, x))
        if isinstance(x, dict):
            return {key: self._described(item) for key, item in x.items()}
        if isinstance(x, slice):
            return self._described({"start": x.start, "stop": x.stop, "step": x.step})
        if isinstance(x, np.ndarray):
            return Value(x.shape, constant=x)
        x = x.value if isinstance(x, keras.Variable) else x
        x = x.item() if isinstance(x, np.generic) else x
        return self.value(x) if isinstance(x, torch.Tensor) else _example(x)


def _example(x: Any) -> Any:
    """Give the value that an open size has in the example, without fixing it there."""
    return x.node.hint if isinstance(x, torch.SymInt | torch.SymFloat) else x


def _shape(x: torch.Tensor) -> tuple:
    return tuple(int(_example(n)) for n in x.shape)


def _results(name: str, args: list, kwargs: dict, outputs: Flat) -> list[Value]:
    if name == "together":
        return [merged(name, [x], args[0]) for x in args[0]]
    if name in ("shape", "size"):  # Under `torch.jit.trace`, each size is a tensor.
        return [Value((), constant=np.array(int(y))) for y in outputs]
    if name == "arange" and len(args) in (1, 2, 3) and "end" not in kwargs:
        numbers: list[Any] = [x.constant if isinstance(x, Value) else x for x in args]
        if all(x is not None for x in numbers):
            steps = {"step": kwargs["step"]} if "step" in kwargs else {}
            return [Value(_shape(outputs[0]), constant=np.arange(*numbers, **steps))]
    if name in ("gather", "scatter") and list in map(type, args[1:2]):  # Ours.
        args, along = proof.at_indices(args[0], args[1], args[2:3], _MOVES)
    elif name in ("getitem", "setitem"):
        args[1], along = _indexed(args[0].shape, args[1])
    else:
        along = _along(name, args, kwargs, _shape(outputs[0]))
    if name in _SIZED.split() or _kind(name) is Kind.RESHAPE:  # The result shows the sizes.
        sizes = list if name in _FILLING.split() else list | int
        args = [x for x in args[name.startswith("new_") :] if not isinstance(x, sizes)]
        kwargs = {key: x for key, x in kwargs.items() if key not in ("size", "shape", "dims")}
    leaves = keras.tree.flatten([args[:3] if name == "narrow" else args, kwargs])
    options = [repr(x) for x in leaves if not isinstance(x, Value | torch.Generator)]
    op = Op(name, _kind(name), [x for x in leaves if isinstance(x, Value)], along, options)
    return [Value(_shape(y), op, i) for i, y in enumerate(outputs)]


@functools.cache
def _kind(name: str) -> Kind:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    is_pointwise = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return _KINDS.get(name, Kind.BATCHED if is_pointwise else Kind.UNKNOWN)


def _along(name: str, args: list, kwargs: dict, result: tuple) -> Sequence[Any]:
    shapes = [x.shape for x in keras.tree.flatten([args, kwargs]) if isinstance(x, Value)]
    shape = shapes[0] if shapes else ()
    if name in (*_DIM_SECOND.split(), *_DIM_THIRD.split()):
        given = args[1 + (name in _DIM_THIRD.split()) :][: None if name == "flip" else 1]
        named = [kwargs.get(key) for key in ("dim", "dims", "axis")]
        axes = [x for x in keras.tree.flatten([given, named]) if x is not None]
        axes = axes or ([-1] if name.endswith(("sort", "topk", "fft", "diff")) else [])
        are_known = axes and shape and all(type(axis) is int for axis in axes)
        along = [shape[axis] for axis in axes] if are_known else list(shape)
        is_partial = name in ("gather", "scatter", "scatter_add")  # The index may be smaller.
        return along + (proof.partly_covered(shape, shapes[1]) if is_partial else [])
    if name in ("repeat", "repeat_interleave", "tile"):
        return proof.tiled_sizes(shape, result)
    if name == "einsum":
        return proof.summed_sizes(args[0], shapes)
    if name == "pad":
        widths = args[1] if len(args) > 1 else kwargs["pad"]
        return [n for i, n in enumerate(shape[::-1]) if any(widths[2 * i : 2 * i + 2])]
    if name.endswith("fft2") and (len(args) > 1 or "dim" in kwargs):
        return shape
    if name in _RECURRENT.split():
        return [shape[1 if args[-1] else 0]]  # The last argument is `batch_first`.
    if name == "rot90":
        return [shape[axis] for axis in (*args[2:3], kwargs.get("dims", (0, 1)))[0]]
    if name == "searchsorted":
        return shape[-1:]
    if name in ("bucketize", "embedding"):
        return shapes[1]
    if name in _ON_IMAGES.split():
        return shape if kwargs.get("training") or args[5:6] == [True] else shape[1:]
    return [x[-2:] for x in shapes] if name in _ON_MATRICES.split() else ()


def _indexed(shape: tuple, index: list) -> tuple[list, list[int]]:
    """Give the items of `x[index]` that matter, and its `Op.along`."""
    items = [x for x in index if x is not None]
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [{}] * (len(shape) - len(items) + 1)

    def is_whole(item: Any, length: int) -> bool:
        if isinstance(item, dict):  # A slice.
            starts_at_0, stop = item.get("start") in (None, 0), item.get("stop")
            is_long = stop is None or (isinstance(stop, int) and stop >= length)
            return starts_at_0 and is_long and item.get("step") in (None, 1)
        return isinstance(item, Value) and proof.is_range(item, length, _MOVES)

    parts = [None if is_whole(x, n) else x for x, n in zip(items, shape, strict=False)]
    return parts, [0 if x is None else n for x, n in zip(parts, shape, strict=False)]
