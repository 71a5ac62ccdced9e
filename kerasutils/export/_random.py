"""`keras.random` in ops that every format has, and that give the same numbers in each runtime.

The frameworks' generators do not convert, and ONNX's own keeps a state that nobody can set. So an
export draws from a counter-based generator (Salmon et al., "Parallel random numbers: as easy as 1,
2, 3"), keyed by the state of the `SeedGenerator`. The live model draws from it too while it is
checked, so that the two can be compared value by value.
"""

import contextlib
import functools
import inspect
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import ml_dtypes
import numpy as np
from keras import ops
from keras.random import SeedGenerator

from kerasutils._compat.keras_internals import backend_random
from kerasutils._compat.patching import Wrapping, wrapped
from kerasutils._trace.checks import check
from kerasutils.backends import backend
from kerasutils.backends.trace import Slot
from kerasutils.backends.types import Size, Tensor
from kerasutils.export.portable import Export

UNSEEDED = (
    "Keep a `keras.random.SeedGenerator` as an attribute of the layer, and pass it to "
    "`keras.random` as `seed`."
)
_PRIME = 46_337  # The largest whose square fits in an int32.
_ROUNDS = 8
_CANDIDATES = 4  # For a gamma variate. Each is accepted at least 95 times in 100.
_WINDOW = 64  # How many values around its mean a binomial variate is drawn from exactly.

_is_portable = Slot(False)
_nudge = Slot(0.0)


@contextlib.contextmanager
def portable_random() -> Iterator[None]:
    """Make a context in which `keras.random` draws from the generator that an export has."""
    wrappings = [
        Wrapping(backend_random, f.__name__, functools.partial(_seeded, f)) for f in _SAMPLERS
    ]
    wrappings.append(Wrapping(backend.runtime, "draw_uniform", _scalar))
    with _is_portable.holding(True), wrapped(wrappings):
        yield


def nudged_draws(share: float) -> contextlib.AbstractContextManager:
    """Move each draw by a small share of itself, which shows those that hang on a near tie."""
    return _nudge.holding(share)


def _seeded(sampler: Callable, stock: Callable) -> Callable:
    def draw(*args: Any, **kwargs: Any) -> Tensor:
        if not _is_portable.get():  # Another thread is exporting.
            return stock(*args, **kwargs)
        call = inspect.signature(stock).bind(*args, **kwargs)
        call.apply_defaults()
        seed = call.arguments["seed"]
        rate = call.arguments.get("rate")
        if not ops.is_tensor(rate) and rate in (0, 1):  # Such a dropout draws nothing.
            return stock(*args, **kwargs)
        if seed is None:
            raise ValueError(
                f"`keras.random.{sampler.__name__}` is called with no seed, so it draws from a "
                f"global state that an export cannot carry. {UNSEEDED}"
            )
        # With a fixed seed the numbers are a part of the model, and no others will do.
        return (sampler if isinstance(seed, SeedGenerator) else stock)(**call.arguments)

    return draw


def _scalar(stock: Callable) -> Callable:
    """`StochasticDepth` draws from the framework itself, so as to draw alike under XLA."""
    return lambda seed: _uniform([], seed) if _is_portable.get() else stock(seed)


def _integers(shape: Sequence[Size], seed: SeedGenerator) -> Tensor:
    """Draw int32 numbers below `_PRIME ** 2`, by encrypting the position of each.

    The cipher is a Feistel network that squares modulo a prime. It needs no bitwise op, which
    LiteRT lacks, and never overflows.
    """
    state = ops.cast(seed.next(), "int32")
    # The offset keeps a small seed from starting the squares near zero.
    keys = ops.unstack(ops.concatenate([state % _PRIME, state // _PRIME]) + _PRIME // 3)
    positions = backend.ops.range(math.prod(shape))
    left = positions // _PRIME
    right = positions - left * _PRIME
    for number in range(_ROUNDS):
        left, right = right, (left + right * right + keys[number % len(keys)]) % _PRIME
    return backend.ops.reshape(right * _PRIME + left, list(shape))


def _uniform(shape: Sequence[Size], seed: SeedGenerator, dtype: str = "float32") -> Tensor:
    """Draw floats of at least 32 bits, which lie strictly between 0 and 1 even as `dtype`."""
    scale = (1 + _nudge.get()) / _PRIME**2
    numbers = ops.cast(_integers(shape, seed), _wide(dtype)) * scale
    return ops.clip(numbers, scale / 2, 1 - float(ml_dtypes.finfo(dtype).epsneg))


def _normal(shape: Sequence[Size], seed: SeedGenerator, dtype: str) -> Tensor:
    """The Box-Muller transform."""
    u = _uniform([2, *shape], seed, _wide(dtype))
    return ops.sqrt(-2 * ops.log(u[0])) * ops.cos(2 * math.pi * u[1])


def _log_gamma(shape: Sequence[Size], alpha: Any, seed: SeedGenerator, dtype: str) -> Tensor:
    """Marsaglia and Tsang, "A simple method for generating gamma variables"."""
    alpha = _as(alpha, dtype)
    # Their method needs a shape of at least 1, so this draws for `alpha + 1` and scales that down.
    d, x = alpha + 2 / 3, _normal([_CANDIDATES, *shape], seed, dtype)
    log_u = ops.log(_uniform([2, _CANDIDATES, *shape], seed, _wide(dtype)))
    t = ops.maximum(x / ops.sqrt(9 * d), -0.9999)
    # The terms of their bound cancel for a small `t`, where its series takes over.
    bound = ops.log(1 + t) - t * (1 - t * (1 / 2 - t / 3))
    bound = ops.where(ops.abs(t) < 0.1, t * t * t * t * (t * (1 / 5 - t / 6) - 1 / 4), bound)
    accepted, chosen = log_u[0] < 3 * d * bound, ops.zeros_like(t[0])
    for number in range(_CANDIDATES):
        chosen = ops.where(accepted[number], t[number], chosen)
    return ops.log(d) + 3 * ops.log(1 + chosen) + log_u[1][0] / alpha


def _wide(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def _as(x: Any, dtype: str) -> Tensor:
    return ops.convert_to_tensor(x, _wide(dtype)) if np.isscalar(x) else ops.cast(x, _wide(dtype))


def _read(shape: Any, dtype: Any) -> tuple[list[Size], str]:
    sizes = ops.unstack(shape) if ops.is_tensor(shape) else keras.tree.flatten(list(shape))
    return list(sizes), keras.backend.standardize_dtype(dtype)


# These take the arguments of the functions in `keras.random` that have their names.


def uniform(shape: Any, minval: Any, maxval: Any, dtype: Any, seed: SeedGenerator) -> Tensor:
    shape, dtype = _read(shape, dtype)
    low, high = _as(minval, dtype), _as(maxval, dtype)
    return ops.cast(low + (high - low) * _uniform(shape, seed, dtype), dtype)


def normal(shape: Any, mean: Any, stddev: Any, dtype: Any, seed: SeedGenerator) -> Tensor:
    shape, dtype = _read(shape, dtype)
    return ops.cast(_as(mean, dtype) + _as(stddev, dtype) * _normal(shape, seed, dtype), dtype)


def truncated_normal(shape: Any, mean: Any, stddev: Any, dtype: Any, seed: SeedGenerator) -> Tensor:
    """Interpolate in a table of its quantiles, since most converters lack `erfinv`."""
    shape, dtype = _read(shape, dtype)
    law, cells = statistics.NormalDist(), 1024
    quantiles = np.array([*map(law.inv_cdf, np.linspace(law.cdf(-2), law.cdf(2), cells + 1))])
    position = _uniform(shape, seed, _wide(dtype)) * cells
    cell = ops.floor(position)
    start, slope = (
        backend.ops.take(ops.convert_to_tensor(table, _wide(dtype)), ops.cast(cell, "int32"))
        for table in (quantiles, np.diff(quantiles))
    )
    x = start + slope * (position - cell)
    return ops.cast(_as(mean, dtype) + _as(stddev, dtype) * x, dtype)


def randint(shape: Any, minval: Any, maxval: Any, dtype: Any, seed: SeedGenerator) -> Tensor:
    shape, dtype = _read(shape, dtype)
    wide = "int64" if dtype in ("int64", "uint64", "uint32") else "int32"
    wide = backend.runtime.nearest_dtype(wide)
    low, high = (ops.cast(ops.convert_to_tensor(x, wide), wide) for x in (minval, maxval))
    # A range whose length overflows is drawn from in steps of 4, and the rest is added.
    overflows = ops.cast(high - low < 0, wide)
    step = 1 + 3 * overflows
    count, bits = high // step - low // step - overflows, ops.cast(_integers(shape, seed), wide)
    # A remainder alone favors the start of a large range, and a float alone skips some of it.
    coarse = ops.cast(_uniform(shape, seed) * ops.cast(count, "float32"), wide)
    return ops.cast(low + (coarse - bits % count) % count * step + bits // _PRIME % step, dtype)


def categorical(logits: Any, num_samples: Size, dtype: Any, seed: SeedGenerator) -> Tensor:
    """The Gumbel-max trick. Unlike a running sum, it seldom hangs on the rounding of the logits."""
    logits = ops.cast(logits, "float32")
    batch, classes = backend.ops.shape(logits)
    noise = ops.log(-ops.log(_uniform([batch, num_samples, classes], seed)))
    logits = logits - ops.max(logits, -1, keepdims=True)  # Or huge ones would swallow the noise.
    drawn = ops.cast(ops.argmax(ops.expand_dims(logits, 1) - noise, -1), dtype)
    message = "A row of logits holds NaN or infinity, or masks every class, so none can be drawn."
    return check([drawn], ops.isnan(logits), message)[0]


def dropout(inputs: Any, rate: float, noise_shape: Any, seed: SeedGenerator) -> Tensor:
    x = ops.convert_to_tensor(inputs)
    sizes = backend.ops.shape(x)
    if noise_shape is not None:
        sizes = [sizes[axis] if size is None else size for axis, size in enumerate(noise_shape)]
    return backend.ops.where(_uniform(sizes, seed) >= rate, x / (1 - rate), 0)


def shuffle(x: Any, axis: int, seed: SeedGenerator) -> Tensor:
    x = ops.convert_to_tensor(x)
    sizes = backend.ops.shape(x)
    apart = backend.part(Export).shuffled_apart(axis % len(sizes), len(sizes))
    keys = _integers([size if a in apart else 1 for a, size in enumerate(sizes)], seed)
    return ops.take_along_axis(x, backend.ops.broadcast(ops.argsort(keys, axis), sizes), axis)


def gamma(shape: Any, alpha: Any, dtype: Any, seed: SeedGenerator) -> Tensor:
    shape, dtype = _read(shape, dtype)
    return ops.cast(ops.exp(_log_gamma(shape, alpha, seed, dtype)), dtype)


def beta(shape: Any, alpha: Any, beta: Any, dtype: Any, seed: SeedGenerator) -> Tensor:
    shape, dtype = _read(shape, dtype)
    first, second = (_log_gamma(shape, each, seed, dtype) for each in (alpha, beta))
    return ops.cast(1 / (1 + ops.exp(second - first)), dtype)


def binomial(
    shape: Any, counts: Any, probabilities: Any, dtype: Any, seed: SeedGenerator
) -> Tensor:
    """Invert the distribution where it is narrow. Else a Cornish-Fisher expansion is as good."""
    shape, dtype = _read(shape, dtype)
    n, p = _as(counts, dtype), _as(probabilities, dtype)
    rare = ops.minimum(p, 1 - p)  # The rarer outcome is the one that is counted.
    mean, skew = n * rare, 1 - 2 * rare
    deviation, z = ops.sqrt(mean * (1 - rare)), _normal(shape, seed, dtype)
    wide = ops.floor(mean + deviation * z + skew * (z * z - 1) / 6 + 0.5)

    first = ops.maximum(ops.floor(mean) - _WINDOW // 2, 0)
    k = first[..., None] + ops.arange(_WINDOW, dtype=_wide(dtype))
    # Each probability follows from the one before. The first ratio cancels in the softmax.
    ratios = (n[..., None] - k + 1) / ops.maximum(k, 1) * (rare / (1 - rare))[..., None]
    weights = ops.softmax(ops.cumsum(ops.log(ops.maximum(ratios, 1e-30)), -1))
    is_past = _uniform(shape, seed, _wide(dtype))[..., None] > ops.cumsum(weights, -1)
    narrow = first + ops.sum(ops.cast(is_past, _wide(dtype)), -1)

    count = ops.clip(ops.where(deviation < _WINDOW / 12, narrow, wide), 0, n)
    return ops.cast(ops.where(p > 0.5, n - count, count), dtype)


_SAMPLERS = (
    *(uniform, normal, truncated_normal, randint, categorical),
    *(dropout, shuffle, gamma, beta, binomial),
)
