"""`rearrange`, with einops as the oracle."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerasutils as ku
from tests.helpers import Fn, assert_close, randn

einops = pytest.importorskip("einops")


@st.composite
def patterns(draw):
    sizes = dict(
        zip("axyz", draw(st.lists(st.integers(1, 3), min_size=1, max_size=4)), strict=False)
    )
    dots = draw(st.none() | st.lists(st.just(2), max_size=2))

    def side(names):
        groups = [[]]
        for name in draw(st.permutations(names)):
            groups += [[]] * draw(st.integers(0, 1))
            groups[-1] = [*groups[-1], name]
        return groups

    left, right = side(list(sizes)), side([*sizes, *["..."] * (dots is not None)])
    shape = [int(np.prod([sizes[name] for name in group])) for group in left]
    given = {name: sizes[name] for group in left for name in group[draw(st.booleans()) :]}
    left, right = (
        " ".join(f"({' '.join(g)})" if len(g) > 1 else "".join(g) or "1" for g in s)
        for s in (left, right)
    )
    return f"{left}{' ...' * (dots is not None)} -> {right}", randn(*shape, *(dots or ())), given


@given(patterns())
def test_values_and_static_sizes(case):
    pattern, x, sizes = case
    expected = einops.rearrange(x, pattern, **sizes)
    assert_close(ku.rearrange(x, pattern, **sizes), expected)
    assert ku.rearrange(keras.KerasTensor(x.shape), pattern, **sizes).shape == expected.shape


def patches(x):
    height = ku.shape_list(x)[1]
    tokens = ku.rearrange(x, "b (h p) (w q) c -> b (h w) (p q c)", p=2, q=3)
    return ku.rearrange(tokens, "b (h w) ... -> b w h 1 ...", h=height // 2)


def test_in_a_layer_with_unknown_sizes(mode):
    x = randn(2, 4, 9, 3)
    assert Fn(patches)(keras.Input((None, None, 3))).shape == (None, None, None, 1, 18)
    expected = einops.rearrange(x, "b (h p) (w q) c -> b w h 1 (p q c)", p=2, q=3)
    assert_close(mode(Fn(patches))(x), expected)


def test_a_functional_model_reloads_and_refuses_a_size_that_does_not_fit(tmp_path):
    inputs, pattern, x = keras.Input((None, 3)), "b (n w) ... -> (b n) ... w", randn(2, 8, 3)
    keras.Model(inputs, ku.rearrange(inputs, pattern, w=4)).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert_close(model.predict_on_batch(x), einops.rearrange(x, pattern, w=4))
    with pytest.raises(ValueError, match=r"does not fit `\(n w\)` with w=4"):
        model(x[:, :6])


def test_a_list_is_stacked():
    x = list(randn(3, 2))
    assert_close(ku.rearrange(x, "n c -> (c n)"), einops.rearrange(x, "n c -> (c n)"))


@pytest.mark.parametrize(
    ("pattern", "sizes", "message"),
    [
        ("a b", {}, "one arrow"),
        ("a b -> a", {}, "`b` is on only one side"),
        ("a a -> a", {}, "`a` is named twice"),
        ("a (b c) -> a b c", {}, "all but one of `b`, `c`"),
        ("a (b c) -> a b c", {"b": 4}, r"Axis 1 .* `\(b c\)` with b=4"),
        ("a b -> b a", {"a": 3}, "Axis 0"),
        ("a 1 -> a", {}, "Axis 1"),
        ("a b -> b a", {"c": 3}, "given for `c`"),
        ("a b c -> a b c", {}, "names 3 axes, and the tensor has 2"),
        ("a (b 2) -> a b", {}, "`2` is no name"),
        ("a ((b)) -> a b", {}, "parentheses"),
        ("a (b -> a b", {}, "parentheses"),
        ("(a ...) -> a ...", {}, "inside parentheses"),
    ],
)
def test_a_bad_pattern_or_size_names_the_axis(pattern, sizes, message):
    with pytest.raises(ValueError, match=message):
        ku.rearrange(randn(2, 6), pattern, **sizes)
