"""Masks in `reduce` and `repeat`, with NumPy's masked arrays as the oracle."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils._compat.keras_internals import get_mask
from tests.helpers import Fn, assert_close, gradients, randn
from tests.modes.test_64_bit import keras_x64, x64  # noqa: F401

einops = pytest.importorskip("einops")

REDUCTIONS = ["mean", "sum", "max", "min", "prod"]
MASK = np.array([[1, 1, 0, 1], [0, 0, 0, 0], [1, 0, 0, 0]], bool)
X = np.where(MASK[..., None], randn(3, 4, 2), np.float32([np.nan, np.inf]))


def oracle(x, pattern, reduction, mask, **sizes):
    """Have einops gather what is reduced on a last axis, and reduce that as a masked array."""
    keep = np.broadcast_to(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), x.shape)

    def reduce_kept(positions, axes):
        values = np.ma.array(x.ravel()[positions], mask=~keep.ravel()[positions])
        return np.ma.filled(getattr(values, reduction)(axes), 0).astype(x.dtype)

    return einops.reduce(np.arange(x.size).reshape(x.shape), pattern, reduce_kept, **sizes)


@pytest.mark.slow_on("jax")
@given(
    st.sampled_from(["b t d -> b d", "b t d -> b", "b (t 2) d -> b t d", "b t d -> t d", "... ->"]),
    st.sampled_from(REDUCTIONS),
    st.integers(1, 3),
    st.integers(0, 99),
)
def test_masked_positions_are_left_out(pattern, reduction, rank, seed):
    x, mask = randn(3, 4, 2, seed=seed), randn(*(3, 4, 2)[:rank], seed=seed + 1) > 0
    expected = np.asarray(oracle(x, pattern, reduction, mask))
    assert_close(ku.reduce(x, pattern, reduction, mask=mask), expected)


def pooled(inputs):
    x, mask = inputs
    return [ku.reduce(x, "b t d -> b d", reduction, mask=mask) for reduction in REDUCTIONS]


def test_padding_that_is_not_finite_and_a_row_of_nothing_else(mode):
    expected = [oracle(X, "b t d -> b d", reduction, MASK) for reduction in REDUCTIONS]
    assert_close(mode(Fn(pooled))([X, MASK]), expected)


@pytest.mark.parametrize("compiled", [pytest.param(False, marks=pytest.mark.slow_on("jax")), True])
def test_the_gradient_is_that_of_the_real_positions_alone(compiled):
    (found,) = gradients(lambda x: sum(pooled([x, MASK])), X, compiled=compiled)
    expected = np.zeros_like(X)
    for row, mask in ((0, MASK[0]), (2, MASK[2])):
        real = X[row, mask]
        extremes = 1 * (real == real.max(0)) + (real == real.min(0))
        expected[row, mask] = 1 / len(real) + 1 + extremes + real.prod(0) / real
    assert_close(found, expected)


@pytest.mark.parametrize("reduction", ["max", "min", "any", "all"])
def test_integers_and_bools_with_a_mask(reduction):
    x = np.int32([[-5, 0, 9, -7], [1, 1, 1, 1], [3, 0, 0, 9]])
    expected = [
        getattr(np, reduction)(row[m]) if m.any() else 0 for row, m in zip(x, MASK, strict=True)
    ]
    found = ku.reduce(x, "b t -> b", reduction, mask=MASK.astype("int32"))
    assert_close(found, np.array(expected, "bool" if reduction in ("any", "all") else "int32"))


@pytest.mark.usefixtures("keras_x64")
@pytest.mark.parametrize("x", [np.int64([[2**40 + 1, 3, 2**41]]), np.float64([[1 + 1e-12, 1, 5]])])
def test_64_bits_are_kept(x):
    for reduction in ("sum", "max"):
        found = ku.reduce(x, "a b -> a", reduction, mask=[[1, 1, 0]])
        assert_close(found, getattr(x[:, :2], reduction)(1), tolerance=0)
    packed = ku.pack([ku.repeat(x, "a b -> a b 2"), x], "a *")
    assert_close(ku.unpack(*packed, "a *")[1], x, tolerance=0)
    padded = np.pad(x, [(0, 0), (0, 1)], constant_values=2**42)
    assert_close(ku.pad_to_multiple(x, 1, 4, 2**42), padded, tolerance=0)


@pytest.mark.slow_on("jax")
@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 4, 3)])
def test_no_steps_or_no_rows(shape):
    found = pooled([np.ones(shape, "float32"), np.ones(shape[:2], bool)])
    assert_close(found, [np.zeros((shape[0], 3), "float32")] * 5)


def test_a_mask_of_size_1_repeats_and_a_given_one_wins():
    x = L.Masking()(np.nan_to_num(X, posinf=0))
    assert_close(ku.reduce(x, "b t d -> b", "mean", mask=np.ones((1, 1))), ops.mean(x, (1, 2)))
    assert_close(get_mask(x), MASK)
    found = ku.reduce(X.transpose(0, 2, 1), "b d t -> b d", "sum", mask=MASK[:, None])
    assert_close(found, oracle(X, "b t d -> b d", "sum", MASK))


def test_the_keras_mask_is_used_after_a_reload_at_any_length(jit, tmp_path):
    table = keras.initializers.Constant(np.arange(1.0, 6)[:, None])
    ids = keras.Input((None,), dtype="int32")
    tokens = L.Embedding(5, 1, mask_zero=True, embeddings_initializer=table)(ids)
    keras.Model(ids, ku.reduce(tokens, "b t d -> b d", "mean")).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    model.compile(jit_compile=jit)
    for padding in (0, 3, 1):
        batch = np.int32([[4, 2] + [0] * padding, [0] * (2 + padding)])
        assert_close(model.predict_on_batch(batch), [[4.0], [0.0]])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("function", "pattern", "expected"),
    [
        ("reduce", "b (t 2) d -> b t d", MASK.reshape(3, 2, 2).any(2)),
        ("reduce", "b t d -> b t", MASK),
        ("reduce", "b t d -> t d", MASK.any(0)),
        ("reduce", "b t d -> b d", None),
        ("reduce", "b t d -> d b 1", None),
        ("repeat", "b t d -> b (t 2) d", MASK.repeat(2, 1)),
        ("repeat", "b t d -> (2 b) t d", np.tile(MASK, (2, 1))),
        ("repeat", "b t d -> b 2 t d", MASK[:, None].repeat(2, 1)),
        ("repeat", "b t d -> b t (d 2)", MASK),
    ],
)
@pytest.mark.slow_on("jax")
def test_a_mask_follows_its_axes(function, pattern, expected, symbolic):
    x, mask = inputs = ku.inputs_like([X, MASK]) if symbolic else [X, MASK]
    y = getattr(ku, function)(ku.with_mask(x, mask), pattern, *["sum"] * (function == "reduce"))
    found = get_mask(y)
    if symbolic and found is not None:
        found = keras.Model(inputs, found)([X, MASK])
    assert_close(found, expected)


def test_a_mask_whose_axes_leave_the_front_is_refused():
    with pytest.raises(ValueError, match=r"The mask of .* would be lost"):
        ku.repeat(ku.with_mask(X, MASK), "b t d -> b d t 2")
