"""Keras's ops that cannot be traced at an unknown size, or that the converters get wrong.

While an export traces its model, each is written in simpler ops, once for every backend and format.
The live model keeps the stock ones, so the check compares the two.
"""

import concurrent.futures
import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasutils._compat.keras_internals import backend_ops
from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils._control.loop import run_scan
from kerasutils._core.arguments import to_numpy
from kerasutils._trace.checks import check
from kerasutils.backends import backend, onnx_ops
from kerasutils.backends.trace import current_target
from kerasutils.backends.types import Size, Tensor
from kerasutils.export.portable import Export

_LONGEST_BY_MATRIX = 512  # A longer Fourier transform is quicker, and smaller, as an FFT.
_WINDOWS = ("bartlett", "blackman", "hamming", "hanning", "kaiser")


def with_portable_ops() -> contextlib.AbstractContextManager:
    """Make a context for tracing a model. Calls outside an export are as they always are."""
    wrappings = []
    for path, replacement in _REPLACEMENTS.items():
        module, name = path.split(".")
        if hasattr(owner := backend_ops(module), name):  # Some came with a later Keras.
            wrappings.append(Wrapping(owner, name, functools.partial(_in_exports, replacement)))
    return wrapped(wrappings)


def _in_exports(replacement: Callable, stock: Callable) -> Callable:
    def either(*args: Any, **kwargs: Any) -> Any:
        result = replacement(*args, **kwargs) if current_target().is_export else None
        return stock(*args, **kwargs) if result is None else result

    return either


def _when_converted(replacement: Callable) -> Callable:
    """Leave the op alone in a framework's own format, and where it is not given floats."""

    def converted(x: Any, *args: Any, **kwargs: Any) -> Any:
        if current_target().has_assertions or "float" not in _dtype(x):
            return None
        return replacement(ops.convert_to_tensor(x), *args, **kwargs)

    return converted


def _dtype(x: Any) -> str:
    return keras.backend.standardize_dtype(x.dtype) if hasattr(x, "dtype") else ""


def _as_tensor(size: Size) -> Tensor:
    return ops.cast(backend.ops.to_scalar(size), "int32")


def _adaptive_pool(is_max: bool, x: Tensor, output_size: Any, data_format: Any = None) -> Tensor:
    """Window `i` of `count` runs from `i * size / count`, rounded down, to the next, rounded up."""
    x, dtype = ops.convert_to_tensor(x), _dtype(x)
    first = 2 if (data_format or keras.config.image_data_format()) == "channels_first" else 1
    counts = [output_size] * (len(x.shape) - 2) if isinstance(output_size, int) else output_size
    for axis, count in enumerate(counts, first):
        size, numbers = backend.ops.shape(x)[axis], ops.arange(count, dtype="int32")[:, None]
        starts = numbers * _as_tensor(size) // count
        ends = ((numbers + 1) * _as_tensor(size) + count - 1) // count
        positions = starts + backend.ops.range(size // count + 2)
        windows = ops.take(x, ops.minimum(positions, ends - 1), axis)
        if is_max:
            x = ops.max(windows, axis + 1)
            continue
        trailing = (..., *[None] * (len(x.shape) - axis - 1))
        shares = windows / ops.cast(ends - starts, dtype)[trailing]
        x = ops.sum(backend.ops.where((positions < ends)[trailing], shares, 0), axis + 1)
    return x


def _pad(x: Tensor, pad_width: Any, mode: str = "constant", **_: Any) -> Tensor | None:
    """JAX mirrors only an axis that it knows to be longer than the padding."""
    if mode not in ("reflect", "symmetric") or not isinstance(pad_width, list | tuple):
        return None
    x, repeats_edge = ops.convert_to_tensor(x), int(mode == "symmetric")
    for axis, (before, after) in enumerate(pad_width * (len(x.shape) // len(pad_width))):
        if isinstance(before + after, int) and not before + after:
            continue
        size = backend.ops.shape(x)[axis]
        period = ops.maximum(2 * (_as_tensor(size) - 1 + repeats_edge), 1)
        places = (backend.ops.range(size + before + after) - _as_tensor(before)) % period
        x = ops.take(x, ops.minimum(places, period - repeats_edge - places), axis)
    return x


def _stft(
    x: Tensor,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> tuple[Tensor, Tensor]:
    x, axis = ops.convert_to_tensor(x), len(x.shape) - 1
    if center:
        x = ops.pad(x, [(0, 0)] * axis + [(fft_length // 2, fft_length // 2)], "reflect")
    count = (backend.ops.shape(x)[axis] - fft_length) // sequence_stride + 1
    starts = backend.ops.range(count) * sequence_stride
    frames = ops.take(x, starts[:, None] + backend.ops.range(fft_length), axis)
    if window is None or isinstance(window, str):
        window = backend.part(Export).stft_window(window, sequence_length, fft_length)
    window = ops.convert_to_tensor(window, _dtype(x))
    spare = fft_length - window.shape[0]
    frames *= ops.pad(window, [(spare // 2, spare - spare // 2)])
    return ops.rfft(frames)


@_when_converted
def _rfft(x: Tensor, fft_length: int | None = None) -> Any:
    """Only torch's converter has complex numbers, and LiteRT transforms only powers of two."""
    size = backend.ops.shape(x)[-1]
    length = size if fft_length is None else fft_length
    if backend.ops.is_fixed(size) and max(size, length) <= _LONGEST_BY_MATRIX:
        basis = np.fft.rfft(np.eye(size, length))
        return tuple(ops.matmul(x, part.astype(_dtype(x))) for part in (basis.real, basis.imag))
    if not onnx_ops.can_record():
        return None
    length = x.shape[-1] if fft_length is None else fft_length
    result = (*x.shape[:-1], None if length is None else length // 2 + 1), _dtype(x)
    known = length if backend.ops.is_fixed(length) else 0
    return tuple(onnx_ops.record("Rfft", [x], [result] * 2, length=known))


@_when_converted
def _softplus(x: Tensor) -> Tensor | None:
    """LiteRT computes `log(1 + exp(x))`, which overflows from 89 on."""
    return None if onnx_ops.can_record() else ops.relu(x) + ops.log1p(ops.exp(-ops.abs(x)))


@_when_converted
def _relu(x: Tensor, most: float) -> Tensor | None:
    """OpenVINO's, and LiteRT's from JAX, turn a NaN into 0."""
    if not current_target().keeps_nan:
        return None
    y = ops.where(x < 0, ops.zeros_like(x), x)
    return y if most == math.inf else ops.where(x > most, ops.zeros_like(x) + most, y)


@_when_converted
def _rsqrt(x: Tensor) -> Tensor | None:
    """LiteRT's is NaN at 0, and it fuses one into a normalization with an epsilon of its own."""
    return None if onnx_ops.can_record() else ops.reciprocal(ops.sqrt(x))


@_when_converted
def _signbit(x: Tensor) -> Tensor:
    """The converters have no way to a float's bits. Its reciprocal shows the sign of a zero."""
    return x + 1 / x < 0


@_when_converted
def _arctan2(y: Tensor, x: Any) -> Tensor | None:
    """The converters take the wrong quadrant on the axes, and lose a NaN."""
    if not onnx_ops.can_record():
        return None
    x = ops.cast(x, _dtype(y)) if _dtype(x) in ("", _dtype(y)) else x
    rise, run = ops.abs(y), ops.abs(x)
    angle = ops.arctan(ops.where(rise == run, ops.sign(rise), rise / run))
    return _copysign(ops.where(ops.signbit(x), math.pi - angle, angle), y)


@_when_converted
def _copysign(x: Tensor, sign: Tensor) -> Tensor:
    return ops.abs(x) * (1 - 2 * ops.cast(ops.signbit(sign), _dtype(x)))


@_when_converted
def _floor_divide(x: Tensor, y: Any) -> Tensor | None:
    """Keras takes the remainder toward zero, which LiteRT lacks."""
    if onnx_ops.can_record() or _dtype(y) not in ("", _dtype(x)):
        return None
    y = ops.convert_to_tensor(y, _dtype(x))
    return ops.where(y == 0, x / y, ops.round((x - x % y) / y))


@_when_converted
def _average_pool(
    x: Tensor, pool_size: Any, strides: Any = None, padding: str = "valid", data_format: Any = None
) -> None:
    """LiteRT averages an input that is shorter than the window. This only adds a check."""
    first = 2 if (data_format or keras.config.image_data_format()) == "channels_first" else 1
    windows = [pool_size] * (len(x.shape) - 2) if isinstance(pool_size, int) else pool_size
    for size, window in zip(backend.ops.shape(x)[first:], windows, strict=False):
        if padding == "valid" and not (onnx_ops.can_record() or backend.ops.is_fixed(size)):
            check([], _as_tensor(size) < window, "The input is too short for a pooling's window.")


def _digitize(x: Tensor, bins: Any) -> Tensor | None:
    """Some converters lack it. The others put a NaN in the first bin, where Keras has the last."""
    if current_target().has_assertions or ops.is_tensor(bins) or (np.diff(bins) < 0).any():
        return None
    edges_above = ops.cast(ops.less(ops.expand_dims(x, -1), ops.array(bins)), "int32")
    return len(bins) - ops.sum(edges_above, -1)


def _cumprod(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor | None:
    """ONNX has it only from opset 26 on, and LiteRT not at all."""
    if current_target().has_assertions or _dtype(x) not in ("float32", "float64", "int32", "int64"):
        return None
    x, axis = ops.cast(ops.ravel(x) if axis is None else x, dtype or _dtype(x)), axis or 0
    if onnx_ops.can_record():
        return onnx_ops.record_like("CumulativeProduct", x, axis=axis)
    steps = ops.moveaxis(x, axis, 0)
    length, *others = backend.ops.shape(steps)
    ones = backend.ops.zeros(others, x) + 1
    _, _, (products,) = run_scan(lambda y, xs: (y * xs[0],) * 2, ones, [steps], length)
    return ops.moveaxis(products, 0, axis)


def _window(name: str, x: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """Keras makes a tensor of the length, and then needs its value. A thread is not traced."""
    if type(x) is not int:
        return None
    with concurrent.futures.ThreadPoolExecutor(1) as eager:
        weights = eager.submit(lambda: to_numpy(getattr(ops, name)(x, *args, **kwargs))).result()
    return ops.convert_to_tensor(weights)


def _mod(x1: Any, x2: Any) -> Tensor | None:
    """The processor traps on the lowest integer modulo -1, which ends LiteRT's process."""
    if onnx_ops.can_record() or not ops.is_tensor(x2) or _dtype(x2) not in ("int32", "int64"):
        return None
    return x1 % backend.ops.where(x2 != -1, x2, 1) if _dtype(x1) == _dtype(x2) else None


# By Keras's module and name. Each takes the op's arguments, and may give None for the stock op.
_REPLACEMENTS: dict[str, Callable] = {
    "math.rfft": _rfft,
    "math.rsqrt": _rsqrt,
    "math.stft": _stft,
    "nn.adaptive_average_pool": functools.partial(_adaptive_pool, False),
    "nn.adaptive_max_pool": functools.partial(_adaptive_pool, True),
    "nn.average_pool": _average_pool,
    "nn.log_sigmoid": _when_converted(lambda x: -ops.softplus(-x)),
    "nn.relu": functools.partial(_relu, most=math.inf),
    "nn.relu6": functools.partial(_relu, most=6.0),
    "nn.softplus": _softplus,
    "numpy.arctan2": _arctan2,
    "numpy.copysign": _copysign,
    "numpy.cumprod": _cumprod,
    "numpy.digitize": _digitize,
    "numpy.floor_divide": _floor_divide,
    "numpy.mod": _mod,
    "numpy.pad": _pad,
    "numpy.signbit": _signbit,
}
_REPLACEMENTS |= {f"numpy.{name}": functools.partial(_window, name) for name in _WINDOWS}
