"""`torch.nn.functional`, on the tensors of any backend. Weights are laid out as in torch."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasutils._core.arguments import (
    as_axis,
    as_probability,
    as_several,
    as_tensor,
    summarize,
    widened,
)
from kerasutils._core.sizes import are_fixed, sizes_of
from kerasutils.backends import backend
from kerasutils.backends.types import Tensor
from kerasutils.torchlike import _reductions
from kerasutils.torchlike._arithmetic import add, matmul
from kerasutils.torchlike._conventions import cast, kind_of, real_dtype, recordable
from kerasutils.torchlike._selecting import check_positions, masked_fill, tril, where
from kerasutils.torchlike._shaping import transpose

__all__ = [
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "normalize",
    "relu",
    "scaled_dot_product_attention",
    "silu",
    "softmax",
]


@recordable
def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """Return `input @ weight.T + bias`, for a weight of shape `(outputs, inputs)`.

    >>> tuple(torchlike.nn.functional.linear(torchlike.ones(5, 3), torchlike.ones(2, 3)).shape)
    (5, 2)
    """
    x, weight = as_tensor(input, "input"), as_tensor(weight, "weight")
    sizes = [sizes_of(each)[-1] for each in (x, weight) if len(each.shape)]
    if len(sizes) < 2 or len(weight.shape) > 2 or (are_fixed(*sizes) and sizes[0] != sizes[1]):
        raise ValueError(
            f"`weight` must have shape (outputs, inputs). Received: {summarize(weight)}, for "
            f"{summarize(x)}."
        )
    y = matmul(x, transpose(weight, 0, -1))
    return y if bias is None else add(y, bias)


@recordable
def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """Look up rows of `weight`. The row `padding_idx` gets no gradient.

    >>> tuple(torchlike.nn.functional.embedding(np.array([[4, 0]]), torchlike.ones(5, 3)).shape)
    (1, 2, 3)
    """
    ids, weight = as_tensor(input, "input"), as_tensor(weight, "weight")
    if kind_of(ids) != 1:
        raise TypeError(f"`input` must hold integers. Received: {summarize(ids)}.")
    check_positions(ids, weight.shape[0], "input")
    rows = ops.take(weight, ids, axis=0)
    if padding_idx is None:
        return rows
    is_padding = ops.equal(ids, as_axis(padding_idx, weight.shape[0], "padding_idx"))
    return where(is_padding[..., None], ops.stop_gradient(rows), rows)


@recordable
def layer_norm(
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last dimensions, of sizes `normalized_shape`, mean 0 and variance 1.

    >>> y = torchlike.nn.functional.layer_norm(keras.ops.array([1.0, 3.0]), (2,), eps=0)
    >>> ku.constant_value(y).round(3).tolist()
    [-1.0, 1.0]
    """
    x, shape = as_tensor(input, "input"), as_several(normalized_shape)
    own = sizes_of(x)[-len(shape) :]
    if len(own) != len(shape) or any(
        are_fixed(a, b) and a != b for a, b in zip(own, shape, strict=True)
    ):
        raise ValueError(f"The last sizes of {summarize(x)} are not `normalized_shape`, {shape}.")
    axes, y = tuple(range(len(x.shape) - len(shape), len(x.shape))), widened(x)
    y = y - ops.mean(y, axes, keepdims=True)
    y = y * ops.rsqrt(ops.mean(y * y, axes, keepdims=True) + eps)
    y = y if weight is None else y * cast(as_tensor(weight, "weight"), real_dtype(y))
    y = y if bias is None else y + cast(as_tensor(bias, "bias"), real_dtype(y))
    return cast(y, real_dtype(x))


def gelu(input: Any, approximate: str = "none") -> Tensor:
    """Return the Gaussian error linear unit: exact, or with `approximate="tanh"` not.

    >>> round(float(torchlike.nn.functional.gelu(torchlike.ones(()))), 4)
    0.8413
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f'`approximate` must be "none" or "tanh". Received: {approximate!r}.')
    return ops.gelu(as_tensor(input, "input"), approximate == "tanh")


def _read_unchanged(input: Any, inplace: bool) -> Tensor:
    if inplace:
        raise ValueError("Tensors cannot be written to. Drop `inplace=True`, and use the result.")
    return as_tensor(input, "input")


def relu(input: Any, inplace: bool = False) -> Tensor:
    """Return `max(input, 0)`.

    >>> float(torchlike.nn.functional.relu(torchlike.full((), -2.0)))
    0.0
    """
    return ops.relu(_read_unchanged(input, inplace))


def silu(input: Any, inplace: bool = False) -> Tensor:
    """Return `input * sigmoid(input)`.

    >>> round(float(torchlike.nn.functional.silu(torchlike.ones(()))), 4)
    0.7311
    """
    return ops.silu(_read_unchanged(input, inplace))


def softmax(input: Any, dim: int, *, dtype: Any = None) -> Tensor:
    """Return the softmax over `dim`, after casting to `dtype` if that is given.

    >>> ku.constant_value(torchlike.nn.functional.softmax(torchlike.ones(2), dim=-1)).tolist()
    [0.5, 0.5]
    """
    return _reductions.softmax(input, dim, dtype)


@recordable
def normalize(input: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the `p`-norm over `dim`, or by `eps` where that is larger.

    >>> ku.constant_value(torchlike.nn.functional.normalize(keras.ops.array([[0.0, 4.0]]))).tolist()
    [[0.0, 1.0]]
    """
    x = as_tensor(input, "input")
    if not p > 0:
        raise ValueError(f"`p` must be positive. Received: {p}.")
    axes, y = tuple(as_axis(each, len(x.shape), "dim") for each in as_several(dim)), widened(x)
    if p == math.inf:
        norm = ops.max(ops.abs(y), axes, keepdims=True)
    else:
        total = ops.sum(y * y if p == 2 else ops.abs(y) ** p, axes, keepdims=True)
        # The root has no gradient at zero, where torch takes 0.
        norm = where(total == 0, 0.0, where(total == 0, 1.0, total) ** (1 / p))
    return cast(y / ops.maximum(norm, eps), real_dtype(x))


@recordable
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    generator: keras.random.SeedGenerator | None = None,
) -> Tensor:
    """Attend over tensors of shape `(..., length, features)`.

    >>> x = torchlike.ones(2, 4, 5, 8)
    >>> tuple(torchlike.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).shape)
    (2, 4, 5, 8)

    A bool `attn_mask` is true where a query may attend, and a float one is added to the scores. A
    query that may attend nowhere gets zeros. Dropout needs a `keras.random.SeedGenerator` of the
    layer's own, as `generator`.
    """
    q, k, v = as_tensor(query, "query"), as_tensor(key, "key"), as_tensor(value, "value")
    if as_probability(dropout_p, "dropout_p") and generator is None:
        raise ValueError("With `dropout_p`, pass the layer's `SeedGenerator` as `generator`.")
    if is_causal and attn_mask is not None:
        raise ValueError("Give `attn_mask` or `is_causal=True`, not both.")
    if enable_gqa:
        k, v = (ops.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    if scale is None:
        width = sizes_of(q)[-1]
        is_known = isinstance(width, int)
        scale = (
            width**-0.5 if is_known else ops.rsqrt(cast(backend.ops.to_scalar(width), "float32"))
        )
    scores = matmul(widened(q), transpose(widened(k), -1, -2)) * scale
    if is_causal:
        attn_mask = tril(ops.ones_like(scores, "bool"))
    if attn_mask is None:
        weights = softmax(scores, -1)
    else:
        mask = as_tensor(attn_mask, "attn_mask")
        scores = add(scores, mask) if kind_of(mask) else where(mask, scores, -math.inf)
        is_blind = ops.max(ops.stop_gradient(scores), -1, keepdims=True) == -math.inf
        weights = masked_fill(softmax(masked_fill(scores, is_blind, 0), -1), is_blind, 0)
    if dropout_p:
        weights = keras.random.dropout(weights, dropout_p, seed=generator)
    return matmul(cast(weights, real_dtype(v)), v)
